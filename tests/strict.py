"""Every mode in which JAX refuses something that it otherwise allows."""

import contextlib

import jax


@contextlib.contextmanager
def strict_modes():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
        jax.check_tracer_leaks(),
        jax.enable_checks(),
        jax.debug_key_reuse(),
        jax.debug_nans(),
        jax.debug_infs(),
    ):
        yield
