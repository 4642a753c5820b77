"""ResNet-18 for one channels-last image, on jax_devops or on plain JAX. `jax.vmap` batches it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_devops as jd

EPSILON = 1e-5
Weights = dict[str, tuple[Any, ...]]
# (weights, x, stride, residual, whether relu follows) -> y
Layer = Callable[[tuple[Any, ...], Array, int, Array | None, bool], Array]


def _blocks() -> Iterator[tuple[str, int]]:
    """Each block's name and stride."""
    for stage in range(1, 5):
        yield f"layer{stage}.0", 1 if stage == 1 else 2
        yield f"layer{stage}.1", 1


def _layer_names() -> Iterator[tuple[str, str]]:
    """The name of each convolution and of its batch norm in timm's checkpoint."""
    yield "conv1", "bn1"
    for block, stride in _blocks():
        yield f"{block}.conv1", f"{block}.bn1"
        yield f"{block}.conv2", f"{block}.bn2"
        if stride > 1:
            yield f"{block}.downsample.0", f"{block}.downsample.1"


def from_checkpoint(tensors: Mapping[str, np.ndarray]) -> Weights:
    """Per layer `(w, scale, bias, mean, var)`, and `(w, bias)` for "fc"."""
    weights: Weights = {"fc": (tensors["fc.weight"], tensors["fc.bias"])}
    for conv, norm in _layer_names():
        vectors = (
            tensors[f"{norm}.{name}"] for name in ("weight", "bias", "running_mean", "running_var")
        )
        weights[conv] = (tensors[f"{conv}.weight"].transpose(2, 3, 1, 0), *vectors)
    return jax.tree.map(jnp.asarray, weights)


def random_checkpoint(seed: int = 0) -> dict[str, np.ndarray]:
    """Untrained tensors with the names and shapes of timm's, which are torchvision's too."""
    rng = np.random.default_rng(seed)
    tensors = {"fc.weight": rng.normal(0, 0.05, (1000, 512)), "fc.bias": rng.normal(0, 0.1, 1000)}
    for conv, norm in _layer_names():
        filters = 64 if conv == "conv1" else 32 << int(conv[5])
        widens = conv.endswith((".0.conv1", "downsample.0")) and filters > 64
        channels = 3 if conv == "conv1" else filters // 2 if widens else filters
        size = 7 if conv == "conv1" else 1 if "downsample" in conv else 3
        tensors[f"{conv}.weight"] = rng.normal(
            0, 1 / size / channels**0.5, (filters, channels, size, size)
        )
        for name, centre in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            tensors[f"{norm}.{name}"] = centre + rng.uniform(-0.2, 0.2, filters)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def fold_batch_norms(weights: Weights) -> Weights:
    """Per layer `(w, bias)`, for `fused_logits` and `plain_logits`."""
    folded = {"fc": weights["fc"]}
    for name, _ in _layer_names():
        w, scale, bias, mean, var = weights[name]
        gain = scale / jnp.sqrt(var + EPSILON)
        folded[name] = (w * gain, bias - mean * gain)
    return folded


def _max_pool(x: Array) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (3, 3, 1), (2, 2, 1), ((1, 1), (1, 1), (0, 0)))


def _features(layer: Layer, weights: Weights, image: Array) -> Array:
    x = _max_pool(layer(weights["conv1"], image, 2, None, True))
    for block, stride in _blocks():
        shortcut = (
            layer(weights[f"{block}.downsample.0"], x, stride, None, False) if stride > 1 else x
        )
        x = layer(weights[f"{block}.conv1"], x, stride, None, True)
        x = layer(weights[f"{block}.conv2"], x, 1, shortcut, True)
    return x.mean((0, 1))


def logits(weights: Weights, image: Array) -> Array:
    """One of our ops for each of the checkpoint's layers."""

    def layer(
        params: tuple[Any, ...], x: Array, stride: int, residual: Array | None, relu: bool
    ) -> Array:
        w, *norm = params
        x = jd.conv(x, w, stride=stride, padding=w.shape[0] // 2, layout="NHWC")
        x = jd.batch_norm(x, *norm, epsilon=EPSILON, axis=-1)
        x = x if residual is None else x + residual
        return jd.relu(x) if relu else x

    return jd.gemm(_features(layer, weights, image), *weights["fc"], trans_b=True)


def fused_logits(folded: Weights, image: Array) -> Array:
    """The fast way: the bias, the residual and relu all happen inside the convolution."""

    def layer(
        params: tuple[Any, ...], x: Array, stride: int, residual: Array | None, relu: bool
    ) -> Array:
        w, bias = params
        return jd.conv(
            x,
            w,
            bias,
            stride=stride,
            padding=w.shape[0] // 2,
            layout="NHWC",
            residual=residual,
            activation="relu" if relu else None,
        )

    return jd.gemm(_features(layer, folded, image), *folded["fc"], trans_b=True)


def plain_logits(weights: Weights, image: Array) -> Array:
    """JAX's own ops, on weights that are folded or not."""

    def layer(
        params: tuple[Any, ...], x: Array, stride: int, residual: Array | None, relu: bool
    ) -> Array:
        w, *vectors = params
        pads = [(w.shape[0] // 2,) * 2] * 2
        x = lax.conv_general_dilated(
            x[None],
            w,
            (stride, stride),
            pads,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision="highest",
        )[0]
        if len(vectors) == 1:
            x += vectors[0]
        else:
            scale, bias, mean, var = vectors
            x = (x - mean) * (scale / jnp.sqrt(var + EPSILON)) + bias
        x = x if residual is None else x + residual
        return jax.nn.relu(x) if relu else x

    w, bias = weights["fc"]
    return jnp.matmul(w, _features(layer, weights, image), precision="highest") + bias
