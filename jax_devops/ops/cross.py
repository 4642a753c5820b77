"""cross."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core import derivatives
from jax_devops.core.arrays import staged, with_rank
from jax_devops.core.checks import Checks
from jax_devops.core.derivatives import Tangent, is_linear
from jax_devops.core.dtypes import FLOAT_NAMES, among, widen
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo, per_result
from jax_devops.core.samples import Sample, describe
from jax_devops.core.signature import Signature, batch_labels, with_label

_MAX_RANK = 8


def _signature(a: Any, b: Any, *, axis: int) -> Signature:
    labels = with_label(batch_labels(a.ndim), axis, "Component")
    return Signature([labels, labels], [labels], [a.dtype], {"Component": 3})


def _definition(a: Array, b: Array, *, axis: int) -> Array:
    def components(x: Array) -> list[Array]:
        return jnp.split(widen(x), 3, axis) if x.shape[axis] == 3 else [widen(x)] * 3

    u, v = components(a), components(b)
    return jnp.concatenate([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axis)


cross_op = Op("cross", _signature, _definition)
derivatives.linear_jvp(cross_op, 0, 1)


@derivatives.transpose(cross_op)
def _transpose(ct: Array, a: Any, b: Any, **params: Any) -> list[Tangent]:
    if is_linear(a):
        return [cross_op(b, ct, **params)]
    return [None, cross_op(ct, a, **params)]


@staged
def _cross(a: Array, b: Array, *, axis: int, backend: Choice) -> Array:
    rank = max(a.ndim, b.ndim)
    return cross_op(with_rank(a, rank), with_rank(b, rank), axis=axis, backend=backend)


def cross(
    a: ArrayLike, b: ArrayLike, axis: int = -1, *, backend: BackendName | None = None
) -> Array:
    """The cross product along `axis`, which counts the axes of `a`.

    `a` and `b` broadcast, have rank 8 at most, and size 3 on `axis` after broadcasting. They are
    floats, complex numbers, signed integers or uint8. Integers wrap.

    >>> jd.cross(jnp.array([1, 0, 0]), jnp.array([0, 1, 0])).tolist()
    [0, 0, 1]
    """
    check = Checks("cross")
    a, b = check.arrays(CROSS.dtypes, a=a, b=b)
    for name, x in (("a", a), ("b", b)):
        check.require(
            x.ndim <= _MAX_RANK, name, f"have rank {_MAX_RANK} or less", f"shape {x.shape}"
        )
    last = check.axis("axis", axis, a.ndim)
    shape = check.broadcast("a and b", a.shape, b.shape)
    check.require(
        shape[last] == 3,
        "a and b",
        f"have size 3 on axis {axis} after broadcasting",
        f"shape {shape}",
    )
    return _cross(a, b, axis=last, backend=check.backend(backend))


def cross_sample(*shape: int) -> Sample:
    return Sample("cross", a=normal(*shape), b=normal(*shape)).using(label=describe(shape))


CROSS = OpInfo(
    function=cross,
    operands=["a", "b"],
    dtypes=among(
        "a float or complex dtype, int8, int16, int32, int64 or uint8",
        f"{FLOAT_NAMES} int8 int16 int32 int64 uint8 complex64 complex128",
    ),
    flops=per_result(3),
    batched=Sample("cross", a=normal(BATCH, 2, 3), b=normal(2, 3)),
    small=[cross_sample(67, 3)],
    timed_on_cpu=[cross_sample(1_000_000, 3)],
    timed_on_gpu=[cross_sample(16_000_000, 3)],
)
