"""Knows an activation by what it computes, and finds the epilogues that end in one."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax import Array, lax

from jax_devops.core.arrays import standard_promotion
from jax_devops.core.dtypes import FLOATS
from jax_devops.rewrite import jaxprs
from jax_devops.rewrite.graph import Graph, Node
from jax_devops.rewrite.match import Step, Wake, conform, is_close, steps_to, wake_of
from jax_devops.rewrite.views import Arrays, View

# Coefficients by the powers of z and of a function of z, which is called the gate.
Polynomial = dict[tuple[int, int], float]
_Z_TIMES_GATE = {(1, 1): 1.0}
_GELU = math.sqrt(8 / math.pi)
# Each smooth activation is z * gate(u), with this gate and this u.
_SMOOTH: dict[str, tuple[str, Polynomial]] = {
    "silu": ("logistic", {(1, 0): 1}),
    "gelu": ("logistic", {(1, 0): _GELU, (3, 0): 0.044715 * _GELU}),
    "gelu_exact": ("normal_cdf", {(1, 0): 1}),
}
# f(u) = offset + factor * gate(inner * u), as (gate, offset, factor, inner).
_FUNCTIONS = {
    "logistic": ("logistic", 0, 1, 1),
    "tanh": ("logistic", -1, 2, 2),
    "erf": ("normal_cdf", -1, 2, math.sqrt(2)),
    "erfc": ("normal_cdf", 0, 2, -math.sqrt(2)),
}
# The input of an activation is at most this many ends before its result.
_MOST_ENDS = 4


class _NoActivation(Exception):
    pass


def _sum(*terms: tuple[tuple[int, int], float]) -> Polynomial:
    total: Polynomial = collections.defaultdict(float)
    for powers, coefficient in terms:
        total[powers] += coefficient
    return {powers: coefficient for powers, coefficient in total.items() if coefficient != 0}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    pairs = itertools.product(a.items(), b.items())
    return _sum(*(((i + k, j + n), x * y) for ((i, j), x), ((k, n), y) in pairs))


def _times(a: Polynomial, factor: float) -> Polynomial:
    return _product(a, {(0, 0): factor})


class _Expansion:
    """Expands a value into a polynomial, so that all spellings of a formula come out alike."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.z: View | None = None
        self.gate: tuple[str, Polynomial] | None = None
        self.budget = 64  # Shared values are expanded again at each use.

    def __call__(self, view: View) -> Polynomial:
        self.budget -= 1
        if view.scalar is not None:
            return {(0, 0): view.scalar}
        if view.node is self.node and view.is_same(self.z or view):
            self.z = view
            return {(1, 0): 1}
        if self.budget < 0 or view.node.position <= self.node.position:
            raise _NoActivation
        op, args = view.op, view.args
        if op in ("add", "sub"):
            a, b = map(self, args)
            return _sum(*a.items(), *_times(b, 1 if op == "add" else -1).items())
        if op == "mul":
            return _product(*map(self, args))
        if op == "neg":
            return _times(self(args[0]), -1)
        if op == "div":
            return _product(self(args[0]), self._reciprocal(args[1]))
        if view.exponent == -1:
            return self._reciprocal(args[0])
        if (power := view.exponent) in (2, 3):
            return functools.reduce(_product, [self(args[0])] * int(power))
        if op in _FUNCTIONS:
            gate, offset, factor, inner = _FUNCTIONS[op]
            return _sum(((0, 0), offset), (self._gate(gate, args[0], inner), factor))
        raise _NoActivation

    def _reciprocal(self, view: View) -> Polynomial:
        if view.scalar:
            return {(0, 0): 1 / view.scalar}
        if (found := view.beside_scalar("add")) and found[1] == 1 and found[0].op == "exp":
            return {self._gate("logistic", found[0].args[0], -1): 1}
        raise _NoActivation

    def _gate(self, name: str, argument: View, factor: float) -> tuple[int, int]:
        u = _times(self(argument), factor)
        if self.gate is not None:
            raise _NoActivation
        self.gate = name, u
        return 0, 1


def _smooth(view: View, node: Node) -> tuple[str, View] | None:
    def agree(a: Polynomial, b: Polynomial) -> bool:
        return a.keys() == b.keys() and all(is_close(a[key], b[key], view.node.dtype) for key in a)

    expansion = _Expansion(node)
    try:
        whole = expansion(view)
    except _NoActivation:
        return None
    if expansion.z and expansion.gate and agree(whole, _Z_TIMES_GATE):
        for name, (gate, u) in _SMOOTH.items():
            if gate == expansion.gate[0] and agree(expansion.gate[1], u):
                return name, expansion.z
    return None


def _relu(view: View) -> tuple[str, View] | None:
    node = view.node
    if node.op == "custom_jvp_call" and node.eqn and len(node.inputs) == 1:
        body = Graph.of_body(node.eqn, node.inputs)
        result = View(body.outputs[0], view.labels)
        if (found := _relu(result)) and found[1].is_same(View(body.inputs[0], view.labels)):
            same_type = node.inputs[0].aval == node.aval
            return ("relu", View(node.inputs[0], view.labels)) if same_type else None
    elif node.op == "max" and (operands := view.beside_scalar("max")) and operands[1] == 0:
        return "relu", operands[0]
    return None


class Epilogue(NamedTuple):
    """`root = activation(steps(anchor))`."""

    root: View
    anchor: View
    steps: list[Step]
    activation: str | None

    def around(self, build: Callable[[Arrays, Any, Any], Array]) -> Callable[[Arrays, Any], Array]:
        """Turns a `build` that also takes the activation into a Match's."""
        if self.activation == "relu":
            return functools.partial(_with_own_slope, self.root.node, build)
        return lambda arrays, backend: build(arrays, backend, self.activation)


def _with_own_slope(relu: Node, build: Callable[..., Array], arrays: Arrays, backend: Any) -> Array:
    """Fuses a relu, but differentiates the user's own, whose slope at 0 may be any."""
    eqn, aval, nodes = relu.eqn, relu.aval, list(arrays)
    assert eqn is not None

    def run(activation: str | None, *values: Array) -> Array:
        return conform(build(dict(zip(nodes, values, strict=True)), backend, activation), aval)

    @standard_promotion()
    def apart(*values: Array) -> Array:
        z = run(None, *values)
        if eqn.primitive is lax.max_p:
            return lax.max(z, lax.full_like(z, 0, shape=()))
        return jaxprs.bind(eqn, z)[0]

    return jaxprs.differentiated_as(apart, functools.partial(run, "relu"))(*arrays.values())


def _activation(view: View, before: list[Node]) -> tuple[str | None, View]:
    smooth = (_smooth(view, node) for node in before[: -_MOST_ENDS - 1 : -1])
    return _relu(view) or next(filter(None, smooth), None) or (None, view)


def epilogues(anchor: Node) -> Iterator[Epilogue]:
    """All that could fold into the anchor's kernel, the longest first."""
    wake: Wake = wake_of(anchor)
    for index in reversed(range(len(wake.ends))):
        root = View.of(wake.ends[index])
        if FLOATS.accepts(root.node.dtype):
            activation, z = _activation(root, wake.ends[:index]) if index else (None, root)
            if z.node in wake.nodes and (found := steps_to(z, anchor, wake)):
                yield Epilogue(root, *found, activation)
