"""concat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName
from jax_devops.core import derivatives
from jax_devops.core.checks import Checks
from jax_devops.core.derivatives import Tangent, is_linear
from jax_devops.core.dtypes import ALL
from jax_devops.core.lowering import launch_as_storage
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo, per_result
from jax_devops.core.samples import Sample
from jax_devops.core.signature import Signature, batch_labels, with_label


def _signature(*parts: Any, axis: int) -> Signature:
    labels = batch_labels(parts[0].ndim)
    return Signature(
        [with_label(labels, axis, f"Part{index}") for index in range(len(parts))],
        [with_label(labels, axis, "Joined")],
        [parts[0].dtype],
        {"Joined": sum(part.shape[axis] for part in parts)},
    )


def _definition(*parts: Array, axis: int) -> Array:
    batch = jnp.broadcast_shapes(*(part.shape[:axis] for part in parts))
    return jnp.concatenate(
        [jnp.broadcast_to(part, batch + part.shape[axis:]) for part in parts], axis
    )


concat_op = Op("concat", _signature, _definition, launch_as_storage)


@derivatives.jvp(concat_op)
def _jvp(parts: Sequence[Array], _y: Array, tangents: Sequence[Tangent], **params: Any) -> Array:
    return concat_op(
        *(
            jnp.zeros_like(part) if t is None else t
            for part, t in zip(parts, tangents, strict=True)
        ),
        **params,
    )


@derivatives.transpose(concat_op)
def _transpose(ct: Array, *parts: Any, axis: int, **_: Any) -> Sequence[Tangent]:
    return lax.split(
        ct, [(part.aval if is_linear(part) else part).shape[axis] for part in parts], axis
    )


def concat(
    arrays: Sequence[ArrayLike], axis: int = 0, *, backend: BackendName | None = None
) -> Array:
    """Joins a list or tuple of arrays of any one dtype, whose shapes are equal but on `axis`.

    >>> jd.concat([jnp.array([1, 2]), jnp.array([3])]).tolist()
    [1, 2, 3]
    """
    check = Checks("concat")
    if not isinstance(arrays, (list, tuple)):
        raise TypeError(f"concat: arrays must be a list or a tuple, got {type(arrays).__name__}")
    check.require(arrays, "arrays", "hold at least one array", "none")
    parts = check.arrays(CONCAT.dtypes, **{f"arrays[{index}]": x for index, x in enumerate(arrays)})
    first = parts[0]
    check.min_rank("arrays[0]", first, 1)
    last = check.axis("axis", axis, first.ndim)
    for index, part in enumerate(parts):
        fits = part.ndim == first.ndim and all(
            part.shape[i] == first.shape[i] for i in range(-first.ndim, 0) if i != last
        )
        check.require(
            fits,
            f"arrays[{index}]",
            f"have the shape {first.shape} of arrays[0] but on axis {axis}",
            part.shape,
        )
    return concat_op(*parts, axis=last, backend=check.backend(backend))


def _sample(rows: int, *widths: int) -> Sample:
    sample = Sample("concat", arrays=[normal(rows, width) for width in widths], axis=1)
    return sample.using(label=f"{rows}x({'+'.join(map(str, widths))})")


CONCAT = OpInfo(
    function=concat,
    operands=["arrays"],
    dtypes=ALL,
    flops=per_result(0),
    exact=True,
    batched=Sample("concat", arrays=[normal(BATCH, 2, 3), normal(BATCH, 1, 3)], axis=1),
    small=[_sample(5, 3, 64, 17)],
    timed_on_cpu=[_sample(1024, 256, 512, 256)],
    timed_on_gpu=[_sample(16384, 1024, 2048, 1024)],
)
