"""The ways in which a kernel can run a call. The kernels themselves know them: see planner.h."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_devops import _native
from jax_devops.backend.base import KernelCall, Plan


def _describe(backend: str, call: KernelCall, device: int | None) -> _native.AbstractCall:
    operands = [(x.dtype.name, x.shape) for x in call.operands]
    results = [(x.dtype.name, x.shape) for x in call.results]
    attributes: dict[str, Any] = {key: np.asarray(x).tolist() for key, x in call.attributes.items()}
    return _native.AbstractCall(backend, call.op, operands, results, attributes, device)


def list_plans(backend: str, call: KernelCall, device: int | None = None) -> list[Plan]:
    """The default comes first. `device` is a GPU's ordinal, or None for a typical GPU.

    Raises ValueError for a call that the target would refuse.
    """
    return [Plan(*plan) for plan in _describe(backend, call, device).plans()]


def workspace_bytes(backend: str, call: KernelCall) -> int:
    """What the call's plan needs, or what the default may use. It is the same on every machine."""
    return _describe(backend, call, None).workspace_bytes()


@contextlib.contextmanager
def trace() -> Iterator[list[tuple[str, str]]]:
    """Gives a list that after the block holds (op, plan) for each call that any thread ran in it.

    Wait for the results within the block. Traces do not nest.
    """
    calls: list[tuple[str, str]] = []
    _native.start_plan_trace()
    try:
        yield calls
    finally:
        calls += _native.stop_plan_trace()
