"""round."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName
from jax_devops.core import derivatives
from jax_devops.core.checks import Checks
from jax_devops.core.dtypes import FLOAT_NAMES, FLOATS, among, widen
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo
from jax_devops.core.samples import Sample, unary
from jax_devops.core.signature import elementwise

# Beyond this many decimals, no result changes.
_MAX_DECIMALS = 400


def _round_integers(x: Array, step: int) -> Array:
    limits, half = np.iinfo(x.dtype), step // 2
    least, most = x.dtype.type(limits.min), x.dtype.type(limits.max)
    if half >= limits.max:
        return jnp.zeros_like(x)
    if step > limits.max:
        return jnp.where(x > half, most, jnp.where(x < -half, least, 0))
    count, rest = jnp.divmod(x, step)
    count += (rest > half) | ((rest == half) & (count % 2 == 1))
    return jnp.where(
        count > limits.max // step,
        most,
        jnp.where(count < -(-limits.min // step), least, count * step),
    )


def _round_floats(x: Array, decimals: int) -> Array:
    if decimals == 0:
        return jnp.rint(x)
    if 10 ** abs(decimals) > int(np.finfo(x.dtype).max):
        return x if decimals > 0 else jnp.where(jnp.isfinite(x), jnp.copysign(0, x), x)
    # XLA turns a division by a constant into a product with its reciprocal, which rounds twice.
    # It cannot see through this choice, which only matters where x is NaN.
    power = jnp.where(jnp.isnan(x), x, float(10 ** abs(decimals)))
    if decimals < 0:
        return jnp.rint(x / power) * power
    return jnp.where(jnp.isfinite(x * power), jnp.rint(x * power) / power, x)


def _definition(x: Array, *, decimals: int, inplace: bool) -> Array:
    if FLOATS.accepts(x.dtype):
        return _round_floats(widen(x), decimals)
    return x if decimals >= 0 else _round_integers(x, 10**-decimals)


def _launch(launch: Launch, x: Array, *, decimals: int, inplace: bool) -> Array:
    return launch(x, decimals=decimals, aliases={0: 0} if inplace else None)


round_op = Op("round", elementwise, _definition, _launch, elementwise=True)
derivatives.linear_jvp(round_op)  # In no operand: the derivative is 0.


def round(
    x: ArrayLike, decimals: int = 0, *, inplace: bool = False, backend: BackendName | None = None
) -> Array:
    """Rounds floats, int32 or int64 to `decimals` places; ties go to even.

    With `p = 10**abs(decimals)` this is `rint(x * p) / p`, or `rint(x / p) * p` for negative
    `decimals`, so float32 and float64 equal NumPy bit for bit up to `abs(decimals) = 22`. The sign
    of zero, NaN and Inf are kept. Where `p` or `x * p` overflows, the result is `x`, or a signed 0
    for negative `decimals`. Integers are exact, and saturate. The derivative is 0.

    `inplace=True` makes the result alias the operand, so that a donated buffer is reused.

    >>> jd.round(jnp.array([15, 25, 26]), -1).tolist()
    [20, 20, 30]
    """
    check = Checks("round")
    (x,) = check.arrays(ROUND.dtypes, x=x)
    decimals = min(max(check.integer("decimals", decimals), -_MAX_DECIMALS), _MAX_DECIMALS)
    return round_op(
        x, decimals=decimals, inplace=check.flag("inplace", inplace), backend=check.backend(backend)
    )


ROUND = OpInfo(
    function=round,
    operands=["x"],
    dtypes=among("a float dtype, int32 or int64", f"{FLOAT_NAMES} int32 int64"),
    flops=lambda result, decimals, **_: (3 if decimals else 1) * result.size,
    exact=True,
    batched=Sample("round", x=normal(BATCH, 5), decimals=1),
    small=[unary("round", 5, 211, decimals=2), unary("round", 5, 211, decimals=-1)],
    timed_on_cpu=[unary("round", 1024, 1024)],
    timed_on_gpu=[unary("round", 8192, 8192)],
)
