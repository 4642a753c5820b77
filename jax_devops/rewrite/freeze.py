"""freeze."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Primitive, Var
from jax.interpreters import mlir

from jax_devops.backend.choice import BackendName
from jax_devops.rewrite import jaxprs
from jax_devops.rewrite.hoisting import Hoisted
from jax_devops.rewrite.rewriter import Rewriter
from jax_devops.rewrite.stacks import read_in_place
from jax_devops.rewrite.tracing import (
    Invocation,
    Skeleton,
    Traced,
    available_choice,
    is_array,
    name_of,
    require_callable,
    trace,
)

Result = TypeVar("Result")

# Passes the prepared arrays on, unless they are being exported.
_prepared_p = Primitive("jax_devops_frozen")
_prepared_p.multiple_results = True
_prepared_p.def_impl(lambda *arrays: arrays)
_prepared_p.def_abstract_eval(lambda *avals: avals)


def _lower_prepared(ctx: Any, *values: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        raise ValueError(
            "freeze: a frozen function cannot be exported, since what it prepared belongs to this "
            "machine and release. Export jax.jit(jd.accelerate(fn)) instead."
        )
    return values


mlir.register_lowering(_prepared_p, _lower_prepared)


def _constant(value: Any) -> Any:
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Program:
    """For one type of arguments. It holds no weights, since JAX's caches may keep it."""

    hoisted: Hoisted
    run: Callable[..., Any]
    result: Skeleton


class _Store:
    """The weights and what was made of them. Equal formulas share one array."""

    def __init__(self, weights: list[Array]) -> None:
        self._weights = weights
        self._numbers: dict[Any, int] = {("weight", i): i for i in range(len(weights))}
        self._arrays = dict(enumerate(weights))
        self._operands: dict[_Program, list[Array]] = {}
        self._lock = threading.RLock()

    def _number(self, *formula: Any) -> int:
        return self._numbers.setdefault(formula, len(self._numbers))

    def _numbered(self, hoisted: Hoisted) -> dict[Var, int]:
        steps = hoisted.preparation(hoisted.stored)
        numbers = {var: index for index, var in enumerate(hoisted.weights)}
        for var, value in jaxprs.constants(steps).items():
            numbers[var] = self._number(var.aval, _constant(value))
        for eqn in steps.eqns:
            operands = [
                (x.aval, _constant(x.val)) if isinstance(x, Literal) else numbers[x]
                for x in eqn.invars
            ]
            for index, var in enumerate(eqn.outvars):
                numbers[var] = self._number(eqn.primitive, index, *eqn.params.items(), *operands)
        return {var: numbers[var] for var in hoisted.stored}

    def operands(self, program: _Program) -> list[Array]:
        with self._lock:
            if program not in self._operands:
                numbers = self._numbered(program.hoisted)
                missing = {n: var for var, n in numbers.items() if n not in self._arrays}
                if missing:
                    steps = program.hoisted.preparation(list(missing.values()))
                    with jax.core.eval_context():
                        made = jax.jit(jaxprs.value_of(steps))(*self._weights)
                    self._arrays.update(zip(missing, made, strict=True))
                self._operands[program] = [self._arrays[n] for n in numbers.values()]
            return self._operands[program]

    def clear(self) -> None:
        for each in (self._weights, self._arrays, self._operands):
            each.clear()


@dataclass(frozen=True)
class Recipe:
    """A frozen function without the values of its weights."""

    fn: Any
    backend: Any
    weights: Sequence[Any]
    params: Skeleton

    def rewritten(self, args: Any, kwargs: Any) -> tuple[Traced, Rewriter]:
        """The weights are the program's first inputs."""
        call = Invocation(None, (self.params.fill(self.weights), *args), kwargs)
        arrays = jax.tree.leaves((args, kwargs))
        # Every leaf of the arguments is traced, and they follow those of the params.
        leaves = self.params.leaves + Skeleton.split(arrays, lambda _: True)[1].leaves
        skeleton = Skeleton(jax.tree.structure(call), leaves)
        program, result = trace("freeze", self.fn, [*self.weights, *arrays], skeleton)
        rewrite = Rewriter(available_choice("freeze", self.backend), freezing=True)
        return Traced(rewrite(program, len(self.weights)), result), rewrite

    def program(self, *args: Any, **kwargs: Any) -> _Program:
        (program, result), _ = self.rewritten(args, kwargs)
        hoisted = Hoisted.of(program, len(self.weights))
        rest = jaxprs.value_of(read_in_place(hoisted.rest()))

        def run(prepared: list[Array], arguments: Any) -> list[Array]:
            return rest(*_prepared_p.bind(*prepared), *jax.tree.leaves(arguments))

        run.__name__ = name_of(self.fn)
        return _Program(hoisted, jax.jit(run), result)


class Frozen(Generic[Result]):
    """What `freeze` returns. Its prepared arrays are arguments: a constant is copied by XLA."""

    def __init__(self, recipe: Recipe, weights: list[Array]) -> None:
        self.recipe, self._store = recipe, _Store(weights)
        # It computes nothing, but gives a program for exactly the calls that JAX would trace anew.
        self._program = jax.jit(lambda *args, **kwargs: recipe.program(*args, **kwargs))
        weakref.finalize(self, self._store.clear)

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        program = self._program(*args, **kwargs)
        return program.result.fill(program.run(self._store.operands(program), (args, kwargs)))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As a jitted function's, with the prepared arrays as constants."""
        return jax.jit(lambda *args, **kwargs: self(*args, **kwargs)).trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def __repr__(self) -> str:
        return f"<frozen {name_of(self.recipe.fn)}>"


def freeze(
    fn: Callable[..., Result], params: Any, *, backend: BackendName | None = None
) -> Frozen[Result]:
    """Returns a jitted `run`, with `run(*args)` equal to `accelerate(fn)(params, *args)`.

    What depends on `params` alone is done once, at the first call that needs it: casts, transposes,
    and folding norms into weights, also for layers that are stacked under `scan`. All input shapes
    share that work, and dropping `run` frees it.

    `run` traces Python numbers, as `jax.jit` does. It is not differentiable in `params`, and cannot
    be exported.

    >>> run = jd.freeze(lambda w, x: x @ jnp.exp(w).T, jnp.zeros((3, 2)))
    >>> run(jnp.ones(2)).tolist()
    [2.0, 2.0, 2.0]
    """
    require_callable("freeze", fn)
    if backend is not None:
        available_choice("freeze", backend)
    leaves, skeleton = Skeleton.split(params, is_array)
    for leaf in leaves:
        if isinstance(leaf, (jax.core.Tracer, jax.ShapeDtypeStruct)):
            raise TypeError(
                f"freeze: params must be concrete arrays, got {type(leaf).__name__}. To "
                "differentiate, map or trace them, use jd.accelerate."
            )
    with jax.core.eval_context():
        # A NumPy array is copied, since its owner may change it.
        weights = [x if isinstance(x, jax.Array) else jnp.array(x) for x in leaves]
    return Frozen(Recipe(fn, backend, [jax.typeof(x) for x in weights], skeleton), weights)
