"""Whether a result is close enough to another."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def tolerance(dtype: Any) -> float:
    """As a share of an array's largest value.

    In 16 bits, the rounding of the result and of a few intermediates dominates. In wider types long
    sums do, and this still tells float32 from a matrix unit's 19-bit format.
    """
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0
    return float(jnp.finfo(dtype).eps) * (2 if np.dtype(dtype).itemsize == 2 else 128)


def _mismatch(got: np.ndarray, want: np.ndarray, allowed: float) -> str | None:
    if got.shape != want.shape:
        return f"has the shape {got.shape}, not {want.shape}"
    if allowed:
        got, want = (x.astype(np.float32) if x.dtype.itemsize == 2 else x for x in (got, want))
        right = np.abs(got - want) <= allowed * np.abs(want).max(initial=0)
    else:
        right = got == want
    if right.all():
        return None
    first = tuple(map(int, np.unravel_index(right.argmin(), right.shape)))
    count = right.size - np.count_nonzero(right)
    return (
        f"{count} of {right.size} values are wrong; at {first}, {got[first]} is not {want[first]}"
    )


def mismatch(got: Any, want: Any, allowed: float) -> str | None:
    """Says where two trees of arrays differ by more than `allowed`, if they do."""
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        if fault := _mismatch(np.asarray(a), np.asarray(b), allowed):
            return f"{jax.tree_util.keystr(path, simple=True, separator=' ')} {fault}".strip()
    return None
