"""Arrays of more than 2^31 elements are right to the last one.

Each operand repeats a short block, so its result repeats that of the block. The block's length is
odd, so an offset that wraps at 2^31 or 2^32 lands on a different value.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_devops as jd

pytestmark = pytest.mark.huge

PERIOD = 1_000_003
REPEATS = 2**31 // PERIOD + 2


def block(shape, dtype):
    return (np.random.default_rng(0).standard_normal(shape) * 4).astype(jnp.dtype(dtype))


def assert_repeats(function, one, repeats):
    """`function` keeps the leading axis, which `one` lacks."""
    function = jax.jit(functools.partial(function, backend="cpu"))
    expected = np.asarray(function(one[None]))[0].view(np.uint8)
    result = np.asarray(function(jnp.broadcast_to(one, (repeats, *one.shape))))
    assert result.size > 2**31
    assert [i for i in range(repeats) if (result[i].view(np.uint8) != expected).any()] == []


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        pytest.param(jd.relu, "int8", id="relu"),
        pytest.param(jd.leaky_relu, "bfloat16", id="leaky_relu"),
        pytest.param(jd.celu, "bfloat16", id="celu"),
        pytest.param(jd.round, "bfloat16", id="round"),
        pytest.param(functools.partial(jd.cast, dtype="float16"), "int8", id="cast"),
        pytest.param(jd.softmax, "bfloat16", id="softmax"),
    ],
)
def test_elementwise_and_softmax(function, dtype):
    assert_repeats(function, block(PERIOD, dtype), REPEATS)


def test_concat():
    def twice(x, backend):
        return jd.concat([x, x], axis=1, backend=backend)

    assert_repeats(twice, block(PERIOD, "int8"), REPEATS // 2 + 1)


def test_im2col():
    unfold = functools.partial(jd.im2col, kernel_size=3, padding=1)
    assert_repeats(unfold, block((1, 999, 1001), "int8"), REPEATS // 9 + 1)
