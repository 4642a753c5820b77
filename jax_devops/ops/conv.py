"""conv, and the checks and samples that conv_transpose shares with it."""

from __future__ import annotations

import math
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core.arrays import staged, with_rank
from jax_devops.core.checks import Checks, Shape
from jax_devops.core.dtypes import FLOATS
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo
from jax_devops.core.samples import Sample, describe, in_bfloat16
from jax_devops.ops import epilogue
from jax_devops.ops.conv_geometry import Geometry, join_weights, split_weights
from jax_devops.ops.conv_ops import conv_op, input_grad_op, weight_grad_op
from jax_devops.ops.precision import Precision, is_highest
from jax_devops.ops.window import (
    Layout,
    Padding,
    Sizes,
    check_layout,
    check_window,
    is_channels_last,
    join_image,
    spatial_rank,
    split_image,
)


@staged
def _convolve(
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    geometry: Geometry,
    activation: str | None,
    backend: Choice,
) -> Array:
    core = geometry.core_rank
    addends = ([] if bias is None else [bias]) + (
        [] if residual is None else [with_rank(residual, core)]
    )
    y = conv_op(
        with_rank(x, core),
        w,
        *addends,
        geometry=geometry,
        has_bias=bias is not None,
        activation=activation,
        backend=backend,
    )
    return lax.squeeze(y, range(core - x.ndim))


def check_axes(check: Checks, x: Array, w: Array, layout: Any) -> tuple[int, bool]:
    """The number of spatial axes, and whether channels come last."""
    rank, last = spatial_rank(check_layout(check, layout)), is_channels_last(layout)
    for name, array, ranks in (("x", x, (rank + 1, rank + 2)), ("w", w, (rank + 2,))):
        must = f"have rank {' or '.join(map(str, ranks))} in layout {layout}"
        check.require(array.ndim in ranks, name, must, f"shape {array.shape}")
    _, _, kernel = split_weights(w.shape, rank, last)
    least = " x ".join("1" * rank)
    check.require(0 not in kernel, "w", f"have a kernel of at least {least}", f"shape {w.shape}")
    return rank, last


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: Layout = "NCHW",
    residual: ArrayLike | None = None,
    activation: epilogue.Activation | None = None,
    precision: Precision = None,
    backend: BackendName | None = None,
) -> Array:
    """Cross-correlation of floats in 1-D, 2-D or 3-D, then `activation(y + bias + residual)`.

    `x` is `[N, C, H, W]` and `w` is `[O, C / groups, kh, kw]`; with `layout="NHWC"` they are
    `[N, H, W, C]` and `[kh, kw, C / groups, O]`. `"NCW"` and `"NWC"` have one spatial axis in place
    of those two, and `"NCDHW"` and `"NDHWC"` three. `N` may be left out. `bias` is `[O]`, and
    `residual` broadcasts to the result. `activation` is None, `"relu"`, `"gelu"`, `"gelu_exact"` or
    `"silu"`.

    `stride` and `dilation` are an int, or one for each spatial axis. `padding` is that too, or
    `(before, after)` for each axis, `"SAME"` or `"VALID"`. The result has
    `oh = (H + before + after - dilation * (kh - 1) - 1) // stride + 1` rows, which must be at
    least 1.

    `precision` takes what `jax.lax`'s products take, and None follows
    `jax.default_matmul_precision`. `"highest"`, or a dot algorithm, rules out the CPU's Winograd
    method, in derivatives too. No value lowers precision.

    >>> jd.conv(jnp.ones((1, 3, 8, 8)), jnp.ones((4, 3, 3, 3)), stride=2, padding=1).shape
    (1, 4, 4, 4)
    """
    check = Checks("conv")
    given = {
        name: value for name, value in (("bias", bias), ("residual", residual)) if value is not None
    }
    x, w, *rest = check.arrays(CONV.dtypes, x=x, w=w, **given)
    addends = dict(zip(given, rest, strict=True))
    rank, last = check_axes(check, x, w, layout)
    channels, image = split_image(x.shape, rank, last)
    filters, per_group, kernel = split_weights(w.shape, rank, last)
    groups = check.integer("groups", groups, 1)
    check.require(
        channels % groups == 0 and filters % groups == 0,
        "groups",
        f"divide the {channels} channels and the {filters} filters",
        groups,
    )
    check.require(
        per_group == channels // groups,
        "w",
        f"have C / groups = {channels // groups} input channels in layout {layout}",
        f"shape {w.shape}",
    )
    window = check_window(check, image, kernel, stride, padding, dilation)
    geometry = Geometry(last, groups, window, image, kernel, is_highest(check, precision))
    if "bias" in addends:
        check.shape("bias", addends["bias"], (filters,))
    if "residual" in addends:
        result = x.shape[: -rank - 1] + join_image(filters, geometry.output, last)
        check.broadcasts_to("residual", addends["residual"], result)
    return _convolve(
        x,
        w,
        addends.get("bias"),
        addends.get("residual"),
        geometry=geometry,
        activation=check.one_of("activation", activation, epilogue.ACTIVATIONS),
        backend=check.backend(backend),
    )


def filter_size(w: Any, layout: str) -> int:
    return math.prod(w.shape[:-1] if is_channels_last(layout) else w.shape[1:])


def layer_sample(op: str, shape: Shape, filters: int, kernel: int, **params: Any) -> Sample:
    """Of images [N, C, ...] in any layout, with `filters` channels in the result."""
    batch, channels, *image = shape
    last, groups = is_channels_last(params.get("layout", "NCHW")), params.get("groups", 1)
    outer, inner = (filters, channels) if op == "conv" else (channels, filters)
    taps = (kernel,) * len(image)
    x = normal(batch, *join_image(channels, tuple(image), last))
    w = normal(
        *join_weights(outer, inner // groups, taps, last),
        scale=(channels // groups * math.prod(taps)) ** -0.5,
    )
    label = f"{describe(taps)}, {describe(shape)} to {describe([filters], params)}"
    return Sample(op, x=x, w=w, **params).using(label=label)


def conv_sample(shape: Shape, filters: int, kernel: int, **params: Any) -> Sample:
    """Padded by half the kernel unless told otherwise."""
    sample = layer_sample("conv", shape, filters, kernel, **params)
    return sample.using(keywords=sample.keywords | {"padding": kernel // 2} | params)


CONV = OpInfo(
    function=conv,
    operands=["x", "w", "bias", "residual"],
    dtypes=FLOATS,
    flops=lambda result, w, layout, **_: 2 * result.size * filter_size(w, layout),
    product=True,
    gradient_targets=[input_grad_op.name, weight_grad_op.name],
    batched=Sample(
        "conv",
        x=normal(BATCH, 4, 5, 6),
        w=normal(6, 2, 3, 3),
        bias=normal(6),
        residual=normal(BATCH, 6, 3, 3),
        stride=2,
        padding=1,
        groups=2,
        activation="relu",
    ),
    small=[
        conv_sample((2, 5, 9, 11), 19, 3, activation="gelu").plus(
            bias=normal(19), residual=normal(2, 19, 9, 11)
        ),
        conv_sample((1, 16, 9, 8), 24, 3, stride=2, groups=2, layout="NHWC"),
        conv_sample((1, 10, 8, 9), 10, 3, groups=10),
        conv_sample((2, 7, 37), 19, 3, stride=2, layout="NCW").plus(residual=normal(2, 19, 1)),
        conv_sample((2, 8, 4, 5, 6), 19, 3, layout="NDHWC").plus(residual=normal(5, 1, 19)),
        conv_sample((1, 6, 5, 4, 7), 6, 3, stride=2, groups=6, layout="NCDHW"),
    ],
    large=[
        conv_sample((4, 16, 104, 100), 128, 3, layout="NHWC"),
        conv_sample((2, 64, 28, 28), 64, 3),
        conv_sample((2, 64, 28, 28), 64, 3, groups=64, layout="NHWC"),
        conv_sample((2, 16, 3000), 128, 3, layout="NWC"),
        conv_sample((2, 16, 12, 20, 20), 64, 3, layout="NCDHW").plus(residual=normal(64, 1, 1, 1)),
    ],
    timed_on_cpu=[
        conv_sample((8, 64, 56, 56), 64, 3),
        conv_sample((8, 256, 14, 14), 256, 3),
        conv_sample((8, 3, 224, 224), 64, 7, stride=2),
        conv_sample((8, 256, 56, 56), 64, 1),
        conv_sample((8, 128, 56, 56), 128, 3, groups=128),
        # Whisper's stem, 3-D ResNet and U-Net layers, and a diffusion model's time embedding.
        conv_sample((1, 80, 3000), 384, 3, layout="NCW", activation="gelu_exact").plus(
            bias=normal(384)
        ),
        conv_sample((1, 384, 3000), 384, 3, stride=2, layout="NWC", activation="gelu_exact").plus(
            bias=normal(384)
        ),
        conv_sample((1, 64, 8, 28, 28), 64, 3, layout="NCDHW"),
        conv_sample((1, 64, 8, 28, 28), 128, 3, stride=2, layout="NCDHW"),
        conv_sample((1, 32, 32, 32, 32), 32, 3, layout="NDHWC"),
        conv_sample((4, 128, 32, 32), 128, 3, layout="NHWC").plus(residual=normal(4, 1, 1, 128)),
    ],
    timed_on_gpu=[
        *in_bfloat16(
            conv_sample((64, 64, 56, 56), 64, 3),
            conv_sample((128, 256, 14, 14), 256, 3),
            conv_sample((64, 256, 56, 56), 64, 1),
            conv_sample((64, 128, 56, 56), 128, 3, groups=128),
        ),
        *in_bfloat16(conv_sample((128, 256, 14, 14), 256, 3), backward=True),
        *in_bfloat16(
            conv_sample((32, 384, 3000), 384, 3, stride=2, layout="NWC"),
            conv_sample((8, 64, 16, 56, 56), 64, 3, layout="NDHWC"),
        ),
    ],
)
