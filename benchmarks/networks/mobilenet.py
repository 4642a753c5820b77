"""MobileNetV2 in Flax NNX."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array

from benchmarks.networks.model import Model, Size, floats

# Expansion, width, blocks and the first block's stride.
STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, width: int, size: int, rngs: nnx.Rngs, **options: Any) -> None:
        self.conv = nnx.Conv(inputs, width, (size, size), use_bias=False, rngs=rngs, **options)
        self.norm = nnx.BatchNorm(width, use_running_average=True, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class InvertedResidual(nnx.Module):
    def __init__(self, inputs: int, hidden: int, width: int, stride: int, rngs: nnx.Rngs) -> None:
        self.expand = ConvNorm(inputs, hidden, 1, rngs) if hidden > inputs else None
        self.depthwise = ConvNorm(
            hidden, hidden, 3, rngs, strides=stride, feature_group_count=hidden
        )
        self.project = ConvNorm(hidden, width, 1, rngs)

    def __call__(self, x: Array) -> Array:
        y = jax.nn.relu6(self.expand(x)) if self.expand else x
        y = self.project(jax.nn.relu6(self.depthwise(y)))
        return x + y if x.shape == y.shape else y


class MobileNet(nnx.Module):
    def __init__(self, stages: Sequence[Sequence[int]], depth: int, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, 32, 3, rngs, strides=2)
        inputs, blocks = 32, []
        for expansion, width, count, stride in stages:
            for step in [stride] + [1] * (count * depth - 1):
                blocks.append(InvertedResidual(inputs, expansion * inputs, width, step, rngs))
                inputs = width
        self.blocks = nnx.Sequential(*blocks)
        self.last = ConvNorm(inputs, 4 * inputs, 1, rngs)
        self.head = nnx.Linear(4 * inputs, 1000, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = self.blocks(jax.nn.relu6(self.stem(images)))
        return self.head(jax.nn.relu6(self.last(x)).mean((1, 2)))


def classify(size: Size) -> Model:
    """MobileNetV2, one image (NNX)"""
    stages, side = STAGES[: size.pick(len(STAGES), 2)], size.pick(224, 16)
    graph, state = nnx.split(nnx.eval_shape(lambda: MobileNet(stages, size.depth, nnx.Rngs(0))))

    def forward(state: Any, images: Array) -> Array:
        return nnx.merge(graph, state)(images)

    return Model(forward, state, (floats(1, side, side, 3),))
