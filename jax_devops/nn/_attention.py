"""Attention on `[batch..., length, heads, features]`, which the kernels read as it lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_devops.core.arrays import with_rank
from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import BOOL, FLOATS, INTEGERS, compute_dtype
from jax_devops.nn._fallback import is_sharded, must_fall_back, names_algorithm
from jax_devops.ops.attention import attend, check_scale


def _lacking(*operands: Array) -> dict[str, bool]:
    return {
        f"dtype {operands[0].dtype}": not FLOATS.accepts(operands[0].dtype),
        "a sharded sequence or feature axis": any(is_sharded(x, (-3, -1)) for x in operands),
    }


def _attend(
    check: Checks,
    query: Array,
    key: Array,
    value: Array,
    optional: dict[str, Any],
    scale: Any,
    causal: bool,
) -> Array:
    query, key, value = check.arrays(FLOATS, query=query, key=key, value=value)
    check.min_rank("query", query, 3)
    check.rank("key", key, query.ndim)
    *batch, length, heads, depth = query.shape
    check.shape("key", key, (*batch, *key.shape[-3:-1], depth))
    check.shape("value", value, (*key.shape[:-1], *value.shape[-1:]))
    check.require(
        key.shape[-2] != 0 and heads % key.shape[-2] == 0,
        "the heads of key",
        f"divide the {heads} heads of query",
        key.shape[-2],
    )
    optional = {name: check.array(name, x) for name, x in optional.items() if x is not None}
    for name in optional.keys() & {"bias", "mask"}:
        check.broadcasts_to(name, optional[name], (*batch, heads, length, key.shape[-3]))
    if "bias" in optional and optional["bias"].dtype != query.dtype:
        optional["bias"] = optional["bias"].astype(compute_dtype(query.dtype))
    return attend(
        query,
        key,
        value,
        optional,
        scale=check_scale(check, scale, depth),
        causal=bool(causal),
        grouped=True,
        heads_inside=True,
        backend=check.backend(None),
    )


def _lengths(check: Checks, name: str, value: ArrayLike, batch: int) -> Array:
    lengths = check.array(name, jnp.asarray(value))
    check.dtype(name, lengths.dtype, INTEGERS)
    check.shape(name, lengths, (batch,))
    return lengths[:, None]


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` on our kernels: `[B, T, N, H]` with `[B, S, K, H]`.

    `return_residual`, `implementation="cudnn"` and a traced `scale` run the original.
    `local_window_size` becomes a `[T, S]` mask.

    >>> x = jnp.ones((2, 16, 4, 8))
    >>> jd.nn.dot_product_attention(x, x, x, is_causal=True).shape
    (2, 16, 4, 8)
    """
    check = Checks("dot_product_attention")
    q, k, v = check.array("query", query), check.array("key", key), check.array("value", value)
    lacking = {
        "return_residual": return_residual,
        f"implementation={implementation!r}": implementation not in (None, "xla"),
        "a scale that is traced or an array": isinstance(scale, jax.core.Tracer)
        or getattr(scale, "ndim", 0) > 0,
        **_lacking(q, k, v),
    }
    if must_fall_back(check.op, lacking):
        original: Callable[..., Any] = jax.nn.dot_product_attention
        return original(
            query,
            key,
            value,
            bias,
            mask,
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=query_seq_lengths,
            key_value_seq_lengths=key_value_seq_lengths,
            local_window_size=local_window_size,
            implementation=implementation,
            return_residual=return_residual,
        )

    for name, x in (("query", q), ("key", k), ("value", v)):
        check.rank(name, x, 2, 3, 4)
    added = range(4 - q.ndim)
    q, k, v = (with_rank(x, 4) for x in (q, k, v))
    optional = {"bias": bias, "mask": mask}
    if mask is not None:
        check.dtype("mask", check.array("mask", mask).dtype, BOOL)
    if local_window_size is not None:
        sizes = (
            local_window_size
            if isinstance(local_window_size, (tuple, list))
            else [local_window_size] * 2
        )
        check.require(len(sizes) == 2, "local_window_size", "be one int or a pair", sizes)
        left, right = (check.integer("local_window_size", size) for size in sizes)
        ahead = jnp.arange(k.shape[1]) - jnp.arange(q.shape[1])[:, None]
        window = (ahead >= -left) & (ahead <= right)
        optional["mask"] = window if mask is None else window & mask
    if key_value_seq_lengths is not None:
        optional["kv_length"] = _lengths(
            check, "key_value_seq_lengths", key_value_seq_lengths, q.shape[0]
        )
    out = _attend(check, q, k, v, optional, scale, is_causal)
    if query_seq_lengths is not None:
        real = jnp.arange(q.shape[1]) < _lengths(
            check, "query_seq_lengths", query_seq_lengths, q.shape[0]
        )
        out = jnp.where(real[..., None, None], out, 0)
    return lax.squeeze(out, added)


def _flax_original(
    operands: tuple[Array, ...],
    bias: Any,
    mask: Any,
    is_causal: bool,
    shared: dict[str, Any],
    linen_only: dict[str, Any],
) -> Array:
    from flax import linen, nnx

    query, key, value = operands
    if is_causal:
        earlier = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask = earlier if mask is None else jnp.logical_and(mask, earlier)
    grouped = query.shape[-2] != key.shape[-2]
    if isinstance(shared["module"], nnx.Module) or (grouped and not any(linen_only.values())):
        return nnx.dot_product_attention(query, key, value, bias, mask, **shared)
    return linen.dot_product_attention(query, key, value, bias, mask, **shared, **linen_only)


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
) -> Array:
    """The `attention_fn` for Flax's attention layers, in linen and in nnx.

    Operands are `[batch..., length, heads, features]`, and a nonzero `mask` attends. Active
    dropout, sowing the weights and custom einsums run Flax's own function.

    >>> x = jnp.ones((2, 16, 4, 8))
    >>> jd.nn.flax_attention(x, x, x, mask=jnp.tri(16)).shape
    (2, 16, 4, 8)
    """
    check = Checks("flax_attention")
    operands = (check.array("query", query), check.array("key", key), check.array("value", value))
    if promote_dtype is not None:
        q, k, v = promote_dtype(operands, dtype=dtype)
    else:
        common = jnp.result_type(*operands, float) if dtype is None else dtype
        q, k, v = (x.astype(common) for x in operands)
    einsums = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    lacking = {
        "dropout": dropout_rate > 0 and not deterministic,
        "sowing the attention weights": module is not None,
        f"precision={precision}": names_algorithm(precision),
        **einsums,
        **_lacking(q, k, v),
    }
    if must_fall_back(check.op, lacking):
        shared = {
            "broadcast_dropout": broadcast_dropout,
            "dropout_rng": dropout_rng,
            "dropout_rate": dropout_rate,
            "deterministic": deterministic,
            "dtype": q.dtype,
            "precision": precision,
            "module": module,
        }
        return _flax_original(
            (q, k, v),
            bias,
            mask,
            is_causal,
            shared,
            {"force_fp32_for_softmax": force_fp32_for_softmax, **einsums},
        )

    optional = {
        "bias": bias,
        "mask": None if mask is None else check.array("mask", mask).astype(bool),
    }
    out = _attend(check, q, k, v, optional, None, is_causal)
    # Our softmax is always in float32 or wider, but with this flag linen's result is too.
    return out.astype(compute_dtype(out.dtype)) if force_fp32_for_softmax else out
