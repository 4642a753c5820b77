import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.elementwise import ACTIVATIONS
from tests.table.im2col import pair, windows
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import activations, pairs, sizes

LAYOUTS = ("NCHW", "NHWC")


def conv(x, w, bias=None, groups=1, layout="NCHW", residual=None, activation=None, **window):
    if layout == "NHWC":
        x, w = np.moveaxis(x, -1, -3), w.transpose(3, 2, 0, 1)
    taps = windows(x, w.shape[2:], **window)
    batch, size, depth = taps.shape[:-4], taps.shape[-2:], np.prod(w.shape[1:])
    filters = w.reshape(groups, len(w) // groups, depth)
    y = filters @ taps.reshape(*batch, groups, depth, np.prod(size))
    y = y.reshape(*batch, len(w), *size) + (0 if bias is None else bias[:, None, None])
    y = np.moveaxis(y, -3, -1) if layout == "NHWC" else y
    return ACTIVATIONS[activation](y if residual is None else y + residual)


def slack(x, w, bias=None, residual=None, activation=None, layout="NCHW", **params):
    x, w, bias, residual = (
        None if v is None else np.abs(np.nan_to_num(v, posinf=0, neginf=0))
        for v in (x, w, bias, residual)
    )
    size = conv(x, w, bias, residual=residual, layout=layout, **params)
    # Winograd's transforms spread the error of one pixel over its neighbours.
    size = size.max((-3, -2) if layout == "NHWC" else (-2, -1), keepdims=True)
    return size * sum_slack(np.prod(w.shape[:3] if layout == "NHWC" else w.shape[1:]))


def layer(shape, filters, kernel, layout="NCHW", bias=False, residual=False, put=(), **params):
    """A convolution of the image `shape`, given as [N,] C, H, W whatever the layout."""
    *batch, channels, height, width = shape
    depth = channels // params.get("groups", 1)
    if layout == "NHWC":
        x, w = normal(*batch, height, width, channels), normal(*pair(kernel), depth, filters)
    else:
        x, w = normal(*shape), normal(filters, depth, *pair(kernel))
    operands = {"x": x.put(*put) if put else x, "w": w}
    if bias:
        operands["bias"] = normal(filters)
    if residual:
        y = conv(np.zeros(x.shape), np.zeros(w.shape), layout=layout, **params)
        operands["residual"] = normal(*y.shape)
    return Sample(**operands, layout=layout, **params)


def both(*args, **kwargs):
    return [layer(*args, layout=layout, **kwargs) for layout in LAYOUTS]


@st.composite
def samples(draw):
    groups, kernel, dilation = draw(sizes(3)), draw(pairs(3)), draw(pairs(2))
    size = [gap * (taps - 1) + draw(sizes(12)) for taps, gap in zip(kernel, dilation, strict=True)]
    return layer(
        (draw(sizes(2)), groups * draw(sizes(10)), *size),
        groups * draw(sizes(18)),
        kernel,
        layout=draw(st.sampled_from(LAYOUTS)),
        bias=draw(st.booleans()),
        residual=draw(st.booleans()),
        stride=draw(pairs(3)),
        padding=draw(st.tuples(pairs(2, 0), pairs(2, 0)) | st.just("SAME")),
        dilation=dilation,
        groups=groups,
        activation=draw(activations),
    )


FUSED = {"bias": True, "residual": True}
NON_FINITE = [[(0, 0, 0, 0), np.nan], [(0, -1, -1, -1), np.inf]]
SMALL = {"x": normal(1, 4, 5, 5), "w": normal(6, 4, 3, 3)}

CONV = OpTests(
    "conv",
    reference=conv,
    slack=slack,
    typical=[
        layer((1, 2, 3, 3), 2, 2, **FUSED, padding=((1, 0), (0, 0)), activation="gelu"),
        layer((2, 4, 3, 2), 2, (2, 1), "NHWC", **FUSED, stride=2, groups=2, activation="relu"),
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
    ],
    edges=[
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
        Bad(ValueError, "activation", "tanh", **SMALL, activation="tanh"),
        Bad(TypeError, "w", "float16", **SMALL | {"w": SMALL["w"].of("float16")}),
    ],
    strategy=samples(),
)
