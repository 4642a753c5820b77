"""Builds the native parts of the tests, such as the stand-ins for vendors' libraries."""

import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Where `make setup` builds the library.
LIBRARY_BUILD = Path(os.environ.get("JAX_DEVOPS_BUILD_DIR", ROOT / "build" / "cmake"))


@functools.cache
def build(folder):
    """Brings the CMake project in tests/<folder> up to date and returns its build directory."""
    out = ROOT / "build" / "tests" / folder
    out.mkdir(parents=True, exist_ok=True)
    env = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    configure = ["cmake", "-S", ROOT / "tests" / folder, "-B", out, "-G", "Ninja"]
    configure += ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
    with open(out / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        steps = [] if (out / "build.ninja").exists() else [configure]
        for command in [*steps, ["cmake", "--build", out]]:
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"tests/{folder} does not build:\n{done.stdout}{done.stderr}")
    return out
