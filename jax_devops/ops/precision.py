"""The `precision` argument, which takes what JAX's products take."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_devops.core.checks import Checks

Level = str | lax.Precision
Precision = Level | Sequence[Level] | lax.DotAlgorithm | lax.DotAlgorithmPreset | None


def is_highest(check: Checks, precision: Any) -> bool:
    """Whether sums must be taken term by term, as a named algorithm also asks."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    if isinstance(precision, str):
        precision = lax.DotAlgorithmPreset.__members__.get(precision, precision)
    if isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset)):
        return precision != lax.DotAlgorithmPreset.DEFAULT
    kinds = "None, a lax.Precision or its name, a pair of those, or a dot algorithm"
    pair = precision if isinstance(precision, (tuple, list)) else (precision, precision)
    if not all(isinstance(level, Level) for level in pair):
        raise check.wrong_kind("precision", kinds, precision)
    try:
        levels = [lax.Precision(level) for level in pair]
    except ValueError:
        levels = []
    check.require(len(levels) == 2, "precision", f"be {kinds}", repr(precision))
    return lax.Precision.HIGHEST in levels
