"""im2col and col2im, each the other's transpose."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName
from jax_devops.core import derivatives
from jax_devops.core.arrays import apply_transposed
from jax_devops.core.checks import Checks, Shape
from jax_devops.core.derivatives import Tangent
from jax_devops.core.dtypes import ALL, FLOATS, widen
from jax_devops.core.lowering import Launch, launch_as_storage
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo, per_result
from jax_devops.core.samples import Sample, describe, in_both_widths
from jax_devops.core.signature import Signature, batch_labels
from jax_devops.ops.window import Padding, Sizes, Window, check_window

# Both primitives take the same parameters: image (H, W), kernel_size and window.


def _im2col_signature(x: Any, *, image: Shape, kernel_size: Shape, window: Window) -> Signature:
    batch = batch_labels(x.ndim - 3)
    sizes = {
        "Taps": x.shape[-3] * math.prod(kernel_size),
        "Positions": math.prod(window.output(image, kernel_size)),
    }
    return Signature([(*batch, "C", "H", "W")], [(*batch, "Taps", "Positions")], [x.dtype], sizes)


def _col2im_signature(
    columns: Any, *, image: Shape, kernel_size: Shape, window: Window
) -> Signature:
    batch = batch_labels(columns.ndim - 2)
    sizes = {"C": columns.shape[-2] // math.prod(kernel_size), "H": image[0], "W": image[1]}
    return Signature(
        [(*batch, "Taps", "Positions")], [(*batch, "C", "H", "W")], [columns.dtype], sizes
    )


def _im2col(x: Array, *, image: Shape, kernel_size: Shape, window: Window) -> Array:
    batch, channels = x.shape[:-3], x.shape[-3]
    output = window.output(image, kernel_size)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + window.pads)
    for i in range(2):
        length = (output[i] - 1) * window.stride[i] + 1
        starts = [tap * window.dilation[i] for tap in range(kernel_size[i])]
        x = jnp.stack(
            [
                lax.slice_in_dim(x, start, start + length, window.stride[i], i - 2)
                for start in starts
            ],
            -3,
        )
    return x.reshape(*batch, channels * math.prod(kernel_size), math.prod(output))


def _col2im(columns: Array, **params: Any) -> Array:
    (shape,) = _col2im_signature(columns, **params).result_shapes([columns])
    return apply_transposed(functools.partial(_im2col, **params), shape, widen(columns))


def _launch(launch: Launch, x: Array, *, image: Shape, kernel_size: Shape, window: Window) -> Array:
    return launch_as_storage(launch, x, kernel_size=kernel_size, **window._asdict())


im2col_op = Op("im2col", _im2col_signature, _im2col, _launch)
col2im_op = Op("col2im", _col2im_signature, _col2im, _launch)
derivatives.linear_jvp(im2col_op, 0)
derivatives.linear_jvp(col2im_op, 0)


@derivatives.transpose(im2col_op)
def _im2col_transpose(ct: Array, _x: Any, **params: Any) -> list[Tangent]:
    if jnp.iscomplexobj(ct):
        return [lax.complex(col2im_op(ct.real, **params), col2im_op(ct.imag, **params))]
    return [col2im_op(ct if FLOATS.accepts(ct.dtype) else ct.astype(jnp.float32), **params)]


@derivatives.transpose(col2im_op)
def _col2im_transpose(ct: Array, _columns: Any, **params: Any) -> list[Tangent]:
    return [im2col_op(ct, **params)]


def im2col(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    backend: BackendName | None = None,
) -> Array:
    """Copies each window of `[N, C, H, W]` into a column of `[N, C * kh * kw, oh * ow]`.

    The order is that of `torch.nn.functional.unfold`, and the window is as in `conv`. Any dtype
    works. `N` may be left out, and is the only size that may be 0.

    >>> jd.im2col(jnp.arange(4).reshape(1, 2, 2), (2, 1)).tolist()
    [[0, 1], [2, 3]]
    """
    check = Checks("im2col")
    (x,) = check.arrays(IM2COL.dtypes, x=x)
    check.rank("x", x, 3, 4)
    check.require(0 not in x.shape[-3:], "x", "have C, H and W of at least 1", f"shape {x.shape}")
    image, kernel_size = x.shape[-2:], check.pair("kernel_size", kernel_size, 1)
    window = check_window(check, image, kernel_size, stride, padding, dilation)
    return im2col_op(
        x, image=image, kernel_size=kernel_size, window=window, backend=check.backend(backend)
    )


def col2im(
    columns: ArrayLike,
    output_size: Sizes,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    backend: BackendName | None = None,
) -> Array:
    """The transpose of `im2col`: adds float `[N, C * kh * kw, oh * ow]` into `[N, C, H, W]`.

    `output_size` is `(H, W)`. `N` may be left out.

    >>> jd.col2im(jnp.ones((2, 2)), (1, 3), (1, 2)).tolist()
    [[[1.0, 2.0, 1.0]]]
    """
    check = Checks("col2im")
    (columns,) = check.arrays(COL2IM.dtypes, columns=columns)
    check.rank("columns", columns, 2, 3)
    image, kernel_size = (
        check.pair("output_size", output_size, 1),
        check.pair("kernel_size", kernel_size, 1),
    )
    window = check_window(check, image, kernel_size, stride, padding, dilation)
    taps, positions = math.prod(kernel_size), math.prod(window.output(image, kernel_size))
    rows, got = columns.shape[-2], f"shape {columns.shape}"
    check.require(
        rows != 0 and rows % taps == 0,
        "columns",
        f"have a positive multiple of kh * kw = {taps} rows",
        got,
    )
    check.require(
        columns.shape[-1] == positions, "columns", f"have oh * ow = {positions} columns", got
    )
    return col2im_op(
        columns, image=image, kernel_size=kernel_size, window=window, backend=check.backend(backend)
    )


def im2col_sample(shape: Shape, kernel: int) -> Sample:
    sample = Sample("im2col", x=normal(*shape), kernel_size=kernel, padding=kernel // 2)
    return sample.using(label=f"{kernel}x{kernel}, {describe(shape)}")


def _col2im_sample(shape: Shape, kernel: int) -> Sample:
    """For an odd kernel, so that there is a column for each pixel."""
    batch, channels, height, width = shape
    columns, unfolded = (
        normal(batch, channels * kernel**2, height * width),
        im2col_sample(shape, kernel),
    )
    sample = Sample("col2im", columns=columns, output_size=(height, width), **unfolded.params)
    return sample.using(label=unfolded.label)


IM2COL = OpInfo(
    function=im2col,
    operands=["x"],
    dtypes=ALL,
    flops=per_result(0),
    exact=True,
    batched=Sample(
        "im2col", x=normal(BATCH, 2, 4, 5), kernel_size=(2, 3), stride=(1, 2), padding=1
    ),
    small=[im2col_sample((2, 3, 7, 9), 3)],
    large=[im2col_sample((2, 32, 28, 28), 3)],
    timed_on_cpu=[im2col_sample((8, 64, 28, 28), 3)],
    timed_on_gpu=in_both_widths(im2col_sample((32, 64, 56, 56), 3)),
)
COL2IM = OpInfo(
    function=col2im,
    operands=["columns"],
    dtypes=FLOATS,
    flops=lambda _result, columns, **_: math.prod(columns.shape),
    batched=Sample("col2im", columns=normal(BATCH, 8, 6), output_size=(3, 4), kernel_size=2),
    small=[_col2im_sample((2, 3, 7, 9), 3)],
    timed_on_cpu=[_col2im_sample((8, 64, 28, 28), 3)],
    timed_on_gpu=[_col2im_sample((32, 64, 56, 56), 3)],
)
