"""Trains a small Flax network on scikit-learn's digits, data-parallel over all devices.

It is trained twice from the same weights: with `jd.accelerate`, and without. To try
several devices on one CPU, set JAX_NUM_CPU_DEVICES.
"""

import argparse
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import timing
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import jax_devops as jd

BATCH = 64
HELD_OUT = 360


class Network(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.gelu(nn.Conv(16, (3, 3))(images))
        x = nn.gelu(nn.Conv(32, (3, 3), strides=2)(x))
        x = x.reshape(len(x), -1, 32)
        x += nn.MultiHeadAttention(num_heads=2)(nn.LayerNorm()(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def train(
    apply: Callable[..., Any], images: np.ndarray, labels: np.ndarray, steps: int
) -> tuple[list[float], float]:
    """The loss at each step, and the accuracy on held-out digits."""
    mesh = Mesh(jax.devices(), ("data",))
    by_example, replicated = (
        NamedSharding(mesh, PartitionSpec("data")),
        NamedSharding(mesh, PartitionSpec()),
    )
    batch = -(-BATCH // mesh.size) * mesh.size
    optimizer = optax.adam(3e-3)

    @jax.jit
    def update(params: Any, state: Any, x: Array, y: Array) -> tuple[Any, Any, Array]:
        def loss(params: Any) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, changes), state, value

    params = jax.jit(Network().init)(jax.random.key(0), images[:1])
    params, state = jax.device_put((params, optimizer.init(params)), replicated)
    rng, losses = np.random.default_rng(0), []
    for _ in range(steps):
        chosen = rng.integers(HELD_OUT, len(images), batch)
        params, state, loss = update(
            params, state, *jax.device_put((images[chosen], labels[chosen]), by_example)
        )
        losses.append(float(loss))
    guesses = np.argmax(jax.jit(apply)(params, images[:HELD_OUT]), -1)
    return losses, float(np.mean(guesses == labels[:HELD_OUT]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, ..., None] / 16).astype(np.float32), digits.target[order]
    apply = jd.accelerate(Network().apply)  # The one line.
    with jax.default_matmul_precision("highest"):
        ours, accuracy = train(apply, images, labels, steps)
        plain, plain_accuracy = train(Network().apply, images, labels, steps)

    print(f"{timing.describe_backend()}; devices: {jax.device_count()}")
    print("step  jax_devops  plain JAX")
    for step in sorted({*range(0, steps, 25), steps - 1}):
        print(f"{step:4}  {ours[step]:10.4f}  {plain[step]:9.4f}")
    print(f"largest difference in loss: {np.abs(np.subtract(ours, plain)).max():.1e}")
    print(f"held-out accuracy: {accuracy:.1%} (plain JAX {plain_accuracy:.1%})")


if __name__ == "__main__":
    main()
