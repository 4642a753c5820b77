"""The drop-ins in strict modes, with traced options and symbolic sizes, and as replacements."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import export, lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_devops as jd
from tests.calls import assert_all_close
from tests.strict import strict_modes

pytestmark = pytest.mark.filterwarnings("error:jax_devops")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 4, 2, 8), np.float32)
W = RNG.standard_normal((3, 4, 2, 3), np.float32)
MASK = np.tri(4, dtype=bool)
JAX = jd.nn.dot_product_attention, jax.nn.dot_product_attention
LINEN = jd.nn.flax_attention, linen.dot_product_attention
CONV = jd.nn.conv_general_dilated, lax.conv_general_dilated


def runs_the_original(lacking):
    return pytest.warns(UserWarning, match=f"lack .*{lacking}")


def with_every_option(attend, x):
    lengths = jnp.array([3, 4], jnp.int32)
    return attend(
        x,
        x[:, :, :1],
        x[:, :, 1:],
        jnp.eye(4, dtype=jnp.bfloat16),
        jnp.tri(4, dtype=bool)[None],
        is_causal=True,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        local_window_size=(2, 0),
    )


@pytest.mark.parametrize(
    "pair, use",
    [
        (JAX, with_every_option),
        (LINEN, lambda attend, x: attend(x, x, x, jnp.eye(4), jnp.tri(4)[None])),
        (CONV, lambda conv, x: conv(x, W, (1, 2), [(-1, 2), (1, 1)])),
    ],
    ids=["jax", "flax", "conv"],
)
def test_strict_modes(pair, use):
    def with_gradient(function, x):
        out, pull_back = jax.vjp(functools.partial(use, function), x)
        return out, *pull_back(out)

    ours, original = (jax.jit(functools.partial(with_gradient, function)) for function in pair)
    x = jnp.asarray(X)
    with strict_modes():
        found = ours(x)
    jax.tree.map(assert_all_close, found, original(x))


def test_an_eager_convolution_transfers_nothing():
    x, w = jnp.asarray(X), jnp.asarray(W)
    with strict_modes():
        found = jd.nn.conv_general_dilated(x, w, (1, 1), [(-1, 1), (0, 0)])
    assert_all_close(found, lax.conv_general_dilated(X[:, :, 1:], W, (1, 1), [(0, 1), (0, 0)]))


@pytest.mark.parametrize(
    "pair, traced, static",
    [
        (JAX, {"local_window_size": (1, 2)}, {}),
        (JAX, {"local_window_size": np.int32([2, 0])}, {}),
        (LINEN, {"dropout_rate": 0.5}, {"deterministic": True}),
        ((jd.nn.flax_attention, nnx.dot_product_attention), {"deterministic": False}, {}),
    ],
)
def test_traced_options_stay_on_our_kernels(pair, traced, static):
    assert_all_close(*(jax.jit(functools.partial(f, **static))(X, X, X, **traced) for f in pair))


def test_a_traced_scale():
    with runs_the_original("scale"):
        assert_all_close(*(jax.jit(attend)(X, X, X, scale=0.3) for attend in JAX))


def test_nested_lists():
    assert_all_close(*(attend(*[X.tolist()] * 3, mask=MASK.tolist()) for attend in JAX))


def test_a_mask_with_more_examples_than_the_query():
    x, masks = X[:1], np.stack([MASK, MASK.T])[:, None]
    with runs_the_original("more examples"):
        assert_all_close(*(attend(x, x, x, mask=masks) for attend in LINEN))


def test_a_bias_sharded_along_the_queries():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), runs_the_original("sharded"):
        bias = jax.device_put(np.float32(MASK), P("x"))
        assert_all_close(*(jax.jit(attend)(X, X, X, bias) for attend in JAX))


@pytest.mark.parametrize(
    "pair, use, shape, lacking",
    [
        (JAX, lambda f, x: f(x, x, x, is_causal=True), "b, s, h, 8", None),
        (JAX, lambda f, x: f(x, x[:, :, :1], x[:, :, :1], scale=0.5), "b, s, 2, d", None),
        (LINEN, lambda f, x: f(x, x, x), "b, s, h, d", "symbolic head size"),
        (CONV, lambda f, x: f(x, W, (1, 1), "SAME"), "b, 4, h, w", None),
        (CONV, lambda f, x: f(x, x, (1, 1), "VALID"), "b, c, h, w", None),
        (CONV, lambda f, x: f(x, W, (1, 2), "SAME"), "b, 4, h, w", "symbolic padding"),
        (CONV, lambda f, x: f(x, W, (1, 1), "VALID"), "b, 4, h, w", "empty window"),
    ],
)
def test_symbolic_sizes(pair, use, shape, lacking):
    ours, original = (functools.partial(use, function) for function in pair)
    exporter = export.export(jax.jit(ours), disabled_checks=jd.export_checks())
    with runs_the_original(lacking) if lacking else warnings.catch_warnings():
        exported = exporter(jax.ShapeDtypeStruct(export.symbolic_shape(shape), jnp.float32))
    assert_all_close(exported.call(X), original(X))


@pytest.mark.parametrize(
    "modules, name, ours, use",
    [
        (
            [jax.nn],
            "dot_product_attention",
            JAX[0],
            lambda f: f(X, X, X, return_residual=True)[1],
        ),
        (
            [linen, linen.attention],
            "dot_product_attention",
            LINEN[0],
            lambda f: f(X, X, X, dropout_rng=jax.random.key(0), dropout_rate=0.5),
        ),
        (
            [nnx, nnx.nn.attention],
            "dot_product_attention",
            LINEN[0],
            lambda f: f(X, *[X[:, :, :1]] * 2, dropout_rng=jax.random.key(0), dropout_rate=0.5),
        ),
        ([lax], "conv_general_dilated", CONV[0], lambda f: f(X * 1j, W * 1j, (1, 1), "SAME").real),
        ([lax], "conv_general_dilated", CONV[0], lambda f: f(X, W, (2, 3), "SAME")),
    ],
    ids=["jax", "linen", "nnx", "conv's fallback", "conv's definition"],
)
def test_assigned_over_the_original(monkeypatch, modules, name, ours, use):
    expected = use(getattr(modules[0], name))
    for module in modules:
        monkeypatch.setattr(module, name, ours)
    with jd.use_backend("xla"), warnings.catch_warnings(action="ignore"):
        assert_all_close(use(ours), expected)
