"""The attention drop-ins against the functions that they replace."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.flatten_util import ravel_pytree

import jax_devops as jd
from jax_devops.core.compare import mismatch, tolerance
from tests.calls import assert_all_close, program_of

pytestmark = pytest.mark.filterwarnings("error:jax_devops")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 5, 8), np.float32)
MASK = (RNG.random((2, 1, 5, 7)) < 0.6) | (np.arange(7) == 0)


def parameters(function):
    return [
        (each.name, each.kind, each.default)
        for each in inspect.signature(function).parameters.values()
    ]


def test_signatures():
    assert parameters(jd.nn.dot_product_attention) == parameters(jax.nn.dot_product_attention)
    assert parameters(jd.nn.conv_general_dilated) == parameters(jax.lax.conv_general_dilated)
    ours = inspect.signature(jd.nn.flax_attention).parameters.keys()
    for original in (linen.dot_product_attention, nnx.dot_product_attention):
        assert inspect.signature(original).parameters.keys() <= ours


@pytest.mark.parametrize(
    "key_heads, options",
    [
        (4, {}),
        (2, {"is_causal": True, "scale": 0.3}),
        (1, {"mask": MASK, "implementation": "xla"}),
        (2, {"bias": RNG.standard_normal((4, 5, 7), np.float32), "mask": MASK[0, 0]}),
        (2, {"query_seq_lengths": np.int32([3, 5]), "key_value_seq_lengths": np.int32([7, 2])}),
        (4, {"local_window_size": (1, 2)}),
        (4, {"local_window_size": 5, "mask": MASK, "is_causal": True}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_dot_product_attention(key_heads, options):
    shapes = ((2, 5, 4, 8), (2, 7, key_heads, 8), (2, 7, key_heads, 8))
    ours, original = (
        program_of("", functools.partial(module.dot_product_attention, **options), shapes)
        for module in (jd.nn, jax.nn)
    )
    operands = ours.operands(2)
    assert_all_close(jax.jit(ours.with_gradients)(*operands), original.expected(*operands))


@pytest.mark.parametrize("shape", [(5, 2, 8), (10, 8)])
def test_no_batch_axis(shape):
    x = X.reshape(shape)
    assert_all_close(jd.nn.dot_product_attention(x, x, x), jax.nn.dot_product_attention(x, x, x))


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_the_layout_is_read_without_copies(key_heads):
    q, k = jnp.ones((2, 5, 4, 8)), jnp.ones((2, 7, key_heads, 8))
    program = jax.jit(jd.nn.dot_product_attention).lower(q, k, k).compile().as_text()
    assert "jax_devops_cpu_attention" in program
    assert not any(f" {op}(" in program for op in ("transpose", "copy", "broadcast", "fusion"))


def test_a_fully_masked_row_gives_zero_and_zero_gradients():
    x, mask = X.reshape(1, 5, 2, 8), np.arange(5)[:, None] != 3
    out, pull_back = jax.vjp(lambda q: jd.nn.dot_product_attention(q, x, x, mask=mask), x)
    (dq,) = pull_back(jnp.ones_like(out))
    assert not out[0, 3].any() and not dq[0, 3].any() and np.isfinite(dq).all() and dq[0, 2].any()


def test_return_residual_runs_the_original():
    x = X.reshape(1, 5, 2, 8)
    with pytest.warns(UserWarning, match="lack return_residual") as caught:
        found = jd.nn.dot_product_attention(x, x, x, return_residual=True)
    assert [warning.filename for warning in caught] == [__file__]
    assert_all_close(found, jax.nn.dot_product_attention(x, x, x, return_residual=True))


def test_bad_input():
    q = jnp.ones((2, 5, 4, 8))
    with pytest.raises(ValueError, match="must divide the 4 heads of query, got 3"):
        jd.nn.dot_product_attention(q, q[:, :, :3], q[:, :, :3])
    with pytest.raises(TypeError, match="dtype of mask must be bool, got float32"):
        jd.nn.dot_product_attention(q, q, q, mask=jnp.ones((5, 5)))
    with pytest.raises(ValueError, match=r"bias must broadcast to \(2, 4, 5, 5\)"):
        jd.nn.flax_attention(q, q, q, jnp.ones((3, 5)))
    with pytest.raises(ValueError, match="local_window_size must be one int or a pair"):
        jd.nn.dot_product_attention(q, q, q, local_window_size=(1, 2, 3))


def assert_close_as_one(found, expected):
    """Softmax ignores the bias of the keys, whose gradient is thus only the others' rounding."""
    assert_all_close(ravel_pytree(found)[0], ravel_pytree(expected)[0])


def linen_pair(**options):
    layers = [
        linen.MultiHeadAttention(num_heads=2, attention_fn=function, **options)
        for function in (jd.nn.flax_attention, linen.dot_product_attention)
    ]
    return layers, layers[1].init(jax.random.key(0), X, deterministic=True)


def test_linen_layer_with_a_float_mask():
    layers, params = linen_pair(dropout_rate=0.5, deterministic=None)
    mask = 2 * linen.make_causal_mask(X[..., 0])
    ours, original = (
        jax.jit(
            jax.value_and_grad(
                lambda params, layer=layer: jnp.sin(
                    layer.apply(params, X, mask=mask, deterministic=True)
                ).sum()
            )
        )
        for layer in layers
    )
    assert "jax_devops_cpu_attention_grad" in ours.lower(params).as_text()
    assert_close_as_one(ours(params), original(params))


@pytest.mark.parametrize("force_fp32", [False, True])
def test_linen_result_dtype(force_fp32):
    x = jnp.asarray(X.reshape(1, 5, 2, 8))
    options = {"dtype": jnp.bfloat16, "force_fp32_for_softmax": force_fp32}
    found, expected = (
        function(x, x, x, **options)
        for function in (jd.nn.flax_attention, linen.dot_product_attention)
    )
    assert found.dtype == expected.dtype
    assert not mismatch(found, expected, tolerance("bfloat16"))


def test_linen_dropout_and_sowing_are_never_dropped():
    (ours, original), params = linen_pair(dropout_rate=0.5)
    options = {
        "deterministic": False,
        "sow_weights": True,
        "rngs": {"dropout": jax.random.key(1)},
        "mutable": "intermediates",
    }
    with pytest.warns(UserWarning, match="lack dropout and sowing"):
        found = ours.apply(params, X, **options)
    assert_all_close(found, original.apply(params, X, **options))


def nnx_pair(**options):
    return [
        nnx.MultiHeadAttention(
            4, 8, attention_fn=function, decode=False, rngs=nnx.Rngs(0), **options
        )
        for function in (jd.nn.flax_attention, nnx.dot_product_attention)
    ]


@pytest.mark.parametrize("key_heads", [2, 4])
def test_nnx_layer(key_heads):
    step = nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(layer(X, is_causal=True)).sum()))
    assert_close_as_one(*map(step, nnx_pair(num_kv_heads=key_heads)))


@pytest.mark.parametrize("key_heads", [2, 4])
def test_nnx_dropout_is_never_dropped(key_heads):
    ours, original = nnx_pair(num_kv_heads=key_heads, dropout_rate=0.5, deterministic=False)
    with pytest.warns(UserWarning, match="lack dropout"):
        found = ours(X, is_causal=True)
    assert_all_close(found, original(X, is_causal=True))
