"""What the table says about an op."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jax_devops.core.registry import REGISTRY
from jax_devops.core.samples import Sample
from tests.table.dtypes import widen


class Bad:
    """A float32 call that raises `error`, with a message that names `argument` and has `was`."""

    def __init__(self, error, argument, was, /, **arguments):
        self.error, self.argument, self.was = error, argument, was
        self.sample = Sample(**arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class OpTests:
    """The reference of the op of this name, and the calls that the generic suites try on it."""

    name: str
    _: dataclasses.KW_ONLY
    # NumPy code for the op's meaning, with the op's own arguments.
    reference: Callable
    # How far each result may be off, in units of the compute type's epsilon, before it is rounded
    # to its dtype; the same arguments. With it, both functions get float64 operands. Without it,
    # the reference gets them as they are, and must be matched exactly.
    slack: Callable | None = None
    # Tiny, finite and with every operand: transformations are tested on these.
    typical: Sequence[Sample]
    # Every argument, empty arrays, NaN and Inf.
    core: Sequence[Sample]
    # Sizes around vector and tile edges.
    edges: Sequence[Sample]
    # Enough work for several threads and cache blocks.
    large: Sequence[Sample]
    bad: Sequence[Bad]
    strategy: object  # Draws a Sample.
    keeps_sign_of_zero: bool = False
    # A second reference that an exact op may match instead, element by element.
    also_right: Callable | None = None
    # Whether an intermediate may be rounded to the operands' 16 bits: its size, like `slack`.
    narrow_slack: Callable | None = None

    @property
    def info(self):
        return REGISTRY[self.name]

    @property
    def dtypes(self):
        return self.info.dtypes.names

    def runs_on(self, backend):
        return self.info.runs_on(backend)

    def samples(self, tier, dtype):
        chosen = [*self.typical, *self.core] if tier == "core" else getattr(self, tier)
        return tuple(sample for sample in chosen if not sample.only or dtype in sample.only)

    def evaluate(self, function, sample, arrays):
        """Calls the reference or a slack."""
        if self.slack:
            arrays = {name: widen(value) for name, value in arrays.items()}
        with np.errstate(all="ignore"):
            return np.asarray(sample.call(function, arrays))

    def __repr__(self):
        return self.name


def sum_slack(length):
    """The error of a sum of `length` terms, relative to the sum of their sizes, in epsilons.

    Rounding errors add up like a random walk. The constant covers the steps around the sum.
    """
    return np.sqrt(length) + 4
