"""Compares a result with an op's reference."""

import jax.numpy as jnp
import numpy as np

from jax_devops.core.compare import bound
from jax_devops.core.dtypes import compute_dtype
from tests.table.dtypes import HALVES, eps, is_inexact, widen


class Expected:
    """What `op` must give for these operands, and how closely."""

    def __init__(self, op, sample, arrays):
        def evaluate(function):
            return op.evaluate(function, sample, arrays)

        self.value = evaluate(op.reference)
        self.other = evaluate(op.also_right) if op.also_right else self.value
        self.dtype = next(iter(arrays.values())).dtype if op.slack else self.value.dtype
        self.signed_zeros = op.keeps_sign_of_zero
        self.bound = 0.0
        if op.slack and is_inexact(self.dtype):
            narrows = op.narrow_slack and self.dtype.name in HALVES
            narrow_slack = evaluate(op.narrow_slack) if narrows else 0
            # Scaled before it is added: near float64's largest value the sum would be infinite.
            rounding = eps(self.dtype) * np.abs(self.value) / 2
            underflow = (
                jnp.finfo(self.dtype).smallest_subnormal,
                jnp.finfo(compute_dtype(self.dtype)).tiny,
            )
            self.bound = bound(self.dtype, evaluate(op.slack), narrow_slack) + rounding
            self.bound += sum(map(float, underflow))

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
