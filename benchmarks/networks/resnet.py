"""ResNets in Flax linen."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import optax
from jax import Array

from benchmarks.networks.model import Model, Size, floats, integers, optimizer_state


class ResNet(nn.Module):
    stages: Sequence[int]
    width: int
    classes: int
    # ImageNet's has bottlenecks and a stem that shrinks the image; CIFAR's has neither.
    imagenet: bool

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        conv = functools.partial(nn.Conv, use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        if self.imagenet:
            x = nn.relu(norm()(conv(self.width, (7, 7), 2, padding=3)(x)))
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        else:
            x = nn.relu(norm()(conv(self.width, (3, 3))(x)))
        for stage, blocks in enumerate(self.stages):
            for block in range(blocks):
                width, stride = self.width << stage, 2 if stage and not block else 1
                y = nn.relu(norm()(conv(width, (1, 1))(x))) if self.imagenet else x
                y = nn.relu(norm()(conv(width, (3, 3), stride)(y)))
                y = norm()((conv(4 * width, (1, 1)) if self.imagenet else conv(width, (3, 3)))(y))
                if x.shape != y.shape:
                    x = norm()(conv(y.shape[-1], (1, 1), stride)(x))
                x = nn.relu(x + y)
        return nn.Dense(self.classes)(x.mean((1, 2)))


def classify(size: Size) -> Model:
    """ResNet-50, 2 images (linen)"""
    stages = tuple(size.depth * blocks for blocks in size.pick((3, 4, 6, 3), (1, 1)))
    network, side = ResNet(stages, size.pick(64, 8), 1000, imagenet=True), size.pick(224, 32)
    images = floats(2, side, side, 3)
    return Model(network.apply, jax.eval_shape(network.init, jax.random.key(0), images), (images,))


def train(size: Size) -> Model:
    """ResNet-20, a step of SGD on 32 images of 32x32 (linen)"""
    stages = tuple(size.depth * blocks for blocks in size.pick((3, 3, 3), (1, 1)))
    network = ResNet(stages, size.pick(16, 8), 10, imagenet=False)
    optimizer, (batch, side) = optax.sgd(0.1, momentum=0.9), size.pick((32, 32), (4, 8))

    def step(variables: Any, state: Any, images: Array, labels: Array) -> tuple[Any, Any, Array]:
        def loss(params: Any) -> tuple[Array, Any]:
            logits, updated = network.apply(
                variables | {"params": params}, images, train=True, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

        (value, updated), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        changes, state = optimizer.update(gradients, state)
        return updated | {"params": optax.apply_updates(variables["params"], changes)}, state, value

    images = floats(batch, side, side, 3)
    variables = jax.eval_shape(network.init, jax.random.key(0), images)
    args = optimizer_state(optimizer, variables["params"]), images, integers(10, batch)
    return Model(step, variables, args, training=True)
