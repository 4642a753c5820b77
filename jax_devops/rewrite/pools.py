"""Windowed maxima and sums, and the gradient that JAX derives from a maximum."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_devops.ops.conv import conv
from jax_devops.ops.pooling import avg_pool, max_pool
from jax_devops.rewrite.activations import epilogues
from jax_devops.rewrite.counts import flops_of
from jax_devops.rewrite.graph import Node
from jax_devops.rewrite.match import Match, Miss, common_dtype, is_close
from jax_devops.rewrite.views import Arrays, View, fresh_axes

_SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


class _Windows:
    """An equation's windows as the pools take them. All other axes are images or channels."""

    def __init__(self, params: dict[str, Any], shape: tuple[Any, ...]) -> None:
        names = ("window_dimensions", "window_strides", "padding")
        axes = [(w, s, tuple(p)) for w, s, p in zip(*map(params.get, names), strict=True)]  # type: ignore[arg-type]
        sliding = [index for index, axis in enumerate(axes) if axis != (1, 1, (0, 0))]
        if any(
            n != 1 for n in (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
        ):
            raise Miss("our kernels lack dilated windows")
        if not sliding or sliding[-1] - sliding[0] >= len(_SPATIAL):
            raise Miss("our kernels take windows on one to three neighbouring axes")
        self.start, self.stop = sliding[0], sliding[-1] + 1
        window, stride, padding = zip(*axes[self.start : self.stop], strict=True)
        if any(map(jax.export.is_symbolic_dim, jax.tree.leaves(axes))):
            raise Miss("its window has a symbolic size")
        self.last = math.prod(shape[self.stop :]) != 1
        spatial = _SPATIAL[len(window)]
        layout = f"N{spatial}C" if self.last else f"NC{spatial}"
        self.window, self.options = window, {"stride": stride, "padding": padding, "layout": layout}

    def images(self, x: Array) -> Array:
        before, image = x.shape[: self.start], x.shape[self.start : self.stop]
        if self.last:
            return lax.reshape(x, (math.prod(before), *image, math.prod(x.shape[self.stop :])))
        return lax.reshape(x, (math.prod(before[:-1]), math.prod(before[-1:]), *image))

    def run(self, op: str, x: Array, backend: Any) -> Array:
        options: Any = self.options | {"backend": backend}
        if op != "conv":
            return (max_pool if op == "max_pool" else avg_pool)(x, self.window, **options)
        # A mean times its size would not give a count exactly.
        channels = x.shape[-1 if self.last else 1]
        shape = (*self.window, 1, channels) if self.last else (channels, 1, *self.window)
        return conv(x, jnp.ones(shape, x.dtype), groups=channels, precision="highest", **options)


def pool(anchor: Node, _freezing: bool) -> Iterator[Match]:
    if anchor.op == "select_and_scatter_add" and anchor.params["select_prim"] is not lax.ge_p:
        return
    windows = _Windows(anchor.params, anchor.inputs[-1].shape)
    axes = [fresh_axes(node) for node in anchor.inputs]
    operands = [View(node, sum(each, ())) for node, each in zip(anchor.inputs, axes, strict=True)]
    root = result = View.of(anchor)
    op, size = "conv" if anchor.op == "reduce_window_sum" else "max_pool", math.prod(windows.window)
    for epilogue in epilogues(anchor) if op == "conv" else ():
        total, scale = epilogue.root.unscaled()
        only_scales = total.source.node is anchor and epilogue.root.node.size == anchor.size
        if only_scales and epilogue.anchor.axes and is_close(scale * size, 1, anchor.dtype):
            root, result, op = epilogue.root, epilogue.anchor, "avg_pool"
            break
    dtype = common_dtype(root, *operands)

    def build(arrays: Arrays, backend: Any) -> Array:
        *cotangent, x = (
            windows.images(view.read(arrays, each, sum(each, ())).astype(dtype))
            for view, each in zip(operands, axes, strict=True)
        )
        run = functools.partial(windows.run, op, backend=backend)
        y = jax.vjp(run, x)[1](*cotangent)[0] if cotangent else run(x)
        assert result.axes is not None
        return root.write(lax.reshape(y, anchor.shape), result.axes)

    flops = flops_of(anchor.eqn)
    yield Match(
        op=op,
        extras=["gradient"] * (len(operands) - 1),
        root=root,
        operands=operands,
        build=build,
        dtype=dtype,
        first=anchor,
        flops=flops,
        flops_per_example=flops,
    )
