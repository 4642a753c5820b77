"""The cores and the instruction set that every contender gets, and the memory that it takes."""

import ctypes
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def cores() -> int:
    return len(os.sched_getaffinity(0))


def force_avx2() -> None:
    """Call before JAX or PyTorch is imported. ONNX Runtime has no such switch."""
    os.environ.update(
        JAX_DEVOPS_CPU_ISA="avx2",
        XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
        ATEN_CPU_CAPABILITY="avx2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
    )


def keep_freed_memory() -> None:
    """Stops glibc from giving its heaps back to the system.

    The contenders share those heaps, so which of them then paid for the page faults would depend
    on where the others' blocks happened to lie. Blocks over 32 MiB are fresh for all, as ever.
    """
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # From malloc.h.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(top_pad, 64 << 20)  # The size of a thread's heap, which is freed whole otherwise.
        mallopt(mmap_threshold, 32 << 20)


def in_new_process(module: str, function: str, *arguments: Any, core_count: int = 0) -> Any:
    """Calls a function in a fresh Python, on fewer cores if asked. Values travel as JSON."""
    allowed = sorted(os.sched_getaffinity(0))[: core_count or None]
    code = (
        f"import json, os, sys; os.sched_setaffinity(0, {allowed}); import {module}; "
        f"print(json.dumps({module}.{function}(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(arguments)]
    done = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def peak_memory() -> int:
    """The most bytes that were resident."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def reset_peak_memory() -> int:
    """Gives free memory back, so that reusing it counts. Returns the bytes that stay resident."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()
