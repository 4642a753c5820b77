"""max_pool and avg_pool."""

import math

import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import Operand, normal
from jax_devops.core.samples import Sample
from tests.table.dtypes import widen
from tests.table.edges import extremes
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import sizes

LAYOUTS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def each(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def windows(x, fill, window, stride=None, padding=0, layout="NCHW"):
    """The result's shape and then one axis of taps, in row-major order. Padding holds `fill`."""
    rank = len(layout) - 2
    axes = range(x.ndim - rank - layout.endswith("C"), x.ndim - layout.endswith("C"))
    window, stride = each(window, rank), each(window if stride is None else stride, rank)
    pads, steps = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, taps, step, sides in zip(axes, window, stride, each(padding, rank), strict=True):
        if sides == "SAME":
            total = max((-(-x.shape[axis] // step) - 1) * step + taps - x.shape[axis], 0)
            sides = (total // 2, total - total // 2)
        pads[axis], steps[axis] = each(0 if sides == "VALID" else sides, 2), slice(0, None, step)
    padded = np.pad(x, pads, constant_values=fill)
    found = np.lib.stride_tricks.sliding_window_view(padded, window, tuple(axes))[tuple(steps)]
    return found.reshape(*found.shape[: x.ndim], math.prod(window))


def max_pool(x, **window):
    return windows(widen(x), -np.inf, **window).max(-1).astype(x.dtype)


def avg_pool(x, count_padding=True, **window):
    counts = windows(np.ones(x.shape), count_padding, **window).sum(-1)
    return windows(x, 0, **window).sum(-1) / counts


def avg_pool_slack(x, window, layout="NCHW", **rest):
    taps = math.prod(each(window, len(layout) - 2))
    return avg_pool(np.abs(x), window=window, layout=layout, **rest) * sum_slack(taps)


def pool(shape, window, last=False, fill=normal, **params):
    """Of images `[N, C, ...]`, which are laid out with channels last if `last`."""
    batch, channels, *image = shape
    x = fill(batch, *image, channels) if last else fill(*shape)
    return Sample(x=x, window=window, **params, layout=LAYOUTS[len(image)][last])


def both(*args, **kwargs):
    return [pool(*args, last=last, **kwargs) for last in (False, True)]


def ties(*shape):
    return Operand(shape, lambda rng, shape, _: rng.integers(-2, 1, shape), "ties")


def holes(*shape):
    first, last = (0,) * len(shape), (-1,) * len(shape)
    return normal(*shape).put([(0, 1), -np.inf], [first, np.nan], [last, np.inf])


@st.composite
def samples(draw, **options):
    rank = draw(sizes(3))
    window, stride = (tuple(draw(sizes(5)) for _ in range(rank)) for _ in range(2))
    padding = tuple((draw(sizes(taps - 1, 0)), draw(sizes(taps - 1, 0))) for taps in window)
    image = [taps + draw(sizes(36 // rank**2, 0)) for taps in window]
    chosen = {name: draw(strategy) for name, strategy in options.items()}
    shape = (draw(sizes(3)), draw(sizes(20)), *image)
    return pool(shape, window, draw(st.booleans()), stride=stride, padding=padding, **chosen)


def tiers(**option):
    """`option` goes to half of the samples with padding."""
    return {
        "typical": [
            pool((1, 2, 3, 4), (2, 3), stride=(1, 2), padding=(0, 1), **option),
            pool((2, 3, 5), 3, True, stride=2, padding=1),
        ],
        "core": [
            *both((2, 3, 6, 7), 2),
            *both((1, 17, 4, 5, 6), [2, 3, 3], stride=[2, 1, 2], padding="SAME", **option),
            *both((2, 5, 7, 7), 7),
            pool((1, 2, 9, 20), 3, fill=ties, stride=1, padding=((0, 2), (1, 0))),
            pool((1, 2, 2, 2), 2, padding=3),  # Some windows have no pixel.
            pool((1, 2, 3), 2, True, fill=extremes if not option else holes, padding=3, **option),
            pool((1, 3, 6, 9), 3, fill=holes, stride=2, padding=1),
            Sample(x=normal(3, 11), window=2, stride=3, padding="VALID", layout="NCW"),
            pool((0, 2, 4, 4), 3),
            pool((1, 2, 0, 4), 2, padding=1),
        ],
        "edges": [
            *(pool((1, 2, 3, width), 3, stride=1, padding=1, **option) for width in (1, 16, 33)),
            pool((9, 5, 1, 2), 3, fill=holes, stride=1, padding=1),
            *(pool((1, 2, 4, 67), 4, stride=step, padding=1) for step in (2, 3, 4, 5)),
            *(pool((1, channels, 5, 6), 3, True, stride=2, padding=1) for channels in (3, 16, 65)),
            *(pool((19, 1, length), length, fill=ties) for length in (3, 49, 257)),
            *both((37, 3, 4, 4), 3, stride=2, padding=1, **option),
            *both((1, 64, 11, 13), 11, fill=ties, stride=1, padding=5),
            pool((1, 2, 300), 70, stride=9, padding=30, **option),
            pool((2, 260, 3, 7), (3, 7), True),
            pool((1, 3, 20, 30), (20, 30), True),
        ],
        "large": [
            *both((2, 40, 57, 56), 3, stride=2, padding=1, **option),
            pool((3, 21, 35, 37), 3, stride=1, padding=1, **option),
            *both((1, 3, 40_001), 5, stride=1, padding=2),
            *both((1, 6, 9, 30, 31), 2),
            *both((3, 300, 14, 14), 14),
            pool((1, 40, 64, 66), (64, 66), True),
        ],
    }


IMAGE = normal(1, 2, 4, 4)
BAD = [
    Bad(TypeError, "x", "int32", x=IMAGE.of("int32"), window=2),
    Bad(ValueError, "x", "4, 4", x=normal(4, 4), window=2),
    Bad(ValueError, "x", "NWC", x=IMAGE, window=2, layout="NWC"),
    Bad(ValueError, "layout", "HWCN", x=IMAGE, window=2, layout="HWCN"),
    Bad(ValueError, "window", "0", x=IMAGE, window=0),
    Bad(ValueError, "window", "5", x=IMAGE, window=5),
    Bad(ValueError, "window", "2, 2, 2", x=IMAGE, window=(2, 2, 2)),
    Bad(ValueError, "window", "65536", x=IMAGE, window=2**16, padding=2**15),
    Bad(TypeError, "window", "2.0", x=IMAGE, window=2.0),
    Bad(ValueError, "stride", "0", x=IMAGE, window=2, stride=(1, 0)),
    Bad(ValueError, "padding", "-1", x=IMAGE, window=2, padding=-1),
    Bad(ValueError, "padding", "FULL", x=IMAGE, window=2, padding="FULL"),
]

MAX_POOL = OpTests("max_pool", reference=max_pool, **tiers(), bad=BAD, strategy=samples())

AVG_POOL = OpTests(
    "avg_pool",
    reference=avg_pool,
    slack=avg_pool_slack,
    **tiers(count_padding=False),
    bad=[*BAD, Bad(TypeError, "count_padding", "1", x=IMAGE, window=2, count_padding=1)],
    strategy=samples(count_padding=st.booleans()),
)
