"""Layouts of images with 1 to 3 spatial axes, and the window that slides over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import lax

from jax_devops.core.checks import Checks, Shape

Sizes = int | Sequence[int]  # One for all spatial axes, or one for each.
Layout = Literal["NCHW", "NHWC", "NCW", "NWC", "NCDHW", "NDHWC"]
PaddingMode = Literal["SAME", "VALID"]
Padding = int | PaddingMode | Sequence[int | Sequence[int]]

_EACH = {1: "a sequence of 1", 2: "a pair", 3: "a triple"}
_SIDES = {
    1: "((left, right),)",
    2: "((top, bottom), (left, right))",
    3: "((front, back), (top, bottom), (left, right))",
}


def check_layout(check: Checks, layout: Any) -> Layout:
    return check.one_of("layout", layout, get_args(Layout))


def spatial_rank(layout: str) -> int:
    return len(layout) - 2


def is_channels_last(layout: str) -> bool:
    return layout.endswith("C")


def split_image(shape: Shape, rank: int, channels_last: bool) -> tuple[Any, Shape]:
    """The channels and the `rank` spatial sizes that end `shape`."""
    if channels_last:
        return shape[-1], tuple(shape[-rank - 1 : -1])
    return shape[-rank - 1], tuple(shape[-rank:])


def join_image(channels: Any, spatial: Shape, channels_last: bool) -> Shape:
    """The inverse of `split_image`, for sizes or labels."""
    return (*spatial, channels) if channels_last else (channels, *spatial)


class Window(NamedTuple):
    """The fields are the FFI attributes."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # Before and after each axis in turn.

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def pads(self) -> list[tuple[int, int]]:
        return list(zip(self.padding[::2], self.padding[1::2], strict=True))

    def output(self, image: Shape, kernel: Shape) -> Shape:
        return tuple(
            (image[i] + sum(self.pads[i]) - span) // self.stride[i] + 1
            for i, span in enumerate(spans_of(kernel, self.dilation))
        )


def spans_of(kernel: Shape, dilation: Shape) -> Shape:
    return tuple(step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True))


def _each(value: Any, rank: int) -> Sequence[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return value if isinstance(value, (tuple, list)) else (value,) * rank


def check_sizes(check: Checks, name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    """An int for each of `rank` spatial axes."""
    sizes = _each(value, rank)
    check.require(len(sizes) == rank, name, f"be one int or {_EACH[rank]}", sizes)
    return tuple(check.integer(name, size, least) for size in sizes)


def check_pads(check: Checks, padding: Any, rank: int) -> tuple[int, ...]:
    """Padding that is given in numbers, as `Window` holds it."""
    axes = _each(padding, rank)
    check.require(
        len(axes) == rank, "padding", f"be an int, {_EACH[rank]} or {_SIDES[rank]}", padding
    )
    return tuple(side for axis in axes for side in check.pair("padding", axis, 0))


def check_window(
    check: Checks,
    image: Shape,
    kernel: Shape,
    stride: Any,
    padding: Any,
    dilation: Any,
    *,
    name: str = "the dilated kernel",
) -> Window:
    """Has as many axes as `image`. Errors call the kernel `name`."""
    rank = len(image)
    stride = check_sizes(check, "stride", stride, rank, 1)
    dilation = check_sizes(check, "dilation", dilation, rank, 1)
    spans = spans_of(kernel, dilation)
    if isinstance(padding, str):
        mode = check.one_of("padding", padding, get_args(PaddingMode))
        padding = lax.padtype_to_pads(image, spans, stride, mode)
        known = not any(jax.export.is_symbolic_dim(n) for pads in padding for n in pads)
        check.require(known, "padding", f"not depend on the symbolic sizes {image}", repr(mode))
    window = Window(stride, dilation, check_pads(check, padding, rank))
    padded = tuple(image[i] + sum(window.pads[i]) for i in range(rank))
    fits = all(spans[i] <= padded[i] for i in range(rank))
    check.require(fits, name, f"fit in the padded image {padded}", spans)
    return window
