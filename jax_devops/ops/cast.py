"""cast."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_devops.backend.choice import BackendName
from jax_devops.core import derivatives
from jax_devops.core.checks import Checks
from jax_devops.core.derivatives import Tangent
from jax_devops.core.dtypes import FLOAT_NAMES, FLOATS, INTEGER_NAMES, among
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo, per_result
from jax_devops.core.samples import Sample, unary
from jax_devops.core.signature import Signature, batch_labels


def _signature(x: Any, *, dtype: np.dtype) -> Signature:
    labels = batch_labels(x.ndim)
    return Signature([labels], [labels], [dtype])


def _definition(x: Array, *, dtype: np.dtype) -> Array:
    return lax.convert_element_type(x, dtype)


def _launch(launch: Launch, x: Array, *, dtype: np.dtype) -> Array:
    return launch(x)


cast_op = Op("cast", _signature, _definition, _launch, elementwise=True)


@derivatives.jvp(cast_op)
def _jvp(_operands: Any, y: Array, tangents: Sequence[Array], **_: Any) -> Tangent:
    # XLA fuses its own conversion into whatever uses the tangent.
    return tangents[0] if FLOATS.accepts(y.dtype) else None


@derivatives.transpose(cast_op)
def _transpose(ct: Array, _x: Any, **_: Any) -> list[Tangent]:
    return [ct]


def _target_dtype(check: Checks, dtype: Any) -> np.dtype:
    try:
        if dtype is None or isinstance(dtype, (jax.Array, np.ndarray)):
            raise TypeError
        asked = jnp.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise check.wrong_kind("dtype", "a dtype", dtype) from None
    if not CAST.dtypes.accepts(asked):
        raise TypeError(f"cast: dtype must be {CAST.dtypes.text}, got {asked}")
    given = jax.dtypes.canonicalize_dtype(asked)
    if given != asked and dtype is not int and dtype is not float:
        warnings.warn(f"cast: {asked} needs jax_enable_x64, so the result is {given}", stacklevel=3)
    return given


def cast(x: ArrayLike, dtype: DTypeLike, *, backend: BackendName | None = None) -> Array:
    """Converts between floats, integers and bool, as `jax.lax.convert_element_type` does.

    Floats truncate toward 0 and saturate, NaN becomes 0, integers wrap, and floats narrow to the
    nearest even value.

    >>> jd.cast(jnp.array([-1.9, 300.0, jnp.nan]), jnp.int8).tolist()
    [-1, 127, 0]
    """
    check = Checks("cast")
    return cast_op(
        *check.arrays(CAST.dtypes, x=x),
        dtype=_target_dtype(check, dtype),
        backend=check.backend(backend),
    )


CAST = OpInfo(
    function=cast,
    operands=["x"],
    dtypes=among("a float dtype, an integer dtype or bool", f"{FLOAT_NAMES} {INTEGER_NAMES} bool"),
    flops=per_result(1),
    exact=True,
    batched=Sample("cast", x=normal(BATCH, 5), dtype="float16"),
    small=[unary("cast", 5, 211, dtype="bfloat16"), unary("cast", 5, 211, dtype="int8")],
    timed_on_cpu=[unary("cast", 1024, 1024, dtype="bfloat16")],
    timed_on_gpu=[unary("cast", 8192, 8192, dtype="bfloat16")],
)
