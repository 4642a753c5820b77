"""The examples, run as a user runs them. Those on pretrained models need a download."""

import functools
import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from examples import gpt2, photos, resnet
from jax_devops.core.compare import mismatch
from tests.process import python


def number_after(label, text):
    return float(re.search(rf"{label}: ([-+.\de]+)", text)[1])


def test_classify_from_a_folder(tmp_path):
    save_file(resnet.random_checkpoint(), tmp_path / "model.safetensors")
    labels = {"id2label": {index: f"class {index}" for index in range(1000)}}
    (tmp_path / "config.json").write_text(json.dumps(labels))
    folders = ["--model", tmp_path, "--labels", tmp_path]
    out = python(
        "examples/classify.py", photos.cat(), photos.cat(), *folders, JAX_PLATFORMS="cpu"
    ).stdout
    assert len(re.findall(r"%  class \d+", out)) == 10
    assert "back end: cpu; instruction set: " in out
    assert number_after("difference in logits", out) < 1e-4


def test_a_model_that_cannot_be_had_gets_one_line(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    message = python("examples/classify.py", status=1, **offline).stderr
    assert re.fullmatch(
        r"cannot download model.safetensors of timm/resnet18.a1_in1k: .+\n", message
    )
    message = python("examples/classify.py", "--model", tmp_path, status=1, **offline).stderr
    assert re.fullmatch(r"cannot read .*model.safetensors: .+\n", message)


def test_the_fused_resnet_is_the_same_network():
    weights, image = (
        resnet.from_checkpoint(resnet.random_checkpoint()),
        photos.load(photos.cat())[:96, :96],
    )
    fused = jax.jit(lambda weights: resnet.fused_logits(resnet.fold_batch_norms(weights), image))(
        weights
    )
    assert not mismatch(fused, jax.jit(resnet.plain_logits)(weights, image))


def test_the_key_value_cache_changes_no_logit():
    weights = gpt2.from_checkpoint(gpt2.random_checkpoint(layers=2, width=128, vocabulary=99))
    tokens, cache = np.arange(9) * 7, gpt2.empty_cache(weights, 16)
    expected, _ = jax.jit(functools.partial(gpt2.step, gpt2.PLAIN))(weights, cache, tokens, 0)
    ours = jax.jit(functools.partial(gpt2.step, gpt2.OURS))
    for start, stop in ((0, 7), (7, 8), (8, 9)):
        logits, cache = ours(weights, cache, tokens[start:stop], start)
    assert not mismatch(logits, expected)


def test_train_follows_plain_jax_on_four_devices():
    out = python(
        "examples/train.py", "--steps", 80, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"
    ).stdout
    assert "devices: 4" in out
    assert number_after("difference in loss", out) < 1e-3
    assert number_after("held-out accuracy", out) > 90


@pytest.mark.ci
@pytest.mark.parametrize(
    "device, backend", [(None, "cpu"), ("gfx942", "hip"), ("Ascend910B", "ascend")]
)
def test_classify_names_the_cat(device, backend):
    emulate = ["-m", "tests.emulate", device] if device else []
    out = python(*emulate, "examples/classify.py", JAX_PLATFORMS="cpu").stdout
    assert out.splitlines()[1].endswith("Egyptian cat")
    assert f"back end: {backend}" in out
    assert number_after("difference in logits", out) < 1e-4


@pytest.mark.ci
def test_generate_writes_what_plain_jax_writes():
    out = python("examples/generate.py", "The capital of France is", "--tokens", 16).stdout
    assert re.match(r"The capital of France is( \S+){5}", out)
    assert "tokens equal plain JAX's: True" in out
