"""Compares a result with an op's reference."""

import jax.numpy as jnp
import numpy as np

from tests.table.dtypes import HALVES, compute_dtype, eps, is_inexact, widen


class Expected:
    """What `op` must give for these operands, and how closely."""

    def __init__(self, op, operands, params):
        self.value = op.evaluate(op.reference, operands, params)
        self.other = op.evaluate(op.also_right, operands, params) if op.also_right else self.value
        self.dtype = next(iter(operands.values())).dtype if op.slack else self.value.dtype
        self.signed_zeros = op.keeps_sign_of_zero
        self.bound = 0.0
        if op.slack and is_inexact(self.dtype):
            compute = compute_dtype(self.dtype)
            limits = jnp.finfo(self.dtype)
            self.bound = (
                eps(compute) * op.evaluate(op.slack, operands, params)
                + eps(self.dtype) / 2 * np.abs(self.value)
                + float(limits.smallest_subnormal)
                + float(jnp.finfo(compute).tiny)
            )
            if op.narrow_slack and self.dtype.name in HALVES:
                self.bound += eps(self.dtype) * op.evaluate(op.narrow_slack, operands, params)

    def mismatch(self, result):
        """Says what is wrong with `result`, or returns None."""
        got = np.asarray(result)
        if (got.shape, got.dtype) != (self.value.shape, self.dtype):
            return f"got {got.dtype}{got.shape}, expected {self.dtype}{self.value.shape}"
        with np.errstate(all="ignore"):
            right = self._is_right(got) if is_inexact(self.dtype) else got == self.value
        if right.all():
            return None
        first = tuple(int(i) for i in np.argwhere(~right)[0])
        return (
            f"{np.count_nonzero(~right)} of {right.size} wrong, first at {first}: "
            f"got {widen(got)[first]}, expected {widen(self.value)[first]} "
            f"within {np.broadcast_to(self.bound, got.shape)[first]:.3g}"
        )

    def _is_right(self, result):
        got, want = widen(result), widen(self.value)
        right = (got == want) | (got == widen(self.other.astype(self.dtype)))
        right |= np.isfinite(want) & np.isfinite(got) & (np.abs(got - want) <= self.bound)
        right |= (got == 0) & (np.abs(want) < float(jnp.finfo(self.dtype).tiny))  # Flushed.
        if self.signed_zeros:
            right &= np.signbit(got.real) == np.signbit(want.real)
        return right | (np.isnan(got) & np.isnan(want))
