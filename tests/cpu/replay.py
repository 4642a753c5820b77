"""Records the FFI calls that ops make, and runs them through replay.cc on made-up operands."""

import functools
import io
import os
import re
import struct
import subprocess

import jax
import jax.numpy as jnp
import numpy as np

from jax_devops.core.compare import mismatch
from jax_devops.core.registry import REGISTRY
from tests.native import LIBRARY_BUILD, ROOT
from tests.ops import harness
from tests.plans import kernel_calls

# In the order of Dtype in ffi/core/dtype.h.
DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]


def library_setting(name):
    cache = (LIBRARY_BUILD / "CMakeCache.txt").read_text()
    return re.search(rf"^{name}:\w+=(.*)$", cache, re.MULTILINE)[1]


def compile_program(name, *arguments):
    """Compiles tests/cpu/<name>.cc with the library's compiler."""
    program = (
        ROOT / "build" / "tests" / "cpu" / f"{name}-{os.environ.get('PYTEST_XDIST_WORKER', 0)}"
    )
    program.parent.mkdir(parents=True, exist_ok=True)
    command = [library_setting("CMAKE_CXX_COMPILER"), "-std=c++20", "-pthread", f"-I{ROOT}/ffi"]
    command += [
        f"-I{LIBRARY_BUILD}/generated",
        ROOT / "tests" / "cpu" / f"{name}.cc",
        *arguments,
        "-o",
        program,
    ]
    subprocess.run(command, check=True, env=without_preload())
    return program


def without_preload():
    return {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}


@functools.cache
def native_program():
    """replay.cc, linked with the very objects that the module has."""
    libraries = ["libjax_devops_handlers.a", "ffi/cpu/libjax_devops_cpu.a"]
    sanitizers = library_setting("JAX_DEVOPS_SANITIZE")
    flags = [f"-fsanitize={sanitizers}"] if sanitizers else []
    return compile_program("replay", *flags, *(LIBRARY_BUILD / name for name in libraries))


def record(op, dtype, samples, gradients=False):
    """The distinct KernelCalls that these samples make."""

    def with_gradients(function, operands):
        result, pull_back = jax.vjp(function, operands)
        return result, pull_back(result)

    def everything(all_operands):
        functions = [harness.function(op, sample, "cpu") for sample in samples]
        run = with_gradients if gradients else lambda function, operands: function(operands)
        return list(map(run, functions, all_operands))

    with harness.x64_if_needed(dtype, samples):
        return kernel_calls("cpu", everything, [sample.arrays(dtype) for sample in samples])


def _is_exact(call):
    return call.op in REGISTRY and REGISTRY[call.op].exact


def _operand(rng, call, like):
    if like.dtype == bool:
        return rng.random(like.shape) < 0.8
    if _is_exact(call) or like.dtype == np.uint32:  # Any bits make a fair operand.
        return np.frombuffer(rng.bytes(like.size * like.dtype.itemsize), like.dtype)
    if jnp.issubdtype(like.dtype, jnp.integer):  # Lengths, offsets and steps must be in reach.
        reach = call.attributes.get("pool_size", max(call.operands[1].shape, default=1))
        return rng.integers(reach // 2, reach + 1, like.shape).astype(like.dtype)
    return (rng.random(like.shape, np.float32) * 3 - 1).astype(like.dtype)


def _ints(values):
    return np.array([len(values), *values], np.int64).tobytes()


def encode(calls):
    rng, parts = np.random.default_rng(0), []
    for call in calls:
        parts.append(f"{call.op}\n".encode())
        for buffers, has_data in ((call.operands, True), (call.results, False)):
            parts.append(struct.pack("q", len(buffers)))
            for like in buffers:
                parts += [struct.pack("q", DTYPES.index(like.dtype.name)), _ints(like.shape)]
                if has_data:
                    parts.append(np.asarray(_operand(rng, call, like)).tobytes())
        parts.append(struct.pack("q", len(call.attributes)))
        for name, value in call.attributes.items():
            if isinstance(value, str):
                parts.append(f"{name}\ns{value}\n".encode())
                continue
            kind = (
                "["
                if np.ndim(value)
                else {"b": "?", "i": "q", "f": "d"}[np.array(value).dtype.kind]
            )
            parts.append(f"{name}\n{kind}".encode())
            parts.append(_ints(value) if kind == "[" else struct.pack(kind, value))
    return b"".join(parts)


def run(command, calls, encoded):
    """Returns a (call, array) for each result."""
    done = subprocess.run(
        list(map(str, command)), input=encoded, capture_output=True, env=without_preload()
    )
    output, results = io.BytesIO(done.stdout), []
    for call in calls:
        for like in call.results:
            data = output.read(size := like.size * like.dtype.itemsize)
            assert len(data) == size, f"exit {done.returncode} in {call}\n{done.stderr.decode()}"
            results.append((call, np.frombuffer(data, like.dtype)))
    assert done.returncode == 0, done.stderr.decode()
    return results


def assert_agree(results, expected):
    for (call, got), (_, want) in zip(results, expected, strict=True):
        if got.tobytes() == want.tobytes():
            continue
        assert not (fault := mismatch(got, want, 0 if _is_exact(call) else None)), (call, fault)
