"""GPT-2 for one sequence with a key-value cache, on jax_devops or on plain JAX."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_devops as jd

HEAD_DIM = 64
EPSILON = 1e-5
Weights = dict[str, Array]
Cache = list[tuple[Array, Array]]  # Per layer, keys and values [heads, capacity, HEAD_DIM].


class Ops(NamedTuple):
    linear: Callable[..., Array]  # (x, w, bias=None, *, trans_b=False, activation=None)
    attention: Callable[[Array, Array, Array, Array], Array]  # (q, keys, values, position of q[0])


def _our_attention(q: Array, k: Array, v: Array, position: Array) -> Array:
    return jd.attention(q, k, v, causal=True, q_offset=position, kv_length=position + q.shape[1])


def _plain_linear(
    x: Array,
    w: Array,
    bias: Any = 0,
    *,
    trans_b: bool = False,
    activation: Literal["gelu"] | None = None,
) -> Array:
    y = jnp.tensordot(x, w, (-1, int(trans_b)), precision="highest") + bias
    return jax.nn.gelu(y) if activation else y


def _plain_attention(q: Array, k: Array, v: Array, position: Array) -> Array:
    seen = jnp.arange(k.shape[1]) <= position + jnp.arange(q.shape[1])[:, None]
    scores = jnp.einsum("hqd,hkd->hqk", q, k, precision="highest") / HEAD_DIM**0.5
    return jnp.matmul(jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)), v, precision="highest")


OURS = Ops(jd.gemm, _our_attention)
PLAIN = Ops(_plain_linear, _plain_attention)


def from_checkpoint(tensors: Mapping[str, np.ndarray]) -> Weights:
    # attn.bias is a stored causal mask, not a weight.
    return {
        name.removeprefix("transformer."): jnp.asarray(tensor)
        for name, tensor in tensors.items()
        if not name.endswith(".attn.bias")
    }


def random_checkpoint(
    layers: int = 6, width: int = 768, vocabulary: int = 50257, seed: int = 0
) -> dict[str, np.ndarray]:
    """Untrained tensors; by default with the shapes of distilgpt2."""
    rng = np.random.default_rng(seed)
    shapes: dict[str, tuple[int, ...]] = {
        "wte": (vocabulary, width),
        "wpe": (1024, width),
        "ln_f": (width,),
    }
    for layer in range(layers):
        for name, shape in {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, 4 * width),
            "mlp.c_proj": (4 * width, width),
        }.items():
            shapes[f"h.{layer}.{name}"] = shape
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = (len(shape) == 1) + 0.02 * rng.standard_normal(
            shape, np.float32
        )
        if name not in ("wte", "wpe"):
            tensors[f"{name}.bias"] = 0.02 * rng.standard_normal(shape[-1], np.float32)
    return tensors


def empty_cache(weights: Weights, capacity: int) -> Cache:
    layers = sum(name.endswith("ln_1.weight") for name in weights)
    shape = (weights["wte.weight"].shape[1] // HEAD_DIM, capacity, HEAD_DIM)
    return [(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)) for _ in range(layers)]


def step(
    ops: Ops, weights: Weights, cache: Cache, tokens: Array, position: Array
) -> tuple[Array, Cache]:
    """Appends `tokens` to the cache at `position`; returns the logits of the token after them."""

    def pair(name: str) -> tuple[Array, Array]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        scale, bias = pair(name)
        centred = x - x.mean(-1, keepdims=True)
        return (
            centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + EPSILON) * scale
            + bias
        )

    count = len(tokens)
    x = weights["wte.weight"][tokens] + lax.dynamic_slice_in_dim(
        weights["wpe.weight"], position, count
    )
    updated = []
    for layer, (keys, values) in enumerate(cache):
        block = f"h.{layer}"
        qkv = ops.linear(norm(f"{block}.ln_1", x), *pair(f"{block}.attn.c_attn"))
        q, k, v = qkv.reshape(count, 3, -1, HEAD_DIM).transpose(1, 2, 0, 3)
        keys = lax.dynamic_update_slice_in_dim(keys, k, position, 1)
        values = lax.dynamic_update_slice_in_dim(values, v, position, 1)
        updated.append((keys, values))
        mixed = ops.attention(q, keys, values, position).swapaxes(0, 1).reshape(count, -1)
        x += ops.linear(mixed, *pair(f"{block}.attn.c_proj"))
        hidden = ops.linear(norm(f"{block}.ln_2", x), *pair(f"{block}.mlp.c_fc"), activation="gelu")
        x += ops.linear(hidden, *pair(f"{block}.mlp.c_proj"))
    return ops.linear(norm("ln_f", x[-1]), weights["wte.weight"], trans_b=True), updated


def greedy(ops: Ops, weights: Weights, prompt: Array, count: int) -> Array:
    """The `count` likeliest tokens after `prompt`, one at a time."""
    logits, cache = step(
        ops, weights, empty_cache(weights, len(prompt) + count), prompt, jnp.int32(0)
    )

    def decode(state: tuple[Array, Cache], position: Array) -> tuple[tuple[Array, Cache], Array]:
        token, cache = state
        logits, cache = step(ops, weights, cache, token[None], position)
        return (logits.argmax(), cache), token

    positions = len(prompt) + jnp.arange(count - 1, dtype=jnp.int32)
    (last, _), tokens = lax.scan(decode, (logits.argmax(), cache), positions)
    return jnp.append(tokens, last)
