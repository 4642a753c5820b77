"""Calls of the ops with random operands, for checking and for timing."""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_devops as jd
from jax_devops.cli.output import UsageError

Shape = tuple[int, ...]

# Large operands repeat this many random values, which is far quicker than drawing them all. It is
# a prime, so that no two rows of a usual width are alike.
_PERIOD = 1_000_003


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_PERIOD)


@dataclasses.dataclass(frozen=True)
class Operand:
    shape: Shape
    scale: float = 1.0
    # If given, values lie between 0 and this, and are not Gaussian.
    below: float | None = None
    # If not the case's own.
    dtype: str | None = None

    def make(self, dtype: str, seed: int) -> np.ndarray:
        kind, size = np.dtype(self.dtype or dtype), math.prod(self.shape)
        start = seed * 100_019
        values = _noise().take(np.arange(start, start + min(size, _PERIOD)), mode="wrap")
        if self.below is not None:
            values = (values * 1000 % 1) * self.below
        elif kind.kind in "iu":
            values = (values * 1000).astype(np.int64)
        elif kind.kind == "b":
            values = values > -1
        else:
            values = self.scale * (values + 1j * values[::-1] if kind.kind == "c" else values)
        return np.resize(values.astype(kind), self.shape)


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    sizes: str
    operands: Mapping[str, Operand]
    params: Mapping[str, Any]
    forward_flops: float = 0
    dtype: str = "float32"
    # Whether the gradient of every operand is computed too.
    backward: bool = False

    def using(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def plus(self, **operands: Operand) -> "Case":
        sizes = f"{self.sizes} + {', '.join(operands)}"
        return self.using(sizes=sizes, operands={**self.operands, **operands})

    def arrays(self, seed: int = 0) -> dict[str, np.ndarray]:
        operands = enumerate(self.operands.items(), seed * len(self.operands))
        return {name: operand.make(self.dtype, index) for index, (name, operand) in operands}

    def call(self, function: Callable[..., Any], arrays: Mapping[str, Any], **extra: Any) -> Any:
        """Calls anything that has the op's signature."""
        params = {**self.params, **extra}
        if self.op == "concat":
            return function([arrays[name] for name in self.operands], **params)
        return function(**arrays, **params)

    def run(self, arrays: Mapping[str, Any], **extra: Any) -> Any:
        return self.call(getattr(jd, self.op), arrays, **extra)

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(operand.shape, jnp.dtype(operand.dtype or self.dtype))
            for name, operand in self.operands.items()
        }

    @functools.cached_property
    def result(self) -> jax.ShapeDtypeStruct:
        return self.call(getattr(jd.shapes, self.op), self.types(), backend="xla")

    def cotangent(self) -> np.ndarray:
        return Operand(self.result.shape).make(self.result.dtype.name, seed=9)

    @property
    def flops(self) -> float:
        """Of the textbook algorithm, in which a product's two gradients each cost what it does."""
        return self.forward_flops * (3 if self.backward else 1)

    @property
    def bytes(self) -> int:
        """The least that must be read and written."""
        once = sum(x.size * x.dtype.itemsize for x in (*self.types().values(), self.result))
        return once * (2 if self.backward else 1)

    def __str__(self) -> str:
        dtype = "" if self.dtype == "float32" else f", {self.dtype}"
        return f"{self.op} {self.sizes}{dtype}{', with gradients' * self.backward}"


def select(cases: Iterable[Case], options: argparse.Namespace) -> list[Case]:
    chosen = [
        case
        for case in cases
        if (not options.op or case.op in options.op)
        and (not options.dtype or case.dtype in options.dtype)
        and (not options.only or options.only.search(str(case)))
    ]
    if not chosen:
        raise UsageError("no case matches these options")
    return chosen


def _text(shape: Iterable[int], params: Mapping[str, Any] | None = None) -> str:
    notes = (name if value is True else f"{name}={value}" for name, value in (params or {}).items())
    return " ".join(["x".join(map(str, shape)), *notes])


def unary(op: str, *shape: int, **params: Any) -> Case:
    return Case(op, _text(shape, params), {"x": Operand(shape, scale=3)}, params)


def cross(*shape: int, **params: Any) -> Case:
    return Case("cross", _text(shape, params), dict.fromkeys("ab", Operand(shape)), params)


def concat(rows: int, *widths: int) -> Case:
    parts = {f"x{index}": Operand((rows, width)) for index, width in enumerate(widths)}
    return Case("concat", f"{rows}x({'+'.join(map(str, widths))})", parts, {"axis": 1})


def batch_norm(*shape: int, axis: int = 1) -> Case:
    vector = Operand((shape[axis],))
    operands = {"x": Operand(shape), "scale": vector, "bias": vector, "mean": vector}
    operands["var"] = Operand(vector.shape, below=2)
    params = {"axis": axis, "epsilon": 0.1}
    return Case("batch_norm", _text(shape, {"axis": axis}), operands, params)


def gemm(m: int, k: int, n: int, batch: Shape = (), **params: Any) -> Case:
    a = Operand((*batch, k, m) if params.get("trans_a") else (*batch, m, k))
    b = Operand((*batch, n, k) if params.get("trans_b") else (*batch, k, n), k**-0.5)
    sizes = (*batch, m, k, n)
    return Case("gemm", _text(sizes, params), {"a": a, "b": b}, params, 2 * math.prod(sizes))


def conv(shape: Shape, filters: int, kernel: int, **params: Any) -> Case:
    """Of images [N, C, H, W] in either layout, padded by half the kernel unless told otherwise."""
    batch, channels, height, width = shape
    depth = channels // params.get("groups", 1)
    sizes = f"{kernel}x{kernel}, {_text(shape)} to {_text([filters], params)}"
    x, w = shape, (filters, depth, kernel, kernel)
    if params.get("layout") == "NHWC":
        x, w = (batch, height, width, channels), (kernel, kernel, depth, filters)
    params = {"padding": kernel // 2, **params}
    reach = params.get("dilation", 1) * (kernel - 1) + 1 - 2 * params["padding"]
    pixels = math.prod((size - reach) // params.get("stride", 1) + 1 for size in (height, width))
    operands = {"x": Operand(x), "w": Operand(w, (depth * kernel**2) ** -0.5)}
    return Case("conv", sizes, operands, params, 2 * batch * pixels * math.prod(w))


def attention(
    heads: int, queries: int, keys: int, dim: int, batch: int = 1, kv_heads: int = 0, **params: Any
) -> Case:
    count = _text([batch, heads] if batch > 1 else [heads]) + (f"/{kv_heads}" if kv_heads else "")
    sizes = f"{count} heads, {queries}x{keys}, D {_text([dim], params)}"
    rows = Operand((batch, kv_heads or heads, keys, dim))
    operands = {"q": Operand((batch, heads, queries, dim)), "k": rows, "v": rows}
    seen = queries * keys
    if params.get("causal"):
        seen = sum(min(row + 1, keys) for row in range(queries))
    params = {**params, "grouped": True} if kv_heads else params
    return Case("attention", sizes, operands, params, 4 * batch * heads * seen * dim)


def im2col(shape: Shape, kernel: int) -> Case:
    params = {"kernel_size": kernel, "padding": kernel // 2}
    return Case("im2col", f"{kernel}x{kernel}, {_text(shape)}", {"x": Operand(shape)}, params)


def col2im(shape: Shape, kernel: int) -> Case:
    """For an odd kernel, so that there is a column for each pixel."""
    batch, channels, height, width = shape
    columns = Operand((batch, channels * kernel**2, height * width))
    unfolded = im2col(shape, kernel)
    params = {**unfolded.params, "output_size": (height, width)}
    return Case("col2im", unfolded.sizes, {"columns": columns}, params)


def border(op: str, shape: Shape, boxes: int, pool_size: int) -> Case:
    batch, channels, height, width = shape
    operands = {
        "features": Operand(shape if op == "border_align" else (batch, height, width, channels)),
        "boxes": Operand((batch, boxes, 4), below=min(height, width) - 1),
    }
    sizes = f"{_text(shape)}, {boxes} boxes of {pool_size}"
    return Case(op, sizes, operands, {"pool_size": pool_size})
