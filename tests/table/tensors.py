"""Recipes for operands: a shape, and a way to fill it for any dtype."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from tests.table.dtypes import COMPLEX, INTEGERS, compute_dtype

NON_FINITE = (np.nan, np.inf, -np.inf)


@dataclasses.dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    fill: Callable  # (rng, shape, dtype) -> values
    note: str = ""
    dtype: Callable = np.dtype  # From the dtype under test to this operand's.
    finite: bool = True

    def make(self, rng, dtype):
        dtype = np.dtype(self.dtype(dtype))
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(self.fill(rng, self.shape, dtype)).astype(dtype).reshape(self.shape)

    def of(self, dtype):
        """Always has `dtype`, whichever is under test."""
        return self._noted(dtype, dtype=lambda _: dtype)

    def wide(self):
        """Is float32 beside 16-bit operands."""
        return self._noted("wide", dtype=compute_dtype)

    def put(self, *entries):
        """Has these (index, value) entries. Integer dtypes keep their own values."""

        def fill(rng, shape, dtype):
            values = np.array(self.fill(rng, shape, dtype))
            for index, value in entries if jnp.issubdtype(dtype, jnp.inexact) else ():
                values[index] = value
            return values

        finite = self.finite and all(np.isfinite(value) for _, value in entries)
        note = "with " + ",".join(str(value) for _, value in entries)
        return self._noted(note, fill=fill, finite=finite)

    def _noted(self, note, **changes):
        return dataclasses.replace(self, note=f"{self.note} {note}".strip(), **changes)

    def __repr__(self):
        return "[" + " ".join(filter(None, ["x".join(map(str, self.shape)), self.note])) + "]"


def normal(*shape, scale=1.0, mean=0.0):
    """Gaussian floats; integers over their whole range; fair bools."""

    def fill(rng, shape, dtype):
        if dtype.name in INTEGERS:
            limits = np.iinfo(dtype)
            return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        if dtype.name == "bool":
            return rng.random(shape) < 0.5
        values = rng.normal(mean, scale, shape)
        if dtype.name == "float16":
            # A back end may flush subnormals, as gfx90a's matrix instructions do.
            values = np.where(np.abs(values) < np.finfo(dtype).smallest_normal, 0, values)
        return values + 1j * rng.normal(mean, scale, shape) if dtype.name in COMPLEX else values

    return Tensor(shape, fill, "" if (scale, mean) == (1, 0) else f"{mean:g}+-{scale:g}")


def uniform(*shape, low, high):
    return Tensor(shape, lambda rng, shape, _: rng.uniform(low, high, shape), f"{low}..{high}")


def indices(*shape, low, high):
    """int32 values from `low` to `high`, both included."""

    def fill(rng, shape, _):
        return rng.integers(low, high, shape, endpoint=True)

    return Tensor(shape, fill, f"{low}..{high}").of("int32")


def given(values, note=None):
    values = np.asarray(values)
    note = str(values.tolist()) if note is None else note
    return Tensor(values.shape, lambda *_: values, note, finite=bool(np.isfinite(values).all()))


def _extreme_values(dtype):
    powers = [sign * 2**bits for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for sign in (1, -1)]
    if dtype.name in INTEGERS:
        limits = np.iinfo(dtype)
        values = [power + step for power in powers for step in (-1, 0, 1)]
        values += [0, 1, -1, 5, 15, 25, -15, -25, 150, 250, 257, 259, 2049, 2051, 65519, 65520]
        return np.array([v for v in values if limits.min <= v <= limits.max], dtype)
    if dtype.name == "bool":
        return np.array([True, False, False])
    limits = jnp.finfo(dtype)
    sizes = [0.0, 0.3, 0.5, 0.999, 1.5, 2.5, 1e-3, 20, 90, 127.5, 255.5, 750, 65519, 65520, 1e30]
    sizes += [float(limits.max), 4 * float(limits.tiny), 2.0**23 - 0.5, 2.0**52 - 0.5]
    sizes += [1 + 2.0**-bits * odd for bits in (8, 11, 24) for odd in (1, 3)]  # Ties on narrowing.
    return np.array([*NON_FINITE, *sizes, *(-size for size in sizes), *map(float, powers)])


def extremes(*shape):
    """NaN, infinities, signed zeros, ties and the limits of every dtype, repeated to fill."""

    def fill(rng, shape, dtype):
        return rng.permutation(np.resize(_extreme_values(dtype), math.prod(shape)))

    return Tensor(shape, fill, "extremes", finite=False)


# One below, at and one above the widths of vectors, unrolled loops, waves and blocks.
VECTOR_EDGES = (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 255, 257, 1023, 1025, 4099)
