"""A segmentation U-Net in Equinox, for one channels-first image or volume."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.networks.model import Model, Size, floats, integers, optimizer_state, outputs_first

CLASSES = 4


class Stage(eqx.Module):
    convs: list[eqx.nn.Conv]
    norms: list[eqx.nn.GroupNorm]

    def __init__(self, rank: int, inputs: int, width: int, layers: int, key: Array) -> None:
        self.convs = [
            eqx.nn.Conv(rank, width if index else inputs, width, 3, padding=1, key=key)
            for index, key in enumerate(jax.random.split(key, layers))
        ]
        self.norms = [eqx.nn.GroupNorm(4, width) for _ in range(layers)]

    def __call__(self, x: Array) -> Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = jax.nn.relu(norm(conv(x)))
        return x


class UNet(eqx.Module):
    down: list[Stage]
    pool: eqx.nn.MaxPool2d | eqx.nn.MaxPool3d
    enlarge: list[eqx.nn.ConvTranspose]
    up: list[Stage]
    head: eqx.nn.Conv

    def __init__(self, rank: int, widths: Sequence[int], layers: int, key: Array) -> None:
        keys = iter(jax.random.split(key, 3 * len(widths)))
        self.down = [
            Stage(rank, a, b, layers, next(keys)) for a, b in itertools.pairwise([1, *widths])
        ]
        self.pool = (eqx.nn.MaxPool2d if rank == 2 else eqx.nn.MaxPool3d)(2, 2)
        steps = list(itertools.pairwise(reversed(widths)))
        self.enlarge = [eqx.nn.ConvTranspose(rank, a, b, 2, 2, key=next(keys)) for a, b in steps]
        self.up = [Stage(rank, 2 * b, b, layers, next(keys)) for _, b in steps]
        self.head = eqx.nn.Conv(rank, widths[0], CLASSES, 1, key=next(keys))

    def __call__(self, x: Array) -> Array:
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for enlarge, stage in zip(self.enlarge, self.up, strict=True):
            x = stage(jnp.concatenate([skips.pop(), enlarge(x)]))
        return self.head(x)


def _split(rank: int, widths: Sequence[int], size: Size) -> tuple[Any, Any]:
    layers = size.pick(2, 1) * size.depth
    network = eqx.filter_eval_shape(UNet, rank, widths, layers, jax.random.key(0))
    return eqx.partition(network, lambda x: isinstance(x, jax.ShapeDtypeStruct))


def segment_volume(size: Size) -> Model:
    """3-D U-Net, a volume of 48x48x48 (Equinox)"""
    params, static = _split(3, size.pick((16, 32, 64, 128), (8, 16)), size)

    def forward(params: Any, volume: Array) -> Array:
        return eqx.combine(params, static)(volume)

    return Model(forward, params, (floats(1, *[size.pick(48, 8)] * 3),), outputs_first)


def train(size: Size) -> Model:
    """2-D U-Net, a step of Adam on 2 images of 96x96 (Equinox)"""
    params, static = _split(2, size.pick((32, 64, 128, 256), (8, 16)), size)
    optimizer, side = optax.adam(1e-3), size.pick(96, 12)

    def loss(network: UNet, images: Array, labels: Array) -> Array:
        logits = jnp.moveaxis(jax.vmap(network)(images), 1, -1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(params: Any, state: Any, images: Array, labels: Array) -> tuple[Any, Any, Array]:
        network = eqx.combine(params, static)
        value, gradients = eqx.filter_value_and_grad(loss)(network, images, labels)
        updates, state = optimizer.update(gradients, state)
        return eqx.apply_updates(params, updates), state, value

    batch = floats(2, 1, side, side), integers(CLASSES, 2, side, side)
    args = optimizer_state(optimizer, params), *batch
    return Model(step, params, args, outputs_first, training=True)
