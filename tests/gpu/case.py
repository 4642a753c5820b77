"""Small calls that together launch every GPU kernel, on an emulator or on a real GPU."""

import dataclasses
import functools
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

# Of the largest element of the exact result. 16-bit results are rounded once, and attention's
# probabilities once more.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-17, "float64": 2**-44}


@dataclasses.dataclass(frozen=True)
class Lazy:
    """An array that is drawn when its case runs."""

    draw: Callable[[np.random.Generator], np.ndarray]


def normal(shape, dtype, scale=1.0):
    def draw(rng):
        values = rng.standard_normal(shape)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            values = values + 1j * rng.standard_normal(shape)
        return np.asarray(scale * values).astype(jnp.dtype(dtype))

    return Lazy(draw)


def integers(shape, dtype, low, high):
    return Lazy(lambda rng: np.asarray(rng.integers(low, high, shape)).astype(jnp.dtype(dtype)))


def bools(shape):
    return Lazy(lambda rng: np.asarray(rng.random(shape) < 0.5))


def _is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _widen(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64) if _is_inexact(x) else x


class Case:
    """`function(*args, **kwargs, backend=...)`, which must agree with plain JAX in float64.

    `grad` adds the gradient of every float array. `tol` replaces the dtype's tolerance, and 0
    asks for what plain JAX gives in the arrays' own dtypes.
    """

    def __init__(self, name, function, *args, grad=False, tol=None, **kwargs):
        self.name, self.function, self.grad, self.tol = name, function, grad, tol
        self._leaves, self._tree = jax.tree.flatten((args, kwargs))
        self._compiled = jax.jit(self._evaluate, static_argnums=0)

    def __repr__(self):
        return self.name

    @functools.cached_property
    def arrays(self):
        """By position among the leaves of the arguments."""
        rng = np.random.default_rng(0)
        leaves = [leaf.draw(rng) if isinstance(leaf, Lazy) else leaf for leaf in self._leaves]
        return {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}

    def _evaluate(self, backend, arrays):
        def call(floats):
            leaves = dict(enumerate(self._leaves)) | arrays | floats
            args, kwargs = jax.tree.unflatten(self._tree, leaves.values())
            return self.function(*args, **kwargs, backend=backend)

        if not self.grad:
            return {"result": call({})}
        result, pull_back = jax.vjp(call, {i: x for i, x in arrays.items() if _is_inexact(x)})
        # Sixteenths, which every dtype holds exactly.
        weights = np.random.default_rng(1).integers(-16, 17, result.shape) / 16
        return {"result": result, "gradient": pull_back(jnp.asarray(weights, result.dtype))[0]}

    def run(self, backend):
        with jax.enable_x64(True):
            return jax.device_get(self._compiled(backend, self.arrays))

    @functools.cached_property
    def _expected(self):
        arrays = self.arrays if self.tol == 0 else jax.tree.map(_widen, self.arrays)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(self._compiled("xla", arrays))

    def check(self, backend):
        found = jax.tree.leaves_with_path(self.run(backend))
        for (path, got), want in zip(found, jax.tree.leaves(self._expected), strict=True):
            where = f"{self.name}{jax.tree_util.keystr(path)}"
            assert got.shape == want.shape, where
            if self.tol == 0 or not _is_inexact(got):
                assert got.dtype == want.dtype, where
                np.testing.assert_array_equal(_widen(got), _widen(want), where)
                continue
            want = _widen(want)
            largest = np.max(np.abs(want), where=np.isfinite(want), initial=0)
            tolerance = self.tol or TOLERANCES[jnp.finfo(got.dtype).dtype.name]
            np.testing.assert_allclose(_widen(got), want, 0, tolerance * largest, err_msg=where)


def all_cases():
    """Those of every cases_*.py whose names match the regular expression in GPU_CASES."""
    files = sorted(Path(__file__).parent.glob("cases_*.py"))
    lists = [importlib.import_module(f"{__package__}.{file.stem}").CASES for file in files]
    pattern = os.environ.get("GPU_CASES", "")
    return [case for cases in lists for case in cases if re.search(pattern, case.name)]
