"""A case as PyTorch and ONNX Runtime take it: channels first, heads first, and one dtype."""

import dataclasses
from typing import Any

import numpy as np

from jax_devops.cli.baselines import visible_keys
from jax_devops.core.samples import Sample


@dataclasses.dataclass(frozen=True)
class PeerForm:
    # Views, whose memory keeps the case's layout.
    arrays: dict[str, np.ndarray]
    params: dict[str, Any]
    # For each operand that was transposed, and "result": its order of axes.
    orders: dict[str, tuple[int, ...]]

    def convert(self, name: str, x: np.ndarray) -> np.ndarray:
        order = self.orders.get(name)
        return np.array(x, ndmin=len(order), copy=None).transpose(order) if order else x

    def restore(self, name: str, x: np.ndarray) -> np.ndarray:
        return x.transpose(np.argsort(self.orders[name])) if name in self.orders else x


def _orders(layout: str) -> dict[str, tuple[int, ...]]:
    if layout == "BSHD":
        return dict.fromkeys(("q", "k", "v", "result"), (0, 2, 1, 3))
    if not layout.endswith("C"):
        return {}
    last = len(layout) - 1
    images = dict.fromkeys(("x", "residual", "result"), (0, last, *range(1, last)))
    return images | {"w": (last, last - 1, *range(last - 1))}


def _window_as_mask(arrays: dict[str, np.ndarray], params: dict[str, Any]) -> None:
    """Neither peer has a window. Keys that no query sees are dropped, as from a rolling cache."""
    limits = {name: params.pop(name) for name in ("causal", "window", "q_offset") if name in params}
    seen, mask = visible_keys(arrays["q"].shape[2], arrays["k"].shape[2], **limits)
    arrays.update(k=arrays["k"][:, :, seen], v=arrays["v"][:, :, seen])
    if mask is not None:
        arrays["mask"] = np.asarray(mask)


def of(case: Sample) -> PeerForm:
    params = case.params
    form = PeerForm({}, params, _orders(params.pop("layout", "")))
    form.arrays.update({name: form.convert(name, x) for name, x in case.arrays().items()})
    if case.op == "gemm":  # Widening 16-bit weights once is faster than doing so in each call.
        form.arrays["b"] = form.arrays["b"].astype(case.dtype)
    if case.op == "attention" and params.keys() & {"window", "q_offset"}:
        _window_as_mask(form.arrays, params)
    return form
