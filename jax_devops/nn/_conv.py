"""Convolution with `lax`'s dimension numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import FLOATS, compute_dtype
from jax_devops.nn._fallback import is_sharded, must_fall_back, names_algorithm
from jax_devops.ops.conv import conv


def _convolve(
    x: Array,
    w: Array,
    numbers: lax.ConvDimensionNumbers,
    strides: Sequence[int],
    pads: Sequence[Any],
    dilation: Sequence[int],
    groups: int,
) -> Array:
    """Uses the layout that `x` is in, where it is in one of ours. One spatial axis is a row."""
    (n, c, *image), (o, i, *kernel), (out_n, out_c, *out_image) = numbers
    for axis, (low, high) in zip(image, pads, strict=True):
        crop = [(0, 0, 0)] * x.ndim
        crop[axis] = (min(low, 0), min(high, 0), 0)
        x = lax.pad(x, np.zeros((), x.dtype), crop) if min(low, high) < 0 else x
    last = c == x.ndim - 1
    x = lax.transpose(x, (n, *image, c) if last else (n, c, *image))
    w = lax.transpose(w, (*kernel, i, o) if last else (o, i, *kernel))
    missing = 2 - len(image)
    x_height, w_height = ([1], [0]) if last else ([2], [2])
    y = conv(
        lax.expand_dims(x, x_height * missing),
        lax.expand_dims(w, w_height * missing),
        stride=[1] * missing + list(strides),
        padding=[(0, 0)] * missing + np.maximum(pads, 0).tolist(),
        dilation=[1] * missing + list(dilation),
        groups=groups,
        layout="NHWC" if last else "NCHW",
    )
    order = (out_n, *out_image, out_c) if last else (out_n, out_c, *out_image)
    return lax.transpose(lax.squeeze(y, x_height * missing), np.argsort(order).tolist())


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.conv_general_dilated` on our kernels, for floats with one or two spatial axes.

    NCHW with OIHW and NHWC with HWIO need no copy; other layouts are transposed. Three spatial
    axes, `lhs_dilation` and `batch_group_count` run the original. Every
    `lax.Precision` is met, since the kernels never drop precision.

    >>> x, w = jnp.ones((1, 3, 8, 8)), jnp.ones((4, 3, 3, 3))
    >>> jd.nn.conv_general_dilated(x, w, (2, 2), "SAME").shape
    (1, 4, 4, 4)
    """
    check = Checks("conv_general_dilated")
    x, w = check.array("lhs", lhs), check.array("rhs", rhs)
    numbers = lax.conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    spatial = x.ndim - 2
    dilation = (1,) * spatial if rhs_dilation is None else rhs_dilation
    for name, values in (("window_strides", window_strides), ("rhs_dilation", dilation)):
        check.require(len(values) == spatial, name, f"hold {spatial} values", values)
    image = [x.shape[axis] for axis in numbers.lhs_spec[2:]]
    spans = [
        (w.shape[axis] - 1) * step + 1
        for axis, step in zip(numbers.rhs_spec[2:], dilation, strict=True)
    ]
    pads = (
        lax.padtype_to_pads(image, spans, window_strides, padding)
        if isinstance(padding, str)
        else padding
    )
    paired = np.shape(pads) == ((spatial, 2) if spatial else (0,))
    check.require(paired, "padding", f"hold {spatial} pairs", padding)
    wanted = (
        x.dtype
        if preferred_element_type is None
        else jax.dtypes.canonicalize_dtype(preferred_element_type)
    )
    lacking = {
        f"{spatial}-D convolution": spatial not in (1, 2),
        "lhs_dilation": lhs_dilation is not None and any(step != 1 for step in lhs_dilation),
        "batch_group_count": batch_group_count != 1,
        "an empty window or result": any(
            not 0 < span <= size + sum(pad) or size + sum(min(n, 0) for n in pad) < 0
            for span, size, pad in zip(spans, image, pads, strict=True)
        ),
        f"dtype {x.dtype}": not FLOATS.accepts(x.dtype),
        f"preferred_element_type={wanted}": wanted not in (x.dtype, compute_dtype(x.dtype)),
        f"precision={precision}": names_algorithm(precision),
        "sharding beyond the batch axis": is_sharded(x, numbers.lhs_spec[1:])
        or is_sharded(w, numbers.rhs_spec),
    }
    if must_fall_back(check.op, lacking):
        return lax.conv_general_dilated(
            x,
            w,
            window_strides,
            padding,
            lhs_dilation,
            rhs_dilation,
            dimension_numbers,
            feature_group_count,
            batch_group_count,
            precision,
            preferred_element_type,
            out_sharding,
        )
    x, w = (operand.astype(wanted) for operand in check.arrays(FLOATS, lhs=x, rhs=w))
    y = _convolve(x, w, numbers, window_strides, pads, dilation, feature_group_count)
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
