"""gemm. Its derivatives are gemms too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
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
from jax_devops.ops.quantize import Quantized, require_sound

# The primitive takes (a, b[, c][, residual]) of one rank. It also sums over the batch axes in
# `summed`, on which a and b are both full and the result has size 1: the gradient of a shared
# operand. The result has the dtype of a, and b may be narrower.


def _signature(
    a: Any, b: Any, *addends: Any, trans_a: bool, trans_b: bool, summed: Sequence[int], **_: Any
) -> Signature:
    batch = batch_labels(a.ndim - 2)
    result = (*batch, "m", "n")
    for axis in summed:
        result = with_label(result, axis, f"One{-axis}")
    return Signature(
        [
            batch + (("k", "m") if trans_a else ("m", "k")),
            batch + (("n", "k") if trans_b else ("k", "n")),
            *[result] * len(addends),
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


def scaled_addends(
    addends: Sequence[Tangent], beta: float, has_residual: bool, **_: Any
) -> list[Any]:
    """What c and the residual, or their tangents, add to the product."""
    scales = [float(beta)] * (len(addends) - has_residual) + [1.0] * has_residual
    return [None if x is None else s * widen(x) for s, x in zip(scales, addends, strict=True)]


def _finish(
    product: Array, addends: Sequence[Array], activation: str | None, **params: Any
) -> Array:
    return epilogue.activate(sum(scaled_addends(addends, **params), product), activation)


def _definition(
    a: Array,
    b: Array,
    *addends: Array,
    alpha: float,
    trans_a: bool,
    trans_b: bool,
    summed: Sequence[int],
    **params: Any,
) -> Array:
    a, b = _merge_summed(a, b.astype(a.dtype), trans_a, trans_b, summed)
    product = exact_product(jnp.matmul, a.mT if trans_a else a, b.mT if trans_b else b)
    return _finish(float(alpha) * product, addends, **params)


def _launch(
    launch: Launch,
    a: Array,
    b: Array,
    *addends: Array,
    has_residual: bool,
    activation: str | None,
    summed: Sequence[int],
    **attributes: Any,
) -> Array:
    a, b = _merge_summed(a, b, attributes["trans_a"], attributes["trans_b"], summed)
    return launch(
        a,
        b,
        *addends,
        has_c=len(addends) > has_residual,
        has_residual=has_residual or None,
        activation=epilogue.ACTIVATIONS.index(activation),
        **attributes,
    )


# The parameters of a product with no epilogue.
BARE = {"activation": None, "has_residual": False}


def _split_sum(
    whole: Callable[..., Array], a: Array, b: Array, *addends: Array, **params: Any
) -> Array:
    """With K split among devices, the epilogue waits for the whole sum."""
    return _finish(whole(a, b, **params | BARE), addends, **params)


gemm_op = Op("gemm", _signature, _definition, _launch, split_sum=_split_sum)


def _tangent(operands: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> Tangent:
    (a, b, *_), (da, db, *addends) = operands, tangents
    product = functools.partial(gemm_op, **params | BARE)
    return derivatives.add(
        None if da is None else product(da, b),
        None if db is None else product(a, db),
        *scaled_addends(addends, **params),
    )


jvp = epilogue.define_jvp(gemm_op, _tangent)


@derivatives.transpose(gemm_op)
def transpose(
    ct: Array, a: Any, b: Any, *addends: Any, trans_a: bool, trans_b: bool, **params: Any
) -> list[Tangent]:
    epilogue.require_linear("gemm", params["activation"])

    def product(x: Array, trans_x: bool, y: Array, trans_y: bool, summed: Sequence[int]) -> Array:
        return gemm_op(x, y, trans_a=trans_x, trans_b=trans_y, **params | BARE | {"summed": summed})

    da = db = None
    if is_linear(a):
        dy, summed = shared_axes(a.aval, b, ct, 2)
        if trans_a and b.dtype == dy.dtype:
            da = product(b, trans_b, dy, True, summed)
        else:  # Only the second operand may be narrow.
            da = product(dy, False, b, not trans_b, summed)
            da = da.mT if trans_a else da
    elif is_linear(b):
        dy, summed = shared_axes(b.aval, a, ct, 2)
        db = (
            product(dy, True, a, trans_a, summed)
            if trans_b
            else product(a, not trans_a, dy, False, summed)
        )
    return [da, db, *scaled_addends([ct] * len(addends), **params)]


@staged
def _gemm(
    a: Array,
    b: Array,
    c: Array | None,
    residual: Array | None,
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
    addends = [x for x in (c, residual) if x is not None]
    out = gemm_op(
        with_rank(a, rank),
        with_rank(b[:, None] if b.ndim == 1 else b, rank),
        *(lax.expand_dims(with_rank(x, rank - len(dropped)), dropped) for x in addends),
        has_residual=residual is not None,
        alpha=alpha,
        beta=beta,
        trans_a=trans_a,
        trans_b=trans_b,
        activation=activation,
        summed=(),
        backend=backend,
    )
    return lax.squeeze(out, dropped)


def _operands(
    check: Checks, a: ArrayLike, b: ArrayLike | Quantized, **addends: ArrayLike | None
) -> dict[str, Any]:
    """Those that are given, in one dtype but for a `b` that is quantized or narrow."""
    left, right = check.array("a", a), b if isinstance(b, Quantized) else check.array("b", b)
    named = {"a": left, "b": right} | {name: x for name, x in addends.items() if x is not None}
    if isinstance(right, Quantized):
        require_sound(check, right)
        del named["b"]
    elif is_narrow(right.dtype, beside=left.dtype) and not (
        jax.typeof(left).weak_type or jax.typeof(right).weak_type
    ):
        del named["b"]
    return {"b": right} | dict(zip(named, check.arrays(GEMM.dtypes, **named), strict=True))


def is_narrow(dtype: Any, *, beside: Any) -> bool:
    """Whether the kernels take a `b` of this dtype as it is, though `a` has a wider one."""
    return beside == jnp.float32 and dtype in (jnp.float16, jnp.bfloat16)


def _method(
    check: Checks, a: Array, b: Array | Quantized, trans_b: bool, quantize_a: bool
) -> Callable[..., Array]:
    """What takes the addends and the other arguments."""
    if not isinstance(b, Quantized):
        check.min_rank("b", b, 1)
        check.require(not quantize_a, "b", "be a Quantized with quantize_a=True", "an array")
        return functools.partial(_gemm, a, b, trans_b=trans_b)
    check.require(not trans_b, "trans_b", "be False with a Quantized; quantize b.mT instead", True)
    if a.dtype == jnp.float64:
        return functools.partial(_gemm, a, b.dequantize().astype(a.dtype), trans_b=False)
    from jax_devops.ops.gemm_quantized import quantized_gemm  # It builds on this module.

    return functools.partial(quantized_gemm, a, b, quantize_a=quantize_a)


def gemm(
    a: ArrayLike,
    b: ArrayLike | Quantized,
    c: ArrayLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    residual: ArrayLike | None = None,
    activation: epilogue.Activation | None = None,
    quantize_a: bool = False,
    backend: BackendName | None = None,
) -> Array:
    """`activation(alpha * a @ b + beta * c + residual)` for floats `[..., M, K]` and `[..., K, N]`.

    Leading axes broadcast, and vectors act as in `jnp.matmul`. `trans_a` and `trans_b` swap the
    last two axes of a matrix first. `c` and `residual` broadcast to the result, and `c` is not read
    if `beta` is 0. `activation` is None, `"relu"`, `"silu"`, `"gelu"` (with tanh, as `jax.nn.gelu`)
    or `"gelu_exact"` (with erf).

    All arrays have the dtype of `a`, except that `b` may be float16 or bfloat16 beside float32. The
    kernels then widen it as they read it, and store no copy.

    `b` may also be a `Quantized`, which stands for `b.dequantize()` and cannot be transposed. Only
    then may `quantize_a` be set, which lets the kernel round `a` to 8 bits, in runs of at most 32,
    for integer dot products. Derivatives ignore that rounding.

    >>> jd.gemm(jnp.eye(2), jnp.array([1.0, -2.0]), 0.5, activation="relu").tolist()
    [1.5, 0.0]
    """
    check = Checks("gemm")
    addends = _operands(check, a, b, c=c, residual=residual)
    a, b = cast(Array, addends.pop("a")), cast("Array | Quantized", addends.pop("b"))
    check.min_rank("a", a, 1)
    trans_a = check.flag("trans_a", trans_a) and a.ndim > 1
    trans_b = check.flag("trans_b", trans_b) and b.ndim > 1
    run = _method(check, a, b, trans_b, check.flag("quantize_a", quantize_a))
    *m, k = a.shape[-2:][:: -1 if trans_a else 1]
    inner, *n = b.shape[-2:][:: -1 if trans_b else 1]
    check.require(
        k == inner,
        "a and b",
        "have the same inner size K",
        f"{k} and {inner} from shapes {a.shape} and {b.shape}",
    )
    batch = check.broadcast("the leading axes of a and b", a.shape[:-2], b.shape[:-2])
    for name, x in addends.items():
        check.broadcasts_to(name, x, (*batch, *m, *n))
    beta = check.real("beta", beta)
    return run(
        addends.get("c") if beta else None,
        addends.get("residual"),
        alpha=check.real("alpha", alpha),
        beta=beta,
        trans_a=trans_a,
        activation=check.one_of("activation", activation, epilogue.ACTIVATIONS),
        backend=check.backend(backend),
    )


def _flops(result: Any, a: Any, trans_a: bool, **_: Any) -> int:
    return 2 * result.size * a.shape[-2 if trans_a and len(a.shape) > 1 else -1]


def gemm_sample(m: int, k: int, n: int, b_dtype: str | None = None, **params: Any) -> Sample:
    a = normal(*((k, m) if params.get("trans_a") else (m, k)))
    b = normal(*((n, k) if params.get("trans_b") else (k, n)), scale=k**-0.5)
    label = describe((m, k, n), params)
    if b_dtype is None:
        return Sample("gemm", a=a, b=b, **params).using(label=label)
    narrow = Sample("gemm", a=a, b=b.of(b_dtype), only=["float32"], **params)
    return narrow.using(label=f"{label} with {b_dtype} b")


GEMM = OpInfo(
    function=gemm,
    operands=["a", "b", "c", "residual"],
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
        gemm_sample(19, 33, 70, activation="silu").plus(c=normal(70), residual=normal(19, 70)),
        gemm_sample(37, 45, 67, "bfloat16", activation="gelu_exact"),
        gemm_sample(2, 136, 72, "float16", trans_b=True),
    ],
    large=[
        gemm_sample(2312, 72, 2320),
        gemm_sample(261, 1031, 277, trans_a=True, trans_b=True),
        gemm_sample(4, 2048, 1024),
        gemm_sample(2312, 72, 2320, "bfloat16", activation="silu").plus(
            residual=normal(2312, 2320)
        ),
        gemm_sample(4, 2048, 1024, "float16", activation="gelu_exact"),
    ],
    timed_on_cpu=[
        gemm_sample(1024, 1024, 1024),
        gemm_sample(128, 768, 3072),
        gemm_sample(1, 4096, 4096),
        gemm_sample(1, 4096, 4096, "bfloat16"),
        gemm_sample(1, 4096, 4096, "bfloat16", trans_b=True),
        gemm_sample(8, 2048, 2048, "float16"),
        gemm_sample(128, 768, 3072, "bfloat16"),
        gemm_sample(128, 576, 1536, activation="silu"),
        gemm_sample(197, 384, 1536, activation="gelu_exact").plus(c=normal(1536)),
        gemm_sample(197, 768, 768).plus(c=normal(768), residual=normal(197, 768)),
    ],
    timed_on_gpu=[
        *in_both_widths(gemm_sample(4096, 4096, 4096)),
        *in_bfloat16(gemm_sample(8, 8192, 16384)),
        *in_bfloat16(gemm_sample(4096, 4096, 4096), backward=True),
        gemm_sample(4096, 4096, 4096, "bfloat16"),
        gemm_sample(1, 8192, 16384, "bfloat16"),
        *in_bfloat16(
            gemm_sample(4096, 1024, 4096, activation="gelu_exact").plus(residual=normal(4096, 4096))
        ),
    ],
)
