"""Four CPU devices, the `device` and `x64` fixtures, and the markers of tests that are opt-in."""

import os

import jax
import pytest

# A test's arrays are small, and its workers may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)

OPT_IN = {
    "ci": "slow, or needs a download; select with -m ci",
    "huge": "needs more than 4 GB of memory; select with -m huge",
    "plugin": "needs JAX's ROCm plugin; run with make test-rocm",
}


def pytest_configure(config):
    for name, meaning in OPT_IN.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.option.markexpr = config.option.markexpr or " and ".join(
        f"not {name}" for name in OPT_IN
    )


@pytest.fixture
def device(request):
    """One of tests.devices.DEVICES, switched on. Parametrize with `tests.devices.on`."""
    with request.param.active():
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
