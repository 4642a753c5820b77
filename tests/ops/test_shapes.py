"""Shape rules agree with the references, and bad input is refused with a message that helps."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_devops as jd
from jax_devops.core.dtypes import NAMES
from jax_devops.core.registry import REGISTRY
from tests.ops import harness
from tests.table import OPS

each_op = pytest.mark.parametrize("op", OPS.values(), ids=str)


def shape_rule(op, sample):
    return functools.partial(sample.call, getattr(jd.shapes, op.name))


def abstract(operands):
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}


def test_the_table_has_every_op():
    assert set(OPS) == set(REGISTRY) == set(jd.shapes.__all__) <= set(jd.__all__)
    assert all(op.info.exact == (op.slack is None) for op in OPS.values())


@each_op
@pytest.mark.usefixtures("x64")
def test_shape_rule(op):
    for dtype in op.dtypes:
        for sample in op.samples("core", dtype):
            rule = shape_rule(op, sample)(abstract(sample.arrays(dtype)))
            want = harness.expected(op, sample, dtype)
            assert isinstance(rule, jax.ShapeDtypeStruct)
            assert (rule.shape, rule.dtype) == (want.value.shape, want.dtype), sample


@each_op
@pytest.mark.usefixtures("x64")
def test_other_dtypes_are_refused(op):
    sample = op.typical[0]
    for dtype in sorted(set(NAMES) - set(op.dtypes)):
        operands = abstract(sample.arrays("float32"))
        for name, x in operands.items():
            operands[name] = x.update(dtype=np.dtype(dtype)) if x.dtype == "float32" else x
        with pytest.raises(TypeError, match=f"{op.name}.*{dtype}"):
            shape_rule(op, sample)(operands)


@pytest.mark.parametrize(
    "op, bad",
    [
        pytest.param(op, bad, id=f"{op}-{index}-{bad.argument}")
        for op in OPS.values()
        for index, bad in enumerate(op.bad)
    ],
)
def test_bad_input(op, bad):
    operands = bad.sample.arrays("float32")
    calls = [
        lambda: harness.function(op, bad.sample, None)(operands),
        lambda: jax.jit(harness.function(op, bad.sample, "xla")).trace(operands),
        lambda: shape_rule(op, bad.sample)(abstract(operands)),
    ]
    for call in calls:
        with pytest.raises(bad.error) as caught:
            call()
        name, _, message = str(caught.value).partition(":")
        assert name.endswith(op.name)
        assert re.search(rf"\b({bad.argument})\b", message)
        assert bad.was in message


@each_op
def test_traced_parameters_are_refused(op):
    """Each numeric parameter in the table, traced in turn."""
    owners = {
        name: sample
        for sample in op.samples("core", "float32")
        for name, value in sample.params.items()
        if isinstance(value, int | float) and name not in op.info.operands
    }
    for name, sample in owners.items():

        def call(value, name=name, sample=sample):
            traced = sample.using(keywords=sample.keywords | {name: value})
            return harness.function(op, traced, None)(sample.arrays("float32"))

        with pytest.raises(TypeError, match=f"{op.name}.*{name}"):
            jax.jit(call).trace(sample.params[name])
