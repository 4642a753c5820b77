import numpy as np
from hypothesis import strategies as st

from tests.table.dtypes import ALL
from tests.table.records import Bad, Op, Sample
from tests.table.strategies import axes, shapes, sizes
from tests.table.tensors import extremes, normal


def parts(*tensors):
    return {f"x{index}": tensor for index, tensor in enumerate(tensors)}


def as_list(function, operands, params):
    # JAX sorts the keys of a dict as text, which puts x10 before x2.
    return function([operands[f"x{index}"] for index in range(len(operands))], **params)


def joined(shape, axis, lengths):
    """Parts of `shape`, but with these lengths on `axis`."""
    before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
    return Sample(**parts(*(normal(*before, length, *after) for length in lengths)), axis=axis)


@st.composite
def samples(draw):
    shape = draw(shapes(1))
    return joined(
        shape, draw(axes(len(shape))), draw(st.lists(sizes(20, 0), min_size=1, max_size=5))
    )


CONCAT = Op(
    "concat",
    ALL,
    lambda arrays, axis=0: np.concatenate(arrays, axis),
    slack=None,
    typical=[joined((2, 0), 1, [3, 1, 2])],
    core=[
        Sample(**parts(extremes(131), normal(2))),
        Sample(**parts(normal(3, 2))),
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
        Bad(ValueError, "arrays", ""),
        Bad(ValueError, "arrays|axis", "", **parts(normal(), normal())),
        Bad(ValueError, "arrays", "4", **parts(normal(2, 3), normal(2, 4))),
        Bad(ValueError, "arrays", "3", **parts(normal(2, 3), normal(3))),
        Bad(ValueError, "axis", "2", **parts(normal(2, 3)), axis=2),
        Bad(TypeError, "arrays", "int32", **parts(normal(2), normal(2).of("int32"))),
    ],
    strategy=samples(),
    apply=as_list,
    keeps_sign_of_zero=True,
)
