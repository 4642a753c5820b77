"""Attention rows that a hugely negative bias hides, as additive masks do for padding."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_devops as jd
from tests.devices import DEVICES, on

CASES = [
    (queries, hidden) for queries in (3, 40) for hidden in (-1e9, float(np.finfo(np.float32).min))
]


@on(
    [device for device in DEVICES if device.backend != "ascend"],
    "queries hidden",
    CASES,
    slow=lambda device, queries, _: not device.leads,
)
def test_a_hidden_row_is_uniform_in_its_gradient_too(device, queries, hidden):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, rows, 16), np.float32) for rows in (queries, 50, 50))
    # The bias swallows every score in float32, so each of the 50 keys weighs 1 / 50.
    bias = np.full(50, hidden, np.float32)

    def total(v):
        return jd.attention(q, k, v, bias=bias, backend=device.backend).sum()

    found = jax.jit(jax.grad(total))(jnp.asarray(v))
    np.testing.assert_allclose(found, np.full(v.shape, queries / 50), rtol=1e-5)
