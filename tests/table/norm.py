import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.edges import VECTOR_EDGES
from tests.table.elementwise import ACTIVATIONS
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import activations, axes, shapes, sizes

LAYOUTS = ("NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC")


def standardize(rows, epsilon, centered=True):
    def mean(x):
        return x.sum(-1, keepdims=True) / x.shape[-1]

    if centered:  # Twice, so that this is exact enough for float64 too.
        rows = rows - mean(rows)
        rows = rows - mean(rows)
    return rows / np.sqrt(mean(rows * rows) + epsilon)


def rms_norm(x, scale=1, epsilon=1e-6, axis=-1):
    return np.moveaxis(standardize(np.moveaxis(x, axis, -1), epsilon, False) * scale, -1, axis)


def layer_norm(x, scale=1, bias=0, epsilon=1e-5, axis=-1):
    return np.moveaxis(standardize(np.moveaxis(x, axis, -1), epsilon) * scale + bias, -1, axis)


def group_norm(x, groups, scale=1, bias=0, epsilon=1e-5, layout="NCHW", activation=None):
    axis = layout.index("C")
    planes = np.moveaxis(x, axis, 1)
    sets = standardize(planes.reshape(len(x), groups, set_size(x, groups)), epsilon)
    z = np.moveaxis(sets.reshape(planes.shape), 1, -1) * scale + bias
    return np.moveaxis(ACTIVATIONS[activation](z), -1, axis)


def set_size(x, groups):
    return np.prod(x.shape[1:]) // groups


def rms_slack(x, axis=-1, **rest):
    return np.abs(rms_norm(x, axis=axis, **rest)) * sum_slack(x.shape[axis])


def centered_slack(reference, length, x, scale=1, bias=0, **rest):
    """Relative to the spread, not to x: a kernel that rounds a large mean to one float fails."""

    def size(scale, bias):
        return np.abs(reference(x, scale=scale, bias=bias, **rest))

    return sum_slack(length) * (size(scale, 0) + size(0, scale)) + 4 * size(scale, bias)


def layer_slack(x, axis=-1, **rest):
    return centered_slack(layer_norm, x.shape[axis], x, axis=axis, **rest)


def group_slack(x, groups, activation=None, **rest):
    return centered_slack(group_norm, set_size(x, groups), x, groups=groups, **rest)


def rms(*shape, axis=-1, **changes):
    return Sample(**{"x": normal(*shape), "scale": normal(shape[axis]), "axis": axis, **changes})


def layer(*shape, axis=-1, **changes):
    return rms(*shape, axis=axis, **{"bias": normal(shape[axis]), **changes})


def group(*shape, groups, layout="NCHW", **changes):
    vectors = dict.fromkeys(("scale", "bias"), normal(shape[layout.index("C")]))
    return Sample(**{"x": normal(*shape), "groups": groups, **vectors, "layout": layout, **changes})


def far_from_zero(*shape):
    return normal(*shape, mean=1000, scale=0.1)


def odd_rows(*shape):
    return normal(5, *shape).put([(0, 1), np.nan], [(1, -1), np.inf], [(2, 0), -np.inf], [3, 0])


@st.composite
def along_an_axis(draw, make):
    shape = draw(shapes(1, 3, 40))
    axis = draw(axes(len(shape)))
    return make(*shape, axis=axis) if draw(st.booleans()) else Sample(x=normal(*shape), axis=axis)


@st.composite
def in_groups(draw):
    layout, groups = draw(st.sampled_from(LAYOUTS)), draw(sizes(4))
    shape = [draw(sizes(9)) * (groups if letter == "C" else 1) for letter in layout]
    return group(*shape, groups=groups, layout=layout, activation=draw(activations))


def shared_by_both(make):
    """What layer_norm and rms_norm, which take the same paths, both have in each tier."""
    core = [
        make(70, scale=normal(70).wide()),
        make(19, 35, axis=0),
        Sample(x=normal(19, 6, scale=1e-3)),
        Sample(x=normal(7, 3), axis=-2),
        make(0, 4),
        make(4, 0),
        make(3, 0, axis=0),
        make(5, 150, x=odd_rows(150)),
        make(5, 20, x=odd_rows(20), axis=0),
    ]
    bad = [
        Bad(TypeError, "x", "int32", x=normal(3).of("int32")),
        Bad(ValueError, "x|axis", "", x=normal()),
        Bad(ValueError, "axis", "2", x=normal(3, 4), axis=2),
        Bad(ValueError, "scale", "3", x=normal(3, 4), scale=normal(3)),
        Bad(TypeError, "scale", "float16", x=normal(3, 4), scale=normal(4).of("float16")),
        Bad(ValueError, "epsilon", "-1", x=normal(3), epsilon=-1),
    ]
    return core, bad


RMS_CORE, RMS_BAD = shared_by_both(rms)
LAYER_CORE, LAYER_BAD = shared_by_both(layer)

# Sets of one or two elements have a large epsilon: without it, their gradient is all cancellation.
RMS_NORM = OpTests(
    "rms_norm",
    reference=rms_norm,
    slack=rms_slack,
    typical=[rms(2, 5), rms(2, 4, 3, axis=1, epsilon=0.5), Sample(x=normal(2, 35))],
    core=[*RMS_CORE, Sample(x=normal(3, 300, scale=300, mean=1000), epsilon=0)],
    edges=[rms(67, 1, epsilon=0.5), rms(17, 32), rms(3, 4099), rms(2, 5, 65, axis=1)],
    large=[rms(3, 50_257), rms(20_001, 10), rms(3, 130, 515, axis=1)],
    bad=RMS_BAD,
    strategy=along_an_axis(rms),
)

LAYER_NORM = OpTests(
    "layer_norm",
    reference=layer_norm,
    slack=layer_slack,
    typical=[
        layer(2, 5),
        layer(2, 4, 3, axis=1, epsilon=0.5),
        Sample(x=normal(2, 35), bias=normal(35)),
    ],
    core=[
        *LAYER_CORE,
        layer(3, 304, x=far_from_zero(3, 304), epsilon=1e-9, bias=normal(304).wide()),
        layer(2, 37, 5, x=far_from_zero(2, 37, 5), axis=1),
        layer(2, 520, x=normal(2, 520).put([(0, 0), 3e3], [1, 1234.5])),
        # The square of the mean overflows, or only the sum of the squares.
        layer(2, 40, x=normal(2, 40, mean=1e20, scale=1e17), only=["float32"]),
        layer(2, 40, x=normal(2, 40, mean=1e19, scale=1e17), only=["float32"]),
    ],
    edges=[
        *(layer(3, size) for size in VECTOR_EDGES),
        *(layer(rows, size, epsilon=0.5) for rows, size in [(67, 2), (33, 10), (130, 32)]),
        *(layer(2, 5, inner, axis=1) for inner in (2, 8, 17, 65, 1031)),
        layer(600, 3, x=far_from_zero(600, 3), axis=0),
    ],
    large=[
        layer(3, 50_257, x=far_from_zero(3, 50_257)),
        layer(20_001, 10),
        layer(301, 515),
        layer(3, 130, 515, axis=1),
        layer(3001, 70, axis=0),
    ],
    bad=[*LAYER_BAD, Bad(ValueError, "bias", "1, 4", x=normal(3, 4), bias=normal(1, 4))],
    strategy=along_an_axis(layer),
)

IMAGES = normal(2, 4, 3, 3)

GROUP_NORM = OpTests(
    "group_norm",
    reference=group_norm,
    slack=group_slack,
    typical=[
        group(2, 4, 1, 3, groups=2, activation="silu"),
        group(2, 3, 4, groups=2, layout="NWC", epsilon=0.5, activation="gelu_exact"),
        Sample(x=normal(1, 2, 5), groups=1, layout="NCW"),
    ],
    core=[
        group(2, 6, 2, 3, 4, groups=3, layout="NCDHW", activation="relu", scale=normal(6).wide()),
        group(1, 2, 3, 4, 24, groups=24, layout="NDHWC", activation="gelu", bias=normal(24).wide()),
        group(2, 6, 5, 8, groups=2, x=far_from_zero(2, 6, 5, 8)),
        group(2, 5, 7, 8, groups=2, x=far_from_zero(2, 5, 7, 8), layout="NHWC", activation="silu"),
        group(3, 1, 1, 12, groups=3, layout="NHWC"),
        Sample(x=normal(2, 7, 3), groups=1, bias=normal(3), layout="NWC", activation="relu"),
        group(0, 4, 2, 2, groups=2),
        group(2, 4, 0, 2, groups=2),
        group(2, 3, 0, groups=2, layout="NWC"),
        group(5, 4, 6, x=odd_rows(4, 6), groups=2, layout="NCW", activation="relu"),
        group(5, 4, 6, x=normal(5, 4, 6).put([(1, 2, 3), np.nan]), groups=2, layout="NWC"),
    ],
    edges=[
        *(group(2, 6, size, groups=2, layout="NCW") for size in (1, 7, 16, 17, 65, 1025, 2120)),
        *(group(2, 9, size * 3, groups=3, layout="NWC") for size in (1, 5, 16, 17, 345)),
        group(2, 140, 2, 2, groups=70, activation="silu"),
        group(1, 70, 5, groups=1, layout="NCW"),
        group(1, 600, 24, x=far_from_zero(1, 600, 24), groups=4, layout="NWC", activation="silu"),
    ],
    large=[
        group(3, 40, 41, 43, groups=4, activation="silu"),
        group(1, 24, 100, 101, x=far_from_zero(1, 24, 100, 101), groups=1),
        group(1, 70, 71, 48, groups=8, layout="NHWC", activation="gelu"),
        group(3, 20, 20, 330, x=far_from_zero(3, 20, 20, 330), groups=33, layout="NHWC"),
        group(5001, 4, 3, groups=2, layout="NCW"),
    ],
    bad=[
        Bad(TypeError, "x", "int32", x=IMAGES.of("int32"), groups=2),
        Bad(ValueError, "x", "4, 3, 3", x=normal(4, 3, 3), groups=2),
        Bad(ValueError, "groups", "3", x=IMAGES, groups=3),
        Bad(ValueError, "groups", "0", x=IMAGES, groups=0),
        Bad(TypeError, "groups", "float", x=IMAGES, groups=2.0),
        Bad(ValueError, "scale", "2", x=IMAGES, groups=2, scale=normal(2)),
        Bad(ValueError, "bias", "4", x=IMAGES, groups=1, bias=normal(4), layout="NHWC"),
        Bad(ValueError, "layout", "CHW", x=IMAGES, groups=2, layout="CHW"),
        Bad(ValueError, "activation", "tanh", x=IMAGES, groups=2, activation="tanh"),
    ],
    strategy=in_groups(),
)
