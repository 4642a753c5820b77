"""Runs a Python that has JAX's ROCm plugin, on emulated GPUs. `make rocm` sets one up.

python -m tests.rocm build/rocm/venv/bin/python examples/classify.py
python -m tests.rocm --gpus gfx942,gfx942 PYTHON -m jax_devops info
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import native
from tests.rocm import libraries

HERE = Path(__file__).resolve().parent
# Each keeps XLA from code that the stand-ins lack: kernels that are built into the plugin, Triton's
# buffer loads, and the vendor's libraries. Its own loops then do products and convolutions.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_disable_hlo_passes=conv-rewriter,cublas-gemm-rewriter,triton-softmax-rewriter",
)


def environment(python, gpus, temporary):
    def first(name, value, separator=os.pathsep):
        return separator.join(filter(None, [str(value), os.environ.get(name)]))

    finder = [sys.executable, "-P", str(HERE / "find_assembly.py"), str(native.LIBRARY_BUILD)]
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **os.environ,
        "AMD_EMULATOR_GPUS": gpus,
        "AMD_EMULATOR_FIND_ASSEMBLY": shlex.join(finder),
        "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", libraries.build(python)),
        "PYTHONPATH": first("PYTHONPATH", HERE / "site"),
        "XLA_FLAGS": first("XLA_FLAGS", " ".join(XLA_FLAGS), " "),
        # XLA then leaves the LLVM IR of each of its kernels there, beside the code object.
        "TF_ROCM_KEEP_XLA_TEMPFILES": "1",
        "TMPDIR": temporary,
    }


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.rocm",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--gpus", default="gfx942", help="architectures, parted by commas")
    parser.add_argument("python")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        variables = environment(options.python, options.gpus, temporary)
        return subprocess.run([options.python, *options.arguments], env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
