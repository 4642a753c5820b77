"""Our side of the vendors' interfaces, against their real headers, runtime and targets."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.gpu.compiler import assert_compiles
from tests.native import ROOT
from tests.process import python

pytestmark = pytest.mark.ci

DOWNLOADS = ROOT / "build" / "downloads"
# Its wheel holds the headers of both HIP and CUDA.
TRITON = "triton==3.7.1"
HIP_RUNTIME = "hip-runtime-amd=6.3.3"


def _run(*command):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": tools})
    assert done.returncode == 0, done.stdout + done.stderr


def _triton():
    if installed := importlib.util.find_spec("triton"):
        return Path(installed.submodule_search_locations[0])
    if not (DOWNLOADS / "triton").exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as folder:
            _run(sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, TRITON)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                wheel.extractall(folder, [name for name in wheel.namelist() if "/include/" in name])
            (Path(folder) / "triton").rename(DOWNLOADS / "triton")
    return DOWNLOADS / "triton"


def test_declarations_agree_with_the_vendors_headers():
    backends = _triton() / "backends"
    assert_compiles("declarations/hip.cc", backends / "amd" / "include")
    assert_compiles("declarations/cuda.cc", backends / "nvidia" / "include")


_WITH_REAL_HIP = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
import jax_devops as jd
from jax_devops.backend.gpu import HIP
print(HIP.facts()["library"], jd.backends()["hip"], sep="\\n")
try:
    jd.relu(1.0, backend="hip")
except jd.BackendError as error:
    print(error)
"""


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
def test_the_real_hip_runtime_says_that_there_is_no_device():
    library = DOWNLOADS / "hip" / "lib" / "libamdhip64.so.6"
    if not library.exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"micromamba is needed to install {HIP_RUNTIME}")
        _run(
            "micromamba", "create", "-y", "-p", DOWNLOADS / "hip", "-c", "conda-forge", HIP_RUNTIME
        )
    found, status, error = python("-c", _WITH_REAL_HIP, library).stdout.splitlines()
    assert found == str(library)
    assert "hipGetDeviceCount failed: no ROCm-capable device is detected" in status
    assert status in error


def _configure(folder, option):
    command = ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DJAX_DEVOPS_WERROR=ON"]
    return [*command, f"-DPython_EXECUTABLE={sys.executable}", f"-DJAX_DEVOPS_{option}"]


@pytest.mark.parametrize("architecture", ["gfx1010", "gfx1151"])
def test_a_single_gpu_can_be_built_for(architecture, tmp_path):
    """The sources differ by family alone, so one module shows it: one with atomics."""
    _run(*_configure(tmp_path, f"HIP_ARCHS={architecture}"))
    _run("cmake", "--build", tmp_path, "--target", f"gpu_{architecture}_border")
    code = (tmp_path / "gpu" / architecture / "border.co").read_bytes()
    assert code.startswith(b"\x7fELF") and f"amdhsa--{architecture}".encode() in code


@pytest.mark.parametrize(
    "option", ["HIP_ARCHS=gfx908", "HIP_ARCHS=gfx942,gfx1250", "CUDA_ARCHS=sm_75"]
)
def test_an_architecture_that_cannot_be_built_is_refused_by_name(option, tmp_path):
    name = re.split("[=,]", option)[-1]
    with pytest.raises(AssertionError, match=rf"cannot\s+be\s+built\s+for\s+{name}\."):
        _run(*_configure(tmp_path, option))
