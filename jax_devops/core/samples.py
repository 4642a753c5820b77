"""A sample call: the one format that records, `check`, benchmarks and tests share."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jax_devops.core.operands import BATCH, Operand, normal
from jax_devops.core.registry import REGISTRY, Cost, OpInfo


def _replace(name: str, value: Any, new: Callable[[str, Operand], Any]) -> Any:
    """`value` with `new(name, operand)` for each Operand in it, or in its lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(_replace(f"{name}[{i}]", item, new) for i, item in enumerate(value))
    return new(name, value) if isinstance(value, Operand) else value


class Sample:
    """`op(*positional, **keywords)`, with an Operand in place of each array.

    `op` is the name of an op or any function. It may be left out where the caller brings its own.
    """

    dtype = "float32"
    # Whether the gradient of every float operand is computed too.
    backward = False
    # For a function that has no record to say so: whether its result is defined bit for bit.
    exact = False
    # What `str` shows in place of the arguments.
    label = ""

    def __init__(
        self, op: Any = "", /, *positional: Any, only: Collection[str] = (), **keywords: Any
    ) -> None:
        self.op, self.positional, self.keywords = op, positional, keywords
        self.only = only  # The dtypes that it is for, if not all.

    def using(self, **changes: Any) -> Self:
        """A copy with other attributes, such as `dtype`, `backward` or `label`."""
        other = copy.copy(self)
        for name, value in changes.items():
            getattr(self, name)  # Refuses a misspelt one.
            setattr(other, name, value)
        return other

    def plus(self, **operands: Operand) -> Sample:
        label = f"{self.label} + {', '.join(operands)}"
        return self.using(label=label, keywords=self.keywords | operands)

    def with_batch(self, size: Any) -> Sample:
        def sized(_: str, operand: Operand) -> Operand:
            shape = tuple(size if n == BATCH else n for n in operand.shape)
            return dataclasses.replace(operand, shape=shape)

        positional, keywords = self._arguments(sized)
        return self.using(positional=positional, keywords=keywords)

    def _arguments(self, new: Callable[[str, Operand], Any]) -> tuple[tuple, dict[str, Any]]:
        positional = _replace("", self.positional, new)
        return positional, {name: _replace(name, x, new) for name, x in self.keywords.items()}

    @property
    def operands(self) -> dict[str, Operand]:
        """In the order of the arguments. An item of a list has a name like `arrays[0]`."""
        found: dict[str, Operand] = {}
        self._arguments(found.setdefault)
        return found

    @property
    def params(self) -> dict[str, Any]:
        """The keywords that hold no operand."""
        taken = {name.partition("[")[0] for name in self.operands}
        return {name: value for name, value in self.keywords.items() if name not in taken}

    @property
    def finite(self) -> bool:
        return all(operand.finite for operand in self.operands.values())

    def arrays(self, dtype: str | None = None, seed: int = 0) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([zlib.crc32(repr(self).encode()), seed])
        return {name: x.make(rng, dtype or self.dtype) for name, x in self.operands.items()}

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(operand.shape, np.dtype(operand.dtype(self.dtype)))
            for name, operand in self.operands.items()
        }

    def call(self, function: Callable[..., Any], arrays: Mapping[str, Any], **extra: Any) -> Any:
        """Calls anything that has the op's signature."""
        positional, keywords = self._arguments(lambda name, _: arrays[name])
        return function(*positional, **keywords | extra)

    def run(self, arrays: Mapping[str, Any], **extra: Any) -> Any:
        return self.call(self.op if callable(self.op) else self.info.function, arrays, **extra)

    @property
    def info(self) -> OpInfo:
        return REGISTRY[self.op]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return self.info.result_type(self.call(self.info.bind, self.types(), backend="xla"))

    def cotangent(self) -> np.ndarray:
        result = self.result
        return normal(*result.shape).make(np.random.default_rng(0), result.dtype)

    @property
    def _cost(self) -> Cost:
        return self.call(self.info.cost, self.types())

    @property
    def flops(self) -> int:
        """Of its matrix products, whose two gradients each cost what they do."""
        return self._cost.flops * (3 if self.backward else 1) if self.info.product else 0

    @property
    def bytes(self) -> int:
        return self._cost.bytes * (2 if self.backward else 1)

    def _key(self) -> tuple[Any, ...]:
        return self.op, repr(self), self.dtype, self.backward, self.label

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and self._key() == other._key()

    def __repr__(self) -> str:
        keywords = (f"{name}={value!r}" for name, value in self.keywords.items())
        return " ".join([*map(repr, self.positional), *keywords])

    def __str__(self) -> str:
        op = "" if callable(self.op) else self.op
        dtype = "" if self.dtype == "float32" else f", {self.dtype}"
        return f"{op} {self.label or repr(self)}{dtype}{', with gradients' * self.backward}".strip()


def describe(sizes: Iterable[int], params: Mapping[str, Any] | None = None) -> str:
    """For a label, such as `8x64 axis=0`."""
    notes = (name if value is True else f"{name}={value}" for name, value in (params or {}).items())
    return " ".join(["x".join(map(str, sizes)), *notes])


def unary(op: str, *shape: int, **params: Any) -> Sample:
    return Sample(op, x=normal(*shape, scale=3), **params).using(label=describe(shape, params))


def in_bfloat16(*samples: Sample, backward: bool = False) -> list[Sample]:
    return [sample.using(dtype="bfloat16", backward=backward) for sample in samples]


def in_both_widths(*samples: Sample) -> list[Sample]:
    return [*samples, *in_bfloat16(*samples)]
