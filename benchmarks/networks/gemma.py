"""A decoder like Gemma 2 in Flax NNX: grouped heads, a soft cap, and a window in every other
layer. Its weights are bfloat16 and its activations float32."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from benchmarks.networks.model import Model, Size, integers
from examples.llama import rotate

SOFT_CAP = 50.0
MASKED = -2.3819763e38


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, param_dtype=jnp.bfloat16, rngs=rngs)


class RMSNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.bias = nnx.Param(jnp.zeros(width, jnp.bfloat16))

    def __call__(self, x: Array) -> Array:
        variance = jnp.mean(jnp.square(x), axis=-1, keepdims=True)
        return x * jnp.reciprocal(jnp.sqrt(variance + 1e-6)) * (1 + self.bias[...].astype(x.dtype))


class Attention(nnx.Module):
    def __init__(self, width: int, head_dim: int, window: int | None, rngs: nnx.Rngs) -> None:
        self.head_dim, self.window = head_dim, window
        self.q = linear(width, width, rngs)
        self.kv = linear(width, width, rngs)  # Half as many heads of each.
        self.out = linear(width, width, rngs)

    def __call__(self, x: Array) -> Array:
        batch, tokens, _ = x.shape
        positions = jnp.arange(tokens)
        q = self.q(x).reshape(batch, tokens, -1, self.head_dim)
        k, v = jnp.split(self.kv(x).reshape(q.shape), 2, axis=2)
        q, k = rotate(q, positions, 1e4) * self.head_dim**-0.5, rotate(k, positions, 1e4)
        q = q.reshape(batch, tokens, k.shape[2], -1, self.head_dim)
        logits = jnp.einsum("BTKGH,BSKH->BTKGS", q, k).reshape(batch, tokens, -1, tokens)
        logits = jnp.tanh(logits / SOFT_CAP) * SOFT_CAP
        mask = jnp.tril(jnp.ones((tokens, tokens), bool))
        if self.window:
            mask &= jnp.triu(jnp.ones_like(mask), 1 - self.window)
        probabilities = jax.nn.softmax(jnp.where(mask[:, None], logits, MASKED), axis=-1)
        mixed = jnp.einsum("BTKGS,BSKH->BTKGH", probabilities.reshape(*q.shape[:-1], tokens), v)
        return self.out(mixed.reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, width: int, head_dim: int, window: int | None, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([RMSNorm(width) for _ in range(4)])
        self.attention = Attention(width, head_dim, window, rngs)
        self.gate, self.up = linear(width, 4 * width, rngs), linear(width, 4 * width, rngs)
        self.down = linear(4 * width, width, rngs)

    def __call__(self, x: Array) -> Array:
        x += self.norms[1](self.attention(self.norms[0](x)))
        h = self.norms[2](x)
        return x + self.norms[3](self.down(nnx.gelu(self.gate(h)) * self.up(h)))


class Gemma(nnx.Module):
    def __init__(
        self, vocabulary: int, width: int, head_dim: int, window: int, layers: int, rngs: nnx.Rngs
    ) -> None:
        self.embed = nnx.Embed(
            vocabulary, width, dtype=jnp.float32, param_dtype=jnp.bfloat16, rngs=rngs
        )
        self.blocks = nnx.List(
            [Block(width, head_dim, None if i % 2 else window, rngs) for i in range(layers)]
        )
        self.norm = RMSNorm(width)

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens) * self.embed.features**0.5
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x[:, -1]))


def prefill(size: Size) -> Model:
    """4 layers like Gemma 2's, 1,024 tokens, bfloat16 weights (NNX)"""
    vocabulary, width, head_dim, window = size.pick((32000, 512, 64, 256), (99, 64, 16, 5))
    layers = size.pick(4, 2) * size.depth
    graph, state = nnx.split(
        nnx.eval_shape(lambda: Gemma(vocabulary, width, head_dim, window, layers, nnx.Rngs(0)))
    )

    def forward(state: Any, tokens: Array) -> Array:
        return nnx.merge(graph, state)(tokens)

    return Model(forward, state, (integers(vocabulary, 1, size.pick(1024, 12)),))
