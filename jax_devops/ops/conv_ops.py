"""The primitives of conv and its two transposes, which are one another's derivatives.

conv_transpose is the transpose in x once more, with a bias and an activation. Its weights may be
`mirrored`, as `lax` has them, so that the CPU's kernel reads those where they lie.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_devops.backend.cpu import CPU
from jax_devops.core import derivatives
from jax_devops.core.arrays import apply_transposed, merge_axes, per_example, shared_axes
from jax_devops.core.derivatives import Tangent, is_linear
from jax_devops.core.dtypes import widen
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.signature import Labels, Signature, batch_labels, with_label
from jax_devops.ops import epilogue
from jax_devops.ops.conv_geometry import Geometry


def _labels(rank: int, geometry: Geometry) -> list[Labels]:
    return [batch_labels(rank - geometry.core_rank) + axes for axes in geometry.axes]


def _conv_signature(
    x: Any, w: Any, *addends: Any, geometry: Geometry, has_bias: bool, **_: Any
) -> Signature:
    x_axes, w_axes, y_axes = _labels(x.ndim, geometry)
    bias_axes = (*x_axes[: -geometry.core_rank], "O")
    extra = [bias_axes] * has_bias + [y_axes] * (len(addends) - has_bias)
    return Signature([x_axes, w_axes, *extra], [y_axes], [x.dtype], geometry.spatial_sizes[2])


def _input_grad_signature(
    dy: Any, w: Any, *bias: Any, geometry: Geometry, mirrored: bool = False, **_: Any
) -> Signature:
    x_axes, w_axes, y_axes = _labels(dy.ndim, geometry)
    bias_axes = (*x_axes[: -geometry.core_rank], "C")
    sizes = {"C": w.shape[w_axes.index("Cg")] * geometry.groups, **geometry.spatial_sizes[0]}
    if mirrored:
        w_axes = tuple({"O": "C", "Cg": "Og"}.get(label, label) for label in w_axes)
        del sizes["C"]
    return Signature([y_axes, w_axes, *[bias_axes] * len(bias)], [x_axes], [dy.dtype], sizes)


def _weight_grad_signature(
    x: Any, dy: Any, *, geometry: Geometry, summed: Sequence[int]
) -> Signature:
    x_axes, w_axes, y_axes = _labels(x.ndim, geometry)
    sizes = {"Cg": x.shape[x_axes.index("C")] // geometry.groups, **geometry.spatial_sizes[1]}
    for axis in summed:
        w_axes = with_label(w_axes, axis, f"One{-axis}")
        sizes[w_axes[axis]] = 1
    return Signature([x_axes, y_axes], [w_axes], [x.dtype], sizes)


def _like_y(addends: Sequence[Any], geometry: Geometry, has_bias: bool) -> list[Tangent]:
    """The bias and the residual, ready to be added to the result. Either may be None."""
    spread = geometry.bias_spread
    return [
        None
        if x is None
        else lax.expand_dims(widen(x), spread)
        if has_bias and index == 0
        else widen(x)
        for index, x in enumerate(addends)
    ]


def _finish(
    y: Array, addends: Sequence[Array], geometry: Geometry, has_bias: bool, activation: str | None
) -> Array:
    terms: list[Any] = _like_y(addends, geometry, has_bias)
    return epilogue.activate(functools.reduce(jnp.add, terms, y), activation)


def _conv(x: Array, w: Array, *addends: Array, geometry: Geometry, **params: Any) -> Array:
    y = per_example(geometry.convolve, x.ndim - geometry.core_rank, x, w)
    return _finish(y, addends, geometry, **params)


def _input_grad(dy: Array, w: Array, *, geometry: Geometry) -> Array:
    (shape,) = _input_grad_signature(dy, w, geometry=geometry).result_shapes([dy, w])
    core = geometry.core_rank

    def example(dy: Array, w: Array) -> Array:
        return apply_transposed(lambda x: geometry.convolve_padded(x, w), shape[-core:], dy)

    return per_example(example, dy.ndim - core, widen(dy), widen(w))


def _conv_transpose(
    x: Array, w: Array, *bias: Array, geometry: Geometry, mirrored: bool = False, **params: Any
) -> Array:
    w = geometry.mirror(w) if mirrored else w
    return _finish(_input_grad(x, w, geometry=geometry), bias, geometry, **params)


def _weight_grad(x: Array, dy: Array, *, geometry: Geometry, summed: Sequence[int]) -> Array:
    signature = _weight_grad_signature(x, dy, geometry=geometry, summed=summed)
    (shape,), core = signature.result_shapes([x, dy]), geometry.core_rank

    def example(x: Array, dy: Array) -> Array:
        return apply_transposed(lambda w: geometry.convolve_padded(x, w), shape[-core:], dy)

    merged = (merge_axes(widen(a), summed, -core) for a in (x, dy))
    return per_example(example, x.ndim - core, *merged)


def _launch_fused(
    launch: Launch, *operands: Array, geometry: Geometry, activation: str | None, **flags: Any
) -> Array:
    code = epilogue.ACTIVATIONS.index(activation)
    return launch(*operands, activation=code, **flags, **geometry.attributes)


def _launch_conv(launch: Launch, *operands: Array, has_bias: bool, **params: Any) -> Array:
    has_residual = len(operands) > 2 + has_bias
    return _launch_fused(launch, *operands, has_bias=has_bias, has_residual=has_residual, **params)


def _launch_transpose(
    launch: Launch, x: Array, w: Array, *bias: Array, mirrored: bool = False, **params: Any
) -> Array:
    if mirrored and launch.backend is not CPU:
        w, mirrored = params["geometry"].mirror(w), False
    return _launch_fused(launch, x, w, *bias, mirrored=mirrored or None, **params)


def _launch_grad(
    launch: Launch, *operands: Array, geometry: Geometry, summed: Sequence[int] = ()
) -> Array:
    merged = (merge_axes(x, summed, -geometry.core_rank) for x in operands)
    return launch(*merged, **geometry.attributes)


conv_op = Op("conv", _conv_signature, _conv, _launch_conv)
# Its geometry is that of the convolution that it transposes.
conv_transpose_op = Op("conv_transpose", _input_grad_signature, _conv_transpose, _launch_transpose)
input_grad_op = Op("conv_input_grad", _input_grad_signature, _input_grad, _launch_grad)
# Sums over the images, and over the batch axes in `summed`, where the result has size 1.
weight_grad_op = Op("conv_weight_grad", _weight_grad_signature, _weight_grad, _launch_grad)
_bare_conv = functools.partial(conv_op, has_bias=False, activation=None)


def _tangent(
    op: Op, operands: Sequence[Array], tangents: Sequence[Tangent], *, has_bias: bool, **params: Any
) -> Tangent:
    (x, w, *_), (dx, dw, *addends) = operands, tangents
    bare = functools.partial(op, has_bias=False, activation=None, **params)
    return derivatives.add(
        None if dx is None else bare(dx, w),
        None if dw is None else bare(x, dw),
        *_like_y(addends, params["geometry"], has_bias),
    )


epilogue.define_jvp(conv_op, functools.partial(_tangent, conv_op))
epilogue.define_jvp(conv_transpose_op, functools.partial(_tangent, conv_transpose_op))
derivatives.linear_jvp(input_grad_op, 0, 1)
derivatives.linear_jvp(weight_grad_op, 0, 1)


def _addend_cotangents(dy: Array, count: int, geometry: Geometry, has_bias: bool) -> list[Array]:
    spread, dy = geometry.bias_spread, widen(dy)
    return [jnp.sum(dy, spread) if has_bias and index == 0 else dy for index in range(count)]


@derivatives.transpose(conv_op)
def _transpose_conv(
    dy: Array, x: Any, w: Any, *addends: Any, has_bias: bool, activation: str | None, **params: Any
) -> list[Tangent]:
    epilogue.require_linear("conv", activation)
    geometry, dx, dw = params["geometry"], None, None
    if is_linear(x):
        dx = input_grad_op(dy, w, **params)
    elif is_linear(w):
        partial, summed = shared_axes(w.aval, x, dy, geometry.core_rank)
        dw = weight_grad_op(x, partial, summed=summed, **params)
    return [dx, dw, *_addend_cotangents(dy, len(addends), geometry, has_bias)]


@derivatives.transpose(input_grad_op)
def _transpose_input_grad(x: Array, dy: Any, w: Any, **params: Any) -> list[Tangent]:
    if is_linear(dy):
        return [_bare_conv(x, w, **params), None]
    if not is_linear(w):
        return [None, None]
    x, summed = shared_axes(w.aval, dy, x, params["geometry"].core_rank)
    return [None, weight_grad_op(x, dy, summed=summed, **params)]


@derivatives.transpose(conv_transpose_op)
def _transpose_conv_transpose(
    dy: Array,
    x: Any,
    w: Any,
    *bias: Any,
    has_bias: bool,
    activation: str | None,
    mirrored: bool = False,
    **params: Any,
) -> list[Tangent]:
    epilogue.require_linear("conv_transpose", activation)
    geometry = params["geometry"]
    dx, dw = _transpose_input_grad(
        dy, x, geometry.mirror(w) if mirrored and not is_linear(w) else w, **params
    )
    dw = geometry.mirror(dw) if mirrored and dw is not None else dw
    return [dx, dw, *_addend_cotangents(dy, len(bias), geometry, has_bias)]


@derivatives.transpose(weight_grad_op)
def _transpose_weight_grad(
    w: Array, x: Any, dy: Any, *, summed: Sequence[int], **params: Any
) -> list[Tangent]:
    if is_linear(x):
        return [input_grad_op(dy, w, **params)]
    return [None, _bare_conv(x, w, **params)]
