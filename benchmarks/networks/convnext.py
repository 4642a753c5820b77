"""ConvNeXt in Flax linen."""

from collections.abc import Sequence

import flax.linen as nn
import jax
from jax import Array

from benchmarks.networks.model import Model, Size, floats


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
        y = nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(y), approximate=False))
        return x + self.param("gamma", nn.initializers.constant(1e-6), (width,)) * y


class ConvNeXt(nn.Module):
    stages: Sequence[int]
    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.LayerNorm()(nn.Conv(self.width, (4, 4), strides=4)(images))
        for stage, blocks in enumerate(self.stages):
            if stage:
                x = nn.Conv(self.width << stage, (2, 2), strides=2)(nn.LayerNorm()(x))
            for _ in range(blocks):
                x = Block()(x)
        return nn.Dense(1000)(nn.LayerNorm()(x.mean((1, 2))))


def classify(size: Size) -> Model:
    """ConvNeXt-T, one image (linen)"""
    stages = tuple(size.depth * blocks for blocks in size.pick((3, 3, 9, 3), (1, 1)))
    network, side = ConvNeXt(stages, size.pick(96, 16)), size.pick(224, 32)
    images = floats(1, side, side, 3)
    return Model(network.apply, jax.eval_shape(network.init, jax.random.key(0), images), (images,))
