"""Where border_sample and border_align read the image, in plain JAX and for one example."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_devops.core.arrays import with_rank
from jax_devops.core.dtypes import widen


def _positions(boxes: Array, steps: Array, pool_size: int) -> tuple[Array, Array]:
    """The x and y of point `steps[..., R, 4]` along the top, left, bottom and right of each box."""
    boxes = with_rank(boxes, steps.ndim)
    start, end, fixed = boxes, jnp.roll(boxes, 2, -1), boxes[..., np.array([1, 0, 3, 2])]
    scaled = (end - start) * steps.astype(boxes.dtype)
    # One rounding decides whether a point on the image's edge counts, so XLA must not turn this
    # division into a product with a reciprocal. The choice only matters where the result is NaN.
    along = start + scaled / jnp.where(jnp.isnan(scaled), scaled, float(pool_size))
    along = jnp.where(steps == 0, start, jnp.where(steps == pool_size, end, along))
    vertical = np.array([False, True, False, True])
    return jnp.where(vertical, fixed, along), jnp.where(vertical, along, fixed)


def _taps(position: Array, size: int) -> tuple[Array, list[tuple[Array, Array]]]:
    """Whether each position counts, and its two neighbours with their weights."""
    inside = (position >= -1) & (position <= size)
    position = jnp.clip(jnp.where(inside, position, 0), 0, size - 1)
    low = jnp.floor(position)
    index = low.astype(jnp.int32)
    return inside, [
        (index, 1 - (position - low)),
        (jnp.minimum(index + 1, size - 1), position - low),
    ]


def sample(image: Array, boxes: Array, steps: Array, pool_size: int) -> Array:
    """Samples `image [C, H, W]` at `steps [..., C / 4 or 1, R, 4]`, to `[..., C / 4, R, 4]`."""
    channels, height, width = image.shape
    x, y = _positions(boxes, steps, pool_size)
    (x_inside, columns), (y_inside, rows) = _taps(x, width), _taps(y, height)
    channel = np.arange(channels, dtype=np.int32).reshape(4, channels // 4).T[:, None, :]
    value = sum(
        wy * wx * widen(image)[channel, row, column] for row, wy in rows for column, wx in columns
    )
    return jnp.where(x_inside & y_inside, value, 0)


def sample_all(image: Array, boxes: Array, pool_size: int) -> Array:
    """Every point: `[pool_size + 1, C / 4, R, 4]`."""
    return sample(image, boxes, jnp.arange(pool_size + 1).reshape(-1, 1, 1, 1), pool_size)
