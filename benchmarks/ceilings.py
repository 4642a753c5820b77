"""The two limits of this machine: its rate of multiply-adds, and its bandwidth by size."""

import ctypes
import dataclasses
import functools
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks.machine import cores
from jax_devops import _native
from jax_devops.core.samples import Sample

T = TypeVar("T")

_VECTOR_BYTES = {"avx512": 64, "avx2": 32, "baseline": 16}
SIZES = [2**power for power in (16, 18, 20, 22, 23, 24, 25, 26, 27, 28)]
# Each trial lasts 5 to 10 ms, against which starting the threads is nothing.
_FMA_ROUNDS, _TRIAL_BYTES = 2_500_000, 2**28
# A core that is shared with other machines is seldom free, and two at once more seldom still.
_FMA_TRIALS, _BANDWIDTH_TRIALS = 500, 25


@functools.cache
def _loops() -> ctypes.CDLL:
    width = _VECTOR_BYTES[_native.selected_cpu_isa()]
    flags = ["-O2", "-shared", "-fPIC", "-ffp-contract=fast", f"-DVECTOR_BYTES={width}"]
    if platform.machine() == "x86_64" and width > 16:
        flags += ["-mavx2", "-mfma"] + ["-mavx512f"] * (width == 64)
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "ceilings.so"), Path(__file__).with_suffix(".cc")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        loops = ctypes.CDLL(str(library))
    for function in (loops.multiply_add, loops.read_floats, loops.copy_floats):
        function.restype = ctypes.c_int64
    return loops


def _best_rate(
    loop: Callable[..., int], floats: int, threads: int, trials: int, *counts: int
) -> float:
    """Runs `loop` on that many threads, each with floats of its own."""
    buffers = [np.full(floats + 16, 0.5, np.float32) for _ in range(threads)]

    def work(buffer: np.ndarray) -> int:
        cache_line = (buffer.ctypes.data + 63) // 64 * 64
        return loop(ctypes.c_void_p(cache_line), *map(ctypes.c_int64, counts))

    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(trials):
            begin = time.perf_counter()
            rates.append(sum(pool.map(work, buffers)) / (time.perf_counter() - begin))
    return max(rates)


@functools.cache
def flops(threads: int) -> float:
    """In float32, per second."""
    return _best_rate(_loops().multiply_add, 3, threads, _FMA_TRIALS, _FMA_ROUNDS)


@dataclasses.dataclass(frozen=True)
class Bandwidth:
    """Bytes per second. A copy counts those read and those written."""

    read: float
    copy: float


def bandwidth(size: int, trials: int = _BANDWIDTH_TRIALS) -> Bandwidth:
    """At this moment, with `size` bytes in use, spread over all cores."""
    size = max(size, SIZES[0])
    floats, rounds = size // 4 // cores(), max(_TRIAL_BYTES * cores() // 2 // size, 1)
    loops = (_loops().read_floats, _loops().copy_floats)
    return Bandwidth(*(_best_rate(loop, floats, cores(), trials, floats, rounds) for loop in loops))


def beside(case: Sample, race: Callable[[], T]) -> tuple[T, tuple[float, str]]:
    """What `race` returns, and the time that the binding ceiling allows, with its name.

    A shared machine's bandwidth drifts, and depends on how much of the case its caches hold. So it
    is measured for the case's own bytes, just before and just after the race.
    """
    mostly_reads = 4 * case.result.size * case.result.dtype.itemsize < case.bytes

    def rate() -> float:
        rates = bandwidth(case.bytes, _BANDWIDTH_TRIALS // 3)
        return max(rates.read, rates.copy) if mostly_reads else rates.copy

    before, result, after = rate(), race(), rate()
    memory = case.bytes / max(before, after)
    return result, max((case.flops / flops(cores()), "FMA"), (memory, "memory"))
