import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.dtypes import FLOATS, HALVES, INTEGERS, NEEDS_X64, REAL
from tests.table.edges import extremes
from tests.table.records import Bad, OpTests
from tests.table.strategies import shapes


def cast(x, dtype):
    if x.dtype.name not in FLOATS:
        return x.astype(dtype)
    x = x.astype(np.float64)
    if dtype not in INTEGERS:
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    # Python compares a float with an int exactly, which NumPy does not at 2**63.
    values = [0 if v != v else int(min(max(v, limits.min), limits.max)) for v in x.ravel().tolist()]
    return np.array(values, dtype).reshape(x.shape)


def through_float32(x, dtype):
    """XLA's own conversion to 16 bits rounds twice on some processors and once on others."""
    return cast(cast(x, "float32") if dtype in HALVES else x, dtype)


CAST = OpTests(
    "cast",
    reference=cast,
    typical=[
        Sample(x=normal(2, 5), dtype="float16", only=set(REAL) - {"float16", "float64"}),
        Sample(x=normal(2, 5), dtype="float64", only=["float16", "float64"]),
        Sample(x=normal(2, 5, scale=50), dtype="int32"),
    ],
    core=[
        *(Sample(x=extremes(131), dtype=dtype) for dtype in REAL),
        Sample(x=normal(), dtype="bfloat16"),
        Sample(x=normal(0, 3), dtype="int8"),
    ],
    edges=[
        Sample(x=normal(size, scale=100), dtype=dtype)
        for size, dtype in zip(
            (1, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 257, 1025), reversed(REAL), strict=True
        )
    ],
    large=[Sample(x=normal(200_003), dtype="float32")],
    bad=[
        Bad(TypeError, "x", "complex64", x=normal(3).of("complex64"), dtype="float32"),
        Bad(TypeError, "dtype", "complex64", x=normal(3), dtype="complex64"),
        Bad(TypeError, "dtype", "float33", x=normal(3), dtype="float33"),
    ],
    strategy=st.builds(
        lambda shape, dtype: Sample(x=normal(*shape, scale=200), dtype=dtype),
        shapes(),
        st.sampled_from([dtype for dtype in REAL if dtype not in NEEDS_X64]),
    ),
    keeps_sign_of_zero=True,
    also_right=through_float32,
)
