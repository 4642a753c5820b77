"""The dtypes that the ops take, by name."""

import jax.numpy as jnp
import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
COMPLEX = ("complex64", "complex128")
REAL = (*FLOATS, *INTEGERS, "bool")
ALL = (*REAL, *COMPLEX)
NEEDS_X64 = ("float64", "int64", "uint64", "complex128")


def is_inexact(dtype):
    return jnp.issubdtype(dtype, jnp.inexact)


def compute_dtype(dtype):
    """What arithmetic on `dtype` is done in."""
    return np.dtype("float32" if np.dtype(dtype).name in HALVES else dtype)


def eps(dtype):
    return float(jnp.finfo(dtype).eps)


def widen(array):
    """`array` in double precision; integers and bools stay as they are."""
    array = np.asarray(array)
    if not is_inexact(array.dtype):
        return array
    return array.astype(np.complex128 if array.dtype.name in COMPLEX else np.float64)
