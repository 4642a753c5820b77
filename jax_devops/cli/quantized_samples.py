"""Sample calls of gemm with a `Quantized`, for `check` and `bench`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_devops.core.operands import Operand, normal, uniform
from jax_devops.core.samples import Sample, describe
from jax_devops.ops.quantize import GROUP_SIZE, PANEL, Quantized, layout_of


def _on_its_grid(m: int, k: int) -> Operand:
    """Rounding these to 8 bits changes nothing, so `quantize_a` needs no wider tolerance."""

    def fill(rng: np.random.Generator, shape: tuple[int, ...], _: Any) -> np.ndarray:
        values = rng.integers(-127, 127, shape, endpoint=True)
        values[:, ::GROUP_SIZE] = 127
        return values / 64

    return Operand((m, k), fill, "of 8 bits")


class QuantizedSample(Sample):
    """Its operands `values` and `scales` become `b`."""

    def __init__(self, m: int, k: int, n: int, bits: int, **params: Any) -> None:
        self.layout = layout = layout_of(bits, GROUP_SIZE, k, n)
        outer, step = (layout.panels, layout.groups), 2**-bits * k**-0.5
        super().__init__(
            "gemm",
            a=_on_its_grid(m, k) if params.get("quantize_a") else normal(m, k),
            values=normal(*outer, layout.words, PANEL).of("uint32"),
            scales=uniform(*outer, PANEL, low=step, high=4 * step).of("float32"),
            **params,
        )
        self.label = f"{describe((m, k, n), params)} with {bits}-bit b"

    def call(self, function: Callable[..., Any], arrays: Mapping[str, Any], **extra: Any) -> Any:
        def with_b(values: Any, scales: Any, **rest: Any) -> Any:
            # The reference of `check` widens every float.
            scales = scales if scales.dtype == np.float32 else scales.astype(np.float32)
            return function(b=Quantized(values, scales, self.layout), **rest)

        return super().call(with_b, arrays, **extra)


CHECKED = [
    sample.using(dtype=dtype)
    for sample in (
        QuantizedSample(3, 77, 67, 4, activation="silu"),
        QuantizedSample(37, 77, 67, 8),
        QuantizedSample(19, 77, 67, 4, quantize_a=True),
        QuantizedSample(1, 77, 67, 8, quantize_a=True),
    )
    for dtype in ("float16", "bfloat16", "float32")
]
TIMED_ON_CPU = [
    QuantizedSample(1, 4096, 4096, 8),
    QuantizedSample(1, 4096, 4096, 4, quantize_a=True),
    QuantizedSample(128, 768, 3072, 8, quantize_a=True),
]
