"""conv and conv_transpose."""

import math

import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.elementwise import ACTIVATIONS
from tests.table.im2col import pair
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import activations, broadcastable, sizes

# By the number of spatial axes.
LAYOUTS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def each(value, rank):
    return tuple(value) if isinstance(value, (tuple, list)) else (value,) * rank


def reaches(kernel, dilation):
    return [
        gap * (taps - 1) + 1 for taps, gap in zip(kernel, each(dilation, len(kernel)), strict=True)
    ]


def taps_of(kernel, output, stride, dilation):
    """Yields the index of each tap in the weights, and of what it reads in a padded image."""
    steps, gaps = each(stride, len(kernel)), each(dilation, len(kernel))
    for tap in np.ndindex(*kernel):
        axes = zip(tap, gaps, output, steps, strict=True)
        yield (..., *tap), (..., *(slice(t * g, t * g + (n - 1) * s + 1, s) for t, g, n, s in axes))


def by_group(x, groups, rank):
    """[..., C, *image] as [..., groups, C / groups, pixels]."""
    *batch, channels = x.shape[:-rank]
    return x.reshape(*batch, groups, channels // groups, np.prod(x.shape[-rank:]))


def correlate(x, w, groups=1, stride=1, padding=0, dilation=1):
    """With channels first."""
    rank, pads, output = w.ndim - 2, [], []
    for size, reach, step, sides in zip(
        x.shape[-rank:],
        reaches(w.shape[2:], dilation),
        each(stride, rank),
        each(padding, rank),
        strict=True,
    ):
        if sides == "SAME":
            total = max((-(-size // step) - 1) * step + reach - size, 0)
            sides = (total // 2, total - total // 2)
        pads.append(pair(0 if sides == "VALID" else sides))
        output.append((size + sum(pads[-1]) - reach) // step + 1)
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + pads)
    filters = w.reshape(groups, len(w) // groups, *w.shape[1:])
    y = sum(
        filters[tap] @ by_group(padded[seen], groups, rank)
        for tap, seen in taps_of(w.shape[2:], output, stride, dilation)
    )
    return y.reshape(*x.shape[: -rank - 1], len(w), *output)


def spread(x, w, groups=1, stride=1, padding=0, dilation=1, output_padding=0):
    """With channels first: each pixel adds its share to a window of the result."""
    rank, full, kept = w.ndim - 2, [], []
    batch, given = x.shape[: -rank - 1], x.shape[-rank:]
    arguments = (each(value, rank) for value in (stride, padding, output_padding))
    for size, reach, step, sides, extra in zip(
        given, reaches(w.shape[2:], dilation), *arguments, strict=True
    ):
        length = (size - 1) * step + reach + extra
        if isinstance(sides, str):
            length = max(length, size * step)
            total = length - size * step if sides == "SAME" else 0
            sides = (total // 2, total - total // 2)
        before, after = pair(sides)
        full.append(length)
        kept.append(slice(before, length - after))
    y = np.zeros((*batch, groups * w.shape[1], *full))
    filters = w.reshape(groups, len(w) // groups, *w.shape[1:])
    for tap, seen in taps_of(w.shape[2:], given, stride, dilation):
        y[seen] += (filters[tap].mT @ by_group(x, groups, rank)).reshape(y[seen].shape)
    return y[(..., *kept)]


def with_layout_and_epilogue(product):
    def reference(x, w, bias=None, layout="NCHW", residual=None, activation=None, **window):
        rank, last = len(layout) - 2, layout.endswith("C")
        if last:
            x, w = np.moveaxis(x, -1, -rank - 1), np.moveaxis(w, (-1, -2), (0, 1))
        y = product(x, w, **window) + (0 if bias is None else bias[(..., *[None] * rank)])
        y = np.moveaxis(y, -rank - 1, -1) if last else y
        return ACTIVATIONS[activation](y if residual is None else y + residual)

    return reference


conv, conv_transpose = map(with_layout_and_epilogue, (correlate, spread))


def slack_of(reference):
    def slack(x, w, bias=None, residual=None, activation=None, layout="NCHW", **params):
        x, w, bias, residual = (
            None if v is None else np.abs(np.nan_to_num(v, posinf=0, neginf=0))
            for v in (x, w, bias, residual)
        )
        size = reference(x, w, bias, residual=residual, layout=layout, **params)
        rank, last = len(layout) - 2, layout.endswith("C")
        # Winograd's transforms spread the error of one pixel over its neighbours in a frame.
        size = size.max(tuple(range(-min(rank, 2) - last, -last)), keepdims=True)
        return size * sum_slack(w.size / max(size.shape[-1 if last else -rank - 1], 1))

    return slack


def layer(
    shape,
    filters,
    kernel,
    layout="NCHW",
    bias=False,
    residual=False,
    put=(),
    transposed=False,
    **params,
):
    """From the image `shape`, given as [N,] C, ... whatever the layout, to `filters` channels.

    `residual` is a shape, or True for that of the result.
    """
    rank, groups = len(layout) - 2, params.get("groups", 1)
    (*batch, channels), image, kernel = shape[:-rank], shape[-rank:], each(kernel, rank)
    outer, inner = (channels, filters // groups) if transposed else (filters, channels // groups)
    if layout.endswith("C"):
        x, w = normal(*batch, *image, channels), normal(*kernel, inner, outer)
    else:
        x, w = normal(*shape), normal(outer, inner, *kernel)
    operands = {"x": x.put(*put) if put else x, "w": w}
    if bias:
        operands["bias"] = normal(filters)
    if residual is True:
        residual = conv(np.zeros(x.shape), np.zeros(w.shape), layout=layout, **params).shape
    if residual is not False:
        operands["residual"] = normal(*residual)
    return Sample(**operands, layout=layout, **params)


def both(*args, rank=2, **kwargs):
    return [layer(*args, layout=layout, **kwargs) for layout in LAYOUTS[rank]]


def both_transposed(*args, **kwargs):
    return both(*args, transposed=True, **kwargs)


@st.composite
def samples(draw, transposed):
    rank, groups = draw(st.sampled_from([1, 2, 2, 3])), draw(sizes(3))

    def per_axis(strategy):
        return st.tuples(*[strategy] * rank)

    kernel, stride, dilation = (draw(per_axis(sizes(most))) for most in (3, 3, 2))
    size = draw(per_axis(sizes({1: 40, 2: 12, 3: 5}[rank])))
    padding = draw(per_axis(st.tuples(sizes(2, 0), sizes(2, 0))) | st.just("SAME"))
    layout, filters = draw(st.sampled_from(LAYOUTS[rank])), groups * draw(sizes(18))
    params = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if not transposed:
        size = [reach - 1 + n for reach, n in zip(reaches(kernel, dilation), size, strict=True)]
    elif padding != "SAME":
        # Enough to outlast the padding.
        size = [
            n + math.ceil(sum(sides) / step)
            for n, sides, step in zip(size, padding, stride, strict=True)
        ]
        params["output_padding"] = tuple(draw(sizes(n - 1, 0)) for n in map(max, stride, dilation))
    shape = (draw(sizes(2)), groups * draw(sizes(10)), *size)
    params |= {"bias": draw(st.booleans()), "activation": draw(activations)}
    if not transposed and draw(st.booleans()):
        full = layer(shape, filters, kernel, layout, residual=True, **params).operands["residual"]
        params["residual"] = draw(st.just(True) | broadcastable(full.shape))
    return layer(shape, filters, kernel, layout, transposed=transposed, **params)


FUSED = {"bias": True, "residual": True}
NON_FINITE = [[(0, 0, 0, 0), np.nan], [(0, -1, -1, -1), np.inf]]
SMALL = {"x": normal(1, 4, 5, 5), "w": normal(6, 4, 3, 3)}

CONV = OpTests(
    "conv",
    reference=conv,
    slack=slack_of(conv),
    typical=[
        layer((1, 2, 3, 3), 2, 2, **FUSED, padding=((1, 0), (0, 0)), activation="gelu"),
        layer((2, 4, 3, 2), 2, (2, 1), "NHWC", **FUSED, stride=2, groups=2, activation="relu"),
        layer((2, 1, 2, 2, 3), 2, (2, 1, 2), "NCDHW", bias=True, residual=(2, 1, 2, 1)),
    ],
    core=[
        Sample(**SMALL),
        *both((2, 5, 7, 9), 7, 3, **FUSED, padding=1, activation="relu"),
        *both((6, 9, 8), 9, (2, 3), stride=(2, 1), padding=[2, 1], dilation=(3, 2), groups=3),
        *both((2, 9, 6, 7), 9, 3, bias=True, padding="SAME", stride=2, groups=9),
        *both((2, 10, 4, 5), 6, 1, bias=True, padding="VALID"),
        layer((1, 2, 2, 2), 3, 2, bias=True, padding=((3, 0), (1, 4))),
        layer((0, 2, 4, 4), 3, 3),
        layer((1, 2, 4, 4), 0, 3),
        layer((1, 0, 4, 4), 3, 3, "NHWC", bias=True),
        *both((1, 3, 8, 8), 4, 3, put=NON_FINITE, padding=1, activation="relu"),
        *both((2, 6, 19), 8, 4, rank=1, **FUSED, stride=2, padding=[(2, 1)], activation="silu"),
        *both(
            (4, 5, 4, 6),
            6,
            (2, 3, 2),
            rank=3,
            **FUSED,
            stride=(2, 1, 2),
            padding=(1, 1, 0),
            dilation=(2, 1, 1),
            groups=2,
        ),
        layer((2, 3, 4, 5), 6, 3, residual=(2, 6, 1, 1), padding=1, activation="gelu_exact"),
        layer((2, 3, 4, 5), 6, 1, "NHWC", residual=(4, 1, 6)),
        layer((2, 3, 7), 6, 1, "NCW", residual=()),
        layer((2, 0, 2, 3, 4), 3, 1, "NDHWC", bias=True, residual=(2, 1, 4, 1)),
    ],
    edges=[
        *both((1, 17, 70), 33, 3, rank=1, padding="SAME", dilation=2),
        *both((2, 32, 45), 32, 7, rank=1, padding=3, groups=32),
        *both((1, 17, 3, 5, 9), 33, 3, rank=3, **FUSED, padding=1),
        *both((2, 17, 4, 3, 9), 17, 3, rank=3, padding="SAME", stride=(2, 1, 1), groups=17),
        *both((2, 9, 2, 3, 4), 17, 1, rank=3, bias=True),
        *both((1, 16, 8, 8), 16, 3, padding=1),
        *both((1, 17, 5, 17), 33, 3, **FUSED, padding=1, activation="gelu"),
        *both((1, 7, 3, 33), 65, (1, 3)),
        *both((3, 33, 7, 7), 15, 1, residual=True),
        *both((1, 32, 9, 9), 64, 1, stride=2),
        *both((1, 3, 19, 21), 17, 7, stride=2, padding=3),
        *both((1, 3, 8, 12), 8, 4, stride=4),
        *both((2, 17, 9, 18), 17, 3, **FUSED, padding=1, groups=17, activation="relu"),
        *both((1, 32, 7, 35), 32, 5, padding=4, dilation=2, groups=32),
        *both((1, 5, 6, 6), 15, 3, padding="SAME", groups=5),
        *both((1, 32, 6, 7), 32, 3, padding=1, groups=8),
        *both((2, 40, 3, 3), 1, 3),
    ],
    large=[
        *both((2, 64, 29, 30), 72, 3, **FUSED, padding=1, activation="relu"),
        *both((1, 260, 7, 7), 130, 3, padding=1),
        *both((2, 300, 14, 15), 70, 1, bias=True),
        *both((1, 3, 97, 101), 64, 7, stride=2, padding=3),
        *both((2, 67, 40, 41), 67, 3, padding=1, groups=67),
        *both((2, 48, 23, 23), 96, 3, stride=2, padding=1, groups=2),
        *both((1, 32, 6, 17, 18), 40, 3, rank=3, **FUSED, padding=1),
        *both((2, 40, 1300), 70, 3, rank=1, stride=2, bias=True),
    ],
    bad=[
        Bad(ValueError, "x", "5, 5", **SMALL | {"x": normal(5, 5)}),
        Bad(ValueError, "w", "4, 3, 3", **SMALL | {"w": normal(4, 3, 3)}),
        Bad(ValueError, "w|x", "3", **SMALL | {"w": normal(6, 3, 3, 3)}),
        Bad(ValueError, "groups", "4", **SMALL | {"w": normal(6, 1, 3, 3)}, groups=4),
        Bad(ValueError, "groups", "0", **SMALL, groups=0),
        Bad(ValueError, "precision", "best", **SMALL, precision="best"),
        Bad(TypeError, "precision", "32", **SMALL, precision=32),
        Bad(ValueError, "bias", "5", **SMALL, bias=normal(5)),
        Bad(ValueError, "residual", "5, 5", **SMALL, residual=normal(1, 6, 5, 5)),
        Bad(ValueError, "stride", "0", **SMALL, stride=0),
        Bad(ValueError, "kernel", "7, 7", **SMALL, dilation=3),
        Bad(ValueError, "padding", "FULL", **SMALL, padding="FULL"),
        Bad(ValueError, "layout", "CHWN", **SMALL, layout="CHWN"),
        Bad(ValueError, "w", "6, 4, 3, 3", **SMALL, layout="NCDHW"),
        Bad(ValueError, "stride", "1, 2, 3", **SMALL, stride=(1, 2, 3)),
        Bad(ValueError, "activation", "tanh", **SMALL, activation="tanh"),
        Bad(TypeError, "w", "float16", **SMALL | {"w": SMALL["w"].of("float16")}),
    ],
    strategy=samples(transposed=False),
)

UP = {"x": normal(1, 4, 3, 3), "w": normal(4, 6, 2, 2)}

CONV_TRANSPOSE = OpTests(
    "conv_transpose",
    reference=conv_transpose,
    slack=slack_of(conv_transpose),
    typical=[
        layer(
            (1, 2, 2, 2),
            2,
            (3, 2),
            transposed=True,
            bias=True,
            stride=2,
            padding=((1, 0), (0, 0)),
            activation="silu",
        ),
        layer(
            (2, 4, 3),
            2,
            2,
            "NWC",
            transposed=True,
            bias=True,
            stride=2,
            output_padding=1,
            groups=2,
            activation="relu",
        ),
    ],
    core=[
        Sample(**UP),
        *both_transposed((2, 5, 4, 3), 7, 4, bias=True, stride=2, padding=1, activation="relu"),
        *both_transposed(
            (6, 4, 5),
            9,
            (2, 3),
            stride=(2, 1),
            padding=[(2, 0), 1],
            dilation=(3, 2),
            output_padding=(2, 1),
            groups=3,
        ),
        *both_transposed((2, 9, 7), 9, 3, rank=1, bias=True, stride=2, padding="SAME", groups=9),
        *both_transposed(
            (1, 3, 2, 3, 2),
            4,
            (2, 1, 3),
            rank=3,
            bias=True,
            stride=(2, 3, 2),
            padding="VALID",
            activation="gelu_exact",
        ),
        layer((0, 2, 4, 4), 3, 3, transposed=True),
        layer((1, 2, 4, 4), 0, 3, transposed=True),
        layer((1, 0, 4, 4), 3, 3, "NHWC", transposed=True, bias=True, stride=2),
        *both_transposed((1, 3, 5, 5), 4, 3, put=NON_FINITE, stride=2, activation="relu"),
    ],
    edges=[
        *both_transposed((1, 17, 5, 9), 33, 3, bias=True, stride=2, activation="gelu"),
        *both_transposed((2, 16, 4, 8), 16, 2, stride=2),
        *both_transposed((1, 16, 8, 8), 17, 3, bias=True, padding=1),
        *both_transposed((1, 9, 3, 4), 18, 2, bias=True, stride=3, activation="silu"),
        *both_transposed((1, 33, 4, 17), 33, 4, bias=True, stride=2, padding=1, groups=33),
        *both_transposed((1, 20, 13), 17, 16, rank=1, stride=8, padding=4),
        *both_transposed((2, 6, 2, 3, 4), 17, 3, rank=3, stride=2, padding=1, output_padding=1),
    ],
    large=[
        *both_transposed((2, 70, 29, 30), 72, 4, bias=True, stride=2, padding=1, activation="relu"),
        *both_transposed((1, 64, 40, 41), 3, 4, bias=True, stride=2, padding=1),
        *both_transposed((1, 140, 5, 9, 10), 40, 2, rank=3, bias=True, stride=2),
    ],
    bad=[
        Bad(ValueError, "x", "3, 3", **UP | {"x": normal(3, 3)}),
        Bad(ValueError, "x", "0, 3", **UP | {"x": normal(1, 4, 0, 3)}),
        Bad(ValueError, "w", "6, 4, 2, 2", **UP | {"w": normal(6, 4, 2, 2)}),
        Bad(ValueError, "groups", "3", **UP, groups=3),
        Bad(ValueError, "bias", "4", **UP, bias=normal(4)),
        Bad(ValueError, "stride", "0", **UP, stride=0),
        Bad(ValueError, "output_padding", "2, 2", **UP, stride=2, output_padding=2),
        Bad(ValueError, "output_padding", "1, 1", **UP, stride=2, output_padding=1, padding="SAME"),
        Bad(ValueError, "padding", "2, 2", **UP, padding=2),
        Bad(ValueError, "padding", "FULL", **UP, padding="FULL"),
        Bad(ValueError, "layout", "CHWN", **UP, layout="CHWN"),
        Bad(ValueError, "precision", "best", **UP, precision="best"),
        Bad(ValueError, "activation", "tanh", **UP, activation="tanh"),
        Bad(TypeError, "w", "float16", **UP | {"w": UP["w"].of("float16")}),
    ],
    strategy=samples(transposed=True),
)
