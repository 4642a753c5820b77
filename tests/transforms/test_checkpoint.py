"""The policies of `jax.checkpoint` treat our products as they treat JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies
from jax.extend.core import subjaxprs

import jax_devops as jd
from tests.calls import assert_all_close

DOTS, NO_BATCH = policies.dots_saveable, policies.dots_with_no_batch_dims_saveable
OFFLOAD = policies.offload_dot_with_no_batch_dims("device", "pinned_host")


def count(jaxpr, name):
    inner = sum(count(each, name) for each in subjaxprs(jaxpr))
    return inner + sum(eqn.primitive.name == name for eqn in jaxpr.eqns)


def gemm(x):
    return jd.gemm(x, jnp.eye(4) + 1, activation="gelu")


def conv(x):
    return jd.conv(x, jnp.ones((2, 2, 1, 1)))


def attention(x):
    return jd.attention(x, x, x)


def batched_gemm(x):
    return jd.gemm(x, x)


@pytest.mark.parametrize(
    "name, function, shape, policy, runs",
    [
        ("gemm", gemm, (2, 4, 4), DOTS, 1),
        ("gemm", gemm, (2, 4, 4), NO_BATCH, 1),
        ("gemm", jax.vmap(gemm), (2, 4, 4), NO_BATCH, 1),
        ("gemm", gemm, (4, 4), OFFLOAD, 1),
        ("gemm", gemm, (4, 4), policies.nothing_saveable, 2),
        ("gemm", batched_gemm, (2, 4, 4), DOTS, 1),
        ("gemm", batched_gemm, (2, 4, 4), NO_BATCH, 2),
        ("conv", conv, (2, 4, 4), DOTS, 1),
        ("conv", conv, (2, 4, 4), NO_BATCH, 2),
        ("attention", attention, (2, 4, 4), DOTS, 1),
        ("attention", attention, (2, 4, 4), NO_BATCH, 2),
        ("attention", attention, (4, 4), NO_BATCH, 1),
        ("softmax", jd.softmax, (4, 4), DOTS, 2),
        ("softmax", jd.softmax, (4, 4), policies.everything_saveable, 1),
    ],
)
def test_how_often_the_forward_kernel_runs(name, function, shape, policy, runs):
    def loss(x):
        return jnp.sin(function(x)).sum()

    def calls(step):
        return count(jax.make_jaxpr(step)(x).jaxpr, f"jax_devops_{name}")

    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    plain, saving = (
        jax.value_and_grad(loss),
        jax.value_and_grad(jax.checkpoint(loss, policy=policy)),
    )
    assert calls(saving) - calls(plain) == runs - 1
    assert_all_close(jax.jit(saving)(x)[1], jax.jit(plain)(x)[1])


def test_an_offloaded_product_lies_in_host_memory():
    saving = jax.checkpoint(lambda x: jnp.sin(gemm(x)), policy=OFFLOAD)
    assert "f32<host>[4,4]" in str(jax.make_jaxpr(jax.grad(lambda x: saving(x).sum()))(jnp.eye(4)))
