"""Decides when a drop-in must run the original function."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax import Array, lax

from jax_devops.core.sharding import shard_count


def must_fall_back(function: str, lacking: Mapping[str, Any]) -> bool:
    """Whether any of these options is in use. If so, warns on behalf of the drop-in's caller."""
    used = [option for option, in_use in lacking.items() if in_use]
    if used:
        warnings.warn(
            f"jax_devops.nn.{function} runs the original function: "
            f"our kernels lack {' and '.join(used)}",
            stacklevel=3,
        )
    return bool(used)


def names_algorithm(precision: Any) -> bool:
    """Our kernels meet every `lax.Precision`, but a dot algorithm fixes the arithmetic."""
    if isinstance(precision, str):
        return precision in lax.DotAlgorithmPreset.__members__ and precision != "DEFAULT"
    return isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset))


def is_sharded(x: Array, axes: Iterable[int]) -> bool:
    """Whether an explicit mesh splits any of these axes."""
    return any(-x.ndim <= axis < x.ndim and shard_count(x, axis) > 1 for axis in axes)


def surely(condition: Callable[[], Any]) -> bool:
    """Whether it holds for every value of the symbolic sizes and traced options in it."""
    try:
        return bool(condition())
    except (jax.errors.InconclusiveDimensionOperation, jax.errors.ConcretizationTypeError):
        return False
