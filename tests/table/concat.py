import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.edges import extremes
from tests.table.records import Bad, OpTests
from tests.table.strategies import axes, shapes, sizes


def joined(shape, axis, lengths):
    """Parts of `shape`, but with these lengths on `axis`."""
    before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
    return Sample(arrays=[normal(*before, length, *after) for length in lengths], axis=axis)


@st.composite
def samples(draw):
    shape = draw(shapes(1))
    return joined(
        shape, draw(axes(len(shape))), draw(st.lists(sizes(20, 0), min_size=1, max_size=5))
    )


CONCAT = OpTests(
    "concat",
    reference=lambda arrays, axis=0: np.concatenate(arrays, axis),
    typical=[joined((2, 0), 1, [3, 1, 2])],
    core=[
        Sample(arrays=[extremes(131), normal(2)]),
        Sample(arrays=[normal(3, 2)]),
        joined((2, 0, 5), -2, [3, 0, 4]),
        joined((0, 0), 1, [2, 3]),
        joined((3, 0), 1, [0, 0]),
    ],
    edges=[
        joined((5, 0), 1, [1, 15, 16, 17, 64, 257]),
        joined((3, 0), 1, [16, 32, 64]),
        joined((67, 0), -1, [1, 1, 1]),
        joined((0, 33), 0, [7, 1, 32]),
        joined((2, 0), 1, [1 + index % 3 for index in range(70)]),
    ],
    large=[joined((0,), 0, [200_001, 3, 70_000]), joined((3001, 0), 1, [37, 64])],
    bad=[
        Bad(ValueError, "arrays", "", arrays=[]),
        Bad(ValueError, "arrays|axis", "", arrays=[normal(), normal()]),
        Bad(ValueError, "arrays", "4", arrays=[normal(2, 3), normal(2, 4)]),
        Bad(ValueError, "arrays", "3", arrays=[normal(2, 3), normal(3)]),
        Bad(ValueError, "axis", "2", arrays=[normal(2, 3)], axis=2),
        Bad(TypeError, "arrays", "int32", arrays=[normal(2), normal(2).of("int32")]),
    ],
    strategy=samples(),
    keeps_sign_of_zero=True,
)
