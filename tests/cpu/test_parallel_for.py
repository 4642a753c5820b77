"""The parallel-for under ThreadSanitizer. The scenarios are in parallel_stress.cc."""

import platform
import re
import shutil
import subprocess

import pytest

from tests.cpu.replay import compile_program, without_preload
from tests.native import ROOT

pytestmark = pytest.mark.ci

SCENARIOS = re.findall(r'\{"(\w+)", \w+\}', (ROOT / "tests/cpu/parallel_stress.cc").read_text())


@pytest.fixture(scope="module")
def command():
    sources = [ROOT / "ffi" / "cpu" / name for name in ("parallel.cc", "scratch.cc")]
    flags = ["-g", "-fsanitize=thread", "-DJAX_DEVOPS_ISA=baseline"]
    program = compile_program("parallel_stress", *flags, *sources)
    # Older sanitizers cannot map their shadow memory under a new kernel's address randomization.
    fixed = ["setarch", platform.machine(), "-R"]
    can_fix = shutil.which("setarch") and subprocess.run([*fixed, "true"]).returncode == 0
    return [*fixed, program] if can_fix else [program]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(command, scenario):
    done = subprocess.run(
        [*command, scenario], capture_output=True, text=True, timeout=300, env=without_preload()
    )
    assert (done.returncode, done.stderr) == (0, "")
