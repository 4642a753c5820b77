"""16-bit arrays stay 16-bit in memory: narrow weights, and results under differentiation."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import jax_devops as jd
from jax_devops.ops.epilogue import ACTIVATIONS


def largest_float32(function, *operands):
    """The most elements in a float32 buffer. What lies within a fusion is never stored."""
    text = jax.jit(function).lower(*operands).compile().as_text()
    shapes = re.findall(r"f32\[([\d,]+)\]", text[text.index("\nENTRY") :])
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def and_back(function):
    def both(ct, *operands):
        y, pull_back = jax.vjp(function, *operands)
        return y, pull_back(ct)

    return both


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("trans_b", [False, True])
def test_narrow_weights(dtype, trans_b):
    def with_gradient(a, b):
        return and_back(lambda a: jd.gemm(a, b, trans_b=trans_b, backend="cpu"))(a, a)

    a, b = array("float32", 2, 3, 64), array(dtype, 64, 64)
    assert largest_float32(with_gradient, a, b) == a.size


LAYERS = {
    "gemm": (jd.gemm, (256, 64), [(256, 8), (8, 64), (64,)]),
    "conv": (jd.conv, (4, 16, 16, 16), [(4, 2, 18, 18), (16, 2, 3, 3), (16,)]),
}


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
@pytest.mark.parametrize("name", LAYERS)
def test_an_activation_under_differentiation(name, activation):
    op, result, shapes = LAYERS[name]
    y, *operands = (array(jnp.bfloat16, *shape) for shape in (result, *shapes))

    def layer(residual, *operands):
        return op(*operands, residual=residual, activation=activation, backend="cpu")

    saved = jax.eval_shape(functools.partial(jax.vjp, layer), y, *operands)[1]
    assert {x.dtype for x in jax.tree.leaves(saved) if x.size >= y.size} == {y.dtype}
    assert largest_float32(and_back(layer), y, y, *operands) < y.size
