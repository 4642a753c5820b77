"""What the examples print about where and how fast they ran."""

import time
from collections.abc import Callable
from typing import Any

import jax

from jax_devops.backend.choice import choose

# An emulator takes this long, and then compiling hardly counts.
SLOW_SECONDS = 20


def describe_backend(named: str | None = None) -> str:
    platform = jax.devices()[0].client.platform_version.lower()
    name = jax.default_backend()
    if name == "gpu":
        name = "rocm" if "rocm" in platform else "cuda"
    backend = choose("example", named).on(name)
    facts = "".join(
        f"; {key}: {value}" for key, value in backend.facts().items() if key != "supported"
    )
    return f"back end: {backend.name}{facts}"


def timed(function: Callable[..., Any], *args: Any, seconds: float = 0.5) -> tuple[Any, float]:
    """The result, and the least time in ms of the calls that fit in `seconds` after the first."""
    times: list[float] = []
    while not times or (sum(times[1:]) < seconds and times[0] < SLOW_SECONDS):
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return result, 1e3 * min(times)
