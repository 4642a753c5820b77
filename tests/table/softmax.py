import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.edges import VECTOR_EDGES
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import axes, shapes


def below_maximum(x, axis):
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def softmax(x, axis=-1):
    weights = np.exp(below_maximum(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def slack(x, axis=-1):
    # exp turns the absolute error of its argument into a relative one.
    exponent = np.nan_to_num(-below_maximum(x, axis), posinf=0)
    return softmax(x, axis) * (sum_slack(x.shape[axis]) + 2 * exponent)


def non_finite_rows(length):
    entries = [(0, 1), -np.inf], [1, -np.inf], [(2, -1), np.inf], [(3, length // 2), np.nan]
    return normal(6, length).put(*entries, [np.s_[4, :-1], -np.inf])


@st.composite
def samples(draw):
    shape = draw(shapes(1, 3, 40))
    return Sample(x=normal(*shape, scale=3), axis=draw(axes(len(shape))))


SOFTMAX = OpTests(
    "softmax",
    reference=softmax,
    slack=slack,
    typical=[Sample(x=normal(2, 5)), Sample(x=normal(2, 4, 3), axis=1)],
    core=[
        Sample(x=normal(70)),
        Sample(x=normal(3, 300, scale=30)),
        Sample(x=normal(3, 37, mean=-1000)),
        Sample(x=normal(19, 35), axis=0),
        Sample(x=normal(0, 4)),
        Sample(x=normal(4, 0)),
        Sample(x=non_finite_rows(5)),
        Sample(x=non_finite_rows(150)),
        Sample(x=non_finite_rows(20), axis=-2),
    ],
    edges=[
        *(Sample(x=normal(3, size, scale=3)) for size in VECTOR_EDGES),
        *(Sample(x=normal(rows, size)) for rows, size in [(67, 2), (33, 10), (17, 24)]),
        *(Sample(x=normal(2, 5, inner), axis=1) for inner in (2, 8, 17, 65, 257)),
        *(Sample(x=normal(5, size, scale=3)) for size in (512, 513, 2048, 2049)),
        Sample(x=normal(3, 1031), axis=0),
        Sample(x=normal(300, 3), axis=0),
        Sample(x=non_finite_rows(2500)),
    ],
    large=[
        Sample(x=normal(2, 50_257, scale=4)),
        Sample(x=non_finite_rows(20_000)),
        Sample(x=normal(20_001, 10)),
        Sample(x=normal(301, 515)),
        Sample(x=normal(3, 130, 515), axis=1),
    ],
    bad=[
        Bad(TypeError, "x", "int32", x=normal(3).of("int32")),
        Bad(ValueError, "x|axis", "", x=normal()),
        Bad(ValueError, "axis", "2", x=normal(3, 4), axis=2),
        Bad(ValueError, "axis", "-3", x=normal(3, 4), axis=-3),
        Bad(TypeError, "axis", "1.0", x=normal(3, 4), axis=1.0),
    ],
    strategy=samples(),
)
