"""Winograd's rounding stays in the windows that cause it, and `precision` turns the method off."""

import functools

import jax
import numpy as np
import pytest

import jax_devops as jd
from jax_devops.backend import plans
from jax_devops.backend.choice import use_plan
from jax_devops.core.compare import SUM_EPSILONS
from tests.calls import assert_all_close, assert_within
from tests.cpu import products
from tests.table.conv import conv

on_cpu = functools.partial(jd.conv, padding=1, backend="cpu")
# The first shares its weights among threads, and the second its inputs.
each_shape = pytest.mark.parametrize("shape", [(1, 64, 32, 32), (2, 131, 8, 7)])
each_window = pytest.mark.parametrize(
    "window", [(3, 3), *(pytest.param(w, marks=pytest.mark.ci) for w in [(2, 2), (1, 3)])], ids=str
)


@pytest.fixture(autouse=True)
def _winograd():
    with use_plan("winograd"):
        yield


def operands(shape, window=(3, 3), mean=0):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32) + np.float32(mean)
    return x, rng.standard_normal((64, shape[1], *window), np.float32)


def exact(x, w):
    with np.errstate(invalid="ignore"):
        return conv(x.astype(np.float64), w.astype(np.float64), padding=1)


def assert_each_output_is_as_right_as_its_own_window(x, w):
    largest_taps = np.broadcast_to(np.abs(w).max((2, 3), keepdims=True), w.shape)
    for isa, y in products.on_each_isa(on_cpu, x, w):
        assert_within(y, exact(x, w), SUM_EPSILONS * exact(np.abs(x), largest_taps), note=isa)


@pytest.mark.parametrize("shape", [(2, 64, 28, 28), (1, 512, 12, 12)])
@each_window
@pytest.mark.parametrize("mean", [0, 3])
def test_it_is_accurate_in_norm(shape, window, mean):
    x, w = operands(shape, window, mean)
    expected = exact(x, w)
    for isa, y in products.on_each_isa(on_cpu, x, w):
        assert np.linalg.norm(y - expected) < 1e-5 * np.linalg.norm(expected), isa


@each_shape
@each_window
@pytest.mark.parametrize("value", [1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e9, -1e37, 3e38, np.inf, np.nan])
def test_an_extreme_input_reaches_only_its_own_windows(shape, window, value):
    x, w = operands(shape, window)
    x[0, 1, 5, 5] = value
    assert_each_output_is_as_right_as_its_own_window(x, w / 8)


@each_shape
@each_window
@pytest.mark.parametrize("fill", [0, 1e-6, 1e4, 1e9, 1e35])
@pytest.mark.parametrize("region", [np.s_[2:, 3:], np.s_[:, :5], np.s_[3:6, 2:5]], ids=str)
def test_a_filled_region_and_the_rest_leave_each_other_alone(shape, window, fill, region):
    x, w = operands(shape, window)
    x[(..., *region)] = fill
    assert_each_output_is_as_right_as_its_own_window(x, w)


@each_window
def test_zeros_stay_zeros_for_relu_and_its_gradient(window):
    x, w = operands((1, 64, 32, 32), window)
    x[..., 14:] = 0

    def total(bias):
        return on_cpu(x, w, bias, activation="relu").sum()

    dbias = jax.grad(total)(np.zeros(64, np.float32))
    np.testing.assert_array_equal(dbias, (exact(x, w) > 0).sum((0, 2, 3)))


def plans_of_value_and_gradients(function, x, w):
    with plans.trace() as ran:
        y, pull_back = jax.vjp(function, x, w)
        results = jax.device_get((y, *pull_back(y / y), jax.jvp(function, (x, w), (x, w))[1]))
    return results, {plan for _, plan in ran}


def drop_in(x, w, **options):
    return jd.nn.conv_general_dilated(x, w, (1, 1), "SAME", **options)


transposed = functools.partial(jd.conv_transpose, padding=1, backend="cpu")


@pytest.mark.parametrize(
    "function", [on_cpu, drop_in, transposed], ids=["conv", "drop-in", "conv_transpose"]
)
@pytest.mark.parametrize(
    "precision, default, allowed",
    [
        (None, None, True),
        ("high", None, True),
        ("default", "highest", True),
        ("highest", None, False),
        (("default", jax.lax.Precision.HIGHEST), None, False),
        (None, "highest", False),
        (None, "float32", False),
    ],
)
def test_the_highest_precision_rules_it_out(function, precision, default, allowed):
    x, w = np.ones((1, 64, 32, 32), np.float32), np.ones((64, 64, 3, 3), np.float32)
    with jax.default_matmul_precision(default):
        function = functools.partial(function, precision=precision)
        (y, dx, _, _), ran = plans_of_value_and_gradients(function, x, w)
    assert ("winograd" in ran) == allowed
    assert_all_close([y, dx], [exact(x, w).astype(np.float32)] * 2)
    assert allowed or (y[..., 1:-1, 1:-1] == 576).all()
