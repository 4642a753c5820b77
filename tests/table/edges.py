"""Operands and sizes at the edges of dtypes and vectors."""

import math

import jax.numpy as jnp
import numpy as np

from jax_devops.core.operands import Operand
from tests.table.dtypes import INTEGERS

NON_FINITE = (np.nan, np.inf, -np.inf)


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

    return Operand(shape, fill, "extremes", finite=False)


# One below, at and one above the widths of vectors, unrolled loops, waves and blocks.
VECTOR_EDGES = (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 255, 257, 1023, 1025, 4099)
