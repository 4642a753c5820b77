import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.edges import VECTOR_EDGES
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import axes, shapes


def rms_norm(x, scale=1, epsilon=1e-6, axis=-1):
    rows = np.moveaxis(x, axis, -1)
    mean = (rows * rows).sum(-1, keepdims=True) / rows.shape[-1]
    return np.moveaxis(rows / np.sqrt(mean + epsilon) * scale, -1, axis)


def slack(x, axis=-1, **rest):
    return np.abs(rms_norm(x, axis=axis, **rest)) * sum_slack(x.shape[axis])


def scaled(*shape, axis=-1, **changes):
    return Sample(**{"x": normal(*shape), "scale": normal(shape[axis]), "axis": axis, **changes})


def odd_rows(length):
    return normal(5, length).put([(0, 1), np.nan], [(1, -1), np.inf], [(2, 0), -np.inf], [3, 0])


@st.composite
def samples(draw):
    shape = draw(shapes(1, 3, 40))
    axis = draw(axes(len(shape)))
    return scaled(*shape, axis=axis) if draw(st.booleans()) else Sample(x=normal(*shape), axis=axis)


RMS_NORM = OpTests(
    "rms_norm",
    reference=rms_norm,
    slack=slack,
    typical=[scaled(2, 5), scaled(2, 4, 3, axis=1, epsilon=0.5), Sample(x=normal(2, 35))],
    core=[
        scaled(70, scale=normal(70).wide()),
        scaled(19, 35, axis=0),
        Sample(x=normal(19, 6, scale=1e-3)),
        Sample(x=normal(3, 300, scale=300, mean=1000), epsilon=0),
        Sample(x=normal(7, 3), axis=-2),
        scaled(0, 4),
        scaled(4, 0),
        *(scaled(5, size, x=odd_rows(size)) for size in (5, 150)),
        scaled(5, 20, x=odd_rows(20), axis=0),
    ],
    edges=[
        *(scaled(3, size) for size in VECTOR_EDGES),
        *(scaled(rows, size) for rows, size in [(67, 2), (33, 10), (17, 32)]),
        *(scaled(2, 5, inner, axis=1) for inner in (2, 8, 17, 65, 1031)),
        scaled(300, 3, axis=0),
    ],
    large=[scaled(3, 50_257), scaled(20_001, 10), scaled(301, 515), scaled(3, 130, 515, axis=1)],
    bad=[
        Bad(TypeError, "x", "int32", x=normal(3).of("int32")),
        Bad(ValueError, "x|axis", "", x=normal()),
        Bad(ValueError, "axis", "2", x=normal(3, 4), axis=2),
        Bad(ValueError, "scale", "3", x=normal(3, 4), scale=normal(3)),
        Bad(TypeError, "scale", "float16", x=normal(3, 4), scale=normal(4).of("float16")),
        Bad(ValueError, "epsilon", "-1", x=normal(3), epsilon=-1),
    ],
    strategy=samples(),
)
