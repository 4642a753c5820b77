"""Refuses a jaxlib older than the one whose FFI headers the kernels were built with.

This runs before any handler is registered, since one with too new an API version would stop JAX's
whole CPU back end from starting.
"""

import re

import jaxlib

from jax_devops import _native


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


if _release(jaxlib.__version__) < _release(_native.JAXLIB_VERSION):
    raise ImportError(
        f"jax_devops needs jaxlib {_native.JAXLIB_VERSION} or newer, but {jaxlib.__version__} is "
        "installed. Upgrade it with: pip install --upgrade jax jaxlib"
    )
