"""A layer's weights are read from their stack, with no copy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_devops as jd
from tests.ffi import raw
from tests.plans import kernel_calls
from tests.rewrite.harness import accelerate, assert_close, check, normal
from tests.rewrite.test_accelerate import doubled_gradient as own_gradient

WIDTH = 64


def layer(x, w):
    return jax.nn.relu(x @ w.T / 8)


def scanned(step, **options):
    return lambda w, x: lax.scan(lambda x, w: (step(x, w), None), x, w, **options)[0]


FORMS = {
    "scan": scanned(layer, reverse=True),
    "checkpoint": scanned(jax.checkpoint(lambda x, w: jax.nn.relu(x @ w))),
    "cond": scanned(lambda x, w: lax.cond(x[0, 0] > 0, layer, jnp.matmul, x, w)),
    "fori_loop": lambda w, x: lax.fori_loop(0, 4, lambda i, x: layer(x, w[i - 1]), x),
    "on the left": scanned(lambda x, w: (w @ x[0] / 8)[None] + x),
    "custom_vjp": scanned(own_gradient),
    "unrolled": lambda w, x: layer(layer(x, w[2]), w[0]),
    "a clamped index": lambda w, x: x @ lax.dynamic_index_in_dim(w, x.size + x.argmax(), 0, False),
    "heads": scanned(
        lambda x, w: jnp.einsum("bhd,hde->bhe", x.reshape(2, 2, -1), w.reshape(2, -1, WIDTH)).sum(1)
    ),
}


@pytest.fixture
def args():
    return jax.device_put(normal((3, WIDTH, WIDTH), (2, WIDTH)))


def scratch(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", FORMS)
def test_no_layer_is_copied(name, args):
    fn, (w, x) = FORMS[name], args
    check(fn, args)
    assert scratch(accelerate(fn), w, x) < w[0].nbytes
    assert_close(jd.freeze(fn, w, backend="cpu")(x), fn(w, x))


def test_a_layer_that_is_rearranged_is_not_taken_for_its_stack(args):
    check(scanned(lambda x, w: x @ w.reshape(2, 2, -1).transpose(1, 0, 2).reshape(w.shape)), args)
    check(scanned(lambda x, w: x @ w[::-1]), args)


@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)])
def test_vmap(axes, args):
    mapped = [
        x if axis is None else np.stack([x, -x[::-1]]) for x, axis in zip(args, axes, strict=True)
    ]
    got, want = (jax.vmap(f, axes)(*mapped) for f in (accelerate(FORMS["scan"]), FORMS["scan"]))
    assert_close(got, want)


def test_vmap_over_the_index(args):
    def fn(w, x, index):
        return x @ w[index]

    got, want = (
        jax.vmap(f, (None, None, 0))(*args, np.array([2, 0])) for f in (accelerate(fn), fn)
    )
    assert_close(got, want)


def test_a_custom_vjp_is_mapped_and_then_differentiated(args):
    def gradients(fn):
        return jax.grad(lambda w, x: jax.vmap(fn, (None, 0))(w, x[:, None]).sum(), (0, 1))(*args)

    assert_close(gradients(accelerate(FORMS["custom_vjp"])), gradients(FORMS["custom_vjp"]))


def test_transposition(args):
    def transposed(wrap):
        linear = wrap(lambda w, x: x @ w[1])
        return jax.linear_transpose(lambda x: linear(args[0], x), args[1])(args[1])

    assert_close(transposed(accelerate), transposed(jax.jit))


def test_a_gradient_reads_no_stack(args):
    gradient = jax.jit(jax.grad(lambda w, x: accelerate(FORMS["scan"])(w, x).sum()))
    assert "stacked" not in gradient.lower(*args).as_text()


def direct(stack, *index, stacked=0b10):
    (call,) = kernel_calls("cpu", jd.gemm, *normal((2, 4), (4, 4)))
    call = call._replace(attributes=call.attributes | {"stacked": stacked})
    return raw.run("cpu", call, [np.ones((2, 4), np.float32), stack, *index])[0]


@pytest.mark.parametrize(("index", "picked"), [(-(2**31), 0), (1, 1), (2**31 - 1, 2)])
def test_a_direct_call_clamps_its_index(index, picked):
    (stack,) = normal((3, 4, 4))
    assert_close(direct(stack, np.int32(index)), np.ones((2, 4), np.float32) @ stack[picked])


@pytest.mark.parametrize(
    ("shape", "index", "stacked", "message"),
    [
        ((3, 4, 4), [], 2, "must be an int32 scalar"),
        ((3, 4, 4), [np.zeros(0, np.int32)], 2, "must be an int32 scalar"),
        ((3, 4, 4), [np.int8(0)], 2, "must be an int32 scalar"),
        ((3, 4, 4), [np.int32(0)], 6, "must name only operands"),
        ((3, 4, 4), [np.int32(0)], -1, "must name only operands"),
        ((0, 4, 4), [np.int32(0)], 2, "a first axis to pick from"),
        ((), [np.int32(0)], 2, "a first axis to pick from"),
        ((4, 4), [np.int32(0)], 2, "b must have rank 2"),
    ],
)
def test_a_wrong_direct_call_is_refused(shape, index, stacked, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        direct(np.ones(shape, np.float32), *index, stacked=stacked)
