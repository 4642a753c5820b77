"""layer_norm, rms_norm and group_norm."""

from __future__ import annotations

import math
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core.arrays import staged
from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import FLOATS, widen
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo, per_result
from jax_devops.core.samples import Sample, describe, in_bfloat16, in_both_widths
from jax_devops.ops.epilogue import ACTIVATIONS, Activation
from jax_devops.ops.norm_ops import (
    VECTORS,
    Form,
    grad_op,
    group_norm_op,
    layer_norm_op,
    rms_norm_op,
)
from jax_devops.ops.window import Layout, check_layout, is_channels_last, spatial_rank


@staged
def _staged(x: Array, *vectors: Array, op: Op, form: Form, backend: Choice) -> Array:
    return op(x, *map(widen, vectors), form=form, backend=backend)


def _norm(
    op: Op, x: Array, scale: Any, bias: Any, epsilon: Any, axis: Any, backend: Any, **more: Any
) -> Array:
    """Checks what all norms take. `more` has further fields of the Form."""
    check = Checks(op.name)
    check.min_rank("x", x, 1)
    axis = check.axis("axis", axis, x.ndim)
    vectors, narrow = {}, x.dtype.itemsize == 2
    for name, value in zip(VECTORS, (scale, bias), strict=True):
        if value is not None:
            vectors[name] = check.to_be_widened(name, value, "x", x.dtype, or_float32=narrow)
            check.shape(name, vectors[name], (x.shape[axis],))
    epsilon = check.real("epsilon", epsilon)
    check.require(0 <= epsilon < math.inf, "epsilon", "be finite and at least 0", epsilon)
    form = Form(axis, epsilon, tuple(vectors), **more)
    return _staged(x, *vectors.values(), op=op, form=form, backend=check.backend(backend))


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    axis: int = -1,
    backend: BackendName | None = None,
) -> Array:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with all four along `axis`.

    The variance is the biased one, and the vectors are `[C]`. All are floats; beside a 16-bit `x`
    the vectors may be float32. A mean far larger than the spread costs no accuracy.

    >>> jd.layer_norm(jnp.array([999.0, 1003.0]), bias=jnp.array([0.0, 2.0]), epsilon=0).tolist()
    [-1.0, 3.0]
    """
    (x,) = Checks("layer_norm").arrays(LAYER_NORM.dtypes, x=x)
    return _norm(layer_norm_op, x, scale, bias, epsilon, axis, backend)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: int = -1,
    backend: BackendName | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the mean and the `[C]` scale along `axis`.

    Both are floats; beside a 16-bit `x` the scale may be float32. As in plain JAX, a row whose
    squares overflow gives zeros: in float32, that is beyond a norm of 1.8e19.

    >>> jd.rms_norm(jnp.array([2.0, -2.0]), jnp.array([1.0, 3.0]), epsilon=0).tolist()
    [1.0, -3.0]
    """
    (x,) = Checks("rms_norm").arrays(RMS_NORM.dtypes, x=x)
    return _norm(rms_norm_op, x, scale, None, epsilon, axis, backend, centered=False)


def group_norm(
    x: ArrayLike,
    groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    layout: Layout = "NCHW",
    activation: Activation | None = None,
    backend: BackendName | None = None,
) -> Array:
    """`activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, by groups of channels.

    `x` has the axes that `layout` names, and its `C` channels fall into `groups` equal runs. Each
    image has a mean and a biased variance for each run, taken over all its positions. The vectors
    are `[C]`; beside a 16-bit `x` they may be float32. A large mean costs no accuracy.

    >>> x = jnp.array([[[1.0, 3.0], [50.0, 10.0]]])
    >>> jd.group_norm(x, 2, epsilon=0, layout="NCW", activation="relu").tolist()
    [[[0.0, 1.0], [1.0, 0.0]]]
    """
    check = Checks("group_norm")
    (x,) = check.arrays(GROUP_NORM.dtypes, x=x)
    layout = check_layout(check, layout)
    must = f"have rank {len(layout)} for layout {layout!r}"
    check.require(x.ndim == len(layout), "x", must, f"shape {x.shape}")
    axis = -1 if is_channels_last(layout) else 1
    groups, channels = check.integer("groups", groups, 1), x.shape[axis]
    check.require(channels % groups == 0, "groups", f"divide the {channels} channels", groups)
    activation = check.one_of("activation", activation, ACTIVATIONS)
    more = {"spatial_rank": spatial_rank(layout), "groups": groups, "activation": activation}
    return _norm(group_norm_op, x, scale, bias, epsilon, axis, backend, **more)


def _layer(*shape: int, axis: int = -1) -> Sample:
    vectors: dict[str, Any] = dict.fromkeys(VECTORS, normal(shape[axis]))
    sample = Sample("layer_norm", x=normal(*shape), **vectors, axis=axis)
    return sample.using(label=describe(shape, {"axis": axis}))


def _rms(*shape: int, axis: int = -1) -> Sample:
    sample = Sample("rms_norm", x=normal(*shape), scale=normal(shape[axis]), axis=axis)
    return sample.using(label=describe(shape, {"axis": axis}))


def _group(*shape: int, groups: int = 32, layout: str = "NCHW", **params: Any) -> Sample:
    vectors: dict[str, Any] = dict.fromkeys(VECTORS, normal(shape[layout.index("C")]))
    params = {"groups": groups, "layout": layout, **params}
    sample = Sample("group_norm", x=normal(*shape), **vectors, **params)
    return sample.using(label=describe(shape, params))


LAYER_NORM = OpInfo(
    function=layer_norm,
    operands=["x", *VECTORS],
    dtypes=FLOATS,
    flops=per_result(7),
    gradient_targets=[grad_op.name],
    batched=Sample("layer_norm", x=normal(BATCH, 3, 5), scale=normal(5), bias=normal(5)),
    small=[_layer(5, 211), _layer(19, 7), _layer(35, 136), _layer(3, 10, 37, axis=1)],
    large=[_layer(300, 4100), _layer(3, 50_257)],
    timed_on_cpu=[_layer(8, 197, 768), _layer(512, 4096), _layer(8, 3136, 96)],
    timed_on_gpu=[
        *in_both_widths(_layer(65536, 1024), _layer(16384, 4096)),
        *in_bfloat16(_layer(16384, 4096), backward=True),
    ],
)

RMS_NORM = OpInfo(
    function=rms_norm,
    operands=["x", "scale"],
    dtypes=FLOATS,
    flops=per_result(4),
    gradient_targets=[grad_op.name],
    batched=Sample("rms_norm", x=normal(BATCH, 3, 5), scale=normal(5)),
    small=[_rms(5, 211), _rms(19, 7), _rms(3, 10, 37, axis=1)],
    large=[_rms(300, 4100)],
    timed_on_cpu=[_rms(512, 2048), _rms(512, 32, 128)],
    timed_on_gpu=[
        *in_both_widths(_rms(16384, 4096)),
        *in_bfloat16(_rms(16384, 4096), backward=True),
    ],
)

GROUP_NORM = OpInfo(
    function=group_norm,
    operands=["x", *VECTORS],
    dtypes=FLOATS,
    flops=per_result(7),
    gradient_targets=[grad_op.name],
    batched=Sample(
        "group_norm",
        x=normal(BATCH, 4, 2, 3),
        groups=2,
        scale=normal(4),
        bias=normal(4),
        activation="silu",
    ),
    small=[
        _group(2, 6, 5, 7, groups=3),
        _group(2, 5, 7, 20, groups=2, layout="NHWC", activation="silu"),
        _group(1, 4, 2, 3, 6, groups=4, layout="NCDHW", activation="gelu"),
    ],
    large=[_group(2, 96, 48, 48), _group(2, 47, 47, 96, layout="NHWC", activation="silu")],
    timed_on_cpu=[
        _group(2, 320, 64, 64),
        _group(2, 64, 64, 320, layout="NHWC"),
        _group(2, 640, 32, 32, activation="silu"),
        _group(2, 32, 32, 640, layout="NHWC", activation="silu"),
    ],
    timed_on_gpu=in_both_widths(
        _group(32, 320, 64, 64, activation="silu"),
        _group(32, 64, 64, 320, layout="NHWC", activation="silu"),
    ),
)
