"""gemm. Its derivatives are gemms too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core import derivatives
from jax_devops.core.arrays import merge_axes, shared_axes, staged, with_rank
from jax_devops.core.checks import Checks
from jax_devops.core.derivatives import Tangent, is_linear
from jax_devops.core.dtypes import FLOATS, exact_product, widen
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.operands import BATCH, normal
from jax_devops.core.registry import OpInfo
from jax_devops.core.samples import Sample, describe, in_bfloat16, in_both_widths
from jax_devops.core.signature import Signature, batch_labels, with_label
from jax_devops.ops import epilogue

# The primitive takes (a, b[, c]) of one rank. It also sums over the batch axes in `summed`, on
# which a and b are both full and the result has size 1: the gradient of a shared operand.


def _signature(
    a: Any, b: Any, *c: Any, trans_a: bool, trans_b: bool, summed: Sequence[int], **_: Any
) -> Signature:
    batch = batch_labels(a.ndim - 2)
    result = (*batch, "m", "n")
    for axis in summed:
        result = with_label(result, axis, f"One{-axis}")
    return Signature(
        [
            batch + (("k", "m") if trans_a else ("m", "k")),
            batch + (("n", "k") if trans_b else ("k", "n")),
            *[result] * len(c),
        ],
        [result],
        [a.dtype],
        {result[axis]: 1 for axis in summed},
    )


def _merge_summed(
    a: Array, b: Array, trans_a: bool, trans_b: bool, summed: Sequence[int]
) -> tuple[Array, Array]:
    return merge_axes(a, summed, -2 if trans_a else -1), merge_axes(
        b, summed, -1 if trans_b else -2
    )


def _finish(product: Array, c: Sequence[Array], beta: float, activation: str | None) -> Array:
    return epilogue.activate(product + float(beta) * widen(c[0]) if c else product, activation)


def _definition(
    a: Array,
    b: Array,
    *c: Array,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    activation: str | None,
    summed: Sequence[int],
) -> Array:
    a, b = _merge_summed(a, b, trans_a, trans_b, summed)
    product = exact_product(jnp.matmul, a.mT if trans_a else a, b.mT if trans_b else b)
    return _finish(float(alpha) * product, c, beta, activation)


def _launch(
    launch: Launch,
    a: Array,
    b: Array,
    *c: Array,
    activation: str | None,
    summed: Sequence[int],
    **attributes: Any,
) -> Array:
    a, b = _merge_summed(a, b, attributes["trans_a"], attributes["trans_b"], summed)
    return launch(
        a, b, *c, has_c=bool(c), activation=epilogue.ACTIVATIONS.index(activation), **attributes
    )


def _split_sum(
    whole: Callable[..., Array],
    a: Array,
    b: Array,
    *c: Array,
    activation: str | None,
    **params: Any,
) -> Array:
    """With K split among devices, the epilogue waits for the whole sum."""
    product = whole(a, b, activation=None, **params)
    return _finish(product, c, params["beta"], activation)


gemm_op = Op("gemm", _signature, _definition, _launch, split_sum=_split_sum)


def _tangent(operands: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> Tangent:
    (a, b, *_), (da, db, *dc) = operands, tangents
    product = functools.partial(gemm_op, activation=None, **params)
    return derivatives.add(
        None if da is None else product(da, b),
        None if db is None else product(a, db),
        *(float(params["beta"]) * widen(t) for t in dc if t is not None),
    )


epilogue.define_jvp(gemm_op, _tangent)


@derivatives.transpose(gemm_op)
def _transpose(
    ct: Array, a: Any, b: Any, *c: Any, trans_a: bool, trans_b: bool, **params: Any
) -> list[Tangent]:
    epilogue.require_linear("gemm", params["activation"])

    def product(x: Array, trans_x: bool, y: Array, trans_y: bool, summed: Sequence[int]) -> Array:
        return gemm_op(x, y, **{**params, "trans_a": trans_x, "trans_b": trans_y, "summed": summed})

    da = db = None
    if is_linear(a):
        dy, summed = shared_axes(a.aval, b, ct, 2)
        da = (
            product(b, trans_b, dy, True, summed)
            if trans_a
            else product(dy, False, b, not trans_b, summed)
        )
    elif is_linear(b):
        dy, summed = shared_axes(b.aval, a, ct, 2)
        db = (
            product(dy, True, a, trans_a, summed)
            if trans_b
            else product(a, not trans_a, dy, False, summed)
        )
    return [da, db, *(float(params["beta"]) * widen(ct) for _ in c)]


@staged
def _gemm(
    a: Array,
    b: Array,
    c: Sequence[Array],
    *,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    activation: str | None,
    backend: Choice,
) -> Array:
    dropped = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    rank = max(a.ndim, b.ndim, 2)
    out = gemm_op(
        with_rank(a, rank),
        with_rank(b[:, None] if b.ndim == 1 else b, rank),
        *(lax.expand_dims(with_rank(x, rank - len(dropped)), dropped) for x in c),
        alpha=alpha,
        beta=beta,
        trans_a=trans_a,
        trans_b=trans_b,
        activation=activation,
        summed=(),
        backend=backend,
    )
    return lax.squeeze(out, dropped)


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    activation: epilogue.Activation | None = None,
    backend: BackendName | None = None,
) -> Array:
    """`activation(alpha * a @ b + beta * c)` for floats `[..., M, K]` and `[..., K, N]`.

    Leading axes broadcast, and vectors act as in `jnp.matmul`. `trans_a` and `trans_b` swap the
    last two axes of a matrix first. `c` broadcasts to the result, and is not read if `beta` is 0.
    `activation` is None, `"relu"` or `"gelu"` (as `jax.nn.gelu`).

    >>> jd.gemm(jnp.eye(2), jnp.array([1.0, -2.0]), 0.5, activation="relu").tolist()
    [1.5, 0.0]
    """
    check = Checks("gemm")
    a, b, *addend = check.arrays(GEMM.dtypes, a=a, b=b, **({} if c is None else {"c": c}))
    check.min_rank("a", a, 1)
    check.min_rank("b", b, 1)
    trans_a = check.flag("trans_a", trans_a) and a.ndim > 1
    trans_b = check.flag("trans_b", trans_b) and b.ndim > 1
    *m, k = a.shape[-2:][:: -1 if trans_a else 1]
    inner, *n = b.shape[-2:][:: -1 if trans_b else 1]
    check.require(
        k == inner,
        "a and b",
        "have the same inner size K",
        f"{k} and {inner} from shapes {a.shape} and {b.shape}",
    )
    batch = check.broadcast("the leading axes of a and b", a.shape[:-2], b.shape[:-2])
    for x in addend:
        check.broadcasts_to("c", x, (*batch, *m, *n))
    beta = check.real("beta", beta)
    return _gemm(
        a,
        b,
        addend if beta else [],
        alpha=check.real("alpha", alpha),
        beta=beta,
        trans_a=trans_a,
        trans_b=trans_b,
        activation=check.one_of("activation", activation, epilogue.ACTIVATIONS),
        backend=check.backend(backend),
    )


def _flops(result: Any, a: Any, trans_a: bool, **_: Any) -> int:
    return 2 * result.size * a.shape[-2 if trans_a and len(a.shape) > 1 else -1]


def gemm_sample(m: int, k: int, n: int, **params: Any) -> Sample:
    a = normal(*((k, m) if params.get("trans_a") else (m, k)))
    b = normal(*((n, k) if params.get("trans_b") else (k, n)), scale=k**-0.5)
    return Sample("gemm", a=a, b=b, **params).using(label=describe((m, k, n), params))


GEMM = OpInfo(
    function=gemm,
    operands=["a", "b", "c"],
    dtypes=FLOATS,
    flops=_flops,
    product=True,
    batched=Sample(
        "gemm",
        a=normal(BATCH, 3, 6),
        b=normal(6, 5),
        c=normal(5),
        alpha=0.5,
        beta=2.0,
        activation="relu",
    ),
    small=[
        gemm_sample(37, 45, 67, activation="gelu").plus(c=normal(67)),
        gemm_sample(1, 136, 72, trans_b=True),
    ],
    large=[
        gemm_sample(2312, 72, 2320),
        gemm_sample(261, 1031, 277, trans_a=True, trans_b=True),
        gemm_sample(4, 2048, 1024),
    ],
    timed_on_cpu=[
        gemm_sample(1024, 1024, 1024),
        gemm_sample(128, 768, 3072),
        gemm_sample(1, 4096, 4096),
    ],
    timed_on_gpu=[
        *in_both_widths(gemm_sample(4096, 4096, 4096)),
        *in_bfloat16(gemm_sample(8, 8192, 16384)),
        *in_bfloat16(gemm_sample(4096, 4096, 4096), backward=True),
    ],
)
