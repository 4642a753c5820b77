"""The shape of a convolution, and its meaning in plain JAX."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# By name, since the drop-in may be assigned over it.
from jax.lax import conv_general_dilated

from jax_devops.core.checks import Shape
from jax_devops.core.dtypes import exact_product, widen
from jax_devops.core.signature import Labels
from jax_devops.ops.window import Window, join_image, spans_of, split_image


def split_weights(shape: Shape, rank: int, channels_last: bool) -> tuple[Any, Any, Shape]:
    """The filters, the channels of a group and the kernel, which end `shape`."""
    if channels_last:
        return shape[-1], shape[-2], tuple(shape[-rank - 2 : -2])
    return shape[-rank - 2], shape[-rank - 1], tuple(shape[-rank:])


def join_weights(filters: Any, channels: Any, kernel: Shape, channels_last: bool) -> Shape:
    """The inverse of `split_weights`, for sizes or labels."""
    return (*kernel, channels, filters) if channels_last else (filters, channels, *kernel)


class Geometry(NamedTuple):
    """What the primitives know beside their operands, whose last `core_rank` axes it describes."""

    channels_last: bool
    groups: int
    window: Window
    image: Shape
    kernel: Shape
    highest_precision: bool = False

    @property
    def core_rank(self) -> int:
        return self.window.rank + 2

    @property
    def output(self) -> Shape:
        return self.window.output(self.image, self.kernel)

    def _spatial(self, prefix: str) -> Labels:
        return tuple((prefix + axis).capitalize() for axis in "dhw"[-self.window.rank :])

    @property
    def axes(self) -> tuple[Labels, Labels, Labels]:
        """Of x, w and y."""
        last = self.channels_last
        return (
            ("n", *join_image("C", self._spatial(""), last)),
            join_weights("O", "Cg", self._spatial("K"), last),
            ("n", *join_image("O", self._spatial("O"), last)),
        )

    @property
    def spatial_sizes(self) -> tuple[dict[str, Any], ...]:
        """Of x, w and y, by their labels."""
        sizes = {"": self.image, "K": self.kernel, "O": self.output}
        return tuple(dict(zip(self._spatial(key), sizes[key], strict=True)) for key in sizes)

    @property
    def channel_axis(self) -> int:
        """Of x and y."""
        return -1 if self.channels_last else 1 - self.core_rank

    @property
    def bias_spread(self) -> tuple[int, ...]:
        """The axes of an image that a bias is repeated along."""
        return tuple(axis for axis in range(-self.core_rank, 0) if axis != self.channel_axis)

    @property
    def attributes(self) -> dict[str, Any]:
        optional = {"highest_precision": True} if self.highest_precision else {}
        return {
            "channels_last": self.channels_last,
            "groups": self.groups,
            **self.window._asdict(),
            **optional,
        }

    def mirror(self, w: Array) -> Array:
        """Turns weights into those that convolve y, with gaps for the stride, into x; and back."""
        rank, last, batch = self.window.rank, self.channels_last, w.shape[: -self.core_rank]
        filters, channels, kernel = split_weights(w.shape, rank, last)
        each, spatial = filters // self.groups, -self.core_rank if last else -rank
        w = jnp.flip(w, tuple(range(spatial, spatial + rank)))
        if last:
            w = w.reshape(*w.shape[:-1], self.groups, each).swapaxes(-1, -3)
        else:
            w = w.reshape(*batch, self.groups, each, channels, *kernel).swapaxes(
                -rank - 1, -rank - 2
            )
        return w.reshape(*batch, *join_weights(self.groups * channels, each, kernel, last))

    def convolve(self, x: Array, w: Array) -> Array:
        """One example, in plain JAX."""
        if x.size == 0 or w.size == 0:
            filters, _, _ = split_weights(w.shape, self.window.rank, self.channels_last)
            shape = (x.shape[0], *join_image(filters, self.output, self.channels_last))
            return jnp.broadcast_to(jnp.sum(widen(x)[:0]) + jnp.sum(widen(w)[:0]), shape)
        axes = "DHW"[-self.window.rank :]
        product = functools.partial(
            conv_general_dilated,
            window_strides=self.window.stride,
            padding=self.window.pads,
            rhs_dilation=self.window.dilation,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C")
            if self.channels_last
            else None,
            feature_group_count=self.groups,
        )
        return exact_product(product, x, w)

    def convolve_padded(self, x: Array, w: Array) -> Array:
        """The same, in a form whose transposes have no negative padding.

        With that, XLA's CPU convolution in jaxlib 0.10.2 can return garbage.
        """
        window, spans = self.window, spans_of(self.kernel, self.window.dilation)
        pads = tuple(
            (low, (self.output[i] - 1) * window.stride[i] + spans[i] - low - self.image[i], 0)
            for i, (low, _) in enumerate(window.pads)
        )
        none = (0, 0, 0)
        x = lax.pad(x, np.zeros((), x.dtype), (none, *join_image(none, pads, self.channels_last)))
        _, image = split_image(x.shape, window.rank, self.channels_last)
        unpadded = window._replace(padding=(0,) * len(window.padding))
        return self._replace(window=unpadded, image=image).convolve(x, w)
