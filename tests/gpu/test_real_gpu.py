"""What only a real GPU can show. Without one, these tests are skipped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_devops as jd
from jax_devops.core.compare import mismatch, tolerance
from tests.devices import DEVICES, on

GPUS = [device for device in DEVICES if device.platform != "cpu"]
# Past 2^31 elements, and not a whole number of packs.
HUGE = 2**31 + 2**20 + 3


@on(GPUS)
def test_a_command_buffer_replays_our_kernels(device, tmp_path):
    def layers(x, backend):
        for _ in range(3):
            x = jd.softmax(jd.celu(x * 9 - 1, backend=backend), backend=backend)
            x = jd.concat([x[:, 7:], jd.round(x[:, :7], 3, backend=backend)], 1, backend=backend)
        return x

    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
        "xla_dump_to": str(tmp_path),
    }
    captured = jax.jit(layers, static_argnums=1, compiler_options=options)
    # Live arrays, so that each replay has new addresses.
    inputs = [jax.random.normal(jax.random.key(seed), (3, 40_000)) for seed in range(4)]
    results = [captured(x, device.backend) for x in inputs]
    thunks = "".join(file.read_text() for file in tmp_path.glob("*thunk_sequence*.txt"))
    assert "CommandBuffer" in thunks
    for x, result in zip(inputs, results, strict=True):
        assert not mismatch(result, layers(x, "xla"))


def _pattern(shape, dtype):
    """Small whole numbers with a prime period, which a wrapped offset would not meet."""
    flat = jax.lax.iota(jnp.uint32, np.prod(shape)) % 251
    return (flat.astype(jnp.int32) - 125).astype(dtype).reshape(shape)


def _norm(axis):
    def norm(x, backend):
        vector = (jnp.arange(x.shape[axis]) % 3).astype(x.dtype)
        one = jnp.ones_like(vector)
        return jd.batch_norm(x, vector, vector, vector, one, epsilon=0, axis=axis, backend=backend)

    return norm


HUGE_CALLS = {
    "relu": (jd.relu, (HUGE,), "int8"),
    "leaky_relu": (lambda x, **kw: jd.leaky_relu(x, 0.5, **kw), (HUGE,), "bfloat16"),
    "cast": (lambda x, **kw: jd.cast(x, "float16", **kw), (HUGE,), "int8"),
    "concat": (lambda x, **kw: jd.concat([x, x[:, :5]], 1, **kw), (65_601, 32_771), "int8"),
    "batch_norm-planes": (_norm(1), (65_601, 33, 1001), "bfloat16"),
    "batch_norm-columns": (_norm(1), (21_500_001, 101), "bfloat16"),
    "im2col": (lambda x, **kw: jd.im2col(x, 3, padding=1, **kw), (3, 5, 4001, 4003), "int8"),
    # A thread for each element, which takes two launches.
    "im2col-1x1": (lambda x, **kw: jd.im2col(x, 1, **kw), (27, 5, 4001, 4003), "int8"),
    "softmax-rows": (jd.softmax, (65_601, 32_771), "bfloat16"),
    "softmax-slabs": (jd.softmax, (215_000_001, 10), "bfloat16"),
    "softmax-columns": (lambda x, **kw: jd.softmax(x, 0, **kw), (101, 21_500_001), "bfloat16"),
}


@pytest.mark.huge
@on(GPUS, "name", [(name,) for name in HUGE_CALLS])
def test_more_than_2_to_the_31_elements(device, name, x64):
    function, shape, dtype = HUGE_CALLS[name]
    x = jax.jit(_pattern, static_argnums=(0, 1))(shape, dtype)
    got, want = (function(x, backend=backend) for backend in (device.backend, "xla"))
    assert got.size > 2**31
    slack = tolerance(dtype) if name.startswith("softmax") else 0

    @jax.jit
    def agree(got, want):
        got, want = got.astype(jnp.float32), want.astype(jnp.float32)
        return jnp.all(abs(got - want) <= slack * (abs(want) + 1e-30))

    assert agree(got, want)
