"""The meaning of attention and of its first derivatives, in plain JAX.

No step makes a NaN or an infinity of its own, and what is hidden reaches no derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_devops.core import derivatives
from jax_devops.core.arrays import merge_axes, sum_axes, with_rank
from jax_devops.core.derivatives import Tangent
from jax_devops.core.dtypes import widen
from jax_devops.ops.softmax import through_softmax

OPTIONAL = ("bias", "mask", "q_offset", "kv_length")
INT32 = np.iinfo(np.int32)
# A side of a window that reaches every key from every q_offset.
WIDEST = 2 * INT32.max


class Form(NamedTuple):
    """The static part of a call. ffi/ops/attention.h describes the operands' layout."""

    scale: float
    causal: bool
    sequence_axis: int
    present: tuple[str, ...]  # Which of OPTIONAL follow q, k and v.
    window: tuple[int, int] | None = None
    softcap: float | None = None

    @property
    def input_count(self) -> int:
        return 3 + len(self.present)


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _finite(x: Array) -> Array:
    """For rows that derivatives weigh. Where the rest was seen, its weights are NaN already."""
    return jnp.where(jnp.isfinite(x), x, 0)


@jax.custom_jvp
def _dots(a: Array, b: Array) -> Array:
    """Of each row of `a` with each row of `b`."""
    return _matmul(a, b.mT)


@functools.partial(_dots.defjvp, symbolic_zeros=True)
def _dots_jvp(operands: Any, tangents: Any) -> Any:
    a, b = map(_finite, operands)
    da, db = tangents
    return _dots(*operands), derivatives.add(
        None if isinstance(da, SymbolicZero) else _matmul(da, b.mT),
        None if isinstance(db, SymbolicZero) else _matmul(a, db.mT),
    )


def _through_softmax(p: Array, t: Array) -> Array:
    return through_softmax(p, t, -1, skipped=p == 0)


@jax.custom_jvp
def _softmax(scores: Array, seen: Array) -> Array:
    lowest = jnp.finfo(scores.dtype).min
    scores = jnp.where(seen, scores, lowest)
    peak = jnp.max(scores, -1, keepdims=True, initial=lowest)
    weights = jnp.where(seen, jnp.exp(jnp.where(seen, scores, peak) - peak), 0)
    total = jnp.sum(weights, -1, keepdims=True)
    return jnp.where(seen, weights / jnp.where(total == 0, 1, total), 0)


@_softmax.defjvp
def _softmax_jvp(operands: Any, tangents: Any) -> Any:
    p = _softmax(*operands)
    return p, _through_softmax(p, tangents[0])


def _cap(scores: Array, softcap: float) -> tuple[Array, Array]:
    """The capped scores and their slopes. Those are finite even for a NaN, which may be hidden."""
    is_nan = jnp.isnan(scores)
    x = jnp.where(is_nan, 0, scores) / softcap
    # 1 - tanh(x)**2 would cancel.
    slopes = 4 * lax.logistic(2 * x) * lax.logistic(-2 * x)
    return jnp.where(is_nan, scores, softcap * jnp.tanh(x)), slopes


def _moved(offset: Array, distance: int) -> Array:
    """`offset + distance`, saturated to int32."""
    distance = min(max(distance, -WIDEST), WIDEST)
    for step in (distance // 2, distance - distance // 2):
        offset = jnp.clip(offset, INT32.min - min(step, 0), INT32.max - max(step, 0)) + step
    return offset


def _summed_product(weights: Array, rows: Array, axes: Sequence[int]) -> Array:
    """`weights.mT @ rows`, summed over batch axes with no product per example in memory."""
    if jax.typeof(weights).sharding.mesh.explicit_axes:
        # Those axes may be sharded, and a product refuses to guess how to sum them.
        return sum_axes(_matmul(weights.mT, rows), axes)

    def merged(x: Array) -> Array:
        shape = list(x.shape)
        for axis in axes:
            (shape[axis],) = jnp.broadcast_shapes((weights.shape[axis],), (rows.shape[axis],))
        return merge_axes(jnp.broadcast_to(x, shape), axes, -2)

    return _matmul(merged(weights).mT, merged(rows))


class Plain:
    """Holds the probabilities of one call. Inside, rows lie on axis -2, in the compute dtype."""

    def __init__(self, form: Form, q: Array, k: Array, v: Array, *optional: Array) -> None:
        given = dict(zip(form.present, optional, strict=True))
        self.form, self.scale = form, float(form.scale)
        self.q, self.k, self.v = map(self._rows, (q, k, v))
        keys = with_rank(jnp.arange(k.shape[form.sequence_axis], dtype=jnp.int32), q.ndim)
        self.stored = keys < given["kv_length"][..., None, None] if "kv_length" in given else None

        scores = self.scale * _dots(self.q, self.k)
        self.slopes: Array | None = None
        if form.softcap is not None:
            scores, self.slopes = _cap(scores, float(form.softcap))
        if "bias" in given:
            scores += given["bias"].astype(scores.dtype)
        seen = ~(scores < jnp.finfo(scores.dtype).min)
        if "mask" in given:
            seen &= given["mask"]
        if self.stored is not None:
            seen &= self.stored
        if form.causal or form.window:
            ahead = keys - with_rank(jnp.arange(self.q.shape[-2], dtype=jnp.int32), q.ndim).mT
            offset = given["q_offset"][..., None, None] if "q_offset" in given else jnp.int32(0)
            if form.causal:
                seen &= ahead <= offset
            if form.window:
                left, right = form.window
                seen &= (_moved(offset, -left) <= ahead) & (ahead <= _moved(offset, right))
        self.seen, self.p = seen, _softmax(scores, seen)

    def _rows(self, x: Array) -> Array:
        return jnp.moveaxis(widen(x), self.form.sequence_axis, -2)

    def _restore(self, x: Array) -> Array:
        return jnp.moveaxis(x, -2, self.form.sequence_axis)

    def _through_cap(self, t: Array) -> Array:
        return t if self.slopes is None else self.slopes * t

    def _weigh(self, weights: Array, values: Array) -> Array:
        """Whatever lies beyond kv_length, NaN too, counts as 0."""
        stored = values if self.stored is None else jnp.where(self.stored.mT, values, 0)
        return _matmul(weights, stored)

    def value(self) -> Array:
        return self._restore(self._weigh(self.p, self.v))

    def tangent(
        self, q: Tangent = None, k: Tangent = None, v: Tangent = None, bias: Tangent = None
    ) -> Array:
        dots = derivatives.add(
            None if q is None else _dots(self._rows(q), self.k),
            None if k is None else _dots(self.q, self._rows(k)),
        )
        dscores = derivatives.add(
            None if dots is None else self._through_cap(self.scale * dots),
            None if bias is None else bias.astype(self.p.dtype),
        )
        dout = derivatives.add(
            None if dscores is None else self._weigh(_through_softmax(self.p, dscores), self.v),
            None if v is None else self._weigh(self.p, self._rows(v)),
        )
        assert dout is not None
        return self._restore(dout)

    def gradients(self, dout: Array, wanted: Sequence[str], summed: Sequence[int]) -> list[Array]:
        """That of "bias" is that of the scores. Those of k and v sum the batch axes in `summed`."""
        dout = jnp.where(jnp.any(self.seen, -1, keepdims=True), self._rows(dout), 0)
        dscores = _through_softmax(self.p, _dots(dout, self.v))
        ddots = self._through_cap(dscores)
        axes = [axis - 2 for axis in summed]
        rules = {
            "q": lambda: self._restore(self.scale * _matmul(ddots, _finite(self.k))),
            "k": lambda: self._restore(self.scale * _summed_product(ddots, _finite(self.q), axes)),
            "v": lambda: self._restore(_summed_product(self.p, dout, axes)),
            "bias": lambda: dscores,
        }
        return [rules[name]() for name in wanted]
