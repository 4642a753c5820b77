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

Activation = Literal["relu", "gelu", "silu", "gelu_exact"]
# The index of each is its value in the FFI attribute.
ACTIVATIONS = (None, *get_args(Activation))
# Beyond this, every slope is 0 or 1 even in float64, and its formula could give 0 * infinity.
_FLAT_BEYOND = 800

# Each smooth activation is z * gate(z). These forms do not cancel in the tails, as tanh and erf do.
_GATES: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda z: lax.logistic(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)),
    "silu": lax.logistic,
    "gelu_exact": lambda z: 0.5 * lax.erfc(-math.sqrt(0.5) * z),
}


def activate(z: Array, activation: str | None) -> Array:
    if activation is None:
        return z
    if activation == "relu":
        return jnp.where(z < 0, 0, z)
    return z * _GATES[activation](jnp.clip(z, -_FLAT_BEYOND, _FLAT_BEYOND))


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
        if activation in _GATES and dz is not None:
            # Its slope does not follow from its result, so it is left out of the kernel.
            z = op(*operands, activation=None, **params)
            near = jnp.clip(widen(z), -_FLAT_BEYOND, _FLAT_BEYOND)
            y, slope = jax.jvp(lambda x: activate(x, activation), (near,), (jnp.ones_like(near),))
            return jnp.where(z > _FLAT_BEYOND, z, y.astype(z.dtype)), widen(dz) * slope
        y = op(*operands, activation=activation, **params)
        return y, jnp.where(y > 0, widen(dz), 0) if activation and dz is not None else dz


def require_linear(op: str, activation: str | None) -> None:
    if activation is not None:
        raise TypeError(f"{op}: activation must be None to transpose it, got {activation!r}")
