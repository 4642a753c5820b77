"""The activation that gemm and conv apply before they store a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_devops.core import derivatives
from jax_devops.core.derivatives import Tangent
from jax_devops.core.dtypes import widen
from jax_devops.core.op import Op

Activation = Literal["relu", "gelu"]
# The index of each is its value in the FFI attribute.
ACTIVATIONS = (None, *get_args(Activation))
# Beyond this, gelu is 0 or x even in float64. Its formula would give NaN where float16 overflowed.
_GELU_FLAT = 30


def activate(z: Array, activation: str | None) -> Array:
    if activation == "relu":
        return jnp.where(z < 0, 0, z)
    return jax.nn.gelu(z) if activation == "gelu" else z


def _gelu(z: Array) -> Array:
    """jax.nn.gelu without its tanh, whose error near 1 the derivatives would magnify."""
    return z * lax.logistic(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))


def define_jvp(op: Op, before_activation: Callable[..., Tangent]) -> None:
    """Adds the activation's derivative to `before_activation(operands, tangents, **params)`."""

    @derivatives.jvp_with_primal(op)
    def _(
        operands: Sequence[Array],
        tangents: Sequence[Tangent],
        *,
        activation: str | None,
        **params: Any,
    ) -> tuple[Array, Tangent]:
        dz = before_activation(operands, tangents, **derivatives.for_siblings(params))
        if activation == "gelu" and dz is not None:
            # Its slope does not follow from its result, so it is left out of the kernel.
            z = op(*operands, activation=None, **params)
            near = jnp.clip(widen(z), -_GELU_FLAT, _GELU_FLAT)
            y, slope = jax.jvp(_gelu, (near,), (jnp.ones_like(near),))
            return jnp.where(z > _GELU_FLAT, z, y.astype(z.dtype)), widen(dz) * slope
        y = op(*operands, activation=activation, **params)
        return y, jnp.where(y > 0, widen(dz), 0) if activation and dz is not None else dz


def require_linear(op: str, activation: str | None) -> None:
    if activation is not None:
        raise TypeError(f"{op}: activation must be None to transpose it, got {activation!r}")
