"""Reads a mask as conditions that all must hold, and those as the kernel's own options."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_devops.rewrite.graph import CAST, ON_SCALARS, evaluate
from jax_devops.rewrite.views import Arrays, Label, Labels, View, atoms, size_of, strides_of

# Positions, and the constants beside them, count only up to here. So no sum of them overflows.
_FARTHEST = 2**28
# a OP b, as sign * (a - b) + shift >= 0.
_COMPARISONS = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}
# No mask is spelled in a deeper expression, and the limit keeps rewriting linear.
_DEEPEST = 12


class Test(NamedTuple):
    """Holds where `(view == value) == equal`."""

    view: View
    value: Any
    equal: bool = True

    def read(self, arrays: Arrays, groups: Sequence[Labels]) -> Array:
        x = self.view.read(arrays, groups)
        return x == self.value if self.equal else x != self.value


class Bound(NamedTuple):
    """Holds where `constant + sum(factor * index) + sign * traced >= 0`."""

    constant: int = 0
    indices: tuple[tuple[int, Labels], ...] = ()
    view: View | None = None  # The traced part.
    sign: int = 0

    def times(self, sign: int) -> Bound:
        indices = tuple((sign * factor, labels) for factor, labels in self.indices)
        return Bound(sign * self.constant, indices, self.view, sign * self.sign)

    def plus(self, other: Bound) -> Bound | None:
        if self.view and other.view:
            return None
        constant, indices = self.constant + other.constant, self.indices + other.indices
        return Bound(constant, indices, self.view or other.view, self.sign + other.sign)

    @property
    def factors(self) -> dict[Label, Any]:
        total: dict[Label, Any] = collections.defaultdict(int)
        for factor, labels in self.indices:
            for label, stride in strides_of(labels).items():
                total[label] += factor * stride
        return {label: factor for label, factor in total.items() if factor != 0}

    def offset(self, arrays: Arrays, groups: Sequence[Labels]) -> Array:
        """All but the indices."""
        if self.view is None:
            return jnp.full([1] * len(groups), self.constant, jnp.int32)
        near = jnp.clip(self.view.read(arrays, groups), -4 * _FARTHEST, 4 * _FARTHEST)
        return self.constant + self.sign * near.astype(jnp.int32)

    def read(self, arrays: Arrays, groups: Sequence[Labels]) -> Array:
        total = self.offset(arrays, groups)
        for label, factor in self.factors.items():
            axis = next(i for i, group in enumerate(groups) if label in atoms(group))
            shape = [size_of(group) if i == axis else 1 for i, group in enumerate(groups)]
            index = lax.broadcasted_iota(jnp.int32, shape, axis)
            total = total + factor * (index // strides_of(groups[axis])[label] % label.size)
        return total >= 0


Condition = Test | Bound


def _is_position(view: View) -> bool:
    return view.node.dtype in (jnp.int32, jnp.int64)


def _counting(view: View) -> Bound | None:
    """Of a constant such as `np.arange(n)`."""
    values = np.asarray(view.node.array).ravel()
    counts = (values == values[0] + np.arange(values.size)).all()
    return Bound(int(values[0]), ((1, view.labels),)) if counts else None


def _affine(view: View, depth: int = _DEEPEST) -> Bound:
    """An integer as a Bound's sum. What cannot be taken apart is its traced part."""
    parts = None
    if view.scalar is not None and abs(view.scalar) < _FARTHEST:
        return Bound(int(view.scalar))
    if view.op == "iota" and view.axes:
        return Bound(0, ((1, view.axes[view.params["dimension"]]),))
    if view.node.array is not None:
        parts = _counting(view)
    elif depth and (outer := _inside(view)):
        parts = _affine(outer, depth - 1)
        parts = None if parts.view else parts
    elif depth and view.op == CAST and _is_position(view.args[0]):
        parts = _affine(view.args[0], depth - 1)
        parts = None if parts.view and parts.view.node.dtype == jnp.int64 else parts
    elif depth and view.op in ("add", "sub"):
        a, b = (_affine(x, depth // 2) for x in view.args)
        parts = a.plus(b.times(1 if view.op == "add" else -1))
    return parts if parts and abs(parts.constant) < _FARTHEST else Bound(0, (), view, 1)


def _bounds(view: View, wanted: bool) -> list[Bound] | None:
    """Of a comparison of positions."""
    sign, shift = _COMPARISONS[view.op or ""]
    sign, shift = (sign, shift) if wanted else (-sign, -1 - shift)
    small, large = view.args[::-1] if sign == 1 else view.args
    if not _is_position(small):
        return None
    below = [_affine(small)]
    if small.op == "abs":
        below = [_affine(small.args[0]).times(sign) for sign in (1, -1)]
    above = _affine(large)
    above = above._replace(constant=above.constant + shift)
    bounds = [above.plus(each.times(-1)) for each in below]
    return bounds if all(bound and bound.factors for bound in bounds) else None  # type: ignore[return-value]


class Switch(NamedTuple):
    """A value that is `on` where the test holds, and `off` elsewhere."""

    test: Test
    off: Any
    on: Any


def _inside(view: View) -> View | None:
    """An input of a body, as the enclosing graph has it."""
    return View(view.node.outer, view.labels) if view.node.outer else None


def switch(view: View, depth: int = _DEEPEST) -> Switch | None:
    """If the view has two values only, or is a bool."""
    node = view.node
    if node.array is not None and node.dtype != np.bool_:
        array = np.asarray(node.array)
        off, on = array.min(), array.max()
        return Switch(Test(view, on), off, on) if ((array == on) | (array == off)).all() else None
    if depth and (outer := _inside(view)) and (found := switch(outer, depth - 1)):
        # The body can only test for a level of 0, since XLA may round another one differently.
        for zero, other in ((found.on, found.off), (found.off, found.on)):
            if zero == 0:
                return Switch(Test(view, zero), other, zero)
    if depth and view.scalar is None and node.op in (*ON_SCALARS, "select_n") and view.args:
        # A cast between floats is a step of its own here, since it may round a value.
        args = [View(node.inputs[0], view.labels)] if node.op == CAST else view.args
        varying = [x for x in args if x.scalar is None]
        if len(varying) == 1 and (found := switch(varying[0], depth - 1)):
            levels = []
            for level in (found.off, found.on):
                values = [level if x.scalar is None else x.node.scalar for x in args]
                picks = node.op == "select_n" and args[0].node.dtype == np.bool_
                levels.append(values[1 + int(values[0])] if picks else evaluate(node, values))
            if all(level is not None for level in levels):
                return Switch(found.test, *levels)
    is_bool = node.dtype == np.bool_ and view.scalar is None
    return Switch(Test(view, np.True_), np.False_, np.True_) if is_bool else None


def _band(test: Test) -> list[Bound] | None:
    """Of a constant matrix that holds between two diagonals."""
    view = test.view
    if view.node.array is None or view.axes is None or len(axes := [*filter(None, view.axes)]) != 2:
        return None
    holds = (np.asarray(view.node.array).squeeze() == test.value) == test.equal
    (height, width), rows = holds.shape, np.flatnonzero(holds.any(1))
    if not rows.size:
        return None
    low = int((holds.argmax(1)[rows] - rows).min())
    high = int((width - 1 - holds[:, ::-1].argmax(1)[rows] - rows).max())
    if (holds != np.tri(height, width, high, bool) ^ np.tri(height, width, low - 1, bool)).any():
        return None
    ahead = Bound(0, ((1, axes[1]), (-1, axes[0])))
    sides = [(ahead._replace(constant=-low), 1 - height < low)]
    sides += [(ahead.times(-1)._replace(constant=high), high < width - 1)]
    return [bound for bound, hides in sides if hides]


def conditions(view: View, value: Any, depth: int = _DEEPEST) -> list[Condition]:
    """All of them hold exactly where the view has this value, which is one of two."""
    found = switch(view)
    if found is None or found.on == found.off or not depth:
        return [Test(view, value)]
    test = found.test._replace(equal=bool(value == found.on))
    view, op = test.view, test.view.op
    if outer := _inside(view):
        return _from_outside(test, outer, depth)
    if op == ("and" if test.equal else "or"):
        return [each for x in view.args for each in conditions(x, test.equal, depth // 2)]
    bounds = _bounds(view, test.equal) if op in _COMPARISONS else _band(test)
    return [test] if bounds is None else [*bounds]


def _from_outside(test: Test, outer: View, depth: int) -> list[Condition]:
    """A body can use only those conditions of the enclosing graph that read nothing."""
    levels = switch(outer)
    assert levels is not None
    wanted = [x for x in (levels.on, levels.off) if (x == test.value) == test.equal]
    if len(wanted) != 1:
        return [test]
    every = conditions(outer, wanted[0], depth - 1)
    static: list[Condition] = [each for each in every if each.view is None]
    return static if len(static) == len(every) else [*static, test]


def all_hold(each: Sequence[Condition], arrays: Arrays, groups: Sequence[Labels]) -> Array:
    return functools.reduce(operator.and_, [one.read(arrays, groups) for one in each])


class Mask:
    """Conditions, sorted into attention's options. `rows` index the queries."""

    def __init__(self, every: Sequence[Condition], rows: Labels, keys: Labels) -> None:
        self.every, self.rows, self.keys = every, rows, keys
        self.dense: list[Condition] = []
        # Key j is seen if lower <= j - i <= upper and j <= last. Each is the offset of a Bound.
        found: dict[tuple[int, int], Bound] = {}
        for each in every:
            kind = self._kind(each)
            known = found.get(kind) if kind else None
            if not isinstance(each, Bound) or kind is None or (known and not _alike(known, each)):
                self.dense.append(each)
            elif known is None or each.constant < known.constant:
                found[kind] = each
        self.upper, self.last = found.get((1, -1)), found.get((0, -1))
        self.lower = found[-1, 1].times(-1) if (-1, 1) in found else None
        lower, upper = self.lower, self.upper
        if lower and upper and (not _alike(lower, upper) or lower.constant > upper.constant):
            self.dense.append(found[-1, 1])
            self.lower = None

    def _kind(self, each: Condition) -> tuple[int, int] | None:
        """The factors of the query's and the key's position, if the kernel has such a bound."""
        if isinstance(each, Test) or (each.view and {*each.view.labels} & {*self.rows, *self.keys}):
            return None
        for kind in ((1, -1), (-1, 1), (0, -1)):
            indices = tuple(zip(kind, (self.rows, self.keys), strict=True))
            if each.factors == Bound(0, indices).factors:
                return kind
        return None

    @property
    def views(self) -> list[View]:
        return [each.view for each in self.every if each.view]

    @property
    def names(self) -> list[str]:
        band = "window" if self.lower else "causal" if self.upper else None
        return [*filter(None, [band, self.last and "kv_length", self.dense and "mask"])]  # type: ignore[list-item]

    @property
    def window(self) -> tuple[int, int] | None:
        if self.lower is None:
            return None
        return (self.upper.constant - self.lower.constant, 0) if self.upper else (0, 8 * _FARTHEST)

    @property
    def may_hide_a_row(self) -> bool:
        if self.dense or self.views:
            return True
        sizes = size_of(self.rows), size_of(self.keys)
        if self.lower and any(map(jax.export.is_symbolic_dim, sizes)):
            return True
        ends = [bound.constant for bound in (self.upper, self.last) if bound]
        if self.lower is None:
            return min(ends, default=0) < 0
        last = min(sizes[1] - 1, self.last.constant if self.last else sizes[1])
        return min(ends, default=0) < 0 or sizes[0] - 1 + self.lower.constant > last

    def operands(self, arrays: Arrays, batch: Sequence[Labels]) -> dict[str, Array]:
        optional = {}
        if self.dense:
            optional["mask"] = all_hold(self.dense, arrays, [*batch, self.rows, self.keys])
        if (side := self.upper or self.lower) and (side.view or side.constant):
            optional["q_offset"] = side.offset(arrays, batch)
        if self.last:
            optional["kv_length"] = self.last.offset(arrays, batch) + 1
        return optional


def _alike(a: Bound, b: Bound) -> bool:
    """Whether they have the same traced part."""
    return a.sign == b.sign and (a.view.is_same(b.view) if a.view and b.view else a.view is b.view)
