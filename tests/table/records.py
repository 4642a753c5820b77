"""What the table says about an op."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from tests.table.dtypes import widen
from tests.table.tensors import Tensor


class Sample:
    """The arguments of one call. Tensors are operands and the rest are static parameters."""

    def __init__(self, *, only=None, **arguments):
        self.only = only  # The dtypes that this sample is for, if not all.
        self.tensors = {k: v for k, v in arguments.items() if isinstance(v, Tensor)}
        self.params = {k: v for k, v in arguments.items() if k not in self.tensors}
        self.finite = all(tensor.finite for tensor in self.tensors.values())
        self._label = " ".join(f"{name}={value!r}" for name, value in arguments.items())

    def operands(self, dtype, seed=0):
        rng = np.random.default_rng([zlib.crc32(self._label.encode()), seed])
        return {name: tensor.make(rng, dtype) for name, tensor in self.tensors.items()}

    def __repr__(self):
        return self._label

    def __hash__(self):
        return hash(self._label)

    def __eq__(self, other):
        return repr(self) == repr(other)


class Bad:
    """A float32 call that raises `error`, with a message that names `argument` and has `was`."""

    def __init__(self, error, argument, was, /, **arguments):
        self.error, self.argument, self.was = error, argument, was
        self.sample = Sample(**arguments)


def by_keyword(function, operands, params):
    return function(**operands, **params)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    name: str
    dtypes: Sequence[str]
    # NumPy code for the op's meaning, with the op's own arguments.
    reference: Callable
    # How far each result may be off, in units of the compute type's epsilon, before it is rounded
    # to its dtype; the same arguments. With it, both functions get float64 operands. Without it,
    # the reference gets them as they are, and must be matched exactly.
    slack: Callable | None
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
    apply: Callable = by_keyword
    keeps_sign_of_zero: bool = False
    # A second reference that an exact op may match instead, element by element.
    also_right: Callable | None = None
    # Whether an intermediate may be rounded to the operands' 16 bits: its size, like `slack`.
    narrow_slack: Callable | None = None
    # Float operands whose derivative is defined as zero.
    constants: Sequence[str] = ()

    def samples(self, tier, dtype):
        chosen = [*self.typical, *self.core] if tier == "core" else getattr(self, tier)
        return tuple(sample for sample in chosen if sample.only is None or dtype in sample.only)

    def evaluate(self, function, operands, params):
        """Calls the reference or a slack."""
        if self.slack:
            operands = {name: widen(value) for name, value in operands.items()}
        with np.errstate(all="ignore"):
            return np.asarray(self.apply(function, operands, params))

    def bind(self, function, sample, **options):
        """`function` of a dict of operands alone."""
        return functools.partial(self.apply, function, params={**sample.params, **options})

    def __repr__(self):
        return self.name


def sum_slack(length):
    """The error of a sum of `length` terms, relative to the sum of their sizes, in epsilons.

    Rounding errors add up like a random walk. The constant covers the steps around the sum.
    """
    return np.sqrt(length) + 4
