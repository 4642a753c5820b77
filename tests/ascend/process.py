"""A process keeps the first CANN that it finds, so each search needs a new one."""

import json
import os
import subprocess
import sys

from jax_devops import _native
from tests import cann
from tests.native import ROOT

# Loads the native module alone, which saves importing JAX.
_NATIVE = f"""
import importlib.util
spec = importlib.util.spec_from_file_location("_native", {_native.__file__!r})
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
"""


def python(code, **variables):
    """Runs `code` beside an emulated 910B, its `machine`. Returns the JSON that it prints."""
    prelude = f"""
import ctypes, json, os
machine = ctypes.CDLL({str(cann.folder() / "libstand_in_device.so")!r})
machine.stand_in_install(b"Ascend910B3", 1, {cann.DEVICE_COUNT}, ctypes.c_uint64({cann.CAPACITY}))
"""
    dropped = ("ASCEND", "JAX_DEVOPS_ASCEND", "JAX_DEVOPS_BACKEND", "LD_LIBRARY_PATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    env |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", prelude + code]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def native(code, **variables):
    """`python`, with the module `native` at hand."""
    return python(_NATIVE + code, **variables)


def facts(**variables):
    return native("print(json.dumps(native.describe_ascend()))", **variables)
