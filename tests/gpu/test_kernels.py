"""Every shipped kernel runs, and is right, on every emulated architecture."""

import os
import subprocess
import sys

import jax
import pytest

from tests import amd
from tests.amd import assembly, library
from tests.gpu.case import all_cases, check
from tests.native import ROOT


@pytest.mark.parametrize("architecture", amd.ARCHITECTURES)
def test_every_instruction_is_known(architecture):
    problems = [line for stem in assembly.modules(architecture) for line in library.problems(stem)]
    one_of_each = {line.partition(":")[0]: line for line in problems}
    assert not problems, "\n".join(one_of_each.values())


@pytest.mark.parametrize("architecture", amd.ARCHITECTURES)
def test_cases_are_right_and_launch_every_kernel(architecture):
    failures = []
    with amd.activate(architecture), amd.launches() as launches:
        for case in all_cases():
            try:
                check(case, "hip")
            except (AssertionError, jax.errors.JaxRuntimeError) as error:
                failures.append(f"{case}: {error}")
    if "GPU_CASES" not in os.environ:
        idle = assembly.kernels(architecture).keys() - {launch.kernel for launch in launches}
        failures += [f"no case launches {kernel}" for kernel in sorted(idle)]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.ci
@pytest.mark.parametrize("architecture", [name for name in amd.ARCHITECTURES if name == "gfx942"])
def test_cases_are_right_on_a_gpu_of_real_size(architecture):
    """With an MI300X's compute units, launchers split small problems more finely."""
    script = "from tests.gpu.case import *\nfor case in all_cases(): check(case, 'hip')"
    command = [sys.executable, "-m", "tests.emulate", architecture, "-c", script]
    environment = os.environ | {"AMD_EMULATOR_COMPUTE_UNITS": "304"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
