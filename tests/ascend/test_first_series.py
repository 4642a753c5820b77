"""The first 910 lacks Inf, NaN and some kernels: first its answer, and then ours."""

import functools

import jax
import numpy as np
import pytest

import jax_devops as jd
from tests import cann
from tests.ascend import raw
from tests.ascend.calls import agrees, normal

pytestmark = pytest.mark.parametrize("npu", ["Ascend910"], indirect=True)

F16, F32 = np.float16, np.float32
SPECIAL, ONE = F32([np.inf, -np.inf, np.nan, 1]), F32([1])


def launches(npu):
    return [name for name in npu.take_calls() if name.startswith("aclnn")]


def test_its_floats_saturate(npu):
    largest = np.finfo(F32).max
    product = raw.run("aclnnMul", SPECIAL, ONE, SPECIAL)
    assert product.tolist() == [largest, -largest, 0, 1]


def norm_of(x, var):
    return jd.batch_norm, [F32([[x]]), ONE, ONE, ONE, F32([var])], {"epsilon": 0}


# (op, operands, parameters). Each meets an Inf or a NaN, in an operand, on the way or at the end.
BEYOND_ITS_RANGE = {
    "relu": (jd.relu, [SPECIAL], {}),
    "leaky_relu, overflow": (jd.leaky_relu, [F16([-600])], {"alpha": 200}),
    "leaky_relu, slope": (jd.leaky_relu, [-ONE], {"alpha": np.nan}),
    "celu": (jd.celu, [-ONE], {"alpha": -0.001}),
    "softmax": (jd.softmax, [SPECIAL], {}),
    "cast, overflow": (jd.cast, [np.int32([70000, 1])], {"dtype": "float16"}),
    "cast, NaN": (jd.cast, [SPECIAL], {"dtype": "bool"}),
    "round": (jd.round, [F32([3e38, 1e15])], {"decimals": 30}),
    "round, in place": (jd.round, [F16([65504, 1400])], {"decimals": -3, "inplace": True}),
    "cross": (jd.cross, [F32([2e30, 0, 0]), F32([0, 1e30, 0])], {}),
    "batch_norm, no variance": norm_of(1.5, 0),
    "batch_norm, negative variance": norm_of(1.5, -1),
    "layer_norm, no variance": (jd.layer_norm, [F32([2, 2])], {"epsilon": 0}),
    "group_norm": (jd.group_norm, [SPECIAL.reshape(2, 1, 1, 2)], {"groups": 1}),
    "gemm": (jd.gemm, [F16([[300]]), F16([[300, -300, 1]])], {}),
    "conv": (jd.conv, [F16([[[[np.nan, 300, 1]]]]), F16([[[[300]]]])], {}),
    "col2im": (jd.col2im, [SPECIAL[None]], {"output_size": (2, 2), "kernel_size": 1}),
}


@pytest.mark.parametrize("name", BEYOND_ITS_RANGE)
def test_calls_beyond_its_range_are_right(npu, name):
    op, operands, parameters = BEYOND_ITS_RANGE[name]
    agrees(op, *operands, **parameters)
    assert set(npu.live()) <= cann.POOLED


def test_only_those_calls_leave_the_npu(npu):
    relu = jax.jit(functools.partial(jd.relu, backend="ascend"))
    npu.take_calls()
    relu(F32([1e18, -1, 0, 1e-30])).block_until_ready()
    assert launches(npu)
    pools = npu.live()
    relu(SPECIAL).block_until_ready()
    assert not launches(npu) and npu.live() == pools
    # What only moves bits may move any.
    agrees(jd.concat, [SPECIAL, ONE])
    assert launches(npu)
    agrees(jd.im2col, SPECIAL.reshape(1, 2, 2), kernel_size=1)
    assert launches(npu)


@pytest.mark.parametrize("decimals", [0, 2, -1])
def test_round_goes_through_int32(npu, decimals):
    x = F32([1e10, -3e12, 2**23 - 0.5, 2.5, -0.001, 1.115])
    assert raw.run("aclnnRound", x, x)[:2].tolist() == [2**31, -(2**31)]
    npu.take_calls()
    got, wanted = (np.asarray(jd.round(x, decimals, backend=name)) for name in ("ascend", "xla"))
    assert got.tobytes() == wanted.tobytes() and "aclnnRound" in launches(npu)


def test_im2col_and_col2im_have_no_kernel(npu):
    x, one, none = normal(2, 3, 5, 6), (1, 1), (0, 0)
    columns = x.reshape(2, 3, 30)
    with pytest.raises(raw.CannError, match="561003"):
        raw.run("aclnnIm2col", x, one, one, none, one, columns)
    with pytest.raises(raw.CannError, match="561003"):
        raw.run("aclnnIm2colBackward", columns, (5, 6), one, one, none, one, x)
    window = {"kernel_size": (3, 2), "stride": (1, 2), "dilation": (1, 3), "padding": (1, 2)}
    agrees(jd.col2im, agrees(jd.im2col, x, **window), output_size=(5, 6), **window)
