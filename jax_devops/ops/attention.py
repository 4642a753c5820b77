"""attention: its checks, and grouped heads as a batch axis that keys and values broadcast on."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core.arrays import staged, with_rank
from jax_devops.core.checks import Checks, Real, Shape
from jax_devops.core.dtypes import BOOL, FLOATS, INTEGERS, compute_dtype, widen
from jax_devops.core.operands import BATCH, indices, normal
from jax_devops.core.registry import OpInfo
from jax_devops.core.samples import Sample, describe, in_bfloat16
from jax_devops.core.sharding import shard_count
from jax_devops.ops.attention_ops import attention_op
from jax_devops.ops.attention_plain import OPTIONAL, Form

_INT32 = np.iinfo(np.int32)


def _split_heads(x: Array, axis: int, heads: int, key_heads: int) -> Array:
    """Turns the head axis into [key head, query head within its group]."""
    if x.shape[axis] != heads:
        return lax.expand_dims(x, [axis])
    axis += x.ndim
    return x.reshape(*x.shape[:axis], key_heads, heads // key_heads, *x.shape[axis + 1 :])


def _with_copied_heads(run: Callable[..., Array], axis: int, copies: int, *operands: Any) -> Array:
    """`run(q, k, v, optional)`, with a copy of each key head for each device that uses it."""

    def copy(x: Array) -> Array:
        if x.shape[axis] == 1:
            return x
        position = x.ndim + axis
        shape = (*x.shape[: position + 1], copies, *x.shape[position + 1 :])
        return lax.collapse(
            jnp.broadcast_to(jnp.expand_dims(x, axis), shape), position, position + 2
        )

    def copied(q: Array, k: Array, v: Array, optional: dict[str, Array]) -> Array:
        return run(q, copy(k), copy(v), optional)

    dtype = operands[0].dtype
    if dtype == compute_dtype(dtype):
        return copied(*operands)

    # The gradients of the copies are added up, so they must not be rounded to 16 bits.
    def wide(*operands: Any) -> Array:
        return copied(*jax.tree.map(widen, operands)).astype(dtype)

    narrow = jax.custom_jvp(copied)
    narrow.defjvp(functools.partial(jax.jvp, wide))
    return narrow(*operands)


def _to_int32(x: Array) -> Array:
    limits = np.iinfo(x.dtype)
    if limits.max > _INT32.max:
        x = jnp.clip(x, x.dtype.type(max(limits.min, _INT32.min)), x.dtype.type(_INT32.max))
    return x.astype(jnp.int32)


@staged
def attend(
    q: Array,
    k: Array,
    v: Array,
    optional: dict[str, Array],
    *,
    scale: float,
    causal: bool,
    grouped: bool,
    heads_inside: bool,
    backend: Choice,
) -> Array:
    """Takes checked operands: `[..., H, S, D]`, or with `heads_inside` `[..., S, H, D]`."""
    rank = max(q.ndim, k.ndim, v.ndim)
    head_axis = -2 if heads_inside else -3
    inputs = [(with_rank(x, rank), head_axis) for x in (q, k, v)]
    present = tuple(name for name in OPTIONAL if name in optional)
    for name in present:
        if name in ("bias", "mask"):
            inputs.append((with_rank(optional[name], rank), -3))
        else:
            inputs.append((with_rank(_to_int32(optional[name]), rank - 2), -1))
    heads, key_heads = (
        (q.shape[head_axis], max(k.shape[head_axis], v.shape[head_axis])) if grouped else (1, 1)
    )
    split = key_heads not in (1, heads)
    shards = math.lcm(*(shard_count(x, axis) for x, axis in inputs)) if split else 1
    if key_heads % shards != 0:
        again = functools.partial(
            attend,
            scale=scale,
            causal=causal,
            grouped=grouped,
            heads_inside=heads_inside,
            backend=backend,
        )
        copies = shards // math.gcd(key_heads, shards)
        return _with_copied_heads(again, head_axis, copies, q, k, v, optional)
    operands = [_split_heads(x, axis, heads, key_heads) if split else x for x, axis in inputs]
    form = Form(scale, causal, -3 - split if heads_inside else -2, present)
    out = attention_op(*operands, form=form, backend=backend)
    return lax.collapse(out, out.ndim + head_axis - 1, out.ndim + head_axis + 1) if split else out


def check_positions(check: Checks, name: str, value: Any, batch: Shape) -> Array:
    """q_offset or kv_length. Values beyond int32 saturate, which changes no result."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = np.int32(min(max(value, _INT32.min), _INT32.max))
    elif isinstance(value, (np.ndarray, np.integer)) and value.dtype.kind in "iu":
        value = np.clip(np.asarray(value, np.float64), _INT32.min, _INT32.max).astype(np.int32)
    x = check.array(name, value)
    check.dtype(name, x.dtype, INTEGERS)
    check.broadcasts_to(name, x, batch)
    return x


def _warn_if_ambiguous(name: str, x: Array, batch: Shape) -> None:
    """Broadcasting aligns `x` with the last leading axes, but it would fit the first ones too."""
    missing = len(batch) - x.ndim
    fits_first = all(size in (1, full) for size, full in zip(x.shape, batch, strict=False))
    if missing and x.size != 1 and fits_first:
        nones = ", ".join(["None"] * missing)
        warnings.warn(
            f"attention: {name} of shape {x.shape} applies to the last of the leading axes "
            f"{batch}, usually the heads, but also fits the first. Write {name}[..., {nones}] for "
            f"one value per example, or {name}[{nones}] for one per head.",
            stacklevel=3,
        )


def check_scale(check: Checks, scale: Any, head_dim: int) -> Real:
    if scale is None:
        known = not jax.export.is_symbolic_dim(head_dim)
        check.require(known, "scale", f"be given for the symbolic head size {head_dim}", None)
        return Real(1 / math.sqrt(max(head_dim, 1)))
    scale = check.real("scale", scale)
    check.require(math.isfinite(scale), "scale", "be finite", scale)
    return scale


def _batch_shape(check: Checks, q: Array, k: Array, v: Array, grouped: bool) -> Shape:
    what = "the leading axes of q, k and v"
    if not grouped:
        shapes = [x.shape[:-2] for x in (q, k, v)]
        unequal_heads = len({shape[-1] for shape in shapes if shape} - {1}) > 1
        hint = "; for fewer key heads than query heads, pass grouped=True" * unequal_heads
        return check.broadcast(what, *shapes, hint=hint)
    heads = q.shape[-3]
    (key_heads,) = check.broadcast("the heads of k and v", k.shape[-3:-2], v.shape[-3:-2])
    divides = key_heads == heads or (key_heads != 0 and heads % key_heads == 0)
    check.require(
        divides, "the heads of k and v", f"divide the {heads} heads of q when grouped", key_heads
    )
    return (*check.broadcast(what, q.shape[:-3], k.shape[:-3], v.shape[:-3]), heads)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    causal: bool = False,
    grouped: bool = False,
    q_offset: ArrayLike = 0,
    kv_length: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + bias) @ v`, with no `Sq x Sk` array in memory.

    `q`, `k` and `v` are floats `[..., Sq, D]`, `[..., Sk, D]` and `[..., Sk, Dv]`, whose leading
    axes broadcast; the result is `[..., Sq, Dv]`. `scale` defaults to `1 / sqrt(D)`. `bias`, which
    may be float32, and the bool `mask` broadcast to `[..., Sq, Sk]`; True attends. A row that may
    see no key gives 0.

    `causal` lets query `i` see keys `j <= i + q_offset`. Keys from `kv_length` on are never read.
    Those two are integers, may be traced, and broadcast to the leading axes: they serve a key-value
    cache. Beside `[B, H, S, D]`, one value per example has shape `[B, 1]`. A shape that could also
    be meant for other axes, as `[B]` when `B == H`, gets a warning.

    `grouped=True` lets axis -3 of `k` and `v` divide that of `q`: query head `h` uses head
    `h // (Hq / Hk)`.

    >>> q = jnp.zeros((2, 8))
    >>> jd.attention(q, q, jnp.array([[2.0], [4.0]]), causal=True).tolist()
    [[2.0], [3.0]]
    """
    check = Checks("attention")
    q, k, v = check.arrays(ATTENTION.dtypes, q=q, k=k, v=v)
    causal, grouped = check.flag("causal", causal), check.flag("grouped", grouped)
    for name, x in (("q", q), ("k", k), ("v", v)):
        check.min_rank(name, x, 3 if grouped else 2)
    check.require(
        k.shape[-1] == q.shape[-1],
        "k",
        f"have the head size D = {q.shape[-1]} of q",
        f"shape {k.shape}",
    )
    check.require(
        v.shape[-2] == k.shape[-2],
        "v",
        f"have the Sk = {k.shape[-2]} rows of k",
        f"shape {v.shape}",
    )
    batch = _batch_shape(check, q, k, v, grouped)
    optional = {}
    if bias is not None:
        optional["bias"] = check.to_be_widened("bias", bias, "q", q.dtype, or_float32=True)
    if mask is not None:
        optional["mask"] = check.array("mask", mask)
        check.dtype("mask", optional["mask"].dtype, BOOL)
    for name, x in optional.items():
        check.broadcasts_to(name, x, (*batch, q.shape[-2], k.shape[-2]))
    if type(q_offset) is not int or q_offset != 0:
        offset = check_positions(check, "q_offset", q_offset, batch)
        if causal:
            optional["q_offset"] = offset
    if kv_length is not None:
        optional["kv_length"] = check_positions(check, "kv_length", kv_length, batch)
    for name in ("q_offset", "kv_length"):
        if name in optional:
            _warn_if_ambiguous(name, optional[name], batch)
    return attend(
        q,
        k,
        v,
        optional,
        scale=check_scale(check, scale, q.shape[-1]),
        causal=causal,
        grouped=grouped,
        heads_inside=False,
        backend=check.backend(backend),
    )


def _are_known(*numbers: Any) -> bool:
    return all(isinstance(number, (int, np.integer)) for number in numbers)


def _flops(
    result: Any, q: Any, k: Any, causal: bool, q_offset: Any, kv_length: Any, **_: Any
) -> int:
    """Only the keys that a query sees count. Masks, and positions in arrays, hide none."""
    *batch, queries, value_dim = result.shape
    keys = k.shape[-2]
    if _are_known(keys, kv_length):
        keys = min(keys, max(int(kv_length), 0))
    seen = queries * keys
    if causal and _are_known(queries, keys, q_offset):
        seen = sum(min(max(row + int(q_offset) + 1, 0), keys) for row in range(queries))
    return 2 * math.prod(batch) * seen * (q.shape[-1] + value_dim)


def attention_sample(
    heads: int, queries: int, keys: int, dim: int, batch: int = 1, kv_heads: int = 0, **params: Any
) -> Sample:
    count = describe([batch, heads] if batch > 1 else [heads]) + (
        f"/{kv_heads}" if kv_heads else ""
    )
    label = f"{count} heads, {queries}x{keys}, D {describe([dim], params)}"
    q, rows = normal(batch, heads, queries, dim), normal(batch, kv_heads or heads, keys, dim)
    params = {**params, "grouped": True} if kv_heads else params
    return Sample("attention", q=q, k=rows, v=rows, **params).using(label=label)


ATTENTION = OpInfo(
    function=attention,
    operands=["q", "k", "v", *OPTIONAL],
    dtypes=FLOATS,
    flops=_flops,
    product=True,
    gradient_targets=["attention_grad"],
    batched=Sample(
        "attention",
        q=normal(BATCH, 4, 3, 16),
        k=normal(BATCH, 2, 6, 16),
        v=normal(BATCH, 2, 6, 16),
        bias=normal(3, 6),
        mask=np.arange(6) != 1,
        causal=True,
        grouped=True,
        q_offset=2,
        kv_length=5,
    ),
    small=[
        attention_sample(2, 37, 37, 32, causal=True),
        attention_sample(4, 3, 70, 24, kv_heads=2).plus(
            bias=normal(4, 1, 70),
            mask=normal(3, 70).of("bool"),
            kv_length=indices(4, low=0, high=69),
        ),
    ],
    large=[
        attention_sample(8, 520, 520, 64, causal=True),
        attention_sample(2, 300, 400, 128),
        attention_sample(8, 1, 2100, 128, kv_heads=2),
    ],
    timed_on_cpu=[
        attention_sample(12, 512, 512, 64),
        attention_sample(12, 2048, 2048, 64, causal=True),
        attention_sample(32, 1, 2048, 128),
    ],
    timed_on_gpu=[
        *in_bfloat16(
            attention_sample(16, 4096, 4096, 64, batch=2, causal=True),
            attention_sample(16, 4096, 4096, 128, batch=2, causal=True),
            attention_sample(32, 1, 4096, 128, batch=16, kv_heads=8),
        ),
        *in_bfloat16(attention_sample(16, 4096, 4096, 64, batch=2, causal=True), backward=True),
    ],
)
