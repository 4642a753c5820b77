"""The convolution drop-in against `lax.conv_general_dilated`."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jax_devops as jd
from tests.calls import assert_all_close, program_of

pytestmark = pytest.mark.filterwarnings("error:jax_devops")
NCHW = ((2, 4, 7, 6), (6, 4, 3, 2))
X = np.random.default_rng(0).standard_normal((4, 7, 6, 4), np.float32)


def pair(shapes, **options):
    options = {"window_strides": (1,) * (len(shapes[0]) - 2), "padding": "SAME", **options}
    return [
        program_of("", functools.partial(module.conv_general_dilated, **options), shapes)
        for module in (jd.nn, jax.lax)
    ]


@pytest.mark.parametrize(
    "shapes, options",
    [
        (NCHW, {"window_strides": (2, 1), "precision": "highest"}),
        (NCHW, {"padding": "SAME_LOWER", "rhs_dilation": (2, 1), "lhs_dilation": (1, 1)}),
        (
            ((2, 7, 6, 4), (3, 2, 2, 6)),
            {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2},
        ),
        (
            ((4, 6, 7, 2), (2, 6, 3, 4)),
            {"dimension_numbers": ("CWHN", "WOHI", "HNCW"), "padding": ((0, 2), (1, 0))},
        ),
        (((2, 4, 9), (6, 4, 3)), {"window_strides": (2,), "padding": "VALID"}),
        (
            ((2, 9, 4), (3, 4, 6)),
            {"dimension_numbers": ("NWC", "WIO", "NWC"), "rhs_dilation": (2,)},
        ),
        (((1, 2, 3, 4, 5), (2, 2, 2, 2, 2)), {}),
        (((2, 3), (4, 3)), {}),
        (NCHW, {"lhs_dilation": (2, 1), "padding": ((1, 1), (0, 0))}),
        (NCHW, {"batch_group_count": 2}),
    ],
)
def test_on_our_kernels(shapes, options):
    ours, original = pair(shapes, **options)
    operands = ours.operands(2)
    assert "jax_devops_cpu_conv" in jax.jit(ours.function).lower(*operands).as_text()
    assert_all_close(jax.jit(ours.with_gradients)(*operands), original.expected(*operands))


@pytest.mark.parametrize(
    "shapes, options, lacking",
    [
        (((1, 2, 3, 2, 2, 3), (2, 2, 2, 1, 2, 2)), {}, "4-D convolution"),
        (((1, 1, 2, 2), (1, 1, 3, 3)), {"padding": "VALID"}, "an empty window or result"),
    ],
)
def test_other_options_run_the_original(shapes, options, lacking):
    ours, original = pair(shapes, **options)
    operands = ours.operands(2)
    with pytest.warns(UserWarning, match=f"lack {lacking}") as caught:
        found = ours.function(*operands)
    assert len(caught) == 1
    assert_all_close(found, original.function(*operands))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"feature_group_count": 3}, "feature_group_count must divide the 4 of lhs"),
        ({"feature_group_count": 2}, "rhs must have 2 input features"),
        ({"batch_group_count": 3}, "batch_group_count must divide the 2 of lhs"),
        ({"batch_group_count": 2, "feature_group_count": 2}, "one of the group counts must be 1"),
        ({"lhs_dilation": (2, 1)}, "padding must be numbers with lhs_dilation"),
        ({"rhs_dilation": (0, 1)}, "rhs_dilation must be at least 1"),
        (
            {"dimension_numbers": jax.lax.ConvDimensionNumbers(*[(0, 1, 2, 2)] * 3)},
            "dimension_numbers must order the 4 axes",
        ),
    ],
)
def test_bad_options(options, message):
    ours, _ = pair(NCHW, **options)
    with pytest.raises(ValueError, match=message):
        ours.function(*ours.operands(2))


def test_operands_of_different_ranks_are_refused():
    numbers = jax.lax.ConvDimensionNumbers(*[(0, 1, 2)] * 3)
    with pytest.raises(ValueError, match="lhs and rhs must have the same number of dimensions"):
        jd.nn.conv_general_dilated(X[0], X, (1,), "VALID", dimension_numbers=numbers)


def test_negative_padding_crops():
    (ours, _), (_, cropped) = (
        pair(NCHW, padding=((-1, 1), (0, -2))),
        pair(NCHW, padding=((0, 1), (0, 0))),
    )
    x, w = ours.operands(2)
    assert_all_close(ours.function(x, w), cropped.function(x[:, :, 1:, :-2], w))


@pytest.mark.parametrize("spatial", [2, 4])
@pytest.mark.parametrize("pad", [(-5, 6), (6, -5)])
def test_negative_padding_wider_than_the_image_gives_zeros(spatial, pad):
    ours, _ = pair(((2, 3, *[3] * spatial), (4, 3, *[2] * spatial)), padding=[pad] * spatial)
    with warnings.catch_warnings(action="ignore" if spatial == 4 else "error"):
        out, *gradients = jax.jit(ours.with_gradients)(*ours.operands(2))
    assert out.shape == (2, 4, *[2 + sum(pad)] * spatial)
    assert not any(x.any() for x in (out, *gradients))


def test_negative_padding_crops_the_dilated_image():
    x, w = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])
    found = jd.nn.conv_general_dilated(x, w, (1,), [(-1, 1)], lhs_dilation=(2,))
    assert found.tolist() == [[[20, 2, 30, 3]]]


def test_a_float32_result_of_bfloat16_operands_is_not_rounded():
    ours, original = pair(NCHW, preferred_element_type=jnp.float32)
    operands = [jnp.asarray(x, jnp.bfloat16) for x in ours.operands(2)]
    assert_all_close(
        ours.function(*operands), original.function(*(x.astype("float32") for x in operands))
    )


def test_out_sharding():
    ours, original = pair(NCHW)
    x, w = ours.operands(2)
    with jax.set_mesh(
        jax.make_mesh(
            (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
        )
    ):
        found = ours.function(jax.device_put(x, P("x")), w, out_sharding=P(None, "x"))
        assert jax.typeof(found).sharding.spec == P(None, "x", None, None)
    assert_all_close(found, original.function(x, w))


def test_linen_layer():
    layers = [
        linen.Conv(6, (3, 3), strides=2, feature_group_count=2, conv_general_dilated=function)
        for function in (jd.nn.conv_general_dilated, None)
    ]
    params = layers[1].init(jax.random.key(0), X)
    ours, original = (
        jax.jit(
            jax.value_and_grad(lambda params, layer=layer: jnp.sin(layer.apply(params, X)).mean())
        )
        for layer in layers
    )
    assert "jax_devops_cpu_conv_weight_grad" in ours.lower(params).as_text()
    assert_all_close(ours(params), original(params))


def test_nnx_layer():
    layers = [
        nnx.Conv(4, 6, (3, 3), padding="CIRCULAR", conv_general_dilated=function, rngs=nnx.Rngs(0))
        for function in (jd.nn.conv_general_dilated, jax.lax.conv_general_dilated)
    ]
    assert_all_close(
        *map(nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(layer(X)).mean())), layers)
    )
