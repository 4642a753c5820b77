"""Loading, devices and failures, and the GPU back ends on a machine without their GPU."""

import concurrent.futures
import re

import jax
import numpy as np
import pytest

import jax_devops as jd
from jax_devops.backend.gpu import CUDA, HIP
from jax_devops.backend.targets import target_name
from jax_devops.core import lowering
from tests import amd
from tests.amd import assembly
from tests.calls import assert_all_close, calls_on
from tests.native import ROOT
from tests.process import python

X = np.linspace(-1, 1, 1000, dtype=np.float32)
needs_kernels = pytest.mark.skipif(not amd.ARCHITECTURES, reason="the build has no AMD kernels")


@pytest.mark.parametrize("backend", [HIP, CUDA], ids=repr)
def test_lowering_without_a_gpu_reaches_our_targets(backend):
    with jd.use_backend(backend.name):
        for call in calls_on(backend.name):
            traced = jax.jit(call.function).trace(*call.operands(2))
            text = traced.lower(lowering_platforms=(backend.platform,)).as_text()
            assert f"@{target_name(backend.name, call.name)}(" in text


@pytest.mark.parametrize("backend", [HIP, CUDA], ids=repr)
def test_a_missing_gpu_is_explained(backend):
    if jd.backends()[backend.name]:
        pytest.skip("this machine has one")
    with pytest.raises(jd.BackendError, match=f"JAX has no {backend.platform} device.*install"):
        jd.relu(X, backend=backend.name)


@needs_kernels
def test_a_gpu_without_code_is_refused_by_name_and_falls_back_by_default(monkeypatch):
    monkeypatch.setattr(lowering, "_warned", set())
    with amd.activate("gfx906"):
        assert "not for gfx906" in jd.backends()["hip"].reason
        with pytest.raises(jd.BackendError, match=r"gfx906, for which they cannot be built"):
            jd.relu(X[:906], backend="hip")
        # The emulated GPU hangs on the CPU platform, where the CPU's kernels would be the default.
        monkeypatch.setattr("jax_devops.backend.cpu.CPU.is_default", False)
        with pytest.warns(UserWarning, match="runs as plain JAX.*gfx906"), amd.launches() as found:
            y = jd.relu(X[:907])
    np.testing.assert_array_equal(y, np.maximum(X[:907], 0))
    assert not found


@needs_kernels
@pytest.mark.parametrize(
    ("gpu", "advice"), [("gfx1010", "JAX_DEVOPS_HIP_ARCHS=gfx1010"), ("gfx908", "cannot be built")]
)
def test_a_program_compiled_elsewhere_says_whether_this_gpu_can_be_built_for(gpu, advice):
    with amd.activate(amd.ARCHITECTURES[0]):
        relu = jax.jit(lambda x: jd.relu(x, backend="hip")).lower(X).compile()
    with amd.activate(gpu), pytest.raises(Exception, match=advice):
        relu(X).block_until_ready()


@needs_kernels
def test_each_device_runs_its_own_modules():
    """The emulator refuses a kernel that was loaded on another device than the stream's."""
    with amd.launches() as found:
        for architecture in amd.ARCHITECTURES * 2:
            with amd.activate(architecture):
                np.testing.assert_array_equal(jd.relu(X, backend="hip"), np.maximum(X, 0))
    assert [launch.device for launch in found] == [*range(len(amd.ARCHITECTURES))] * 2


@pytest.mark.parametrize("gpu", assembly.TARGETS)
def test_each_gpu_of_a_family_runs_its_code(gpu):
    x = X.reshape(8, 125).astype(jax.numpy.bfloat16)
    with amd.activate(gpu):
        assert jd.backends()["hip"]
        got = np.asarray(jd.softmax(jd.gemm(x, x, trans_b=True, backend="hip"), backend="hip"))
    want = jd.softmax(jd.gemm(x, x, trans_b=True, backend="xla"), backend="xla")
    assert_all_close(got, want)


def test_the_hint_for_installing_is_the_documented_command():
    if jd.backends()["hip"]:
        pytest.skip("this machine has an AMD GPU")
    (command,) = re.findall("`(.*)`", jd.backends()["hip"].reason)
    assert f"\n{command}\n" in (ROOT / "docs/rocm.md").read_text()


@needs_kernels
def test_threads_share_a_device():
    functions = [jd.relu, jd.celu, jd.softmax, jd.round] * 2
    with amd.activate(amd.ARCHITECTURES[-1]), concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda op: np.asarray(op(X, backend="hip")), functions))
    for op, result in zip(functions, results, strict=True):
        assert_all_close(result, op(X, backend="xla"))


# In a new process, where nothing is loaded yet. A failure leaves its step to be tried again, so the
# order is that of the first launch.
_FAILURES = """
import ctypes, jax, numpy as np, sys
import jax_devops as jd
from tests import amd
from tests.amd import library

jax.config.update("jax_cpu_enable_async_dispatch", False)
x = np.arange(-2, 3, dtype=np.float32)
with amd.activate(amd.ARCHITECTURES[-1]):
    relu = jax.jit(lambda x: jd.relu(x, backend="hip")).lower(x).compile()
    for function in sys.argv[1].split():
        with amd.failing(function, 101):
            print(jd.backends()["hip"])
    for function in sys.argv[2].split():
        with amd.failing(function, 101):
            try:
                relu(x).block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                print(str(error).splitlines()[0])
    assert relu(x).tolist() == [0, 0, 0, 1, 2]

# The calls ran on this thread, and must have left its device and its capture mode as they were.
device, mode = ctypes.c_int(-1), ctypes.c_int(0)
library.load().hipGetDevice(ctypes.byref(device))
library.load().hipThreadExchangeStreamCaptureMode(ctypes.byref(mode))
assert device.value == mode.value == 0
"""
_ASKING = ["hipGetDeviceCount", "hipRuntimeGetVersion"]
_LAUNCHING = [
    "hipGetDevicePropertiesR0600",
    "hipThreadExchangeStreamCaptureMode",
    "hipGetDevice",
    "hipSetDevice",
    "hipModuleLoadData",
    "hipModuleGetFunction",
    "hipModuleLaunchKernel",
]


@pytest.mark.skipif(len(amd.ARCHITECTURES) < 2, reason="needs a device besides the current one")
def test_every_hip_status_is_reported_and_the_next_call_works():
    declared = re.findall(r"X\((hip\w+)", (ROOT / "ffi/gpu/runtime/hip_api.h").read_text())
    assert sorted(declared) == sorted(_ASKING + _LAUNCHING)
    lines = python("-c", _FAILURES, " ".join(_ASKING), " ".join(_LAUNCHING)).stdout.splitlines()
    for function, line in zip(_ASKING + _LAUNCHING, lines, strict=True):
        assert f"{function} failed: invalid device ordinal (HIP error 101)" in line
