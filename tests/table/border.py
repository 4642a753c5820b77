"""border_sample and border_align."""

import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import Operand, given, normal
from jax_devops.core.samples import Sample
from tests.table.records import Bad, OpTests
from tests.table.strategies import pairs, sizes


def bilinear(image, x, y):
    height, width, _ = image.shape
    if not (-1 <= x <= width and -1 <= y <= height):
        return 0
    x, y = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
    left, top = int(x), int(y)
    rows = image[[top, min(top + 1, height - 1)]][:, [left, min(left + 1, width - 1)]]
    row = rows[0] * (top + 1 - y) + rows[1] * (y - top)
    return row[0] * (left + 1 - x) + row[1] * (x - left)


def border_sample(features, boxes, pool_size):
    batch, count, _ = boxes.shape
    channels = features.shape[-1]
    out = np.zeros((batch, count, pool_size + 1, 4, channels // 4))
    for b, r in np.ndindex(batch, count):
        x1, y1, x2, y2 = boxes[b, r]
        sides = (x1, y1, x2, y1), (x1, y1, x1, y2), (x2, y2, x1, y2), (x2, y2, x2, y1)
        for side, image in enumerate(np.split(features[b], 4, -1)):
            points = np.linspace(sides[side][:2], sides[side][2:], pool_size + 1)
            for index, (x, y) in enumerate(points):
                out[b, r, index, side] = bilinear(image, x, y)
    return out.reshape(batch, count, pool_size + 1, channels)


def border_align(features, boxes, pool_size):
    best = border_sample(np.moveaxis(features, 1, -1), boxes, pool_size).max(2)
    return best.reshape(*best.shape[:2], 4, features.shape[1] // 4).transpose(0, 3, 1, 2)


def slack(features, boxes, pool_size):
    # A point is off by a few epsilons of its coordinates, on a slope of up to twice the top value.
    reach = np.abs(boxes[np.isfinite(boxes)]).max(initial=0)
    return (4 + 4 * reach) * np.abs(features[np.isfinite(features)]).max(initial=0)


def boxes_within(batch, count, height, width):
    """Keeps clear of the lines where a sample jumps to 0, on which rounding would decide."""

    def fill(rng, shape, _):
        return rng.uniform(-0.9, np.array([width, height] * 2) - 0.2, shape)

    return Operand((batch, count, 4), fill)


# For an image 5 high and 6 wide, with 7 steps: no inner point falls on a line where samples jump.
SPECIAL_BOXES = [
    [-1, -1, 6, 5],
    [0.3, 0.1, 6, 5],
    [6, 5, 0.7, 0.9],
    [2, 3, 2, 3],
    [-3.25, -2.5, 8.5, 7.25],
    [7, 6, 9, 9],
    [-1.5, 1, 6.5, 2],
]
NAN_BOXES = [[np.nan] * 4, [np.nan, 1, np.nan, 2], [9, 9, 12, 12], [0.5, 0.5, 3.25, 2.5]]


def record(name, reference, order):
    def image(batch, channels, height, width):
        return normal(*({"B": batch, "C": channels, "H": height, "W": width}[a] for a in order))

    def pooled(batch, channels, height, width, count, pool_size, wide=False):
        boxes = boxes_within(batch, count, height, width)
        features = image(batch, channels, height, width)
        return Sample(features=features, boxes=boxes.wide() if wide else boxes, pool_size=pool_size)

    small = {"features": image(1, 8, 5, 6), "boxes": normal(1, 3, 4), "pool_size": 2}
    corner = tuple(slice(None) if axis in "BC" else 0 for axis in order)
    return OpTests(
        name,
        reference=reference,
        slack=slack,
        typical=[pooled(1, 4, 2, 3, 2, 2)],
        core=[
            pooled(2, 12, 5, 6, 7, 3, wide=True),
            pooled(2, 8, 3, 4, 12, 4),
            pooled(1, 4, 1, 1, 2, 1),
            pooled(2, 8, 3, 4, 0, 2),
            pooled(0, 8, 3, 4, 2, 2),
            Sample(**small | {"boxes": given([SPECIAL_BOXES], "special").wide(), "pool_size": 7}),
            Sample(
                features=small["features"].put([corner, np.nan]),
                boxes=given([NAN_BOXES], "NaN and outside"),
                pool_size=2,
            ),
        ],
        edges=[
            *(pooled(1, 4 * block, 4, 5, 3, 2) for block in (7, 8, 17, 65)),
            pooled(1, 4, 9, 7, 67, 1, wide=True),
            pooled(1, 8, 6, 40, 2, 33, wide=True),
        ],
        large=[pooled(2, 132, 20, 23, 60, 10, wide=True)],
        bad=[
            Bad(ValueError, "features", "6", **small | {"features": image(1, 6, 5, 5)}),
            Bad(ValueError, "features", "8", **small | {"features": normal(8, 8, 8)}),
            Bad(ValueError, "boxes", "5", **small | {"boxes": normal(1, 3, 5)}),
            Bad(ValueError, "boxes", "2", **small | {"boxes": normal(2, 3, 4)}),
            Bad(ValueError, "pool_size", "0", **small | {"pool_size": 0}),
            Bad(TypeError, "pool_size", "2.5", **small | {"pool_size": 2.5}),
            Bad(TypeError, "boxes", "int32", **small | {"boxes": normal(1, 3, 4).of("int32")}),
        ],
        strategy=st.builds(
            lambda batch, block, size, count, steps: pooled(batch, 4 * block, *size, count, steps),
            *(sizes(2), sizes(20), pairs(9), sizes(9), sizes(6)),
        ),
    )


BORDER_SAMPLE = record("border_sample", border_sample, "BHWC")
BORDER_ALIGN = record("border_align", border_align, "BCHW")
