"""Plain-JAX helpers for arrays whose leading axes broadcast."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Function = TypeVar("Function", bound=Callable[..., Any])


def staged(function: Function) -> Function:
    """Compiles `function` whole, so that its reshapes are free in an eager call too.

    Its keyword-only parameters are static.
    """
    parameters = inspect.signature(function).parameters.values()
    static = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    return jax.jit(function, static_argnames=static, inline=True)  # type: ignore[return-value]


def with_rank(x: Array, rank: int) -> Array:
    return lax.expand_dims(x, range(rank - x.ndim))


def vary_alike(*arrays: Array) -> list[Array]:
    """Marks all arrays as varying over the same `shard_map` axes.

    The cast transposes to the psum that the gradient of a replicated weight needs.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(sorted(union - own, key=str)), to="varying") if union - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]


def per_example(function: Callable[..., Array], batch_rank: int, *arrays: Array) -> Array:
    """Maps `function` over the first `batch_rank` axes, which broadcast."""
    if batch_rank == 0:
        return function(*arrays)
    inner = functools.partial(per_example, function, batch_rank - 1)
    shared = [x.shape[0] == 1 for x in arrays]
    squeezed = [lax.squeeze(x, [0]) if one else x for x, one in zip(arrays, shared, strict=True)]
    if all(shared):
        return inner(*squeezed)[None]
    return jax.vmap(inner, in_axes=tuple(None if one else 0 for one in shared))(*squeezed)


def apply_transposed(linear: Callable[[Array], Array], shape: Sequence[Any], y: Array) -> Array:
    """The transpose of a linear function of an array of `shape`, applied to `y`."""
    x, y = vary_alike(jnp.zeros(shape, y.dtype), y)
    return jax.vjp(linear, x)[1](y)[0]


def merge_axes(x: Array, axes: Sequence[int], into: int) -> Array:
    """Folds `axes` into the later axis `into`, and leaves them with size 1. All are negative."""
    if not axes:
        return x
    shape = list(x.shape)
    shape[into] *= math.prod(shape[axis] for axis in axes)
    for axis in axes:
        shape[axis] = 1
    return jnp.moveaxis(x, axes, range(into - len(axes), into)).reshape(shape)


def sum_axes(x: Array, axes: Sequence[int]) -> Array:
    return jnp.sum(x, tuple(axes), keepdims=True) if axes else x


def shared_axes(
    target: Any, other: Array, ct: Array, core_rank: int
) -> tuple[Array, tuple[int, ...]]:
    """Plans the gradient of an operand of a product, along the batch axes that it is shared on.

    Returns `ct`, summed where the other operand is shared too, and the remaining axes, negative.
    The kernel sums over those, so that no gradient per example is ever stored.
    """
    batch = range(-ct.ndim, -core_rank)
    shared = [axis for axis in batch if target.shape[axis] == 1 and ct.shape[axis] != 1]
    both = [axis for axis in shared if other.shape[axis] == 1]
    return sum_axes(ct, both), tuple(axis for axis in shared if axis not in both)
