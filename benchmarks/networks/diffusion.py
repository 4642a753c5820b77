"""The U-Net of a diffusion model in Flax linen, conditioned on the time step."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.networks.model import Model, Size, floats, integers


class ResidualBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array, time: Array) -> Array:
        h = nn.Conv(self.width, (3, 3))(nn.swish(nn.GroupNorm(8)(x)))
        h += nn.Dense(self.width)(nn.swish(time))[:, None, None]
        h = nn.Conv(self.width, (3, 3))(nn.swish(nn.GroupNorm(8)(h)))
        return h + (x if x.shape == h.shape else nn.Conv(self.width, (1, 1))(x))


class AttentionBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        pixels = nn.GroupNorm(8)(x).reshape(len(x), -1, x.shape[-1])
        return x + nn.MultiHeadDotProductAttention(num_heads=4)(pixels).reshape(x.shape)


class UNet(nn.Module):
    widths: Sequence[int]
    blocks: int

    @nn.compact
    def __call__(self, images: Array, steps: Array) -> Array:
        base, deepest = self.widths[0], self.widths[-1]
        angles = steps[:, None] * 1e4 ** -jnp.linspace(0, 1, base // 2)
        time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        time = nn.Dense(4 * base)(nn.swish(nn.Dense(4 * base)(time)))

        def stage(x: Array, width: int) -> Array:
            for _ in range(self.blocks):
                x = ResidualBlock(width)(x, time)
                if width == deepest:
                    x = AttentionBlock()(x)
            return x

        x, skips = nn.Conv(base, (3, 3))(images), []
        for width in self.widths[:-1]:
            skips.append(stage(x, width))
            x = nn.Conv(width, (3, 3), strides=2)(skips[-1])
        x = stage(x, deepest)
        for width in reversed(self.widths[:-1]):
            x = nn.ConvTranspose(width, (4, 4), strides=(2, 2))(x)
            x = stage(jnp.concatenate([x, skips.pop()], axis=-1), width)
        return nn.Conv(images.shape[-1], (3, 3))(nn.swish(nn.GroupNorm(8)(x)))


def denoise(size: Size) -> Model:
    """diffusion U-Net, 2 images of 64x64 (linen)"""
    network = UNet(size.pick((64, 128, 256), (16, 32)), size.pick(2, 1) * size.depth)
    side = size.pick(64, 8)
    args = floats(2, side, side, 3), integers(size.pick(1000, 10), 2)
    return Model(network.apply, jax.eval_shape(network.init, jax.random.key(0), *args), args)
