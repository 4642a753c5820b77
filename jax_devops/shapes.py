"""Shape rules: each op's checks and the type of its result, with nothing computed.

A rule takes its op's arguments, with anything that has `.shape` and `.dtype` in place of arrays,
returns a `jax.ShapeDtypeStruct`, and raises what the op would raise. With `backend="ascend"` and a
`chip` such as `"Ascend910B"` it also applies that chip's limits, and needs no device.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_devops.backend.ascend import Ascend
from jax_devops.core.checks import Checks
from jax_devops.core.registry import REGISTRY, OpInfo

__all__ = sorted(REGISTRY)

_chip = functools.cache(Ascend)


def _rule(op: OpInfo) -> Callable[..., jax.ShapeDtypeStruct]:
    check = Checks(op.name)

    def rule(*args: Any, chip: str | None = None, **kwargs: Any) -> jax.ShapeDtypeStruct:
        arguments = op.bind(*args, **kwargs)
        if chip is not None:
            if not isinstance(chip, str):
                raise check.wrong_kind("chip", "a string", chip)
            backend = arguments["backend"]
            check.require(
                backend == "ascend", "backend", "be 'ascend' when a chip is named", repr(backend)
            )
            arguments["backend"] = _chip(chip)
        return op.result_type(arguments)

    rule.__name__ = rule.__qualname__ = op.name
    rule.__doc__ = f"The shape rule of `jax_devops.{op.name}`."
    return rule


globals().update({name: _rule(op) for name, op in REGISTRY.items()})


def __getattr__(name: str) -> Callable[..., jax.ShapeDtypeStruct]:
    """Tells type checkers what the rules are. At run time, only other names get here."""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
