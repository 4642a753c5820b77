"""What importing the package does, and does not do."""

from importlib import metadata

import pytest

import jax_devops as jd
from jax_devops import _native
from tests.process import python


def test_importing_is_silent_and_starts_no_back_end():
    # JAX refuses to change the number of devices once a back end has started.
    script = "import jax, jax_devops; jax.config.update('jax_num_cpu_devices', 3)"
    script += "; print(len(jax.devices()))"
    done = python("-W", "error", "-c", script, JAX_PLATFORMS="cpu")
    assert (done.stdout, done.stderr) == ("3\n", "")


def test_too_old_a_jaxlib_is_named_and_jax_keeps_working():
    script = """
import jax, jaxlib
jaxlib.__version__ = "0.9.12"
try:
    import jax_devops
except ImportError as error:
    print(error)
print(jax.numpy.arange(4).sum())
"""
    message, total = python("-c", script).stdout.splitlines()
    assert "needs jaxlib 0.10.2 or newer, but 0.9.12 is installed" in message
    assert total == "6"


def test_the_instruction_set_can_be_forced():
    script = "import jax_devops; print(jax_devops._native.selected_cpu_isa())"
    last = _native.supported_cpu_isas()[-1]
    assert python("-c", script, JAX_DEVOPS_CPU_ISA=last).stdout.strip() == last
    message = python("-c", script, status=1, JAX_DEVOPS_CPU_ISA="mmx").stderr
    assert "JAX_DEVOPS_CPU_ISA must be among" in message and "got 'mmx'" in message


def test_the_version_is_that_of_the_distribution():
    try:
        assert jd.__version__ == metadata.version("jax-devops")
    except metadata.PackageNotFoundError:
        pytest.skip("the package is not installed")
