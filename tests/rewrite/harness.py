"""Compares an accelerated function with its original."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_devops as jd
from jax_devops.core.compare import largest, mismatch, tolerance

# Named, so that small examples are taken too.
accelerate = functools.partial(jd.accelerate, backend="cpu")


def normal(*shapes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def calls(fn, *args):
    """Our calls in a result of accelerate or freeze, sorted."""
    rows = jd.explain(fn, *args).rows
    return sorted(row.call for row in rows if row.replaced for _ in range(row.count))


def reasons(fn, *args):
    return " | ".join(row.reason for row in jd.explain(fn, *args).rows)


def is_float(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def with_gradients(fn):
    """Gives the results, and the gradients of the float arguments for a fixed cotangent."""

    @jax.jit
    def run(*args):
        def of_floats(floats):
            return fn(*(floats.get(index, x) for index, x in enumerate(args)))

        y, vjp = jax.vjp(of_floats, {i: x for i, x in enumerate(args) if is_float(x)})
        (cotangent,) = normal(max(x.size for x in jax.tree.leaves(y)), seed=7)

        def like(x):
            if not is_float(x):
                return np.zeros(x.shape, jax.dtypes.float0)
            return jnp.zeros_like(x) + cotangent[: x.size].reshape(x.shape).astype(x.dtype)

        return y, vjp(jax.tree.map(like, y))[0]

    return run


def assert_close(got, want, roundings=1):
    """A gradient that cancels to zero is held to the scale of the others."""
    arrays = [np.asarray(x) for x in jax.tree.leaves(want) if is_float(x)]
    scale = max(map(largest, arrays))
    allowed = roundings * max(tolerance(x.dtype) for x in arrays)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        own = largest(np.asarray(b)) if is_float(b) else 0
        assert mismatch(a, b, allowed * (max(scale / 16 / own, 1) if own else 1)) is None or (
            is_float(b) and largest(np.asarray(a)) + own <= allowed * scale / 16
        ), mismatch(a, b, allowed)


def check(fn, args, expected=None, *, roundings=1):
    """Values, types and gradients agree, and these are the calls."""
    fast = accelerate(fn)
    if expected is not None:
        assert calls(fast, *args) == sorted(expected), jd.explain(fast, *args)
    got, want = with_gradients(fast)(*args), with_gradients(fn)(*args)
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, roundings)
    # A derivative rule may compute the result in another way.
    assert_close(fast(*args), want[0], roundings)
