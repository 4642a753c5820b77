"""NVIDIA's assembler accepts every kernel, and keeps all of its values in registers."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.native import LIBRARY_BUILD


def _modules():
    listing = LIBRARY_BUILD / "ffi" / "gpu" / "image_list.inc"
    return re.findall(r"\(kCuda, sm_80, (\w+),", listing.read_text() if listing.exists() else "")


def _ptxas():
    """That of the CUDA toolkit, or of the package nvidia-cuda-nvcc."""
    packaged = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    return shutil.which("ptxas") or next(packaged, None)


@pytest.mark.ci
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("module", _modules())
def test_no_kernel_spills(module, architecture, tmp_path):
    if not (ptxas := _ptxas()):
        pytest.skip("ptxas is not installed")
    source = LIBRARY_BUILD / "gpu" / "sm_80" / f"{module}.ptx"
    command = [ptxas, "--verbose", f"-arch={architecture}", source, "-o", tmp_path / "module.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    usage = dict(re.findall(r"Function properties for (\w+)\n\s*(.*)", done.stderr))
    assert usage.keys() >= set(re.findall(r"\.entry (\w+)", source.read_text())) != set()
    nothing = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert not {kernel: used for kernel, used in usage.items() if used != nothing}
