"""im2col and col2im, and the sliding window that conv shares with them."""

import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.edges import extremes
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import pairs, sizes


def pair(value):
    return tuple(value) if np.ndim(value) else (value, value)


def window_sources(size, kernel_size, stride=1, padding=0, dilation=1):
    """[kh * kw, oh, ow]: the flat pixel that each tap reads, or H * W in the padding."""
    positions = []
    for length, taps, step, sides, gap in zip(
        size, pair(kernel_size), pair(stride), pair(padding), pair(dilation), strict=True
    ):
        reach = gap * (taps - 1) + 1
        if sides == "SAME":
            total = max((-(-length // step) - 1) * step + reach - length, 0)
            sides = (total // 2, total - total // 2)
        before, after = pair(0 if sides == "VALID" else sides)
        count = (length + before + after - reach) // step + 1
        positions.append(np.arange(taps)[:, None] * gap + np.arange(count) * step - before)
    y, x = positions[0][:, None, :, None], positions[1][None, :, None, :]
    inside = (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])
    sources = np.where(inside, y * size[1] + x, size[0] * size[1])
    return sources.reshape(-1, *sources.shape[2:])


def windows(x, kernel_size, **window):
    """[..., C, H, W] to [..., C, kh * kw, oh, ow]."""
    *leading, height, width = x.shape
    pixels = np.zeros((*leading, height * width + 1), x.dtype)
    pixels[..., :-1] = x.reshape(*leading, height * width)
    return pixels[..., window_sources((height, width), kernel_size, **window)]


def im2col(x, kernel_size, **window):
    taps = windows(x, kernel_size, **window)
    *batch, channels, count, height, width = taps.shape
    return taps.reshape(*batch, channels * count, height * width)


def col2im(columns, output_size, kernel_size, **window):
    height, width = pair(output_size)
    sources = window_sources((height, width), kernel_size, **window)
    leading = (*columns.shape[:-2], columns.shape[-2] // len(sources))
    pixels = np.zeros((*leading, height * width + 1))
    np.add.at(pixels, (..., sources), columns.reshape(*leading, *sources.shape))
    return pixels[..., :-1].reshape(*leading, height, width)


def col2im_slack(columns, output_size, kernel_size, **window):
    size = col2im(np.abs(columns), output_size, kernel_size, **window)
    return size * sum_slack(np.prod(pair(kernel_size)))


def unfold(shape, kernel_size, **window):
    return Sample(x=normal(*shape), kernel_size=kernel_size, **window)


def fold(shape, kernel_size, **window):
    taps, height, width = window_sources(shape[-2:], kernel_size, **window).shape
    columns = normal(*shape[:-3], shape[-3] * taps, height * width)
    return Sample(columns=columns, output_size=shape[-2:], kernel_size=kernel_size, **window)


@st.composite
def samples(draw, make):
    kernel, dilation = draw(pairs(3)), draw(pairs(2))
    size = [gap * (taps - 1) + draw(sizes(18)) for taps, gap in zip(kernel, dilation, strict=True)]
    window = {"stride": draw(pairs(3)), "padding": draw(pairs(2, 0)), "dilation": dilation}
    return make((*draw(pairs(3)), *size), kernel, **window)


def tiers(make, non_finite):
    return {
        "typical": [make((1, 2, 3, 3), 2, stride=(1, 2), padding=(0, 1))],
        "core": [
            make((2, 3, 6, 7), 3, padding=1),
            make((3, 9, 8), [2, 3], stride=[2, 1], padding=[2, 0], dilation=[3, 2]),
            make((1, 2, 7, 7), 1, stride=3),
            make((1, 1, 70, 31), 3, padding=(1, 2), dilation=2),  # As wide as its result.
            make((1, 1, 2, 2), 2, padding=3),
            make((0, 2, 4, 4), 3),
            non_finite,
        ],
        "edges": [
            *(make((1, 2, 3, width), 3, padding=1) for width in (1, 8, 15, 16, 17, 65, 257)),
            make((2, 2, 9, 35), 3, stride=2, padding=1),
            make((1, 3, 16, 16), 4, stride=4),
            make((1, 2, 5, 4), (5, 4)),
        ],
        "large": [make((2, 17, 28, 28), 3, padding=1), make((1, 3, 61, 67), 7, stride=2)],
        "strategy": samples(make),
    }


IMAGE = normal(1, 2, 4, 4)
COLUMNS = {"columns": normal(1, 8, 9), "output_size": (4, 4), "kernel_size": 2}

IM2COL = OpTests(
    "im2col",
    reference=im2col,
    **tiers(unfold, Sample(x=extremes(1, 2, 8, 9), kernel_size=2, padding=1)),
    bad=[
        Bad(ValueError, "x", "4, 4", x=normal(4, 4), kernel_size=2),
        Bad(ValueError, "x", "0", x=normal(1, 0, 4, 4), kernel_size=2),
        Bad(ValueError, "kernel_size", "0", x=IMAGE, kernel_size=0),
        Bad(ValueError, "kernel_size|kernel|x", "5", x=IMAGE, kernel_size=5),
        Bad(ValueError, "kernel_size", "2, 2, 2", x=IMAGE, kernel_size=(2, 2, 2)),
        Bad(TypeError, "kernel_size", "2.0", x=IMAGE, kernel_size=2.0),
        Bad(ValueError, "stride", "0", x=IMAGE, kernel_size=2, stride=(1, 0)),
        Bad(ValueError, "dilation", "-1", x=IMAGE, kernel_size=2, dilation=-1),
        Bad(ValueError, "padding", "-1", x=IMAGE, kernel_size=2, padding=-1),
        Bad(ValueError, "padding|result", "", x=IMAGE, kernel_size=2, padding=2**62),
    ],
    keeps_sign_of_zero=True,
)

COL2IM = OpTests(
    "col2im",
    reference=col2im,
    slack=col2im_slack,
    **tiers(
        fold,
        Sample(**COLUMNS | {"columns": normal(8, 9).put([(0, 0), np.nan], [(7, 4), np.inf])}),
    ),
    bad=[
        Bad(ValueError, "columns", "7", **COLUMNS | {"columns": normal(1, 7, 9)}),
        Bad(ValueError, "columns", "10", **COLUMNS | {"columns": normal(1, 8, 10)}),
        Bad(ValueError, "columns", "9", **COLUMNS | {"columns": normal(9)}),
        Bad(ValueError, "output_size", "-4", **COLUMNS | {"output_size": (-4, 4)}),
        Bad(ValueError, "stride", "0", **COLUMNS, stride=0),
        Bad(TypeError, "columns", "int32", **COLUMNS | {"columns": normal(1, 8, 9).of("int32")}),
    ],
)
