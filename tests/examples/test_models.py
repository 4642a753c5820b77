"""The benchmarks' models, at their tiny size."""

import jax
import numpy as np
import pytest

import jax_devops as jd
from benchmarks import agreement
from benchmarks.networks import MODELS, Size
from jax_devops.cli.contenders import WrongResult
from tests.process import python


@pytest.mark.ci
@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_results_on_our_kernels(name):
    model = MODELS[name](Size(tiny=True))
    params, *args = model.arguments()
    expected = jax.jit(model.fn)(params, *args)
    # A named back end takes even calls that are too small to pay.
    lowered = jax.jit(jd.accelerate(model.fn, backend="cpu")).lower(params, *args)
    assert "custom_call @jax_devops" in lowered.as_text()
    # So few activations hardly ever land on the other side of a relu.
    allowed = 10 * agreement.INFERENCE if model.training else agreement.INFERENCE
    agreement.check("accelerate", lowered.compile()(params, *args), expected, allowed)
    if not model.training:
        frozen = jd.freeze(model.fn, params, backend="cpu")
        agreement.check("freeze", frozen(*args), expected, allowed)


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_small_array_that_is_wrong_is_noticed(wrong):
    large, small = np.full(1000, 10, np.float32), np.ones(3, np.float32)
    with pytest.raises(WrongResult, match=r"result\[1\]"):
        agreement.check("ours", [large, small * wrong], [large, small], agreement.INFERENCE)


@pytest.mark.ci
def test_the_suites_print_their_tables():
    options = "--only", "^llama-decode$", "--against", "xla", "--seconds", 0.01
    text = python("-m", "benchmarks", "models", "rewriting", *options).stdout
    assert "## Whole models\n" in text and "## Rewriting\n" in text
    assert text.count("| llama-decode ") == 2
