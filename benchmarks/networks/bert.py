"""A BERT sentence encoder in Flax linen, with its padding mask as an added bias."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.networks.model import Model, Size, integers


class Layer(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> Array:
        width = x.shape[-1]
        q, k, v = (
            nn.Dense(width, name=name)(x).reshape(*x.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        bias = jnp.where(mask[:, None, None, :] > 0, 0.0, jnp.finfo(x.dtype).min)
        weights = nn.dot_product_attention_weights(q, k, bias=bias, deterministic=True)
        mixed = jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(x.shape)
        x = nn.LayerNorm(epsilon=1e-12)(nn.Dense(width)(mixed) + x)
        hidden = nn.gelu(nn.Dense(4 * width)(x), approximate=False)
        return nn.LayerNorm(epsilon=1e-12)(nn.Dense(width)(hidden) + x)


class Bert(nn.Module):
    vocabulary: int
    width: int
    heads: int
    layers: int

    @nn.compact
    def __call__(self, tokens: Array, mask: Array) -> Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.Embed(512, self.width)(jnp.arange(tokens.shape[1]))
        x = nn.LayerNorm(epsilon=1e-12)(x)
        for _ in range(self.layers):
            x = Layer(self.heads)(x, mask)
        pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def embed(size: Size) -> Model:
    """MiniLM-L6, 8 padded texts of 128 tokens (linen)"""
    vocabulary, width, heads, layers = size.pick((30522, 384, 12, 6), (99, 32, 2, 2))
    batch, length = size.pick((8, 128), (2, 12))
    network = Bert(vocabulary, width, heads, layers * size.depth)
    mask = np.arange(length) < np.linspace(length // 3, length, batch)[:, None]
    args = integers(vocabulary, batch, length), mask.astype(np.int32)
    return Model(network.apply, jax.eval_shape(network.init, jax.random.key(0), *args), args)
