"""A vision transformer in Equinox, for one channels-first image."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.networks.model import Model, Size, floats, outputs_first

PATCH = 16


class Block(eqx.Module):
    norm1: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    norm2: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, width: int, heads: int, key: Array) -> None:
        first, second = jax.random.split(key)
        self.norm1, self.norm2 = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(heads, width, key=first)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=second)

    def __call__(self, x: Array) -> Array:
        h = jax.vmap(self.norm1)(x)
        x = x + self.attention(h, h, h)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm2)(x))


class ViT(eqx.Module):
    patches: eqx.nn.Conv2d
    class_embedding: Array
    position_embedding: Array
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, side: int, width: int, heads: int, layers: int, key: Array) -> None:
        keys = jax.random.split(key, layers + 3)
        self.patches = eqx.nn.Conv2d(3, width, PATCH, stride=PATCH, key=keys[0])
        self.class_embedding = jnp.zeros((1, width))
        self.position_embedding = jax.random.normal(keys[1], ((side // PATCH) ** 2 + 1, width))
        self.blocks = [Block(width, heads, key) for key in keys[3:]]
        self.norm = eqx.nn.LayerNorm(width)
        self.head = eqx.nn.Linear(width, 1000, key=keys[2])

    def __call__(self, image: Array) -> Array:
        x = self.patches(image)
        x = jnp.concatenate([self.class_embedding, x.reshape(len(x), -1).T])
        x += self.position_embedding
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[0]))


def classify(size: Size) -> Model:
    """ViT-S/16, 4 images (Equinox)"""
    batch, side, width, heads, layers = size.pick((4, 224, 384, 6, 12), (2, 48, 32, 2, 2))
    network = eqx.filter_eval_shape(ViT, side, width, heads, layers * size.depth, jax.random.key(0))
    params, static = eqx.partition(network, lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def forward(params: Any, images: Array) -> Array:
        return jax.vmap(eqx.combine(params, static))(images)

    return Model(forward, params, (floats(batch, 3, side, side),), outputs_first)
