"""relu, leaky_relu and celu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName
from jax_devops.core import derivatives
from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import FLOAT_NAMES, FLOATS, INTEGER_NAMES, among, compute_dtype, widen
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo, per_result
from jax_devops.core.samples import Sample, in_both_widths, unary
from jax_devops.core.signature import elementwise


def _relu(x: Array) -> Array:
    return jnp.where(x < 0, jnp.zeros_like(x), x)


def _leaky_relu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x >= 0, widen(x), float(alpha) * widen(x))


def _celu(x: Array, *, alpha: float) -> Array:
    x = widen(x)
    return jnp.where(x > 0, x, float(alpha) * jnp.expm1(x / float(alpha)))


relu_op = Op("relu", elementwise, _relu, elementwise=True)
leaky_relu_op = Op("leaky_relu", elementwise, _leaky_relu, elementwise=True)
celu_op = Op("celu", elementwise, _celu, elementwise=True)


@derivatives.jvp(relu_op)
def _relu_jvp(_operands: Any, y: Array, tangents: Sequence[Array], **_: Any) -> Array:
    return jnp.where(y > 0, tangents[0], 0)


@derivatives.jvp(leaky_relu_op)
def _leaky_relu_jvp(
    operands: Sequence[Array], _y: Array, tangents: Sequence[Array], *, alpha: float, **_: Any
) -> Array:
    t = widen(tangents[0])
    return t * jnp.where(operands[0] >= 0, 1.0, float(alpha)).astype(t.dtype)


@derivatives.jvp(celu_op)
def _celu_jvp(
    operands: Sequence[Array], _y: Array, tangents: Sequence[Array], *, alpha: float, **_: Any
) -> Array:
    # From x, since y / alpha + 1 cancels far below 0.
    x = widen(operands[0])
    return widen(tangents[0]) * jnp.exp(jnp.where(x > 0, 0, x) / float(alpha))


def relu(x: ArrayLike, *, backend: BackendName | None = None) -> Array:
    """`max(x, 0)` for floats and integers of any shape. NaN stays NaN; the derivative at 0 is 0.

    >>> jd.relu(jnp.array([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    check = Checks("relu")
    return relu_op(*check.arrays(RELU.dtypes, x=x), backend=check.backend(backend))


def leaky_relu(x: ArrayLike, alpha: float = 0.01, *, backend: BackendName | None = None) -> Array:
    """`x if x >= 0 else alpha * x` for floats of any shape, and any `alpha`.

    >>> jd.leaky_relu(jnp.array([-2.0, 2.0]), 0.5).tolist()
    [-1.0, 2.0]
    """
    check = Checks("leaky_relu")
    return leaky_relu_op(
        *check.arrays(LEAKY_RELU.dtypes, x=x),
        alpha=check.real("alpha", alpha),
        backend=check.backend(backend),
    )


def celu(x: ArrayLike, alpha: float = 1.0, *, backend: BackendName | None = None) -> Array:
    """`max(0, x) + min(0, alpha * expm1(x / alpha))` for floats of any shape.

    `alpha` may be negative. It must be finite and not 0 in float32, or in float64 for such an `x`.

    >>> jd.celu(jnp.array([-100.0, 2.0]), 0.5).tolist()
    [-0.5, 2.0]
    """
    check = Checks("celu")
    (x,) = check.arrays(CELU.dtypes, x=x)
    alpha = check.real("alpha", alpha)
    limits = np.finfo(compute_dtype(x.dtype))
    check.require(
        float(limits.tiny) <= abs(alpha) <= float(limits.max),
        "alpha",
        f"be finite and not 0 in {limits.dtype}",
        alpha,
    )
    return celu_op(x, alpha=alpha, backend=check.backend(backend))


RELU = OpInfo(
    function=relu,
    operands=["x"],
    dtypes=among("a float or an integer dtype", f"{FLOAT_NAMES} {INTEGER_NAMES}"),
    flops=per_result(1),
    exact=True,
    batched=Sample("relu", x=normal(BATCH, 5)),
    small=[unary("relu", 5, 211)],
    timed_on_cpu=[unary("relu", 1024, 1024)],
    timed_on_gpu=in_both_widths(unary("relu", 8192, 8192)),
)
LEAKY_RELU = OpInfo(
    function=leaky_relu,
    operands=["x"],
    dtypes=FLOATS,
    flops=per_result(2),
    batched=Sample("leaky_relu", x=normal(BATCH, 5), alpha=0.2),
    small=[unary("leaky_relu", 5, 211, alpha=0.2)],
    timed_on_cpu=[unary("leaky_relu", 1024, 1024)],
    timed_on_gpu=[unary("leaky_relu", 8192, 8192)],
)
CELU = OpInfo(
    function=celu,
    operands=["x"],
    dtypes=FLOATS,
    flops=per_result(4),
    batched=Sample("celu", x=normal(BATCH, 5), alpha=0.7),
    small=[unary("celu", 5, 211, alpha=1.5)],
    large=[unary("celu", 1_000_003)],
    timed_on_cpu=[unary("celu", 1024, 1024)],
    timed_on_gpu=in_both_widths(unary("celu", 8192, 8192)),
)
