"""What each public op says about itself. Shape rules, docs, `check`, `bench` and tests read it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jax_devops.backend.base import XLA
from jax_devops.backend.targets import HANDLERS
from jax_devops.core.dtypes import Dtypes

if TYPE_CHECKING:
    from jax_devops.core.samples import Sample

# By name, in the order in which jax_devops/__init__.py imports them.
REGISTRY: dict[str, OpInfo] = {}


class Cost(NamedTuple):
    flops: int  # Of the textbook algorithm. A multiply-add is two, and any other function one.
    bytes: int  # The least that must be read and written.


def per_result(count: int) -> Callable[..., int]:
    """The `flops` of an op that does this much for each element of its result."""
    return lambda result, **_: count * result.size


@dataclass(frozen=True, eq=False, kw_only=True)
class OpInfo:
    """The record of a public op, which joins REGISTRY. Its primitives are `core.op.Op`s."""

    function: Callable[..., jax.Array]
    # The arguments that take arrays, or lists of them. The others are static.
    operands: Sequence[str]
    # Those of the main operands.
    dtypes: Dtypes
    # Takes the result's type, then all the function's arguments by keyword.
    flops: Callable[..., int]
    # Takes the same, and gives the bytes of its operands that it need not read.
    unread: Callable[..., int] = lambda *_, **__: 0

    # Its result is defined bit for bit.
    exact: bool = False
    # Its arithmetic is that of matrix products, so it may be bound by that and not by memory.
    product: bool = False
    # Float operands whose derivative is defined as zero.
    constants: Sequence[str] = ()
    # The FFI targets that only its derivatives call.
    gradient_targets: Sequence[str] = ()

    # Tiny, with a BATCH axis: for sharding and export. Stored artifacts hold it, so it stays as is.
    batched: Sample
    # For `check`, in every dtype: odd sizes that end inside a vector and a tile, and every operand.
    small: Sequence[Sample]
    # For `check`: enough tiles to fill a large GPU, but short sums, which the CPU soon works out.
    large: Sequence[Sample] = ()
    # For `bench`. A GPU's take far longer than a launch, and move more than its cache holds.
    timed_on_cpu: Sequence[Sample]
    timed_on_gpu: Sequence[Sample] = ()

    def __post_init__(self) -> None:
        REGISTRY[self.name] = self

    @property
    def name(self) -> str:
        return self.function.__name__

    def runs_on(self, backend: str) -> bool:
        """Whether the back end has the op at all. It may still refuse a dtype or an option."""
        return backend == XLA.name or (backend, self.name) in HANDLERS

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every argument of a call, by name."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def _operand_types(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _abstract(arguments[name]) for name in self.operands}

    def result_type(self, arguments: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
        """Runs the op's own checks and signature on abstract operands, so the two agree."""

        def call(traced: dict[str, Any]) -> jax.Array:
            return self.function(
                **{name: _substitute(value, traced.get(name)) for name, value in arguments.items()}
            )

        result = jax.eval_shape(call, self._operand_types(arguments))
        return jax.ShapeDtypeStruct(result.shape, result.dtype)

    def cost(self, *args: Any, **kwargs: Any) -> Cost:
        """Of the call with these arguments. Only the operands' shapes and dtypes are looked at."""
        arguments = self.bind(*args, **kwargs) | {"backend": XLA.name}
        result = self.result_type(arguments)
        arrays = [*jax.tree.leaves(self._operand_types(arguments)), result]
        size = sum(x.size * x.dtype.itemsize for x in arrays)
        return Cost(self.flops(result, **arguments), size - self.unread(result, **arguments))

    def __repr__(self) -> str:
        return self.name


def _abstract(value: Any) -> Any:
    """The type of an operand, or None for what the op itself should see."""
    if isinstance(value, (list, tuple)):
        return [_abstract(each) for each in value]
    if hasattr(value, "shape") and not jax.tree_util.all_leaves([value]):
        return jax.tree.map(_abstract, value)
    if isinstance(value, type) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return None
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "OSUMm":
        return None
    return jax.ShapeDtypeStruct(
        tuple(value.shape), value.dtype, weak_type=getattr(value, "weak_type", False)
    )


def _substitute(value: Any, traced: Any) -> Any:
    if isinstance(traced, list):
        return list(map(_substitute, value, traced))
    return value if traced is None else traced
