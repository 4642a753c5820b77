"""Recipes for the operands of sample calls: a shape, and a way to fill it for any dtype."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_devops.core.dtypes import compute_dtype

# In a shape: the size that `Sample.with_batch` gives.
BATCH = "batch"
# Large operands repeat this many random values, which is far quicker than drawing them all. It is
# a prime, so that no two rows of a usual width are alike.
_PERIOD = 1_000_003


@dataclasses.dataclass(frozen=True)
class Operand:
    shape: tuple[Any, ...]
    # Takes a generator, the shape and the dtype. Its values are repeated to fill the shape.
    fill: Callable[..., Any]
    note: str = ""
    dtype: Callable[[Any], Any] = np.dtype  # From the sample's dtype to this operand's.
    finite: bool = True

    def make(self, rng: np.random.Generator, dtype: Any) -> np.ndarray:
        dtype = np.dtype(self.dtype(dtype))
        with np.errstate(over="ignore", invalid="ignore"):
            return np.resize(np.array(self.fill(rng, self.shape, dtype)).astype(dtype), self.shape)

    def of(self, dtype: str) -> Operand:
        """Always has `dtype`, whichever the sample has."""
        return self._noted(dtype, dtype=lambda _: dtype)

    def wide(self) -> Operand:
        """Is float32 beside 16-bit operands."""
        return self._noted("wide", dtype=compute_dtype)

    def put(self, *entries: Any) -> Operand:
        """Has these (index, value) entries. Integer dtypes keep their own values."""

        def fill(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            values = np.resize(self.fill(rng, shape, dtype), shape)
            for index, value in entries if jnp.issubdtype(dtype, jnp.inexact) else ():
                values[index] = value
            return values

        finite = self.finite and all(np.isfinite(value) for _, value in entries)
        note = "with " + ",".join(str(value) for _, value in entries)
        return self._noted(note, fill=fill, finite=finite)

    def _noted(self, note: str, **changes: Any) -> Operand:
        return dataclasses.replace(self, note=f"{self.note} {note}".strip(), **changes)

    def __repr__(self) -> str:
        return "[" + " ".join(filter(None, ["x".join(map(str, self.shape)), self.note])) + "]"


def normal(*shape: Any, scale: float = 1.0, mean: float = 0.0) -> Operand:
    """Gaussian floats; integers over their whole range; fair bools."""

    def fill(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        count = min(math.prod(shape), _PERIOD)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
        if dtype.kind == "b":
            return rng.random(count) < 0.5
        values = rng.normal(mean, scale, count)
        if dtype == np.float16:
            # A back end may flush subnormals, as gfx90a's matrix instructions do.
            values = np.where(np.abs(values) < np.finfo(dtype).smallest_normal, 0, values)
        return values + 1j * rng.normal(mean, scale, count) if dtype.kind == "c" else values

    return Operand(shape, fill, "" if (scale, mean) == (1, 0) else f"{mean:g}+-{scale:g}")


def uniform(*shape: Any, low: float, high: float) -> Operand:
    return Operand(shape, lambda rng, shape, _: rng.uniform(low, high, shape), f"{low}..{high}")


def indices(*shape: Any, low: int, high: int) -> Operand:
    """int32 values from `low` to `high`, both included."""

    def fill(rng: np.random.Generator, shape: tuple[int, ...], _: np.dtype) -> np.ndarray:
        return rng.integers(low, high, shape, endpoint=True)

    return Operand(shape, fill, f"{low}..{high}").of("int32")


def given(values: Any, note: str | None = None) -> Operand:
    array = np.asarray(values)
    note = str(array.tolist()) if note is None else note
    return Operand(array.shape, lambda *_: array, note, finite=bool(np.isfinite(array).all()))
