"""The sliding window of conv, im2col and col2im."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import lax

from jax_devops.core.checks import Checks, Shape

Pair = int | Sequence[int]
Layout = Literal["NCHW", "NHWC"]
PaddingMode = Literal["SAME", "VALID"]
Padding = int | PaddingMode | Sequence[int] | Sequence[Sequence[int]]


class Window(NamedTuple):
    """The fields are the FFI attributes."""

    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding: tuple[int, ...]  # Top, bottom, left, right.

    @property
    def pads(self) -> list[tuple[int, int]]:
        top, bottom, left, right = self.padding
        return [(top, bottom), (left, right)]

    def output(self, image: Shape, kernel: Shape) -> Shape:
        return tuple(
            (image[i] + sum(self.pads[i]) - self.dilation[i] * (kernel[i] - 1) - 1)
            // self.stride[i]
            + 1
            for i in range(2)
        )


def _padding(
    check: Checks, padding: Any, image: Shape, spans: Shape, stride: Shape
) -> tuple[int, ...]:
    if isinstance(padding, str):
        mode = check.one_of("padding", padding, get_args(PaddingMode))
        padding = lax.padtype_to_pads(image, spans, stride, mode)
        known = not any(jax.export.is_symbolic_dim(n) for pads in padding for n in pads)
        check.require(known, "padding", f"not depend on the symbolic sizes {image}", repr(mode))
    if isinstance(padding, np.ndarray):
        padding = padding.tolist()
    if not isinstance(padding, (tuple, list)):
        padding = (padding, padding)
    check.require(
        len(padding) == 2, "padding", "be an int, a pair or ((top, bottom), (left, right))", padding
    )
    return (*check.pair("padding", padding[0], 0), *check.pair("padding", padding[1], 0))


def check_window(
    check: Checks, image: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any
) -> Window:
    stride, dilation = check.pair("stride", stride, 1), check.pair("dilation", dilation, 1)
    spans = tuple(dilation[i] * (kernel[i] - 1) + 1 for i in range(2))
    window = Window(stride, dilation, _padding(check, padding, image, spans, stride))
    padded = tuple(image[i] + sum(window.pads[i]) for i in range(2))
    check.require(
        spans[0] <= padded[0] and spans[1] <= padded[1],
        "the dilated kernel",
        f"fit in the padded image {padded}",
        spans,
    )
    return window
