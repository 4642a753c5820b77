"""Checks that need a process of their own: python -m tests.cpu.scenarios NAME."""

import faulthandler
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jax_devops as jd

# Each is enough work on a [256, 512] operand to ask for workers.
OPS = [
    jd.softmax,
    jd.celu,
    lambda x: jd.softmax(x, axis=0),
    lambda x: jd.attention(x[:, :16], x[:, 16:32], x[:, 32:48], causal=True),
    lambda x: jd.attention(x[:1, :64], x.reshape(-1, 64), x.reshape(-1, 64)),
    lambda x: jd.gemm(x[:32], x, trans_b=True),
    lambda x: jd.im2col(x[None], 2),
    jax.grad(lambda x: jd.attention(x[:, :16], x[:, :16], x[:, :16])[0, 0]),
]


def operand(seed=0):
    return np.random.default_rng(seed).standard_normal((256, 512), np.float32)


def eight_calls(xs):
    return [op(x) for op, x in zip(OPS, xs, strict=True)]


def repeat(function, argument, runs):
    """Runs under jit, and requires the same bits every time."""
    function, argument = jax.jit(function), jax.device_put(argument)
    first = jax.tree.leaves(function(argument))
    for _ in range(runs):
        assert all(map(np.array_equal, jax.tree.leaves(function(argument)), first))


def independent_calls(runs=300):
    """XLA runs these on its own workers, so none is free for the tasks that they queue."""
    repeat(eight_calls, [operand(seed) for seed in range(8)], runs)


def one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    independent_calls(runs=20)


def in_scan_on_eight_devices():
    jax.config.update("jax_num_cpu_devices", 8)

    def step(x, _):
        return x + jd.softmax(x) + jd.celu(x) + jd.softmax(x, axis=0), None

    def loop(x):
        return jax.lax.scan(step, x, length=3)[0]

    rows = PartitionSpec("devices")
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    repeat(loop, operand(), 20)
    repeat(
        jax.shard_map(loop, mesh=mesh, in_specs=rows, out_specs=rows),
        np.tile(operand(), (8, 1)),
        10,
    )


def eight_python_threads():
    functions, x = [jax.jit(op) for op in OPS], jnp.asarray(operand())
    alone = [np.asarray(function(x)) for function in functions]

    def agrees(start):
        turns = [(start + turn) % 8 for turn in range(40)]
        return all(np.array_equal(functions[i](x), alone[i]) for i in turns)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(agrees, range(8)))


def memory_bytes():
    """The size of the address space, and the resident part."""
    with open("/proc/self/statm") as statm:
        return [int(pages) * resource.getpagesize() for pages in statm.read().split()[:2]]


def flat_memory():
    def step(_, x):  # Five calls, with scratch memory and with lists that the handler allocates.
        x = jd.attention(x, x, x) + jd.softmax(jd.concat([x, x]))[:8]
        return jd.relu(jd.gemm(x, x))

    run = jax.jit(lambda x, steps: jax.lax.fori_loop(0, steps, step, x))
    x = operand()[:8, :8]
    run(x, 2_000).block_until_ready()
    before = memory_bytes()[1]
    run(x, 20_000).block_until_ready()
    assert memory_bytes()[1] - before < 1 << 20  # A leak of 16 bytes a call would show.


def address_space_limit():
    # Small operands with so many features that each task needs gigabytes of scratch memory.
    wide = jnp.zeros((2, 17, 4_000_000), jnp.bfloat16)
    requests = [
        (jax.jit(lambda x: jd.attention(x, x, x[..., :1])), wide, "attention: out of host memory"),
        (jax.jit(lambda x: jd.im2col(x, 128)), jnp.zeros((1, 1024, 1024)), "(?i)out of memory"),
    ]
    requests = [(f.lower(x).compile(), x, message) for f, x, message in requests]
    small, x = jax.jit(OPS[3]), operand()
    expected = np.asarray(small(x))
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes()[0] + (1 << 30), resource.RLIM_INFINITY))
    for function, argument, message in requests:
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            function(argument).block_until_ready()
        np.testing.assert_array_equal(small(x), expected)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(600, exit=True)  # A deadlock then shows where it is.
    with jd.use_backend("cpu"):
        globals()[sys.argv[1]]()
