"""Checks C++ files that hold only static assertions."""

import os
import shlex
import subprocess

from tests.native import ROOT


def assert_compiles(source, *include_folders):
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-fsyntax-only"]
    command += [f"-I{folder}" for folder in (ROOT / "ffi", *include_folders)]
    done = subprocess.run([*command, ROOT / "tests/gpu" / source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
