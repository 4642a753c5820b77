"""Traces a pure function of any pytrees."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jax_devops.backend.base import BackendError
from jax_devops.backend.choice import Choice, choose

_IMPURE = (
    "{}: fn must be pure, as for jax.jit, but it changed one of its arguments. Take a Flax NNX "
    "model apart with nnx.split, merge it within fn, and return its new state."
)


class _Slot(enum.Enum):
    ARRAY = enum.auto()


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct))


def _stays_the_same(leaf: Any) -> bool:
    """Whether it is a value or a function, and not an object whose attributes may change."""
    if isinstance(leaf, MethodType):
        return _stays_the_same(leaf.__self__)
    if type(leaf).__hash__ is object.__hash__:
        return hasattr(leaf, "__name__")
    try:
        hash(leaf)
    except TypeError:
        return False
    return True


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays. It passes through `jax.jit` as it is."""

    tree: Any
    leaves: tuple[Any, ...]

    @classmethod
    def split(
        cls, value: Any, traced: Callable[[Any], bool] = is_array
    ) -> tuple[list[Any], Skeleton]:
        leaves, tree = jax.tree.flatten(value)
        flags = list(map(traced, leaves))
        rest = tuple(_Slot.ARRAY if flag else x for x, flag in zip(leaves, flags, strict=True))
        return [x for x, flag in zip(leaves, flags, strict=True) if flag], cls(tree, rest)

    def fill(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return self.tree.unflatten([next(given) if x is _Slot.ARRAY else x for x in self.leaves])

    @property
    def key(self) -> Any:
        """Tells apart what a function could, such as 1 and True. None if nothing can."""
        others = [(index, x) for index, x in enumerate(self.leaves) if x is not _Slot.ARRAY]
        if not all(_stays_the_same(x) for _, x in others):
            return None
        named = ((i, type(x), repr(x) if isinstance(x, (float, complex)) else x) for i, x in others)
        return self.tree, *named

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Skeleton):
            return self is other
        key = self.key
        return key is not None and bool(key == other.key)

    def __hash__(self) -> int:
        return hash(self.tree)


class Invocation(NamedTuple):
    """A function and its arguments, as one pytree. A module's weights are thus arguments too."""

    fn: Any
    args: Any
    kwargs: Any

    @classmethod
    def of(cls, fn: Any, args: Any, kwargs: Any) -> Invocation:
        return cls(None if jax.tree_util.all_leaves([fn]) else fn, args, kwargs)


class Traced(NamedTuple):
    program: ClosedJaxpr
    result: Skeleton


def trace(caller: str, fn: Any, arrays: Sequence[Any], invocation: Skeleton) -> Traced:
    results = []

    def flat(*tracers: Any) -> list[Any]:
        call = invocation.fill(tracers)
        tree: Any
        before, tree = jax.tree.flatten(call)
        outputs, result = Skeleton.split(
            (fn if call.fn is None else call.fn)(*call.args, **call.kwargs)
        )
        after, tree_after = jax.tree.flatten(call)
        if tree != tree_after or any(
            a is not b and is_array(a) for a, b in zip(before, after, strict=True)
        ):
            raise ValueError(_IMPURE.format(caller))
        results.append(result)
        return outputs

    flat.__name__ = name_of(fn)
    try:
        program = jax.make_jaxpr(flat)(*arrays)
    except Exception as error:
        # Flax itself notices a change to a model that fn closes over.
        if type(error).__name__ == "TraceContextError":
            raise ValueError(_IMPURE.format(caller)) from error
        raise
    return Traced(program, results[0])


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def require_callable(caller: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{caller}: fn must be callable, got {type(fn).__name__} {fn!r:.60}")


def available_choice(caller: str, backend: Any) -> Choice:
    choice = choose(caller, backend)
    if choice.named and (reason := choice.named.unavailable()):
        raise BackendError(f"{caller}: back end {choice.named.name!r} is not available: {reason}")
    return choice
