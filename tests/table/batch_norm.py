import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import Operand, normal, uniform
from jax_devops.core.samples import Sample
from tests.table.records import Bad, OpTests
from tests.table.strategies import axes, shapes


def batch_norm(x, scale, bias, mean, var, epsilon=1e-5, axis=1):
    centred = np.moveaxis(x, axis, -1) - mean
    return np.moveaxis(centred * scale / np.sqrt(var + epsilon) + bias, -1, axis)


def slack(x, scale, bias, mean, var, **params):
    # Relative to x - mean, not to x: a kernel that folds the mean into the bias fails.
    scaled = batch_norm(x, scale, 0, mean, var, **params)
    return 5 * np.abs(scaled) + np.abs(batch_norm(x, scale, bias, mean, var, **params))


def arguments(*shape, wide=False, **changes):
    channels = shape[changes.get("axis", 1)]
    vectors = {name: normal(channels) for name in ("scale", "bias", "mean")}
    vectors["var"] = uniform(channels, low=0.2, high=3)
    if wide:
        vectors = {name: Operand.wide(vector) for name, vector in vectors.items()}
    return {"x": normal(*shape), **vectors, **changes}


def sample(*shape, **changes):
    return Sample(**arguments(*shape, **changes))


@st.composite
def samples(draw):
    shape = draw(shapes(2, 4))
    return sample(*shape, axis=draw(axes(len(shape))), wide=draw(st.booleans()))


BATCH_NORM = OpTests(
    "batch_norm",
    reference=batch_norm,
    slack=slack,
    typical=[sample(2, 3, 1, 2)],
    core=[
        sample(5, 7),
        sample(3, 4, 5, axis=0),
        sample(2, 3, 4, 19, axis=-1, wide=True),
        sample(2, 3, 2, 3, 4, epsilon=0.5, wide=True),
        sample(4, 3, var=uniform(3, low=0, high=0)),
        sample(2, 3, 5, 5, x=normal(2, 3, 5, 5, mean=3000), mean=normal(3, mean=3000)),
        sample(0, 3, 2, 2),
        sample(2, 0),
        sample(9, 3, x=normal(9, 3).put([(0, 0), np.nan], [(1, 1), np.inf], [(8, 2), -np.inf])),
    ],
    edges=[
        *(sample(2, 3, inner, axis=1) for inner in (7, 8, 17, 49, 64, 257, 1025)),
        *(sample(5, channels) for channels in (1, 8, 15, 16, 33, 64, 257, 1025)),
    ],
    large=[sample(3, 17, 57, 55), sample(3, 31, 29, 67, axis=3, wide=True)],
    bad=[
        Bad(ValueError, "axis", "3", **arguments(2, 3, 3)),
        Bad(ValueError, "scale", "4", **arguments(2, 3, scale=normal(4))),
        Bad(ValueError, "var", "1, 3", **arguments(2, 3, var=normal(1, 3))),
        Bad(ValueError, "axis", "5", **{**arguments(2, 3), "axis": 5}),
        Bad(TypeError, "mean", "float16", **arguments(2, 3, mean=normal(3).of("float16"))),
        Bad(TypeError, "x", "int32", **arguments(2, 3, x=normal(2, 3).of("int32"))),
        Bad(TypeError, "epsilon", "small", **arguments(2, 3, epsilon="small")),
    ],
    strategy=samples(),
)
