import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.dtypes import FLOATS
from tests.table.records import Bad, OpTests
from tests.table.strategies import axes, broadcastable, shapes


def products(a, b, axis):
    """The two terms of each component."""
    from_end = axis - a.ndim if axis >= 0 else axis
    a, b = np.broadcast_arrays(a, b)
    after, before = [1, 2, 0], [2, 0, 1]
    return (
        a.take(after, from_end) * b.take(before, from_end),
        a.take(before, from_end) * b.take(after, from_end),
    )


def cross(a, b, axis=-1):
    return np.subtract(*products(a, b, axis))


def slack(a, b, axis=-1):
    return 3 * np.add(*products(np.abs(a), np.abs(b), axis))


@st.composite
def samples(draw):
    shape = list(draw(shapes(1, 4, 7)))
    axis = draw(axes(len(shape)))
    shape[axis] = 3
    return Sample(a=normal(*shape), b=normal(*draw(broadcastable(shape))), axis=axis)


CROSS = OpTests(
    "cross",
    reference=cross,
    slack=slack,
    typical=[
        Sample(a=normal(2, 3), b=normal(2, 3)),
        Sample(a=normal(3, 2), b=normal(3, 1), axis=0),
    ],
    core=[
        Sample(a=normal(3), b=normal(3)),
        Sample(a=normal(3, 3), b=normal(3, 3)),
        Sample(a=normal(3, 5), b=normal(4, 3, 5), axis=0),
        Sample(a=normal(4, 1, 3), b=normal(5, 3)),
        Sample(a=normal(4, 1), b=normal(4, 3)),
        Sample(a=normal(0, 3), b=normal(3)),
        Sample(a=normal(2, 1, 2, 1, 3, 1, 2, 1), b=normal(1, 2, 1, 2, 3, 2, 1, 2), axis=4),
        Sample(a=normal(20, 3).put([(0, 0), np.nan], [(9, 1), np.inf]), b=normal(3), only=FLOATS),
    ],
    edges=[
        *(Sample(a=normal(n, 3), b=normal(n, 3)) for n in (4, 7, 8, 9, 16, 17, 65, 257, 1025)),
        *(Sample(a=normal(2, 3, n), b=normal(2, 3, n), axis=1) for n in (7, 16, 33, 257)),
        Sample(a=normal(3), b=normal(67, 3)),
    ],
    large=[
        Sample(a=normal(50_001, 3), b=normal(50_001, 3)),
        Sample(a=normal(3, 50_001), b=normal(3, 1), axis=0),
    ],
    bad=[
        Bad(ValueError, "axis|a", "4", a=normal(3, 4), b=normal(3, 4)),
        Bad(ValueError, "axis|a", "2", a=normal(2), b=normal(2)),
        Bad(ValueError, "axis", "1", a=normal(3), b=normal(3, 3), axis=1),
        Bad(ValueError, "b", "5", a=normal(4, 3), b=normal(5, 3)),
        Bad(ValueError, "a", "", a=normal(*[1] * 8, 3), b=normal(3)),
        Bad(TypeError, "b", "float16", a=normal(3), b=normal(3).of("float16")),
        Bad(TypeError, "a", "uint32", a=normal(3).of("uint32"), b=normal(3).of("uint32")),
    ],
    strategy=samples(),
)
