"""Trace-time checks of an op's arguments."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_devops.backend.choice import Choice, choose
from jax_devops.core.dtypes import FLOATS, Dtypes, compute_dtype

Shape = tuple[Any, ...]  # Sizes may be symbolic.


class Real(float):
    """A static float. Unlike floats, 0.0 and -0.0 differ as cache keys, and NaN equals itself."""

    def __eq__(self, other: object) -> bool:
        return self.hex() == other.hex() if isinstance(other, float) else float(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0 if math.isnan(self) else hash(float(self))


def _is_weak(x: Array) -> bool:
    return bool(getattr(x, "weak_type", False))


def _kind_rank(dtype: Any) -> int:
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next((rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), -1)


def _adapt(x: Array, dtype: Any) -> Array:
    """Converts a weakly typed value, unless that would drop a fraction or an imaginary part."""
    if x.dtype != dtype and _is_weak(x) and _kind_rank(x.dtype) <= _kind_rank(dtype):
        return x.astype(dtype)
    return x


class Checks:
    """Converts the arguments of one op, or raises an error that names the op and the argument."""

    def __init__(self, op: str) -> None:
        self.op = op

    def require(self, holds: Any, name: str, must: str, got: Any) -> None:
        if not holds:
            raise ValueError(f"{self.op}: {name} must {must}, got {got}")

    def wrong_kind(self, name: str, must: str, value: Any) -> TypeError:
        traced = isinstance(value, jax.core.Tracer)
        got = (
            "a traced value; it must be static"
            if traced
            else f"{type(value).__name__} {value!r:.60}"
        )
        return TypeError(f"{self.op}: {name} must be {must}, got {got}")

    def backend(self, argument: Any) -> Choice:
        return choose(self.op, argument)

    def array(self, name: str, value: Any) -> Array:
        if isinstance(value, jax.Array):
            return value
        if value is not None and not isinstance(value, (list, tuple, range, str, bytes)):
            try:
                return jnp.asarray(value)
            except OverflowError as error:
                raise ValueError(f"{self.op}: {name} must fit its dtype, got {value}") from error
            except (TypeError, ValueError):
                pass
        raise self.wrong_kind(name, "a numeric array or a scalar", value)

    def dtype(self, name: str, dtype: Any, allowed: Dtypes) -> None:
        if not allowed.accepts(dtype):
            raise TypeError(f"{self.op}: the dtype of {name} must be {allowed.text}, got {dtype}")

    def arrays(self, allowed: Dtypes, **named: Any) -> list[Array]:
        """Operands of one dtype, to which weakly typed ones adapt."""
        arrays = {name: self.array(name, value) for name, value in named.items()}
        strong = [name for name, x in arrays.items() if not _is_weak(x)]
        leader = (
            strong[0] if strong else max(arrays, key=lambda name: _kind_rank(arrays[name].dtype))
        )
        dtype = arrays[leader].dtype
        if not strong and not allowed.accepts(dtype) and not any(x.ndim for x in arrays.values()):
            arrays[leader] = _adapt(arrays[leader], jnp.result_type(float))
            dtype = arrays[leader].dtype
        self.dtype(leader, dtype, allowed)
        return [self.beside(name, x, leader, dtype) for name, x in arrays.items()]

    def beside(
        self, name: str, value: Any, leader: str, dtype: Any, *, or_float32: bool = False
    ) -> Array:
        """An operand with the dtype of `leader`."""
        x = _adapt(self.array(name, value), dtype)
        if x.dtype != dtype and not (or_float32 and x.dtype == jnp.float32):
            also = " or float32" if or_float32 and dtype != jnp.float32 else ""
            raise TypeError(
                f"{self.op}: the dtype of {name} must be that of {leader} ({dtype}){also}, "
                f"got {x.dtype}"
            )
        return x

    def to_be_widened(
        self, name: str, value: Any, leader: str, dtype: Any, *, or_float32: bool
    ) -> Array:
        """As `beside`, but a weakly typed value is not rounded to 16 bits on its way to float32."""
        x = _adapt(self.array(name, value), compute_dtype(dtype))
        x = x.astype(x.dtype) if _is_weak(x) else x  # No longer weak.
        return self.beside(name, x, leader, dtype, or_float32=or_float32)

    def rank(self, name: str, x: Array, *ranks: int) -> None:
        if x.ndim not in ranks:
            self.require(
                False, name, f"have rank {' or '.join(map(str, ranks))}", f"shape {x.shape}"
            )

    def min_rank(self, name: str, x: Array, rank: int) -> None:
        if x.ndim < rank:
            self.require(False, name, f"have rank {rank} or more", f"shape {x.shape}")

    def shape(self, name: str, x: Array, shape: Shape) -> None:
        if x.shape != shape:
            self.require(False, name, f"have shape {shape}", x.shape)

    def broadcast(self, what: str, *shapes: Shape, hint: str = "") -> Shape:
        try:
            return jnp.broadcast_shapes(*shapes)
        except (TypeError, ValueError):
            got = " and ".join(map(str, shapes))
            raise ValueError(f"{self.op}: {what} must broadcast, got {got}{hint}") from None

    def broadcasts_to(self, name: str, x: Array, shape: Shape) -> None:
        pairs = zip(reversed(x.shape), reversed(shape), strict=False)
        if x.ndim > len(shape) or any(size != 1 and size != full for size, full in pairs):
            self.require(False, name, f"broadcast to {shape}", f"shape {x.shape}")

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, (bool, np.bool_)):
            raise self.wrong_kind(name, "a bool", value)
        return bool(value)

    def integer(self, name: str, value: Any, least: int | None = None) -> int:
        """With `least`, a size: at least that, and small enough for the kernels' arithmetic."""
        try:
            if isinstance(value, (bool, np.bool_)):
                raise TypeError
            number = operator.index(value)
        except TypeError:
            raise self.wrong_kind(name, "an int", value) from None
        if least is not None:
            self.require(number >= least, name, f"be at least {least}", number)
            self.require(number < 2**31 - 1, name, "be below 2**31 - 1", number)
        return number

    def real(self, name: str, value: Any) -> Real:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        is_scalar = (
            isinstance(value, (np.generic, np.ndarray, jax.Array))
            and not isinstance(value, jax.core.Tracer)
            and value.shape == ()
            and (FLOATS.accepts(value.dtype) or jnp.issubdtype(value.dtype, jnp.integer))
        )
        if not (is_number or is_scalar):
            raise self.wrong_kind(name, "a real number", value)
        try:
            return Real(value)
        except OverflowError:
            raise ValueError(f"{self.op}: {name} must fit in float64, got {value}") from None

    def pair(self, name: str, value: Any, least: int) -> tuple[int, int]:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if not isinstance(value, (tuple, list)):
            value = (value, value)
        self.require(len(value) == 2, name, "be one int or a pair", value)
        return self.integer(name, value[0], least), self.integer(name, value[1], least)

    def axis(self, name: str, value: Any, rank: int) -> int:
        """Counted from the end, so that it stays right when vmap adds leading axes."""
        axis = self.integer(name, value)
        self.require(-rank <= axis < rank, name, f"lie in [{-rank}, {rank}) for rank {rank}", axis)
        return axis - rank if axis >= 0 else axis

    def one_of(self, name: str, value: Any, options: Sequence[str | None]) -> Any:
        must = f"one of {', '.join(map(repr, options))}"
        if not isinstance(value, str) and not (value is None and None in options):
            raise self.wrong_kind(name, must, value)
        self.require(value in options, name, f"be {must}", repr(value))
        return value
