"""rms_norm."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core import derivatives
from jax_devops.core.arrays import staged
from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import FLOATS, widen
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo, per_result
from jax_devops.core.samples import Sample, describe
from jax_devops.core.signature import Signature, batch_labels, with_label


def _signature(x: Any, *scale: Any, axis: int, epsilon: float) -> Signature:
    labels = with_label(batch_labels(x.ndim), axis, "Row")
    vectors = [(*labels[: vector.ndim - 1], "Row") for vector in scale]
    return Signature([labels, *vectors], [labels], [x.dtype])


def _definition(x: Array, scale: Array | None = None, *, axis: int, epsilon: float) -> Array:
    x = widen(x)
    y = x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + float(epsilon))
    if scale is None:
        return y
    others = [i for i in range(scale.ndim - 1, x.ndim) if i != x.ndim + axis]
    return y * lax.expand_dims(scale, others)


rms_norm_op = Op("rms_norm", _signature, _definition)
derivatives.plain_jvp(rms_norm_op)


@staged
def _rms_norm(x: Array, *scale: Array, axis: int, epsilon: float, backend: Choice) -> Array:
    return rms_norm_op(x, *map(widen, scale), axis=axis, epsilon=epsilon, backend=backend)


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
    check = Checks("rms_norm")
    (x,) = check.arrays(RMS_NORM.dtypes, x=x)
    check.min_rank("x", x, 1)
    axis = check.axis("axis", axis, x.ndim)
    vectors = []
    if scale is not None:
        narrow = x.dtype.itemsize == 2
        vectors.append(check.to_be_widened("scale", scale, "x", x.dtype, or_float32=narrow))
        check.shape("scale", vectors[0], (x.shape[axis],))
    epsilon = check.real("epsilon", epsilon)
    check.require(0 <= epsilon < math.inf, "epsilon", "be finite and at least 0", epsilon)
    return _rms_norm(x, *vectors, axis=axis, epsilon=epsilon, backend=check.backend(backend))


def _sample(*shape: int, axis: int = -1) -> Sample:
    sample = Sample("rms_norm", x=normal(*shape), scale=normal(shape[axis]), axis=axis)
    return sample.using(label=describe(shape, {"axis": axis}))


RMS_NORM = OpInfo(
    function=rms_norm,
    operands=["x", "scale"],
    dtypes=FLOATS,
    flops=per_result(4),
    batched=Sample("rms_norm", x=normal(BATCH, 3, 5), scale=normal(5)),
    small=[_sample(5, 211), _sample(19, 7), _sample(3, 10, 37, axis=1)],
    large=[_sample(300, 4100)],
    timed_on_cpu=[_sample(512, 2048)],
)
