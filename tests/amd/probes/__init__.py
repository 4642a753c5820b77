"""Kernels that test the emulator itself, launched through its HIP API."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

import numpy as np

from tests.amd import library

ZIG = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")


class HipError(Exception):
    pass


def _call(function, *arguments):
    hip = library.load()
    if status := getattr(hip, function)(*arguments):
        raise HipError(f"{function}: {hip.hipGetErrorString(status).decode()}")


class Probes:
    """<name>.hip of this folder, compiled into `folder`.

    `edit` changes the assembly once it has been assembled, so it may write nonsense.
    """

    def __init__(self, name, architecture, folder, edit=lambda text: text):
        self.stem = stem = folder / f"{name}_{architecture}"
        clang = [ZIG, "clang", "-mcode-object-version=5"]
        hip = ["-x", "hip", "-std=c++20", "-O3", "-nogpuinc", "-nogpulib", "--cuda-device-only"]
        hip += ["--no-gpu-bundle-output", "-munsafe-fp-atomics", f"--offload-arch={architecture}"]
        target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}"]
        for command in (
            [*clang, *hip, "-S", Path(__file__).with_name(f"{name}.hip"), "-o", f"{stem}.s"],
            [*clang, *target, "-c", f"{stem}.s", "-o", f"{stem}.o"],
            [ZIG, "ld.lld", "-shared", f"{stem}.o", "-o", f"{stem}.co"],
        ):
            subprocess.run(command, check=True)
        self.assembly = edit(stem.with_suffix(".s").read_text())
        stem.with_suffix(".s").write_text(self.assembly)
        library.add_code_object(stem)
        self.architecture = architecture
        self.device = library.device(architecture)
        self.lanes = 64 if architecture.startswith("gfx9") else 32

    def function(self, kernel, device):
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        _call("hipSetDevice", device.ordinal)
        _call("hipModuleLoadData", ctypes.byref(module), self.stem.with_suffix(".co").read_bytes())
        _call("hipModuleGetFunction", ctypes.byref(function), module, kernel.encode())
        return function

    def launch(self, kernel, *arguments, grid=(1, 1, 1), block=(128, 1, 1), lds=0, on=None):
        """Arguments are arrays and ints. `on` launches on another device than the kernel's."""
        arrays = [x for x in arguments if isinstance(x, np.ndarray)]
        buffers = np.array([(x.ctypes.data, x.nbytes, x.flags.writeable) for x in arrays], "u8")
        library.load().emulator_lend(buffers.ctypes, len(arrays))
        values = [ctypes.c_int64(x if isinstance(x, int) else x.ctypes.data) for x in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        function = self.function(kernel, self.device)
        _call("hipSetDevice", (on or self.device).ordinal)
        stream = ctypes.c_void_p((on or self.device).stream)
        _call("hipModuleLaunchKernel", function, *grid, *block, lds, stream, pointers, None)
