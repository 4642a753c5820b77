"""Faults planted in the shipped assembly show in a jitted op, through the shipped handler."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import amd
from tests.amd import assembly
from tests.native import LIBRARY_BUILD, ROOT

SCRIPT = """
import jax, numpy as np, jax_devops as jd
print(np.isnan(jax.jit(jd.leaky_relu)(np.ones(4096, np.float32))).all())
jax.jit(jd.celu)(np.ones(4096, np.float32)).block_until_ready()
"""


def edit_kernel(text, kernel, old, new):
    start = text.index(f"\n{kernel}:")
    end = text.index(".amdhsa_kernel", start)
    body, count = re.subn(old, new, text[start:end])
    assert count
    return text[:start] + body + text[end:]


@pytest.mark.skipif(not amd.ARCHITECTURES, reason="the build has no HIP kernels")
def test_lost_stores_leave_nans_and_stray_ones_fail(tmp_path):
    architecture = amd.ARCHITECTURES[0]
    shutil.copytree(LIBRARY_BUILD / "gpu", tmp_path / "gpu")
    (tmp_path / assembly.LISTING).parent.mkdir(parents=True)
    shutil.copy(LIBRARY_BUILD / assembly.LISTING, tmp_path / assembly.LISTING)
    source = tmp_path / "gpu" / assembly.TARGETS[architecture] / "elementwise.s"
    text = edit_kernel(source.read_text(), "leaky_relu_f32", r"global_store.*", "s_nop 0")
    text = edit_kernel(text, "celu_f32", r"(global_store.*?)( offset:\S+)?\n", r"\1 offset:-4\n")
    source.write_text(text)

    done = subprocess.run(
        [sys.executable, "-m", "tests.emulate", architecture, "-c", SCRIPT],
        cwd=ROOT,
        env=os.environ | {"JAX_DEVOPS_BUILD_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "True\n", done.stderr
    message = r"JaxRuntimeError: .*jax_devops\.celu.*\n  in kernel celu_f32.*\n.*elementwise\.s:\d+"
    assert re.search(message, done.stderr), done.stderr
    assert re.search("write outside the call's buffers|write to operand 0", done.stderr)
