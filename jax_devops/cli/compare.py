"""Whether a result is close enough to another."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PIECE = 1 << 16


def tolerance(dtype: Any) -> float:
    """As a share of an array's largest value.

    In 16 bits, the rounding of the result and of a few intermediates dominates. In wider types long
    sums do, and this still tells float32 from a matrix unit's 19-bit format.
    """
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0
    return float(jnp.finfo(dtype).eps) * (2 if np.dtype(dtype).itemsize == 2 else 128)


def _is_near(got: np.ndarray, want: np.ndarray, allowed: float) -> np.ndarray:
    """Works in pieces that fit the cache: a GPU's benchmark compares gigabytes."""

    def pieces(x: np.ndarray) -> Iterator[np.ndarray]:
        for piece in np.array_split(x.reshape(-1), x.size // _PIECE + 1):
            yield piece.astype(np.float32) if x.dtype.itemsize == 2 else piece

    limit = allowed * np.max([np.abs(piece).max(initial=0) for piece in pieces(want)])
    near = [np.abs(a - b) <= limit for a, b in zip(pieces(got), pieces(want), strict=True)]
    return np.concatenate(near).reshape(got.shape)


def _mismatch(got: np.ndarray, want: np.ndarray, allowed: float) -> str | None:
    if got.shape != want.shape:
        return f"has the shape {got.shape}, not {want.shape}"
    right = _is_near(got, want, allowed) if allowed else got == want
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
