"""The ops as a JAX user would write them, with the arguments that the timed cases use.

The plain definitions are exact rather than fast, so timing against them would flatter us. Ops that
JAX has no spelling for are missing here, and do use theirs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_devops.ops.quantize import Quantized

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


def _per_axis(value: Any, x: Array) -> tuple[Any, ...]:
    return (value,) * (x.ndim - 2) if isinstance(value, int) else tuple(value)


def _pads(padding: Any, x: Array) -> Any:
    if isinstance(padding, str):
        return padding
    return [(each, each) if isinstance(each, int) else each for each in _per_axis(padding, x)]


def _channel_axis(layout: str) -> int:
    return layout.index("C")


def _affine(y: Array, axis: int, scale: Array | None = None, bias: Array | None = None) -> Array:
    others = [each for each in range(y.ndim) if each != axis % y.ndim]
    y = y if scale is None else y * jnp.expand_dims(scale, others)
    return y if bias is None else y + jnp.expand_dims(bias, others)


def _standardize(x: Array, axes: Any, epsilon: float) -> Array:
    """As Flax does by default: in one pass, which is quick but loses a small spread."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = x.mean(axes, keepdims=True)
    variance = jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)
    return (x - mean) * lax.rsqrt(variance + epsilon)


def layer_norm(x: Array, epsilon: float = 1e-5, axis: int = -1, **vectors: Array) -> Array:
    return _affine(_standardize(x, axis, epsilon), axis, **vectors).astype(x.dtype)


def rms_norm(x: Array, scale: Array | None = None, epsilon: float = 1e-6, axis: int = -1) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    y = wide * lax.rsqrt((wide * wide).mean(axis, keepdims=True) + epsilon)
    return _affine(y, axis, scale).astype(x.dtype)


def group_norm(
    x: Array,
    groups: int,
    epsilon: float = 1e-5,
    layout: str = "NCHW",
    activation: str | None = None,
    **vectors: Array,
) -> Array:
    if _channel_axis(layout) == 1:
        y = _standardize(x.reshape(len(x), groups, -1), 2, epsilon)
    else:
        y = _standardize(x.reshape(len(x), -1, groups, x.shape[-1] // groups), (1, 3), epsilon)
    y = _affine(y.reshape(x.shape), _channel_axis(layout), **vectors)
    return _ACTIVATIONS[activation](y).astype(x.dtype)


def _reduce_window(
    x: Array,
    start: float,
    combine: Callable[..., Array],
    window: Any,
    stride: Any = None,
    padding: Any = 0,
    layout: str = "NCHW",
) -> Array:
    def whole(spatial: Any, other: Any) -> tuple[Any, ...]:
        return (other, other, *spatial) if _channel_axis(layout) == 1 else (other, *spatial, other)

    pads = _pads(padding, x)
    sizes, steps = (whole(_per_axis(each, x), 1) for each in (window, stride or window))
    pads = pads if isinstance(pads, str) else whole(pads, (0, 0))
    return lax.reduce_window(x, start, combine, sizes, steps, pads)


def max_pool(x: Array, **window: Any) -> Array:
    return _reduce_window(x, -math.inf, lax.max, **window)


def avg_pool(x: Array, count_padding: bool = True, **window: Any) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    count: Any = math.prod(_per_axis(window["window"], x))
    if not count_padding:
        count = _reduce_window(jnp.ones_like(wide), 0.0, lax.add, **window)
    return (_reduce_window(wide, 0.0, lax.add, **window) / count).astype(x.dtype)


def gemm(
    a: Array,
    b: Array | Quantized,
    c: Array | None = None,
    residual: Array | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    activation: str | None = None,
    quantize_a: bool = False,
) -> Array:
    b = b.dequantize().astype(a.dtype) if isinstance(b, Quantized) else b
    y = jnp.matmul(a.mT if trans_a else a, b.mT if trans_b else b, precision=_precision(a))
    return _ACTIVATIONS[activation](sum((x for x in (c, residual) if x is not None), y))


def _dimension_numbers(layout: str) -> tuple[str, str, str]:
    spatial = layout.strip("NC")
    return layout, f"OI{spatial}" if _channel_axis(layout) == 1 else f"{spatial}IO", layout


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "NCHW",
    activation: str | None = None,
) -> Array:
    y = lax.conv_general_dilated(
        x,
        w,
        _per_axis(stride, x),
        _pads(padding, x),
        rhs_dilation=_per_axis(dilation, x),
        dimension_numbers=_dimension_numbers(layout),
        feature_group_count=groups,
        precision=_precision(x),
    )
    y = _affine(y, _channel_axis(layout), bias=bias)
    return _ACTIVATIONS[activation](y if residual is None else y + residual)


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    layout: str = "NCHW",
    activation: str | None = None,
) -> Array:
    """The convolution of a dilated input that `lax.conv_transpose` emits, but with groups too."""
    first = _channel_axis(layout) == 1
    sizes, taps = (x.shape[2:], w.shape[2:]) if first else (x.shape[1:-1], w.shape[:-2])
    axes = sizes, taps, _per_axis(stride, x), _pads(padding, x), _per_axis(output_padding, x)
    shape = [(n - 1) * s + k - sum(p) + more for n, k, s, p, more in zip(*axes, strict=True)]
    shape.insert(_channel_axis(layout) - 1, groups * w.shape[1 if first else -2])
    (y,) = jax.linear_transpose(
        lambda y: conv(y, w, stride=stride, padding=padding, groups=groups, layout=layout),
        jax.ShapeDtypeStruct((len(x), *shape), x.dtype),
    )(x)
    return _ACTIVATIONS[activation](_affine(y, _channel_axis(layout), bias=bias))


def visible_keys(
    queries: int,
    keys: int,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    q_offset: int = 0,
) -> tuple[slice, Array | None]:
    """The keys that any query sees, and the mask over those if one is needed."""
    left, right = window or (q_offset + queries, keys)
    right = 0 if causal else right
    first, stop = max(q_offset - left, 0), min(q_offset + queries + right, keys)
    if queries == 1 or not (causal or window):
        return slice(first, stop), None
    up_to = functools.partial(jnp.tri, queries, stop - first, dtype=bool)
    mask = up_to(q_offset - first + right)
    return slice(first, stop), mask & ~up_to(q_offset - first - left - 1) if window else mask


def attention(
    q: Array,
    k: Array,
    v: Array,
    grouped: bool = False,
    softcap: float | None = None,
    layout: str = "BHSD",
    **limits: Any,
) -> Array:
    """Unfused, with heads before rows: faster than `jax.nn.dot_product_attention`'s layout."""
    if layout == "BSHD":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return attention(q, k, v, grouped, softcap, **limits).swapaxes(1, 2)
    seen, mask = visible_keys(q.shape[2], k.shape[2], **limits)
    k, v = k[:, :, seen], v[:, :, seen]
    heads = q.reshape(*k.shape[:2], -1, *q.shape[2:]) * q.shape[-1] ** -0.5
    scores = jnp.einsum(
        "bhgqd,bhkd->bhgqk", heads, k, precision=_precision(q), preferred_element_type=jnp.float32
    )
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights, v, precision=_precision(q)).reshape(q.shape)


def cudnn_attention(q: Array, k: Array, v: Array, causal: bool = False, **_: Any) -> Array:
    """Takes rows before heads."""
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn")


def im2col(x: Array, kernel_size: Any, stride: Any = 1, padding: Any = 0) -> Array:
    patches = lax.conv_general_dilated_patches(
        x,
        _per_axis(kernel_size, x),
        _per_axis(stride, x),
        _pads(padding, x),
        precision=_precision(x),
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
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "gemm": gemm,
    "conv": conv,
    "conv_transpose": conv_transpose,
    "attention": attention,
    "im2col": im2col,
}
