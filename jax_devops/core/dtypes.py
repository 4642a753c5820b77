"""Sets of dtypes, and conversions that several ops share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Dtypes(NamedTuple):
    """The dtypes that an argument may have, and their name in an error."""

    text: str
    accepts: Callable[[Any], bool]

    @property
    def names(self) -> tuple[str, ...]:
        """Those of NAMES that it accepts."""
        return tuple(name for name in NAMES if self.accepts(jnp.dtype(name)))


def among(text: str, names: str) -> Dtypes:
    return Dtypes(text, frozenset(jnp.dtype(name) for name in names.split()).__contains__)


FLOAT_NAMES = "float16 bfloat16 float32 float64"
INTEGER_NAMES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
# The dtypes that the handlers know.
NAMES = (*FLOAT_NAMES.split(), *INTEGER_NAMES.split(), "bool", "complex64", "complex128")
FLOATS = among("float16, bfloat16, float32 or float64", FLOAT_NAMES)
INTEGERS = among("an integer dtype", INTEGER_NAMES)
BOOL = among("bool", "bool")
ALL = Dtypes(
    "a numeric dtype or bool", lambda dtype: dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)
)
_NATIVE = among("", " ".join(NAMES))


def compute_dtype(dtype: Any) -> np.dtype:
    """The dtype that arithmetic is done in: float32 for 16-bit floats."""
    return np.dtype(np.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype)


def widen(x: Array) -> Array:
    return x.astype(compute_dtype(x.dtype))


def to_storage(x: Array) -> Array:
    """`x` in a dtype that the handlers know, for kernels that only move elements."""
    if _NATIVE.accepts(x.dtype):
        return x
    if jax.dtypes.itemsize_bits(x.dtype) == 8:
        return lax.bitcast_convert_type(x, jnp.uint8)
    return x.astype(jnp.int8 if jnp.issubdtype(x.dtype, jnp.integer) else jnp.float16)


def from_storage(x: Array, dtype: Any) -> Array:
    if x.dtype != dtype and x.dtype == jnp.uint8:
        return lax.bitcast_convert_type(x, dtype)
    return x.astype(dtype)


def exact_product(product: Callable[..., Array], a: Array, b: Array) -> Array:
    """A matmul or convolution in the compute dtype, with no drop in precision."""

    def direct(a: Array, b: Array) -> Array:
        return product(
            a, b, precision=lax.Precision.HIGHEST, preferred_element_type=compute_dtype(a.dtype)
        )

    if a.dtype == compute_dtype(a.dtype):
        return direct(a, b)
    # Matrix units take 16-bit operands, but XLA's CPU kernels do not for every shape.
    return lax.platform_dependent(a, b, cpu=lambda a, b: direct(widen(a), widen(b)), default=direct)
