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
from jax_devops.nn._conv_equation import conv_on_kernels, conv_refusal
from jax_devops.nn._fallback import must_fall_back
from jax_devops.ops.window import spans_of

# Looked up now, since the drop-in may be assigned over it.
_original = lax.conv_general_dilated


@staged
def _pad(x: Array, *, config: tuple[tuple[int, int, int], ...]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), config)


def _without_negative_padding(
    x: Array, axes: Sequence[int], pads: Sequence[Any], dilation: Sequence[int]
) -> tuple[Array, list[Any], tuple[int, ...]]:
    """Dilates and pads each axis that is cropped, and returns what is left to do.

    XLA's CPU convolution can return garbage when it crops.
    """
    config, pads, dilation = [(0, 0, 0)] * x.ndim, list(pads), list(dilation)
    for i, axis in enumerate(axes):
        low, high = pads[i]
        if min(low, high) < 0:
            config[axis], pads[i], dilation[i] = (low, high, dilation[i] - 1), (0, 0), 1
    return _pad(x, config=tuple(config)) if any(map(any, config)) else x, pads, tuple(dilation)


def _check_groups(
    check: Checks,
    x: Array,
    w: Array,
    numbers: lax.ConvDimensionNumbers,
    features: Any,
    batches: Any,
) -> dict[str, int]:
    (batch, channels), (filters, per_group) = (
        [array.shape[axis] for axis in spec[:2]]
        for array, spec in zip((x, w), numbers, strict=False)
    )
    given = {"feature_group_count": (features, channels), "batch_group_count": (batches, batch)}
    counts = {name: check.integer(name, count, 1) for name, (count, _) in given.items()}
    for name, (count, size) in given.items():
        must = f"divide the {size} of lhs and the {filters} filters"
        check.require(size % count == 0 and filters % count == 0, name, must, count)
    check.require(1 in counts.values(), "one of the group counts", "be 1", counts)
    must = f"have {channels // features} input features"
    check.require(per_group == channels // features, "rhs", must, f"shape {w.shape}")
    return counts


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
    """`jax.lax.conv_general_dilated` on our kernels, for floats with up to three spatial axes.

    The layouts of `jd.conv` need no copy; others are transposed. With `lhs_dilation` it runs
    `jd.conv_transpose`, which spends no product on the gaps. `precision` is as in `jd.conv`:
    `"highest"` rules out Winograd's method, and no value lowers precision.

    >>> x, w = jnp.ones((1, 3, 8, 8)), jnp.ones((4, 3, 3, 3))
    >>> jd.nn.conv_general_dilated(x, w, (2, 2), "SAME").shape
    (1, 4, 4, 4)
    """
    check = Checks("conv_general_dilated")
    x, w = check.array("lhs", lhs), check.array("rhs", rhs)
    numbers = lax.conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    same = "have the same number of dimensions"
    check.require(x.ndim == w.ndim, "lhs and rhs", same, f"shapes {x.shape} and {w.shape}")
    ordered = x.ndim >= 2 and all(sorted(spec) == list(range(x.ndim)) for spec in numbers)
    must = f"order the {x.ndim} axes of each array, which include a batch and features"
    check.require(ordered, "dimension_numbers", must, numbers)
    spatial = x.ndim - 2
    given = {
        "window_strides": window_strides,
        "lhs_dilation": (1,) * spatial if lhs_dilation is None else lhs_dilation,
        "rhs_dilation": (1,) * spatial if rhs_dilation is None else rhs_dilation,
    }
    for name, values in given.items():
        check.require(len(values) == spatial, name, f"hold {spatial} values", values)
    steps = {name: tuple(check.integer(name, n, 1) for n in given[name]) for name in given}
    if isinstance(padding, str):
        spread = any(step > 1 for step in steps["lhs_dilation"])
        check.require(not spread, "padding", "be numbers with lhs_dilation", repr(padding))
        image = [x.shape[axis] for axis in numbers.lhs_spec[2:]]
        kernel = tuple(w.shape[axis] for axis in numbers.rhs_spec[2:])
        spans = spans_of(kernel, steps["rhs_dilation"])
        pads = lax.padtype_to_pads(image, spans, steps["window_strides"], padding)
    else:
        paired = np.shape(padding) == ((spatial, 2) if spatial else (0,))
        check.require(paired, "the padding argument", f"hold {spatial} pairs", padding)
        pads = [(check.integer("padding", a), check.integer("padding", b)) for a, b in padding]
    wanted = preferred_element_type
    params: dict[str, Any] = {
        **steps,
        **_check_groups(check, x, w, numbers, feature_group_count, batch_group_count),
        "padding": pads,
        "dimension_numbers": numbers,
        "precision": precision,
        "preferred_element_type": None if wanted is None else jax.dtypes.canonicalize_dtype(wanted),
        "out_sharding": out_sharding,
    }
    lacking = conv_refusal(jax.typeof(x), jax.typeof(w), **params)
    if not must_fall_back(check.op, {lacking: True} if lacking else {}):
        return conv_on_kernels(x, w, **params)
    params["padding"] = padding
    if not isinstance(padding, str):
        x, params["padding"], params["lhs_dilation"] = _without_negative_padding(
            x, numbers.lhs_spec[2:], pads, steps["lhs_dilation"]
        )
    return _original(x, w, **params)
