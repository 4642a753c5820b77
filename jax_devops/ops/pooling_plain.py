"""The windows of the pools, and what the pools mean in plain JAX."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_devops.core.arrays import apply_transposed, per_example
from jax_devops.core.checks import Shape
from jax_devops.core.dtypes import widen
from jax_devops.ops.window import Window


class Pooling(NamedTuple):
    """What every pooling primitive knows beside its operands, whose last axes it describes."""

    channels_last: bool
    image: Shape
    kernel: tuple[int, ...]
    window: Window

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def output(self) -> Shape:
        return self.window.output(self.image, self.kernel)

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            "channels_last": self.channels_last,
            "kernel_size": self.kernel,
            **self.window._asdict(),
        }

    def starts(self, axis: int) -> Array:
        """Where each window starts along a spatial axis, shaped to broadcast to a plane of y."""
        shape = [self.output[i] if i == axis else 1 for i in range(self.rank)]
        index = lax.broadcasted_iota(np.int32, shape, axis)
        return index * self.window.stride[axis] - self.window.pads[axis][0]

    def spans(self, axis: int) -> tuple[Array, Array]:
        """The first pixel of each window along a spatial axis, and one past its last."""
        starts, size = self.starts(axis), self.image[axis]
        return jnp.clip(starts, 0, size), jnp.clip(starts + self.kernel[axis], 0, size)

    def reduce(self, x: Array, identity: float, combine: Callable[..., Array]) -> Array:
        def on_every_axis(spatial: Any, other: Any) -> list[Any]:
            last = [other] * self.channels_last
            return [*[other] * (x.ndim - self.rank - len(last)), *spatial, *last]

        return lax.reduce_window(
            x,
            np.array(identity, x.dtype),
            combine,
            on_every_axis(self.kernel, 1),
            on_every_axis(self.window.stride, 1),
            on_every_axis(self.window.pads, (0, 0)),
        )

    def per_plane(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Maps `function` over all but the spatial axes."""
        first = -self.rank - 1
        channels = -1 if self.channels_last else first
        planes = [jnp.moveaxis(x, channels, first) for x in arrays]
        result = per_example(function, arrays[0].ndim - self.rank, *planes)
        return jnp.moveaxis(result, first, channels)


def maximum(x: Array, *, pooling: Pooling) -> Array:
    # On the CPU, XLA hands some windows to a library whose maximum drops NaN.
    x = widen(x)
    has_nan = pooling.reduce(jnp.isnan(x).astype(x.dtype), -np.inf, lax.max) > 0
    return jnp.where(has_nan, np.nan, pooling.reduce(x, -np.inf, lax.max))


def _plane_argmax(pooling: Pooling, x: Array) -> Array:
    """Axis by axis from the last, since the first maximum lies in the first row that has one."""
    if 0 in pooling.image:
        return jnp.full(pooling.output, -1, np.int32)
    taps, inner_taps, has_pixel = jnp.zeros(x.shape, np.int32), 1, jnp.array(True)
    for axis in reversed(range(pooling.rank)):
        begin, end = pooling.spans(axis)
        # A window that the image cuts short repeats its last pixel, which then never comes first.
        steps = np.arange(pooling.kernel[axis], dtype=np.int32)
        pixels = jnp.minimum(begin.reshape(-1, 1) + steps, end.reshape(-1, 1) - 1)
        x, taps = (jnp.take(a, pixels, axis, mode="clip") for a in (x, taps))
        first = lax.argmax(x, axis + 1, np.int32)
        x, taps = (
            jnp.take_along_axis(a, jnp.expand_dims(first, axis + 1), axis + 1, mode="clip")
            for a in (x, taps)
        )
        taps = taps.squeeze(axis + 1) + (first + begin - pooling.starts(axis)) * inner_taps
        x, has_pixel = x.squeeze(axis + 1), has_pixel & (begin < end)
        inner_taps *= pooling.kernel[axis]
    return jnp.where(has_pixel, taps, -1)


def argmax(x: Array, *, pooling: Pooling) -> Array:
    """The tap of each window's first maximum, in row-major order, or -1 if it has no pixel."""
    return pooling.per_plane(functools.partial(_plane_argmax, pooling), widen(x))


def _plane_pick(pooling: Pooling, x: Array, taps: Array) -> Array:
    if 0 in pooling.image:
        return jnp.broadcast_to(x.sum(), taps.shape)
    is_tap = (taps >= 0) & (taps < math.prod(pooling.kernel))
    pixels = tuple(
        jnp.where(is_tap, pooling.starts(axis) + step, -1)
        for axis, step in enumerate(jnp.unravel_index(taps, pooling.kernel))
    )
    return x.at[pixels].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def pick(x: Array, taps: Array, *, pooling: Pooling) -> Array:
    """The pixel at that tap of each window, or 0 if there is none."""
    return pooling.per_plane(functools.partial(_plane_pick, pooling), x, taps)


def maximum_grad(dy: Array, taps: Array, *, pooling: Pooling) -> Array:
    def plane(dy: Array, taps: Array) -> Array:
        return apply_transposed(lambda x: _plane_pick(pooling, x, taps), pooling.image, dy)

    return pooling.per_plane(plane, widen(dy), taps)


def average(x: Array, *, pooling: Pooling, count_padding: bool) -> Array:
    sums = pooling.reduce(widen(x), 0, lax.add)
    if count_padding:
        return sums / math.prod(pooling.kernel)
    counts = math.prod(end - begin for begin, end in map(pooling.spans, range(pooling.rank)))
    return sums / (jnp.expand_dims(counts, -1) if pooling.channels_last else counts)


def average_grad(dy: Array, *, pooling: Pooling, count_padding: bool) -> Array:
    end = dy.ndim - pooling.channels_last
    shape = (*dy.shape[: end - pooling.rank], *pooling.image, *dy.shape[end:])
    forward = functools.partial(average, pooling=pooling, count_padding=count_padding)
    return apply_transposed(forward, shape, widen(dy))
