"""Small calls that between them reach every CANN function and operator."""

import functools

import jax
import numpy as np
import pytest

from jax_devops.core import operands
from jax_devops.core.compare import largest
from jax_devops.core.registry import REGISTRY
from jax_devops.core.samples import Sample, unary
from jax_devops.ops.attention import attention_sample
from jax_devops.ops.conv import conv_sample
from jax_devops.ops.gemm import gemm_sample
from tests.calls import assert_within

# JAX reports a failed call as a ValueError once an executable has run before.
RUN_FAILED = (jax.errors.JaxRuntimeError, ValueError)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


_BOX = operands.given([[[0.5, -0.5, 1.0, 1.5]]])
# Each op's own sample, and the forms that take other operators.
CALLS = {op.name: op.batched.with_batch(1) for op in REGISTRY.values() if op.runs_on("ascend")} | {
    "leaky_relu-float16": unary("leaky_relu", 5).using(dtype="float16"),
    "cast-int8": unary("cast", 5, dtype="int8"),
    "round-whole": unary("round", 5),
    "round-in-place": unary("round", 5, inplace=True),
    "round-in-place-decimals": Sample(
        "round", x=operands.normal(5, scale=99), decimals=-1, inplace=True
    ),
    "gemm-gelu": gemm_sample(2, 3, 4, alpha=2, activation="gelu").plus(c=operands.normal(4)),
    "conv-same": conv_sample((1, 2, 4, 4), 3, 2, padding="SAME").plus(bias=operands.normal(3)),
    "border-whole-image": Sample(
        "border_sample", features=operands.normal(1, 2, 2, 4), boxes=_BOX, pool_size=1
    ),
    "border-patches": Sample(
        "border_sample", features=operands.normal(1, 3, 3, 4), boxes=_BOX, pool_size=1
    ),
    "attention-softcap": attention_sample(1, 3, 5, 4, window=(1, 0), softcap=2.0),
    "gemm-silu": gemm_sample(2, 3, 4, activation="silu"),
    "attention-fused": attention_sample(2, 3, 5, 4, causal=True),
}


@functools.cache
def compiled(name):
    """The call, compiled for a 910B, as a function of nothing."""
    arrays = CALLS[name].arrays()
    program = jax.jit(functools.partial(CALLS[name].run, backend="ascend"))
    executable = program.lower(arrays).compile()
    return lambda: np.asarray(executable(arrays))


def empty_pools(npu):
    """A failed call takes its stream and memory with it. Returns what is then still alive."""
    run = compiled("relu")
    for _ in range(npu.live()["stream"]):
        npu.fail_call(3)  # The first two calls only bind the thread.
        with pytest.raises(RUN_FAILED, match="injected"):
            run()
    return npu.live()


def agrees(op, *arrays, epsilons=8, **parameters):
    """Asserts that the op gives on Ascend what its plain definition gives."""
    got, wanted = (
        np.asarray(jax.jit(functools.partial(op, **parameters, backend=backend))(*arrays))
        for backend in ("ascend", "xla")
    )
    assert got.dtype == wanted.dtype
    assert_within(got, wanted, epsilons * largest(wanted))
    return got
