"""Shape rules: each op's checks and the type of its result, with nothing computed.

A rule takes its op's arguments, with anything that has `.shape` and `.dtype` in place of arrays,
returns a `jax.ShapeDtypeStruct`, and raises what the op would raise. With `backend="ascend"` and a
`chip` such as `"Ascend910B"` it also applies that chip's limits, and needs no device.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_devops.backend.ascend import Ascend
from jax_devops.core.checks import Checks
from jax_devops.ops import activations, border
from jax_devops.ops import attention as _attention
from jax_devops.ops import batch_norm as _batch_norm
from jax_devops.ops import cast as _cast
from jax_devops.ops import concat as _concat
from jax_devops.ops import conv as _conv
from jax_devops.ops import cross as _cross
from jax_devops.ops import gemm as _gemm
from jax_devops.ops import im2col as _im2col
from jax_devops.ops import round as _round
from jax_devops.ops import softmax as _softmax

__all__ = [
    "attention",
    "batch_norm",
    "border_align",
    "border_sample",
    "cast",
    "celu",
    "col2im",
    "concat",
    "conv",
    "cross",
    "gemm",
    "im2col",
    "leaky_relu",
    "relu",
    "round",
    "softmax",
]

_chip = functools.cache(Ascend)


def _abstract(value: Any) -> Any:
    """The type of an operand, or None for what the op itself should see."""
    if isinstance(value, (list, tuple)):
        return [_abstract(each) for each in value]
    if isinstance(value, type) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return None
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "OSUMm":
        return None
    return jax.ShapeDtypeStruct(
        tuple(value.shape), value.dtype, weak_type=getattr(value, "weak_type", False)
    )


def _substitute(value: Any, traced: Any) -> Any:
    if isinstance(traced, list):
        return list(map(_substitute, value, traced))
    return value if traced is None else traced


def _rule(op: Callable[..., jax.Array]) -> Callable[..., jax.ShapeDtypeStruct]:
    """Runs the op's own checks and signature on abstract operands, so the two cannot disagree."""
    check = Checks(op.__name__)

    def rule(*args: Any, chip: str | None = None, **kwargs: Any) -> jax.ShapeDtypeStruct:
        signature = inspect.signature(op)
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{op.__name__}: {error}") from None
        if chip is not None:
            if not isinstance(chip, str):
                raise check.wrong_kind("chip", "a string", chip)
            backend = given.get("backend")
            check.require(
                backend == "ascend", "backend", "be 'ascend' when a chip is named", repr(backend)
            )
            given["backend"] = _chip(chip)
        operands = [name for name in given if "ArrayLike" in signature.parameters[name].annotation]

        def call(traced: dict[str, Any]) -> jax.Array:
            return op(
                **{name: _substitute(value, traced.get(name)) for name, value in given.items()}
            )

        result = jax.eval_shape(call, {name: _abstract(given[name]) for name in operands})
        return jax.ShapeDtypeStruct(result.shape, result.dtype)

    rule.__name__ = rule.__qualname__ = op.__name__
    rule.__doc__ = f"The shape rule of `jax_devops.{op.__name__}`."
    return rule


relu = _rule(activations.relu)
leaky_relu = _rule(activations.leaky_relu)
celu = _rule(activations.celu)
softmax = _rule(_softmax.softmax)
cast = _rule(_cast.cast)
round = _rule(_round.round)
cross = _rule(_cross.cross)
concat = _rule(_concat.concat)
batch_norm = _rule(_batch_norm.batch_norm)
gemm = _rule(_gemm.gemm)
conv = _rule(_conv.conv)
attention = _rule(_attention.attention)
im2col = _rule(_im2col.im2col)
col2im = _rule(_im2col.col2im)
border_sample = _rule(border.border_sample)
border_align = _rule(border.border_align)
