"""Artifacts exported by the first release of each target still run, and are still right."""

import re

import pytest

from tests.artifacts.write import BATCH, CALLS, FOLDER, load, uncovered_targets
from tests.calls import assert_all_close
from tests.devices import LEADERS, on


def test_every_target_is_in_an_artifact():
    assert not uncovered_targets()


@on([device for device in LEADERS if device.backend != "xla"], "call", [(call,) for call in CALLS])
def test_stored_artifact(device, call):
    operands = call.operands(BATCH)
    exported = load(FOLDER / device.backend / f"{call.name}.jaxexport")
    assert_all_close(exported.call(*operands), call.expected(*operands))


@pytest.mark.parametrize("call", [call for call in CALLS if call.runs_on("hip")], ids=str)
def test_the_cuda_artifacts_make_the_calls_of_the_hip_ones(call):
    """Both vendors' targets share a handler, so this covers CUDA's where there is no GPU."""
    hip, cuda = (
        re.findall(
            rf"@jax_devops_{backend}_(.*?) loc",
            load(FOLDER / backend / f"{call.name}.jaxexport").mlir_module(),
        )
        for backend in ("hip", "cuda")
    )
    assert hip and hip == cuda
