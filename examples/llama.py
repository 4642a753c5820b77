"""A Llama decoder with a key-value cache, in plain JAX. Its layers are stacked, under `scan`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Weights = dict[str, Any]
Cache = tuple[Array, Array]  # Keys and values, each [layers, batch, capacity, heads, head_dim].


class Config(NamedTuple):
    """The fields of Hugging Face's config.json. The defaults are SmolLM2-135M's."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100000.0
    tie_word_embeddings: bool = True

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


# What `step` assumes of the fields that `Config` lacks.
FIXED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_parameters": None,
    "rope_interleaved": False,
}


def from_config(fields: Mapping[str, Any]) -> Config:
    for name, value in FIXED.items():
        if fields.get(name, value) != value:
            raise ValueError(f"{name} must be {value!r}, got {fields[name]!r}")
    return Config(*(fields[name] for name in Config._fields))


def shapes(config: Config) -> Weights:
    """The shape of each weight. Those of the layers have an axis of layers in front."""
    width, hidden = config.hidden_size, config.intermediate_size
    shared = config.num_key_value_heads * config.head_dim
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    tables = ["embed_tokens"] if config.tie_word_embeddings else ["embed_tokens", "lm_head"]
    return {
        **dict.fromkeys(tables, (config.vocab_size, width)),
        "layers": {name: (config.num_hidden_layers, *shape) for name, shape in layer.items()},
        "norm": (width,),
    }


def from_checkpoint(config: Config, tensors: Mapping[str, np.ndarray]) -> Weights:
    """The weights keep the checkpoint's dtype, while activations are float32."""
    named = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in tensors.items()}
    expected, layers = shapes(config), range(config.num_hidden_layers)
    weights: Weights = {name: named[name] for name in expected if name != "layers"}
    weights["layers"] = {
        name: np.stack([named[f"layers.{index}.{name}"] for index in layers])
        for name in expected["layers"]
    }
    if jax.tree.map(np.shape, weights) != expected:
        raise ValueError("the weights do not have the shapes that config.json gives")
    return jax.tree.map(jnp.asarray, weights)


def empty_cache(config: Config, batch: int, capacity: int) -> Cache:
    shape = (config.num_hidden_layers, batch, capacity, config.num_key_value_heads, config.head_dim)
    return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)


def rms_norm(x: Array, scale: Array, epsilon: float) -> Array:
    return scale * (x * lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon))


def rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary embedding of `[batch, tokens, heads, head_dim]`."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention(q: Array, k: Array, v: Array, positions: Array) -> Array:
    repeats = q.shape[2] // k.shape[2]
    k, v = jnp.repeat(k, repeats, axis=2), jnp.repeat(v, repeats, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    seen = jnp.arange(k.shape[1]) <= positions[:, None]
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)), v)


def decode(
    config: Config, weights: Weights, cache: Cache, tokens: Array, position: Array | int
) -> tuple[Array, Cache]:
    """Appends `[batch, count]` tokens to the cache at `position`; gives the last layer's output."""
    positions = position + jnp.arange(tokens.shape[1])

    def layer(x: Array, inputs: tuple[Weights, Cache]) -> tuple[Array, Cache]:
        w, (keys, values) = inputs
        h = rms_norm(x, w["input_layernorm"], config.rms_norm_eps)
        q, k, v = (
            (h @ w[f"self_attn.{name}_proj"].T).reshape(*tokens.shape, -1, config.head_dim)
            for name in "qkv"
        )
        q, k = rotate(q, positions, config.rope_theta), rotate(k, positions, config.rope_theta)
        keys = lax.dynamic_update_slice_in_dim(keys, k, position, axis=1)
        values = lax.dynamic_update_slice_in_dim(values, v, position, axis=1)
        x += attention(q, keys, values, positions).reshape(x.shape) @ w["self_attn.o_proj"].T
        h = rms_norm(x, w["post_attention_layernorm"], config.rms_norm_eps)
        h = jax.nn.silu(h @ w["mlp.gate_proj"].T) * (h @ w["mlp.up_proj"].T)
        return x + h @ w["mlp.down_proj"].T, (keys, values)

    x = weights["embed_tokens"][tokens].astype(jnp.float32)
    return lax.scan(layer, x, (weights["layers"], cache))


def logits(config: Config, weights: Weights, x: Array) -> Array:
    x = rms_norm(x, weights["norm"], config.rms_norm_eps)
    return x @ weights["lm_head" if "lm_head" in weights else "embed_tokens"].T


def step(
    config: Config, weights: Weights, cache: Cache, tokens: Array, position: Array | int
) -> tuple[Array, Cache]:
    """As `decode`, but gives the next token's logits."""
    x, cache = decode(config, weights, cache, tokens, position)
    return logits(config, weights, x[:, -1]), cache


def surprise(config: Config, weights: Weights, tokens: Array) -> Array:
    """The negative log-likelihood of each of `[batch, count]` tokens but the first."""
    given, wanted = tokens[:, :-1], tokens[:, 1:, None]
    x, _ = decode(config, weights, empty_cache(config, *given.shape), given, 0)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits(config, weights, x)), wanted, -1)
