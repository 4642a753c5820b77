"""The table of dtypes is the truth, and everything else is refused before anything runs."""

import jax
import numpy as np
import pytest

import jax_devops as jd
from jax_devops.backend import ascend_limits
from tests import cann
from tests.native import ROOT
from tests.table import OPS


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype))


def half(*shape):
    return array(*shape, dtype="float16")


def test_the_docs_show_the_table():
    assert ascend_limits.dtype_table() in (ROOT / "docs/ascend.md").read_text()


def test_the_table_has_every_op_and_chip():
    assert set(ascend_limits.DTYPES) == {op.name for op in OPS.values() if op.runs_on("ascend")}
    assert tuple(cann.CHIPS) == ascend_limits.CHIPS
    for name, by_chip in ascend_limits.DTYPES.items():
        assert set().union(*by_chip.values()) <= set(OPS[name].dtypes)


@pytest.mark.parametrize(
    "soc, series",
    [
        ("Ascend910B", "Ascend910"),
        ("Ascend910PremiumA", "Ascend910"),
        ("Ascend910B4-1", "Ascend910B"),
        ("Ascend910B2C", "Ascend910B"),
        ("Ascend910_9382", "Ascend910_93"),
        ("Ascend910_9589", "Ascend950"),
        ("Ascend950DT_9591", "Ascend950"),
        ("Ascend310B1", None),
    ],
)
def test_series_of_a_chip(soc, series):
    assert ascend_limits.series_of(soc) == series


def test_an_unknown_chip():
    with pytest.raises(ValueError, match=r"Ascend910B.*'Ascend1'"):
        jd.shapes.relu(array(3), backend="ascend", chip="Ascend1")


IMAGE, BOXES = half(1, 1, 1, 1), array(1, 1, 4)
REFUSED = [
    ("Ascend910B", "celu", [array(3, dtype="float64")], {}, "takes float16, .*got float64"),
    ("Ascend910", "cast", [array(3)], {"dtype": "bfloat16"}, "got bfloat16"),
    ("Ascend910", "gemm", [array(2, 2)] * 2, {}, "takes float16, got float32"),
    ("Ascend910", "gemm", [half(2, 2)] * 3, {"alpha": 2}, "before applying alpha, c"),
    ("Ascend910", "conv", [IMAGE] * 2, {"activation": "gelu"}, "before applying gelu"),
    (
        "Ascend910B",
        "conv",
        [half(1, 70000, 1, 1), half(70000, 1, 1, 1)],
        {"groups": 70000},
        "65535",
    ),
    ("Ascend910B", "conv", [half(1, 1, 1, 2**20), IMAGE], {}, "at most 1000000"),
    ("Ascend950", "conv", [half(1, 1, 1, 512)] * 2, {}, "sides of at most 511"),
    ("Ascend950", "conv", [half(1, 512, 1, 1), half(512, 1, 1, 1)], {"layout": "NHWC"}, "511"),
    ("Ascend910", "conv", [IMAGE] * 2, {"activation": "silu"}, "before applying silu"),
    ("Ascend910", "conv", [half(1, 1, 1, 1, 1)] * 2, {"layout": "NCDHW"}, "no 3-D convolution"),
    ("Ascend910", "conv_transpose", [IMAGE] * 2, {}, "lacks an operator.*runs on Ascend910B"),
    ("Ascend910B", "conv_transpose", [half(1, 1, 1, 2**20), IMAGE], {}, "at most 1000000"),
    ("Ascend910", "rms_norm", [array(3)], {}, "lacks an operator"),
    ("Ascend910", "avg_pool", [IMAGE], {"window": 1}, "lacks an operator"),
    ("Ascend910B", "layer_norm", [array(3, dtype="float64")], {}, "got float64"),
    ("Ascend910B", "max_pool", [IMAGE], {"window": 2**15, "padding": 2**15}, "2..31 pixels"),
    ("Ascend950", "border_sample", [array(1, 2, 2, 4), BOXES], {"pool_size": 2}, "runs on Asc"),
    ("Ascend910B", "border_sample", [array(1, 257, 2, 4), BOXES], {"pool_size": 2}, "256 x 256"),
    ("Ascend910B", "border_align", [array(1, 8196, 2, 2), BOXES], {"pool_size": 2}, "8192 chan"),
]


@pytest.mark.parametrize("chip, name, operands, parameters, reason", REFUSED)
def test_refused_with_or_without_a_device(x64, chip, name, operands, parameters, reason):
    with pytest.raises(jd.BackendError, match=reason):
        getattr(jd.shapes, name)(*operands, **parameters, backend="ascend", chip=chip)
    with cann.activate(chip), pytest.raises(jd.BackendError, match=reason):
        jax.eval_shape(
            lambda *xs: getattr(jd, name)(*xs, **parameters, backend="ascend"), *operands
        )


def test_border_limits_follow_the_layout():
    limits = {"backend": "ascend", "chip": "Ascend910B"}
    assert jd.shapes.border_sample(array(1, 2, 2, 512), BOXES, 2, **limits).shape == (1, 1, 3, 512)
    assert jd.shapes.border_align(array(1, 512, 2, 2), BOXES, 2, **limits).shape == (1, 128, 1, 4)


def test_the_910_multiplies_when_nothing_but_relu_follows():
    options = {"beta": 0, "activation": "relu", "backend": "ascend", "chip": "Ascend910"}
    assert jd.shapes.gemm(half(2, 3), half(3, 4), half(4), **options) == half(2, 4)
