"""Small calls that between them reach every CANN function and operator."""

import functools

import jax
import numpy as np
import pytest

import jax_devops as jd

# JAX reports a failed call as a ValueError once an executable has run before.
RUN_FAILED = (jax.errors.JaxRuntimeError, ValueError)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


BOXES = np.array([[[0.5, -0.5, 1.0, 1.5]]], np.float32)
QKV = (normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 4))

# Name: (op, operands, parameters).
CALLS = {
    "relu": (jd.relu, [normal(5)], {}),
    "leaky_relu": (jd.leaky_relu, [normal(5, dtype="float16")], {}),
    "celu": (jd.celu, [normal(5)], {}),
    "softmax": (jd.softmax, [normal(2, 3)], {}),
    "cast": (jd.cast, [normal(5)], {"dtype": "int8"}),
    "round": (jd.round, [normal(5)], {}),
    "round-decimals": (jd.round, [normal(5)], {"decimals": 1}),
    "round-in-place": (jd.round, [normal(5)], {"inplace": True}),
    "round-in-place-decimals": (jd.round, [normal(5) * 99], {"decimals": -1, "inplace": True}),
    "cross": (jd.cross, [normal(2, 3), normal(3)], {}),
    "concat": (jd.concat, [[normal(2), normal(3)]], {}),
    "batch_norm": (jd.batch_norm, [normal(2, 3), *[normal(3) ** 2] * 4], {}),
    "gemm": (jd.gemm, [normal(2, 3), normal(3, 4), normal(4)], {"alpha": 2, "activation": "gelu"}),
    "conv": (jd.conv, [normal(1, 2, 4, 4), normal(3, 2, 2, 2), normal(3)], {"padding": "SAME"}),
    "attention-fused": (jd.attention, QKV, {"causal": True}),
    "attention-composed": (jd.attention, QKV, {"bias": normal(3, 5)}),
    "im2col": (jd.im2col, [normal(2, 3, 3)], {"kernel_size": 2}),
    "col2im": (jd.col2im, [normal(4, 4)], {"output_size": (3, 3), "kernel_size": 2}),
    "border_sample": (jd.border_sample, [normal(1, 2, 2, 4), BOXES], {"pool_size": 1}),
    "border-patches": (jd.border_sample, [normal(1, 3, 3, 4), BOXES], {"pool_size": 1}),
    "border_align": (jd.border_align, [normal(1, 4, 2, 2), BOXES], {"pool_size": 3}),
}


@functools.cache
def compiled(name):
    """The call, compiled for a 910B, as a function of nothing."""
    op, operands, parameters = CALLS[name]
    program = jax.jit(functools.partial(op, **parameters, backend="ascend"))
    executable = program.lower(*operands).compile()
    return lambda: np.asarray(executable(*operands))


def empty_pools(npu):
    """A failed call takes its stream and memory with it. Returns what is then still alive."""
    run = compiled("relu")
    for _ in range(npu.live()["stream"]):
        npu.fail_call(3)  # The first two calls only bind the thread.
        with pytest.raises(RUN_FAILED, match="injected"):
            run()
    return npu.live()


def agrees(op, *operands, tolerance=1e-6, **parameters):
    """Asserts that the op gives on Ascend what its plain definition gives."""
    got, wanted = (
        np.asarray(jax.jit(functools.partial(op, **parameters, backend=backend))(*operands))
        for backend in ("ascend", "xla")
    )
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)
    return got
