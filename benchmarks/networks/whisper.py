"""Whisper's speech encoder in Flax NNX."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from benchmarks.networks.model import Model, Size, floats

MELS = 80


def sinusoids(length: int, width: int) -> Array:
    angles = jnp.arange(length)[:, None] * 1e4 ** -jnp.linspace(0, 1, width // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)), approximate=False))


class Encoder(nnx.Module):
    def __init__(self, width: int, heads: int, layers: int, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(MELS, width, 3, padding=1, rngs=rngs)
        self.conv2 = nnx.Conv(width, width, 3, strides=2, padding=1, rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, mels: Array) -> Array:
        x = nnx.gelu(self.conv1(mels), approximate=False)
        x = nnx.gelu(self.conv2(x), approximate=False)
        x = x + sinusoids(*x.shape[1:])
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


def encode(size: Size) -> Model:
    """Whisper tiny's encoder, 30 s of speech (NNX)"""
    width, heads, layers = size.pick((384, 6, 4), (32, 2, 2))
    graph, state = nnx.split(
        nnx.eval_shape(lambda: Encoder(width, heads, layers * size.depth, nnx.Rngs(0)))
    )

    def forward(state: Any, mels: Array) -> Array:
        return nnx.merge(graph, state)(mels)

    return Model(forward, state, (floats(1, size.pick(3000, 24), MELS),))
