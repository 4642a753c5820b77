"""Attention on `[batch..., length, heads, features]`, which the kernels read as it lies."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_devops.core.arrays import standard_promotion, with_rank
from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import BOOL, FLOATS, INTEGERS, compute_dtype
from jax_devops.nn._fallback import is_sharded, must_fall_back, names_algorithm, surely
from jax_devops.ops.attention import attend, check_scale, check_window

# Looked up now, since the drop-in may be assigned over it.
_original: Callable[..., Any] = jax.nn.dot_product_attention
_WindowSize = int | tuple[int | Array, int | Array]


def _arrays(
    check: Checks, query: Any, key: Any, value: Any, bias: Any, mask: Any
) -> tuple[tuple[Array, ...], dict[str, Array]]:
    """The three operands, and those of `bias` and `mask` that are given."""

    def array(name: str, x: Any) -> Array:
        # Unlike our ops, jax.nn takes nested lists.
        return check.array(name, jnp.asarray(x) if isinstance(x, (list, tuple)) else x)

    optional = {"bias": bias, "mask": mask}
    return (array("query", query), array("key", key), array("value", value)), {
        name: array(name, x) for name, x in optional.items() if x is not None
    }


def _lacking(q: Array, k: Array, v: Array, *on_scores: Array) -> dict[str, bool]:
    return {
        f"dtype {q.dtype}": not FLOATS.accepts(q.dtype),
        "a sharded sequence or feature axis": any(is_sharded(x, (-3, -1)) for x in (q, k, v))
        or any(is_sharded(x, (-2, -1)) for x in on_scores),
    }


def _is_static_number(scale: Any) -> bool:
    if isinstance(scale, jax.core.Tracer) or jax.export.is_symbolic_dim(scale):
        return False
    return getattr(scale, "ndim", 0) == 0 and math.isfinite(scale)


def _attend(
    check: Checks,
    query: Array,
    key: Array,
    value: Array,
    optional: dict[str, Array],
    scale: Any,
    causal: bool,
    window: tuple[int, int] | None = None,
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
        window=window,
        softcap=None,
        grouped=True,
        layout="BSHD",
        backend=check.backend(None),
    )


def _lengths(check: Checks, name: str, value: ArrayLike, batch: int) -> Array:
    lengths = check.array(name, jnp.asarray(value))
    check.dtype(name, lengths.dtype, INTEGERS)
    check.shape(name, lengths, (batch,))
    return lengths[:, None]


def _sides(check: Checks, size: Any) -> list[Any]:
    is_pair = isinstance(size, (tuple, list)) or getattr(size, "ndim", 0) > 0
    sizes: Any = size if is_pair else (size, size)
    check.require(len(sizes) == 2, "local_window_size", "be one int or a pair", sizes)
    # Indexing an array would trace it under jit.
    is_known = isinstance(sizes, jax.Array) and not isinstance(sizes, jax.core.Tracer)
    return sizes.tolist() if is_known else list(sizes)


def _is_static_count(side: Any) -> bool:
    try:
        return not isinstance(side, bool) and operator.index(side) >= 0
    except TypeError:
        return False


@standard_promotion()
def _within_window(
    check: Checks, sides: list[Any], queries: int, keys: int, mask: Array | None
) -> Array:
    left, right = (check.array("local_window_size", side) for side in sides)
    ahead = jnp.arange(keys) - jnp.arange(queries)[:, None]
    window = (-ahead <= left) & (ahead <= right)
    return window if mask is None else window & mask


@standard_promotion()
def _hide_queries(
    check: Checks, real: Array, q: Array, k: Array, optional: dict[str, Array]
) -> tuple[Array, dict[str, Array]]:
    """Keeps the queries that are not `real`, which is [B, T, 1, 1], from every gradient."""
    rows = real.swapaxes(1, 2)
    if (mask := optional.get("mask")) is None:
        return q, optional | {"mask": rows}
    check.broadcasts_to("mask", mask, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    if "bias" not in optional and with_rank(mask, 4).shape[-2] == 1:
        # Joined with a mask of the keys, they would take T x S.
        return jnp.where(real, q, 0), optional
    return q, optional | {"mask": mask & rows}


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    scale: ArrayLike | None = ...,
    is_causal: bool = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    local_window_size: _WindowSize | None = ...,
    implementation: Literal["xla", "cudnn"] | None = ...,
    return_residual: Literal[False] = ...,
) -> Array: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    scale: ArrayLike | None = ...,
    is_causal: bool = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    local_window_size: _WindowSize | None = ...,
    implementation: Literal["xla", "cudnn"] | None = ...,
    return_residual: Literal[True],
) -> tuple[Array, Array]: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    scale: ArrayLike | None = ...,
    is_causal: bool = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    local_window_size: _WindowSize | None = ...,
    implementation: Literal["xla", "cudnn"] | None = ...,
    return_residual: bool,
) -> Array | tuple[Array, Array]: ...


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: _WindowSize | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Array | tuple[Array, Array]:
    """`jax.nn.dot_product_attention` on our kernels: `[B, T, N, H]` with `[B, S, K, H]`.

    `return_residual`, `implementation="cudnn"` and a traced `scale` run the original.
    `local_window_size` is attention's `window`, but a `[T, S]` mask if it is traced or negative.

    >>> x = jnp.ones((2, 16, 4, 8))
    >>> jd.nn.dot_product_attention(x, x, x, is_causal=True).shape
    (2, 16, 4, 8)
    """
    check = Checks("dot_product_attention")
    (q, k, v), optional = _arrays(check, query, key, value, bias, mask)
    lacking = {
        "return_residual": return_residual,
        f"implementation={implementation!r}": implementation not in (None, "xla"),
        "a scale that is traced, an array or not finite": scale is not None
        and not _is_static_number(scale),
        **_lacking(q, k, v, *optional.values()),
    }
    if must_fall_back(check.op, lacking):
        return _original(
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
    if mask is not None:
        check.dtype("mask", optional["mask"].dtype, BOOL)
    window = None
    if local_window_size is not None:
        sides = _sides(check, local_window_size)
        if all(map(_is_static_count, sides)):
            window = check_window(check, "local_window_size", sides)
        else:
            optional["mask"] = _within_window(
                check, sides, q.shape[1], k.shape[1], optional.get("mask")
            )
    if key_value_seq_lengths is not None:
        optional["kv_length"] = _lengths(
            check, "key_value_seq_lengths", key_value_seq_lengths, q.shape[0]
        )
    if query_seq_lengths is None:
        return lax.squeeze(_attend(check, q, k, v, optional, scale, is_causal, window), added)
    lengths = _lengths(check, "query_seq_lengths", query_seq_lengths, q.shape[0])
    with standard_promotion():
        real = (jnp.arange(q.shape[1]) < lengths)[..., None, None]
    q, optional = _hide_queries(check, real, q, k, optional)
    out = _attend(check, q, k, v, optional, scale, is_causal, window)
    return lax.squeeze(jnp.where(real, out, 0), added)


def _flax_original(
    operands: tuple[Array, ...],
    bias: Any,
    mask: Any,
    is_causal: bool,
    shared: dict[str, Any],
    linen_only: dict[str, Any],
) -> Array:
    from flax import linen, nnx

    # The drop-in may have been assigned over Flax's functions, but not over its layers' defaults.
    of_linen, of_nnx = (
        inspect.signature(layer).parameters["attention_fn"].default
        for layer in (linen.MultiHeadDotProductAttention.__init__, nnx.MultiHeadAttention.__init__)
    )
    query, key, value = operands
    if is_causal:
        earlier = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        with standard_promotion():
            mask = earlier if mask is None else jnp.logical_and(mask, earlier)
    grouped = query.shape[-2] != key.shape[-2]
    if isinstance(shared["module"], nnx.Module) or (grouped and not any(linen_only.values())):
        return of_nnx(query, key, value, bias, mask, **shared)
    return of_linen(query, key, value, bias, mask, **shared, **linen_only)


def _adds_examples(x: Array, query: Array) -> bool:
    """Whether `x`, laid out as the scores, would broadcast the batch axes of `query`."""
    pairs = zip(reversed(x.shape[:-3]), reversed(query.shape[:-3]), strict=False)
    return x.ndim > query.ndim or any(own == 1 and size != 1 for size, own in pairs)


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
    operands, optional = _arrays(check, query, key, value, bias, mask)
    if promote_dtype is not None:
        q, k, v = promote_dtype(operands, dtype=dtype)
    else:
        with standard_promotion():
            common = jnp.result_type(*operands, float) if dtype is None else dtype
        q, k, v = (x.astype(common) for x in operands)
    einsums = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    lacking = {
        "dropout": not (surely(lambda: deterministic) or surely(lambda: dropout_rate <= 0)),
        "sowing the attention weights": module is not None,
        f"precision={precision}": names_algorithm(precision),
        "a symbolic head size": any(map(jax.export.is_symbolic_dim, q.shape[-1:])),
        "a bias or mask with more examples than the query": any(
            _adds_examples(x, q) for x in optional.values()
        ),
        **einsums,
        **_lacking(q, k, v, *optional.values()),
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

    if mask is not None:
        optional["mask"] = optional["mask"].astype(bool)
    out = _attend(check, q, k, v, optional, None, is_causal)
    # Our softmax is always in float32 or wider, but with this flag linen's result is too.
    return out.astype(compute_dtype(out.dtype)) if force_fp32_for_softmax else out
