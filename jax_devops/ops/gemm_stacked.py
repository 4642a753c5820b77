"""A gemm that is also told where its `b` lies in a stack of layers, so that no slice is copied."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_devops.backend.cpu import CPU
from jax_devops.core import derivatives
from jax_devops.core.derivatives import Tangent
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.signature import Signature
from jax_devops.ops import gemm

# The primitive takes gemm's operands, then the stack and an index. The stack is
# `[*batch, layers, matrices of one b, *b.shape[-2:]]`, and `b` must be that layer of it. Only the
# CPU's kernel reads the stack, and XLA then drops `b`. All else, derivatives too, is gemm's.


def _signature(*operands: Any, **params: Any) -> Signature:
    plain = gemm.gemm_op.signature(*operands[:-2], **params)
    *batch, rows, columns = plain.operands[1]
    more = [(*batch, "Layers", "Matrices", rows, columns), tuple(batch)]
    return Signature([*plain.operands, *more], plain.results, plain.dtypes, plain.sizes)


def _definition(*operands: Array, **params: Any) -> Array:
    return gemm.gemm_op.definition(*operands[:-2], **params)


def _launch(launch: Launch, *operands: Array, **params: Any) -> Array:
    *rest, stack, index = operands

    def from_stack(a: Array, b: Array, *addends: Array, **attributes: Any) -> Array:
        layers = stack.reshape(-1, *b.shape)
        return launch(a, layers, *addends, index.reshape(()), stacked=0b10, **attributes)

    # Under vmap, there may be more than one stack or index.
    single = math.prod(stack.shape[:-4]) == index.size == 1
    fits = single and stack.shape[-3] == math.prod(rest[1].shape[:-2]) and not params["summed"]
    assert gemm.gemm_op.kernel is not None
    return gemm.gemm_op.kernel(
        from_stack if fits and launch.backend is CPU else launch, *rest, **params
    )


def _split_sum(whole: Callable[..., Array], *operands: Array, **params: Any) -> Array:
    assert gemm.gemm_op.split_sum is not None
    return gemm.gemm_op.split_sum(
        lambda *xs, **bare: whole(*xs, *operands[-2:], **bare), *operands[:-2], **params
    )


_op = Op("gemm", _signature, _definition, _launch, split_sum=_split_sum)


@derivatives.jvp_with_primal(_op)
def _jvp(operands: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> Any:
    return gemm.jvp(operands[:-2], tangents[:-2], **params)


@derivatives.transpose(_op)
def _transpose(ct: Array, *operands: Any, **params: Any) -> list[Tangent]:
    return gemm.transpose(ct, *operands[:-2], **params)


def gemm_in_stack(*operands: Array, **params: Any) -> Array:
    """Takes what `gemm_op` does, then a stack of the elements of many `b`, and which one `b` is."""
    *rest, stack, index = operands
    *batch, rows, columns = jax.typeof(rest[1]).shape
    ones, layers = [1] * len(batch), stack.shape[0]
    stack = stack.reshape(*ones, layers, math.prod(batch), rows, columns)
    index = jnp.clip(index, 0, min(layers - 1, jnp.iinfo(index.dtype).max))
    return _op(*rest, stack, index.astype(jnp.int32).reshape(ones), **params)
