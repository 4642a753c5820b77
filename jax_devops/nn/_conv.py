"""Convolution with `lax`'s dimension numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_devops.core.arrays import staged
from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import FLOATS, compute_dtype
from jax_devops.nn._fallback import is_sharded, must_fall_back, names_algorithm, surely
from jax_devops.ops.conv import conv

# Looked up now, since the drop-in may be assigned over it.
_original = lax.conv_general_dilated


@staged
def _pad(x: Array, *, config: tuple[tuple[int, int, int], ...]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), config)


def _without_negative_padding(
    x: Array, axes: Sequence[int], pads: Sequence[Any], dilation: Sequence[int]
) -> tuple[Array, list[Any], list[int]]:
    """Dilates and pads each axis that is cropped, and returns what is left to do.

    Our kernels do not crop, and XLA's CPU convolution can return garbage when it does.
    """
    config, pads, dilation = [(0, 0, 0)] * x.ndim, list(pads), list(dilation)
    for i, axis in enumerate(axes):
        low, high = pads[i]
        if min(low, high) < 0:
            config[axis], pads[i], dilation[i] = (low, high, dilation[i] - 1), (0, 0), 1
    return _pad(x, config=tuple(config)) if any(map(any, config)) else x, pads, dilation


def _convolve(
    x: Array,
    w: Array,
    numbers: lax.ConvDimensionNumbers,
    strides: Sequence[int],
    pads: Sequence[Any],
    dilation: Sequence[int],
    groups: int,
    precision: Any,
) -> Array:
    """Uses the layout that `x` is in, where it is in one of ours. One spatial axis is a row."""
    (n, c, *image), (o, i, *kernel), (out_n, out_c, *out_image) = numbers
    last = c == x.ndim - 1
    x = lax.transpose(x, (n, *image, c) if last else (n, c, *image))
    w = lax.transpose(w, (*kernel, i, o) if last else (o, i, *kernel))
    missing = 2 - len(image)
    x_height, w_height = ([1], [0]) if last else ([2], [2])
    y = conv(
        lax.expand_dims(x, x_height * missing),
        lax.expand_dims(w, w_height * missing),
        stride=[1] * missing + list(strides),
        padding=[(0, 0)] * missing + [tuple(pad) for pad in pads],
        dilation=[1] * missing + list(dilation),
        groups=groups,
        layout="NHWC" if last else "NCHW",
        precision=precision,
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
    axes, `lhs_dilation` and `batch_group_count` run the original. `precision` is as in `jd.conv`:
    `"highest"` rules out Winograd's method, and no value lowers precision.

    >>> x, w = jnp.ones((1, 3, 8, 8)), jnp.ones((4, 3, 3, 3))
    >>> jd.nn.conv_general_dilated(x, w, (2, 2), "SAME").shape
    (1, 4, 4, 4)
    """
    check = Checks("conv_general_dilated")
    x, w = check.array("lhs", lhs), check.array("rhs", rhs)
    numbers = lax.conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    spatial = x.ndim - 2
    dilation = (1,) * spatial if rhs_dilation is None else rhs_dilation
    spacing = (1,) * spatial if lhs_dilation is None else lhs_dilation
    steps = {"window_strides": window_strides, "lhs_dilation": spacing, "rhs_dilation": dilation}
    for name, values in steps.items():
        check.require(len(values) == spatial, name, f"hold {spatial} values", values)
    if not isinstance(padding, str):
        paired = np.shape(padding) == ((spatial, 2) if spatial else (0,))
        check.require(paired, "padding", f"hold {spatial} pairs", padding)
        padding = [(check.integer("padding", a), check.integer("padding", b)) for a, b in padding]
        x, padding, spacing = _without_negative_padding(x, numbers.lhs_spec[2:], padding, spacing)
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
    wanted = (
        x.dtype
        if preferred_element_type is None
        else jax.dtypes.canonicalize_dtype(preferred_element_type)
    )
    lacking = {
        f"{spatial}-D convolution": spatial not in (1, 2),
        "lhs_dilation": any(step != 1 for step in spacing),
        "batch_group_count": batch_group_count != 1,
        "an empty window or result": not surely(
            lambda: all(
                0 < span <= size + sum(pad)
                for span, size, pad in zip(spans, image, pads, strict=True)
            )
        ),
        "symbolic padding": any(jax.export.is_symbolic_dim(n) for pad in pads for n in pad),
        f"dtype {x.dtype}": not FLOATS.accepts(x.dtype),
        f"preferred_element_type={wanted}": wanted not in (x.dtype, compute_dtype(x.dtype)),
        f"precision={precision}": names_algorithm(precision),
        "sharding beyond the batch axis": is_sharded(x, numbers.lhs_spec[1:])
        or is_sharded(w, numbers.rhs_spec),
    }
    if must_fall_back(check.op, lacking):
        return _original(
            x,
            w,
            window_strides,
            padding,
            tuple(spacing),
            rhs_dilation,
            dimension_numbers,
            feature_group_count,
            batch_group_count,
            precision,
            preferred_element_type,
            out_sharding,
        )
    x, w = (operand.astype(wanted) for operand in check.arrays(FLOATS, lhs=x, rhs=w))
    y = _convolve(x, w, numbers, window_strides, pads, dilation, feature_group_count, precision)
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
