"""conv and its two transposes, which are one another's derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# By name, since the drop-in may be assigned over it.
from jax.lax import conv_general_dilated
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core import derivatives
from jax_devops.core.arrays import (
    apply_transposed,
    merge_axes,
    per_example,
    shared_axes,
    staged,
    with_rank,
)
from jax_devops.core.checks import Checks, Shape
from jax_devops.core.derivatives import Tangent, is_linear
from jax_devops.core.dtypes import FLOATS, exact_product, widen
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo
from jax_devops.core.samples import Sample, describe, in_bfloat16
from jax_devops.core.signature import Labels, Signature, batch_labels, with_label
from jax_devops.ops import epilogue
from jax_devops.ops.precision import Precision, is_highest
from jax_devops.ops.window import Layout, Padding, Sizes, Window, check_window


class Geometry(NamedTuple):
    """What the three primitives know beside their operands, whose last four axes it describes."""

    channels_last: bool
    groups: int
    window: Window
    image: Shape
    kernel: Shape
    highest_precision: bool = False

    @property
    def axes(self) -> tuple[Labels, Labels, Labels]:
        """Of x, w and y."""
        if self.channels_last:
            return ("n", "H", "W", "C"), ("Kh", "Kw", "Cg", "O"), ("n", "Oh", "Ow", "O")
        return ("n", "C", "H", "W"), ("O", "Cg", "Kh", "Kw"), ("n", "O", "Oh", "Ow")

    @property
    def bias_spread(self) -> tuple[int, ...]:
        """The axes of y that the bias is repeated along."""
        return (-4, -3, -2) if self.channels_last else (-4, -2, -1)

    @property
    def attributes(self) -> dict[str, Any]:
        optional = {"highest_precision": True} if self.highest_precision else {}
        return {
            "channels_last": self.channels_last,
            "groups": self.groups,
            **self.window._asdict(),
            **optional,
        }

    def convolve(self, x: Array, w: Array) -> Array:
        """One example, in plain JAX."""
        if x.size == 0 or w.size == 0:
            (shape,) = _conv_signature(x, w, geometry=self, has_bias=False).result_shapes([x, w])
            return jnp.broadcast_to(jnp.sum(widen(x)[:0]) + jnp.sum(widen(w)[:0]), shape)
        product = functools.partial(
            conv_general_dilated,
            window_strides=self.window.stride,
            padding=self.window.pads,
            rhs_dilation=self.window.dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC") if self.channels_last else None,
            feature_group_count=self.groups,
        )
        return exact_product(product, x, w)

    def convolve_padded(self, x: Array, w: Array) -> Array:
        """The same, in a form whose transposes have no negative padding.

        With that, XLA's CPU convolution in jaxlib 0.10.2 can return garbage.
        """
        window, pads = self.window, [(0, 0, 0)] * 4
        for i, output in enumerate(window.output(self.image, self.kernel)):
            used = (output - 1) * window.stride[i] + (self.kernel[i] - 1) * window.dilation[i] + 1
            low = window.pads[i][0]
            pads[2 - self.channels_last + i] = (low, used - low - self.image[i], 0)
        x = lax.pad(x, np.zeros((), x.dtype), pads)
        image = x.shape[1:3] if self.channels_last else x.shape[2:]
        return self._replace(window=window._replace(padding=(0,) * 4), image=image).convolve(x, w)


def _labels(rank: int, geometry: Geometry) -> list[Labels]:
    return [batch_labels(rank - 4) + axes for axes in geometry.axes]


def _conv_signature(
    x: Any, w: Any, *addends: Any, geometry: Geometry, has_bias: bool, **_: Any
) -> Signature:
    x_axes, w_axes, y_axes = _labels(x.ndim, geometry)
    extra = [(*x_axes[:-4], "O")] * has_bias + [y_axes] * (len(addends) - has_bias)
    oh, ow = geometry.window.output(geometry.image, geometry.kernel)
    return Signature([x_axes, w_axes, *extra], [y_axes], [x.dtype], {"Oh": oh, "Ow": ow})


def _input_grad_signature(dy: Any, w: Any, *, geometry: Geometry) -> Signature:
    x_axes, w_axes, y_axes = _labels(dy.ndim, geometry)
    sizes = {
        "C": w.shape[w_axes.index("Cg")] * geometry.groups,
        "H": geometry.image[0],
        "W": geometry.image[1],
    }
    return Signature([y_axes, w_axes], [x_axes], [dy.dtype], sizes)


def _weight_grad_signature(
    x: Any, dy: Any, *, geometry: Geometry, summed: Sequence[int]
) -> Signature:
    x_axes, w_axes, y_axes = _labels(x.ndim, geometry)
    sizes = {
        "Cg": x.shape[x_axes.index("C")] // geometry.groups,
        "Kh": geometry.kernel[0],
        "Kw": geometry.kernel[1],
    }
    for axis in summed:
        w_axes = with_label(w_axes, axis, f"One{-axis}")
        sizes[w_axes[axis]] = 1
    return Signature([x_axes, y_axes], [w_axes], [x.dtype], sizes)


def _like_y(addends: Sequence[Any], geometry: Geometry, has_bias: bool) -> list[Tangent]:
    """The bias and the residual, ready to be added to y. Either may be None."""
    spread = geometry.bias_spread
    return [
        None
        if x is None
        else lax.expand_dims(widen(x), spread)
        if has_bias and index == 0
        else widen(x)
        for index, x in enumerate(addends)
    ]


def _conv(
    x: Array, w: Array, *addends: Array, geometry: Geometry, has_bias: bool, activation: str | None
) -> Array:
    y = per_example(geometry.convolve, x.ndim - 4, x, w)
    terms: list[Any] = _like_y(addends, geometry, has_bias)
    return epilogue.activate(functools.reduce(jnp.add, terms, y), activation)


def _input_grad(dy: Array, w: Array, *, geometry: Geometry) -> Array:
    (shape,) = _input_grad_signature(dy, w, geometry=geometry).result_shapes([dy, w])

    def example(dy: Array, w: Array) -> Array:
        return apply_transposed(lambda x: geometry.convolve_padded(x, w), shape[-4:], dy)

    return per_example(example, dy.ndim - 4, widen(dy), widen(w))


def _weight_grad(x: Array, dy: Array, *, geometry: Geometry, summed: Sequence[int]) -> Array:
    (shape,) = _weight_grad_signature(x, dy, geometry=geometry, summed=summed).result_shapes(
        [x, dy]
    )

    def example(x: Array, dy: Array) -> Array:
        return apply_transposed(lambda w: geometry.convolve_padded(x, w), shape[-4:], dy)

    return per_example(example, x.ndim - 4, *(merge_axes(widen(a), summed, -4) for a in (x, dy)))


def _launch_conv(
    launch: Launch, *operands: Array, geometry: Geometry, has_bias: bool, activation: str | None
) -> Array:
    return launch(
        *operands,
        has_bias=has_bias,
        has_residual=len(operands) > 2 + has_bias,
        activation=epilogue.ACTIVATIONS.index(activation),
        **geometry.attributes,
    )


def _launch_grad(
    launch: Launch, *operands: Array, geometry: Geometry, summed: Sequence[int] = ()
) -> Array:
    return launch(*(merge_axes(x, summed, -4) for x in operands), **geometry.attributes)


conv_op = Op("conv", _conv_signature, _conv, _launch_conv)
input_grad_op = Op("conv_input_grad", _input_grad_signature, _input_grad, _launch_grad)
# Sums over the images, and over the batch axes in `summed`, where the result has size 1.
weight_grad_op = Op("conv_weight_grad", _weight_grad_signature, _weight_grad, _launch_grad)
_bare_conv = functools.partial(conv_op, has_bias=False, activation=None)


def _tangent(
    operands: Sequence[Array], tangents: Sequence[Tangent], *, has_bias: bool, **params: Any
) -> Tangent:
    (x, w, *_), (dx, dw, *addends) = operands, tangents
    return derivatives.add(
        None if dx is None else _bare_conv(dx, w, **params),
        None if dw is None else _bare_conv(x, dw, **params),
        *_like_y(addends, params["geometry"], has_bias),
    )


epilogue.define_jvp(conv_op, _tangent)
derivatives.linear_jvp(input_grad_op, 0, 1)
derivatives.linear_jvp(weight_grad_op, 0, 1)


@derivatives.transpose(conv_op)
def _conv_transpose(
    dy: Array, x: Any, w: Any, *addends: Any, has_bias: bool, activation: str | None, **params: Any
) -> list[Tangent]:
    epilogue.require_linear("conv", activation)
    dx = dw = None
    if is_linear(x):
        dx = input_grad_op(dy, w, **params)
    elif is_linear(w):
        partial, summed = shared_axes(w.aval, x, dy, 4)
        dw = weight_grad_op(x, partial, summed=summed, **params)
    spread, dy = params["geometry"].bias_spread, widen(dy)
    return [
        dx,
        dw,
        *(jnp.sum(dy, spread) if has_bias and index == 0 else dy for index in range(len(addends))),
    ]


@derivatives.transpose(input_grad_op)
def _input_grad_transpose(x: Array, dy: Any, w: Any, **params: Any) -> list[Tangent]:
    if is_linear(dy):
        return [_bare_conv(x, w, **params)]
    x, summed = shared_axes(w.aval, dy, x, 4)
    return [None, weight_grad_op(x, dy, summed=summed, **params)]


@derivatives.transpose(weight_grad_op)
def _weight_grad_transpose(
    w: Array, x: Any, dy: Any, *, summed: Sequence[int], **params: Any
) -> list[Tangent]:
    if is_linear(x):
        return [input_grad_op(dy, w, **params)]
    return [None, _bare_conv(x, w, **params)]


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
    addends = ([] if bias is None else [bias]) + (
        [] if residual is None else [with_rank(residual, 4)]
    )
    y = conv_op(
        with_rank(x, 4),
        w,
        *addends,
        geometry=geometry,
        has_bias=bias is not None,
        activation=activation,
        backend=backend,
    )
    return lax.squeeze(y, range(4 - x.ndim))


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
    """2-D cross-correlation of floats, then `activation(y + bias + residual)`.

    `x` is `[N, C, H, W]` and `w` is `[O, C / groups, kh, kw]`; with `layout="NHWC"` they are
    `[N, H, W, C]` and `[kh, kw, C / groups, O]`. `N` may be left out. `bias` is `[O]`, and
    `residual` has the shape of the result. `activation` is None, `"relu"` or `"gelu"`.

    `padding` is an int, a pair, `((top, bottom), (left, right))`, `"SAME"` or `"VALID"`. The result
    has `oh = (H + top + bottom - dilation * (kh - 1) - 1) // stride + 1` rows, which must be at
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
    check.rank("x", x, 3, 4)
    check.rank("w", w, 4)
    channels_last = check.one_of("layout", layout, ("NCHW", "NHWC")) == "NHWC"
    if channels_last:
        image, channels, kernel, per_group, filters = (
            x.shape[-3:-1],
            x.shape[-1],
            w.shape[:2],
            w.shape[2],
            w.shape[3],
        )
    else:
        image, channels, kernel, per_group, filters = (
            x.shape[-2:],
            x.shape[-3],
            w.shape[2:],
            w.shape[1],
            w.shape[0],
        )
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
    check.require(0 not in kernel, "w", "have a kernel of at least 1 x 1", f"shape {w.shape}")
    window = check_window(check, image, kernel, stride, padding, dilation)
    output = window.output(image, kernel)
    result = x.shape[:-3] + ((*output, filters) if channels_last else (filters, *output))
    for name, addend in addends.items():
        check.shape(name, addend, (filters,) if name == "bias" else result)
    return _convolve(
        x,
        w,
        addends.get("bias"),
        addends.get("residual"),
        geometry=Geometry(
            channels_last, groups, window, image, kernel, is_highest(check, precision)
        ),
        activation=check.one_of("activation", activation, epilogue.ACTIVATIONS),
        backend=check.backend(backend),
    )


def _flops(result: Any, w: Any, layout: str, **_: Any) -> int:
    return 2 * result.size * math.prod(w.shape[:-1] if layout == "NHWC" else w.shape[1:])


def conv_sample(shape: Shape, filters: int, kernel: int, **params: Any) -> Sample:
    """Of images [N, C, H, W] in either layout, padded by half the kernel unless told otherwise."""
    batch, channels, height, width = shape
    depth = channels // params.get("groups", 1)
    x, w = shape, (filters, depth, kernel, kernel)
    if params.get("layout") == "NHWC":
        x, w = (batch, height, width, channels), (kernel, kernel, depth, filters)
    weights = normal(*w, scale=(depth * kernel**2) ** -0.5)
    sample = Sample("conv", x=normal(*x), w=weights, **{"padding": kernel // 2, **params})
    return sample.using(
        label=f"{kernel}x{kernel}, {describe(shape)} to {describe([filters], params)}"
    )


CONV = OpInfo(
    function=conv,
    operands=["x", "w", "bias", "residual"],
    dtypes=FLOATS,
    flops=_flops,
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
    ],
    large=[
        conv_sample((4, 16, 104, 100), 128, 3, layout="NHWC"),
        conv_sample((2, 64, 28, 28), 64, 3),
        conv_sample((2, 64, 28, 28), 64, 3, groups=64, layout="NHWC"),
    ],
    timed_on_cpu=[
        conv_sample((8, 64, 56, 56), 64, 3),
        conv_sample((8, 256, 14, 14), 256, 3),
        conv_sample((8, 3, 224, 224), 64, 7, stride=2),
        conv_sample((8, 256, 56, 56), 64, 1),
        conv_sample((8, 128, 56, 56), 128, 3, groups=128),
    ],
    timed_on_gpu=[
        *in_bfloat16(
            conv_sample((64, 64, 56, 56), 64, 3),
            conv_sample((128, 256, 14, 14), 256, 3),
            conv_sample((64, 256, 56, 56), 64, 1),
            conv_sample((64, 128, 56, 56), 128, 3, groups=128),
        ),
        *in_bfloat16(conv_sample((128, 256, 14, 14), 256, 3), backward=True),
    ],
)
