"""Sums across devices, of 16-bit operands whose parts cancel: no part may be rounded first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_devops as jd

# 300 * 300 - 300 * 298 = 600. Each part overflows float16, and is off by over 100 in bfloat16.
EQUAL, OPPOSED = np.array([300.0, 300.0]), np.array([300.0, -298.0])
each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
each_backend = pytest.mark.parametrize("backend", ["cpu", "xla"])


def run(function, how, dtype, operands, specs, out_spec):
    kind = AxisType.Auto if how == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    placed = [
        jax.device_put(jnp.asarray(x, dtype), NamedSharding(mesh, spec))
        for x, spec in zip(operands, specs, strict=True)
    ]
    if how == "shard_map":
        function = jax.shard_map(function, in_specs=specs, out_specs=out_spec)
    with jax.set_mesh(mesh):
        result = jax.jit(function)(*placed)
    assert result.dtype == dtype
    return np.asarray(result, np.float64)


@each_dtype
@each_backend
@pytest.mark.parametrize("how", ["auto", "explicit"])
def test_the_inner_axis_of_gemm(how, backend, dtype):
    def layer(a, b):
        return jd.gemm(a, b, -200.0, activation="relu", backend=backend)

    found = run(layer, how, dtype, [EQUAL[None], OPPOSED[:, None]], (P(None, "x"), P("x")), P())
    assert found.tolist() == [[400]]


def _conv(x, w):
    return jd.conv(x.reshape(-1, 1, 1, 1), w.reshape(1, 1, 1, 1)).reshape(-1)


def _cross(x, w):
    return jd.cross(x[:, None] * jnp.eye(3, dtype=x.dtype)[:1], w * jnp.eye(3, dtype=x.dtype)[1])[
        :, 2
    ]


# Each multiplies a vector by a shared scalar.
PRODUCTS = {
    "gemm": lambda x, w: jd.gemm(x[:, None], w[None, None])[:, 0],
    "mapped gemm": jax.vmap(lambda x, w: jd.gemm(x[None], w[None]), (0, None)),
    "conv": _conv,
    "cross": _cross,
}


@each_backend
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_gradient_of_a_shared_operand(name, how, backend):
    def gradient(x, w, dy):
        with jd.use_backend(backend):
            return jax.vjp(lambda w: PRODUCTS[name](x, w), w)[1](dy)[0]

    assert run(gradient, how, "bfloat16", [EQUAL, 1, OPPOSED], (P("x"), P(), P("x")), P()) == 600


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_the_gradient_of_a_bias(how):
    def gradient(bias, dy):
        x, w = jnp.zeros_like(dy), jnp.ones((1, 1, 1, 1), dy.dtype)
        return jax.vjp(lambda bias: jd.conv(x, w, bias), bias)[1](dy)[0]

    dy = np.array([512, 1, -512, 1]).reshape(2, 1, 1, 2)
    assert run(gradient, how, "bfloat16", [[0], dy], (P(), P("x")), P()).tolist() == [2]


@pytest.mark.parametrize("how", ["auto", "explicit"])
def test_the_gradient_of_values_that_heads_on_two_devices_share(how):
    def gradient(q, v, dy):
        attend = lambda v: jd.attention(q, v * 0, v, grouped=True)  # noqa: E731
        return jax.vjp(attend, v)[1](dy)[0]

    # One key, so that its gradient is the sum of dy. Two devices cannot split three key heads.
    dy = np.array([1, 1, 1, 1, 512, 1, -512, 1, 1, 1, 1, 1]).reshape(12, 1, 1)
    operands = [np.ones_like(dy), np.ones((3, 1, 1)), dy]
    found = run(gradient, how, "bfloat16", operands, (P("x"), P(), P("x")), P())
    assert found.ravel().tolist() == [4, 2, 4]
