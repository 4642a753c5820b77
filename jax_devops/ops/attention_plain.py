"""The meaning of attention and of its first derivatives, in plain JAX."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_devops.core import derivatives
from jax_devops.core.arrays import with_rank
from jax_devops.core.derivatives import Tangent
from jax_devops.core.dtypes import widen

OPTIONAL = ("bias", "mask", "q_offset", "kv_length")


class Form(NamedTuple):
    """The static part of a call. ffi/ops/attention.h describes the operands' layout."""

    scale: float
    causal: bool
    sequence_axis: int
    present: tuple[str, ...]  # Which of OPTIONAL follow q, k and v.

    @property
    def input_count(self) -> int:
        return 3 + len(self.present)


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


class Plain:
    """Holds the probabilities of one call. Inside, rows lie on axis -2, in the compute dtype."""

    def __init__(self, form: Form, q: Array, k: Array, v: Array, *optional: Array) -> None:
        given = dict(zip(form.present, optional, strict=True))
        self.form, self.scale = form, float(form.scale)
        keys = with_rank(jnp.arange(k.shape[form.sequence_axis], dtype=jnp.int32), q.ndim)
        self.stored = keys < given["kv_length"][..., None, None] if "kv_length" in given else None
        self.q, self.k, self.v = self._rows(q), self._key_rows(k), self._key_rows(v)

        self.seen = given.get("mask", jnp.asarray(True))
        if self.stored is not None:
            self.seen &= self.stored
        if form.causal:
            ahead = keys - with_rank(jnp.arange(self.q.shape[-2], dtype=jnp.int32), q.ndim).mT
            self.seen &= ahead <= (given["q_offset"][..., None, None] if "q_offset" in given else 0)

        scores = self.scale * _matmul(self.q, self.k.mT)
        if "bias" in given:
            scores += given["bias"].astype(scores.dtype)
        scores = jnp.where(self.seen, scores, -jnp.inf)
        peak = lax.stop_gradient(jnp.max(scores, -1, keepdims=True, initial=-jnp.inf))
        blind = peak == -jnp.inf
        weights = jnp.exp(scores - jnp.where(blind, 0, peak))
        total = jnp.where(blind, 1, jnp.sum(weights, -1, keepdims=True))
        self.p = weights / total
        self.lse = (peak + jnp.log(total))[..., 0]
        rounding = jnp.where(blind[..., 0], 0, peak[..., 0]) - jnp.where(blind[..., 0], 0, self.lse)
        self.lost = rounding + jnp.log(total[..., 0])

    def _rows(self, x: Array) -> Array:
        return jnp.moveaxis(widen(x), self.form.sequence_axis, -2)

    def _key_rows(self, x: Array) -> Array:
        """Whatever lies beyond kv_length, NaN too, counts as 0."""
        return self._rows(x) if self.stored is None else jnp.where(self.stored.mT, self._rows(x), 0)

    def _restore(self, x: Array) -> Array:
        return jnp.moveaxis(x, -2, self.form.sequence_axis)

    def _through_softmax(self, t: Array) -> Array:
        t = jnp.where(self.seen, t, 0)
        return self.p * (t - jnp.sum(self.p * t, -1, keepdims=True))

    def value(self) -> list[Array]:
        return [self._restore(_matmul(self.p, self.v)), jnp.stack([self.lse, self.lost], -2)]

    def tangent(
        self, q: Tangent = None, k: Tangent = None, v: Tangent = None, bias: Tangent = None
    ) -> Array:
        dscores = derivatives.add(
            None if q is None else self.scale * _matmul(self._rows(q), self.k.mT),
            None if k is None else self.scale * _matmul(self.q, self._key_rows(k).mT),
            None if bias is None else bias.astype(self.p.dtype),
        )
        dout = derivatives.add(
            None if dscores is None else _matmul(self._through_softmax(dscores), self.v),
            None if v is None else _matmul(self.p, self._key_rows(v)),
        )
        assert dout is not None
        return self._restore(dout)

    def gradients(self, dout: Array) -> list[Array]:
        """Those of q, k, v and the scores, for each example."""
        dout = self._rows(dout)
        dscores = self._through_softmax(_matmul(dout, self.v.mT))
        dq, dk = self.scale * _matmul(dscores, self.k), self.scale * _matmul(dscores.mT, self.q)
        return [*map(self._restore, (dq, dk, _matmul(self.p.mT, dout))), dscores]
