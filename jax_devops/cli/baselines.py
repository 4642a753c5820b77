"""The ops as a JAX user would write them, with the arguments that the timed cases use.

The plain definitions are exact rather than fast, so timing against them would flatter us. Ops that
JAX has no spelling for are missing here, and do use theirs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False),
}


def _precision(x: Array) -> lax.Precision | None:
    # A GPU would otherwise drop float32 to 19 bits, which our kernels do not.
    return lax.Precision.HIGHEST if x.dtype.itemsize > 2 else None


def batch_norm(x: Array, axis: int, epsilon: float, **vectors: Array) -> Array:
    others = [each for each in range(x.ndim) if each != axis]
    v = {name: jnp.expand_dims(vector, others) for name, vector in vectors.items()}
    return (x - v["mean"]) * (v["scale"] * lax.rsqrt(v["var"] + epsilon)) + v["bias"]


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    activation: str | None = None,
) -> Array:
    y = jnp.matmul(a.mT if trans_a else a, b.mT if trans_b else b, precision=_precision(a))
    return _ACTIVATIONS[activation](y if c is None else y + c)


def conv(
    x: Array,
    w: Array,
    padding: int,
    bias: Array | None = None,
    residual: Array | None = None,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    layout: str = "NCHW",
    activation: str | None = None,
) -> Array:
    y = lax.conv_general_dilated(
        x,
        w,
        (stride, stride),
        [(padding, padding)] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=(layout, "OIHW" if layout == "NCHW" else "HWIO", layout),
        feature_group_count=groups,
        precision=_precision(x),
    )
    if bias is not None:
        y += bias[:, None, None] if layout == "NCHW" else bias
    return _ACTIVATIONS[activation](y if residual is None else y + residual)


def attention(q: Array, k: Array, v: Array, causal: bool = False, grouped: bool = False) -> Array:
    """Unfused, with heads before rows: faster than `jax.nn.dot_product_attention`'s layout."""
    heads = q.reshape(*k.shape[:2], -1, *q.shape[2:]) * q.shape[-1] ** -0.5
    scores = jnp.einsum(
        "bhgqd,bhkd->bhgqk", heads, k, precision=_precision(q), preferred_element_type=jnp.float32
    )
    if causal:
        scores = jnp.where(jnp.tri(q.shape[2], k.shape[2], dtype=bool), scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights, v, precision=_precision(q)).reshape(q.shape)


def cudnn_attention(q: Array, k: Array, v: Array, causal: bool = False, **_: Any) -> Array:
    """Takes rows before heads."""
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn")


def im2col(x: Array, kernel_size: int, padding: int) -> Array:
    patches = lax.conv_general_dilated_patches(
        x, (kernel_size,) * 2, (1, 1), [(padding, padding)] * 2, precision=_precision(x)
    )
    return patches.reshape(*patches.shape[:2], -1)


BASELINES: dict[str, Callable[..., Array]] = {
    "relu": jax.nn.relu,
    "leaky_relu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "celu": jax.nn.celu,
    "softmax": jax.nn.softmax,
    "cast": lambda x, dtype: x.astype(dtype),
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "cross": jnp.cross,
    "concat": jnp.concatenate,
    "batch_norm": batch_norm,
    "gemm": gemm,
    "conv": conv,
    "attention": attention,
    "im2col": im2col,
}
