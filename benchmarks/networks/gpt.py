"""Training a GPT that is written with jax.nn, with a checkpoint around each block."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.networks.model import Model, Size, floats, integers, optimizer_state

HEAD_DIM = 64


def layer_norm(p: Any, x: Array) -> Array:
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return p["scale"] * (x - mean) / jnp.sqrt(variance + 1e-5) + p["bias"]


def linear(p: Any, x: Array) -> Array:
    return x @ p["kernel"] + p["bias"]


def block(p: Any, x: Array) -> Array:
    qkv = linear(p["qkv"], layer_norm(p["norm1"], x)).reshape(*x.shape[:2], -1, HEAD_DIM)
    q, k, v = jnp.split(qkv, 3, axis=2)
    x += linear(p["out"], jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
    return x + linear(p["down"], jax.nn.gelu(linear(p["up"], layer_norm(p["norm2"], x))))


def loss(params: Any, tokens: Array) -> Array:
    x = params["token_embedding"][tokens[:, :-1]] + params["position_embedding"]
    for p in params["blocks"]:
        x = jax.checkpoint(block)(p, x)
    logits = layer_norm(params["norm"], x) @ params["token_embedding"].T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()


def train(size: Size) -> Model:
    """GPT of 4 layers, a step of AdamW on 4 texts of 256 tokens (jax.nn, checkpoint)"""
    vocabulary, width, layers, batch, length = size.pick((4096, 256, 4, 4, 256), (99, 128, 1, 2, 8))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def step(params: Any, state: Any, tokens: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    norm = {"scale": floats(width), "bias": floats(width)}
    layer = {"norm1": norm, "norm2": norm} | {
        name: {"kernel": floats(a * width, b * width), "bias": floats(b * width)}
        for name, a, b in (("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1))
    }
    params = {
        "token_embedding": floats(vocabulary, width),
        "position_embedding": floats(length, width),
        "blocks": [layer] * (layers * size.depth),
        "norm": norm,
    }
    args = optimizer_state(optimizer, params), integers(vocabulary, batch, length + 1)
    return Model(step, params, args, training=True)
