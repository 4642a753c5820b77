"""What the ops' records say is true."""

import jax
import numpy as np
import pytest

from jax_devops.core.registry import REGISTRY


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype))


QKV = array(2, 3, 8), array(2, 5, 8), array(2, 5, 4)


@pytest.mark.parametrize(
    "name, operands, params, flops, elements",
    [
        ("relu", [array(2, 3)], {}, 6, 12),
        ("concat", [[array(2), array(3)]], {}, 0, 10),
        ("gemm", [array(7, 3, 2), array(3, 4), array(4)], {"trans_a": True}, 2 * 56 * 3, 114),
        ("gemm", [array(3), array(3)], {"trans_a": True}, 6, 7),
        ("conv", [array(4, 5, 5), array(6, 2, 3, 3)], {"groups": 2}, 2 * 54 * 18, 262),
        ("conv", [array(5, 5, 2), array(3, 3, 2, 6)], {"layout": "NHWC"}, 2 * 54 * 18, 212),
        ("conv_transpose", [array(4, 5, 5), array(4, 3, 2, 2)], {"groups": 2}, 2 * 100 * 12, 364),
        ("attention", QKV, {}, 2 * 2 * 15 * 12, 192),
        ("attention", QKV, {"causal": True, "q_offset": 1, "kv_length": 3}, 2 * 2 * 8 * 12, 144),
        ("attention", QKV, {"causal": True, "q_offset": array(2, dtype="int32")}, 720, 194),
        ("attention", QKV, {"window": (1, 1)}, 2 * 2 * 8 * 12, 168),
        ("attention", QKV, {"window": (0, 0), "q_offset": 2}, 2 * 2 * 3 * 12, 144),
    ],
)
def test_cost(name, operands, params, flops, elements):
    assert REGISTRY[name].cost(*operands, **params) == (flops, 4 * elements)


@pytest.mark.parametrize("op", REGISTRY.values(), ids=str)
def test_the_cost_of_traced_operands_and_symbolic_sizes(op):
    (batch,) = jax.export.symbolic_shape("batch")
    one, any_size = op.batched.with_batch(1), op.batched.with_batch(batch)
    costs = []
    jax.eval_shape(lambda arrays: costs.append(one.call(op.cost, arrays)), one.types())
    assert any_size.call(op.cost, any_size.types()).flops == batch * costs[0].flops
