"""The activation that gemm and conv apply before they store a result, and its derivatives."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_devops.backend.base import XLA
from jax_devops.core import derivatives
from jax_devops.core.derivatives import Tangent
from jax_devops.core.dtypes import compute_dtype, widen
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.signature import Signature, batch_labels

Activation = Literal["relu", "gelu", "silu", "gelu_exact"]
# The index of each is its value in the FFI attribute.
ACTIVATIONS = (None, *get_args(Activation))
# Beyond this, every slope is 0 or 1 even in float64, and its formula could give 0 * infinity.
_FLAT_BEYOND = 800


def _logistic(u: Array) -> Array:
    """JAX's slope, `y * (1 - y)`, cancels where y is near 1."""
    smaller = lax.logistic(jnp.where(u > 0, -u, u))
    return jnp.where(u > 0, 1 - smaller, smaller)


# Each smooth activation is z * gate(z). These forms do not cancel in the tails, as tanh and erf do.
_GATES: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda z: _logistic(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)),
    "silu": _logistic,
    "gelu_exact": lambda z: 0.5 * lax.erfc(-math.sqrt(0.5) * z),
}


def activate(z: Array, activation: str | None) -> Array:
    if activation is None:
        return z
    if activation == "relu":
        return jnp.where(z < 0, 0, z)
    return z * _GATES[activation](jnp.clip(z, -_FLAT_BEYOND, _FLAT_BEYOND))


def _signature(z: Any, *dy: Any, **_: Any) -> Signature:
    labels = batch_labels(z.ndim)
    return Signature([labels] * (1 + len(dy)), [labels], [z.dtype])


def _activate(z: Array, *, activation: str) -> Array:
    """-inf counts as a finite sum that overflowed 16 bits, and gives 0."""
    return activate(jnp.maximum(widen(z), -_FLAT_BEYOND), activation)


def _activate_grad(z: Array, dy: Array, *, activation: str) -> Array:
    if activation == "relu":
        return jnp.where(z > 0, dy, 0)
    near = jnp.clip(widen(z), -_FLAT_BEYOND, _FLAT_BEYOND)
    _, slope = jax.jvp(lambda z: activate(z, activation), (near,), (jnp.ones_like(near),))
    return widen(dy) * slope


def _launch(launch: Launch, *operands: Array, activation: str) -> Array:
    return launch(*jnp.broadcast_arrays(*operands), activation=ACTIVATIONS.index(activation))


# As primitives, these leave the reverse pass nothing to save but `z` in its own dtype.
activate_op = Op("activate", _signature, _activate, _launch)
activate_grad_op = Op("activate_grad", _signature, _activate_grad, _launch)
derivatives.plain_jvp(activate_grad_op)


@derivatives.jvp(activate_op)
def _activate_jvp(
    operands: Sequence[Array], _y: Array, dz: Sequence[Array], **params: Any
) -> Array:
    return activate_grad_op(*operands, *dz, **params)


@derivatives.transpose(activate_grad_op)
def _activate_grad_transpose(ct: Array, z: Array, _dy: Any, **params: Any) -> list[Tangent]:
    return [None, activate_grad_op(z, ct, **params)]


def define_jvp(op: Op, before_activation: Callable[..., Tangent]) -> derivatives.Rule:
    """Adds the activation's derivative to `before_activation(operands, tangents, **params)`."""

    @derivatives.jvp_with_primal(op)
    def rule(
        operands: Sequence[Array],
        tangents: Sequence[Tangent],
        *,
        activation: str | None,
        **params: Any,
    ) -> tuple[Array, Tangent]:
        siblings = derivatives.for_siblings(params)
        dz = before_activation(operands, tangents, **siblings)
        if activation is None or dz is None:
            return op(*operands, activation=activation, **params), dz
        backend = siblings["backend"]
        if activation == "relu":
            y = z = op(*operands, activation=activation, **params)  # It tells the slope.
            # XLA fuses the choice with its neighbours, but may store 16 bits as float32 for that.
            if y.dtype == compute_dtype(y.dtype):
                backend = dataclasses.replace(backend, named=XLA)
        else:
            z = op(*operands, activation=None, **params)
            y = activate_op(z, activation=activation, backend=backend)
        dz = derivatives.conform(dz, jax.typeof(z))
        return y, activate_grad_op(z, dz, activation=activation, backend=backend)

    return rule


def require_linear(op: str, activation: str | None) -> None:
    if activation is not None:
        raise TypeError(f"{op}: activation must be None to transpose it, got {activation!r}")
