"""Registers the native handlers with XLA."""

import jax

from jax_devops import _native

# XLA's names, which are not JAX's: a handler under "rocm" would never be found.
_XLA_PLATFORMS = {"cpu": "cpu", "ascend": "cpu", "hip": "ROCM", "cuda": "CUDA"}

HANDLERS = _native.targets()


def target_name(backend: str, op: str) -> str:
    return f"jax_devops_{backend}_{op}"


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for our ops and their derivatives."""
    return [jax.export.DisabledSafetyCheck.custom_call(target_name(*key)) for key in HANDLERS]


for (_backend, _op), _handler in HANDLERS.items():
    _platform = _XLA_PLATFORMS[_backend]
    # A GPU's handler loads its modules in the first of these stages.
    _stages = _handler if _platform == "cpu" else dict.fromkeys(("initialize", "execute"), _handler)
    jax.ffi.register_ffi_target(target_name(_backend, _op), _stages, platform=_platform)
