"""The norms' spellings, and what only looks like them."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.rewrite.harness import accelerate, check, normal, reasons


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def standard(x, axis=-1, **options):
    return (x - mean(x, axis)) / jnp.sqrt(x.var(axis, keepdims=True, **options) + 1e-3)


def grouped(x, g, b):
    y = standard(x.reshape(4, 4, 4, 2, 2), (1, 2, 4)).reshape(x.shape)
    return jax.nn.silu(y * g + b)


def grouped_first(x, g, b):
    return standard(x.reshape(4, 2, -1)).reshape(x.shape) * g[:, None, None] + b[:, None, None]


def in_training(x, g, b):
    m, v = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return jax.nn.relu((x - m) * lax.rsqrt(v + 1e-5) * g + b), 0.1 * m, 0.1 * v


LAYER, RMS, GROUP = (f"{name}_norm + scale" for name in ("layer", "rms", "group"))
NORMS = {
    "layer": (lambda x, g, b: standard(x) * g + b, LAYER + " + bias"),
    "scale first": (
        lambda x, g, b: g * (x - mean(x)) / jnp.sqrt(mean((x - mean(x)) ** 2) + 1e-5) + b,
        LAYER + " + bias",
    ),
    "jax.nn": (lambda x, g, b: jax.nn.standardize(x, epsilon=0.1), "layer_norm"),
    "a middle axis": (lambda x, g, b: standard(x, 1) * g[:, None, None], LAYER),
    "a scale along another axis": (lambda x, g, b: standard(x, 1) * g, GROUP),
    "rms": (lambda x, g, b: x * lax.rsqrt(mean(x * x) + 1e-6) * (1 + g), RMS),
    "reciprocal": (lambda x, g, b: x * jnp.reciprocal(jnp.sqrt(mean(x * x) + 0.1)) * g, RMS),
    "one over": (lambda x, g, b: g * x * (1 / jnp.sqrt(mean(x * x) + 0.1)), RMS),
    "rms and a bias": (lambda x, g, b: x * (mean(x * x) + 1e-6) ** -0.5 * g + b, RMS),
    "groups": (grouped, GROUP + " + bias + silu"),
    "groups, channels first": (grouped_first, GROUP + " + bias"),
    "instances": (lambda x, g, b: standard(x, (1, 2)) * g, GROUP),
    "batch norm in training": (in_training, GROUP + " + bias + relu"),
    "unbiased": (lambda x, g, b: standard(x, ddof=1), None),
    "epsilon outside": (lambda x, g, b: (x - mean(x)) / (x.std(-1, keepdims=True) + 0.1), None),
    "not centered": (lambda x, g, b: x / jnp.sqrt(x.var(-1, keepdims=True) + 0.1), None),
    "centered along another axis": (
        lambda x, g, b: (x - mean(x, 1)) / jnp.sqrt(x.var(-1, keepdims=True) + 0.1),
        None,
    ),
    "statistics on the wrong axis": (lambda x, g, b: x * lax.rsqrt((x * x).mean(-1) + 0.1), None),
    "a sum": (lambda x, g, b: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 0.1), None),
    "stop_gradient": (lambda x, g, b: x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + 0.1), None),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    """All axes are equally long, so that one could be taken for another."""
    fn, expected = NORMS[name]
    x, g, b = normal((4, 4, 4, 4), (4,), (4,))
    check(fn, (x + 0.5, g, b), [expected] if expected else [], roundings=2)


def test_16_bits_around_float32():
    def fn(x, g):
        wide = x.astype(jnp.float32)
        return (wide * lax.rsqrt(mean(wide**2) + 1e-6)).astype(x.dtype) * g

    check(fn, normal((3, 9), (9,), dtype=jnp.bfloat16), [RMS])


def test_an_unbiased_variance_is_named():
    assert "biased variance" in reasons(accelerate(lambda x: standard(x, ddof=1)), *normal((3, 9)))
