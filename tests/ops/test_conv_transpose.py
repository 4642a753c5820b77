"""conv_transpose is the transpose of conv, and pads as JAX's own does."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax import lax

import jax_devops as jd
from tests.calls import assert_all_close

# Kernels that span less than the stride, as much, and more by an odd and an even number.
WINDOWS = list(itertools.product((1, 2, 3, 4), (2, 3), (1, 2)))


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_it_pads_as_lax_does(padding):
    def ours(x, w, stride, dilation):
        return jd.conv_transpose(
            x, w, stride=stride, padding=padding, dilation=dilation, layout="NWC"
        )

    def theirs(x, w, stride, dilation):
        return lax.conv_transpose(x, w, [stride], padding, [dilation], transpose_kernel=True)

    def with_each_window(function, x, w):
        return [function(x, w[:kernel], *steps) for kernel, *steps in WINDOWS]

    x, w = normal(2, 5, 3), normal(4, 2, 3)
    assert_all_close(
        *(jax.jit(with_each_window, static_argnums=0)(f, x, w) for f in (ours, theirs))
    )


@pytest.mark.parametrize("padding", ["SAME", ((2, 0), (1, 1))], ids=str)
def test_it_is_the_transpose_of_conv(padding):
    window = {"stride": (2, 3), "padding": padding, "dilation": (1, 2), "groups": 2}
    x, w = normal(2, 4, 8, 9), normal(6, 2, 2, 3)
    y, pull_back = jax.vjp(functools.partial(jd.conv, w=w, backend="xla", **window), x)
    assert_all_close([jd.conv_transpose(y, w, **window)], list(pull_back(y)))
