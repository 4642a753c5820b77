"""ResNet-18 for channels-last images, in plain JAX."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

EPSILON = 1e-5
Weights = dict[str, tuple[Any, ...]]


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


def _conv_and_norm(layer: tuple[Array, ...], x: Array, stride: int = 1) -> Array:
    w, scale, bias, mean, var = layer
    padding = [(w.shape[0] // 2,) * 2] * 2
    x = lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return (x - mean) / jnp.sqrt(var + EPSILON) * scale + bias


def logits(weights: Weights, images: Array) -> Array:
    x = jax.nn.relu(_conv_and_norm(weights["conv1"], images, 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block, stride in _blocks():
        shortcut = _conv_and_norm(weights[f"{block}.downsample.0"], x, stride) if stride > 1 else x
        x = jax.nn.relu(_conv_and_norm(weights[f"{block}.conv1"], x, stride))
        x = jax.nn.relu(_conv_and_norm(weights[f"{block}.conv2"], x) + shortcut)
    w, bias = weights["fc"]
    return x.mean((1, 2)) @ w.T + bias
