"""What the examples print about where and how fast they ran."""

import time
from collections.abc import Callable
from typing import Any

import jax

from jax_devops.backend.choice import choose


def describe_backend() -> str:
    platform = jax.devices()[0].client.platform_version.lower()
    name = jax.default_backend()
    if name == "gpu":
        name = "rocm" if "rocm" in platform else "cuda"
    backend = choose("example", None).on(name)
    facts = "".join(
        f"; {key}: {value}" for key, value in backend.facts().items() if key != "supported"
    )
    return f"back end: {backend.name}{facts}"


def timed(function: Callable[..., Any], *args: Any, seconds: float = 0.5) -> tuple[Any, float]:
    """The result and the least time in ms, compiling aside, of the calls that fit in `seconds`."""
    compiled = jax.jit(function).lower(*args).compile()
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        result = jax.block_until_ready(compiled(*args))
        times.append(time.perf_counter() - start)
    return result, 1e3 * min(times)
