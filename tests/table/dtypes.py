"""The dtypes that the ops take, by name."""

import jax.numpy as jnp
import numpy as np

from jax_devops.core import dtypes

HALVES = ("float16", "bfloat16")
FLOATS = dtypes.FLOATS.names
INTEGERS = dtypes.INTEGERS.names
COMPLEX = ("complex64", "complex128")
REAL = (*FLOATS, *INTEGERS, "bool")
NEEDS_X64 = ("float64", "int64", "uint64", "complex128")


def is_inexact(dtype):
    return jnp.issubdtype(dtype, jnp.inexact)


def eps(dtype):
    return float(jnp.finfo(dtype).eps)


def widen(array):
    """`array` in double precision; integers and bools stay as they are."""
    array = np.asarray(array)
    if not is_inexact(array.dtype):
        return array
    return array.astype(np.complex128 if array.dtype.name in COMPLEX else np.float64)
