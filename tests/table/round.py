import numpy as np
from hypothesis import strategies as st

from jax_devops.core.dtypes import compute_dtype
from jax_devops.core.operands import given, normal
from jax_devops.core.samples import Sample
from tests.table.dtypes import FLOATS
from tests.table.edges import VECTOR_EDGES, extremes
from tests.table.records import Bad, OpTests
from tests.table.strategies import shapes, sizes


def round_integers(x, decimals):
    limits = np.iinfo(x.dtype)
    # Python's own round is exact on ints, with ties to even.
    values = [min(max(round(v, decimals), limits.min), limits.max) for v in x.ravel().tolist()]
    return np.array(values, x.dtype).reshape(x.shape)


def reference(x, decimals=0, inplace=False):
    if x.dtype.name not in FLOATS:
        return round_integers(x, decimals)
    # The op is defined bit for bit by steps in the compute type, so float64 would not do.
    wide = x.astype(compute_dtype(x.dtype))
    p = wide.dtype.type(float(f"1e{abs(decimals)}"))
    if decimals >= 0:
        rounded = np.where(np.isfinite(wide * p), np.rint(wide * p) / p, wide)
    else:
        rounded = np.rint(wide / p) * p if np.isfinite(p) else np.copysign(0, wide)
    return np.where(np.isfinite(wide), rounded, wide).astype(x.dtype)


ROUND = OpTests(
    "round",
    reference=reference,
    typical=[Sample(x=normal(2, 5, scale=5), decimals=1)],
    core=[
        Sample(x=normal(scale=5)),
        Sample(x=normal(0, 2)),
        Sample(x=given(np.arange(-20, 21) / 2, "halves")),
        Sample(x=given(np.arange(-20, 21) * 5, "fives"), decimals=-1),
        Sample(x=normal(300, scale=10), decimals=3),
        Sample(x=normal(300, scale=10), decimals=1, inplace=True),
        *(Sample(x=extremes(131), decimals=decimals) for decimals in (0, 2, -1, 400, -400)),
    ],
    edges=[
        *(Sample(x=normal(n, scale=100), decimals=n % 3 - 1) for n in VECTOR_EDGES),
        *(Sample(x=extremes(131), decimals=d) for d in (7, 22, -4, -9, -10, -18, -19, -22)),
        *(Sample(x=normal(99, scale=10.0 ** (2 - d)), decimals=d, only=FLOATS) for d in (11, 22)),
        *(Sample(x=extremes(131), decimals=d, only=FLOATS[:3]) for d in (39, -39)),
    ],
    large=[Sample(x=normal(200_003, scale=100), decimals=2, only=FLOATS)],
    bad=[
        Bad(TypeError, "x", "int8", x=normal(3).of("int8")),
        Bad(TypeError, "decimals", "1.5", x=normal(3), decimals=1.5),
    ],
    strategy=st.builds(
        lambda shape, d: Sample(x=normal(*shape, scale=300), decimals=d), shapes(), sizes(5, -3)
    ),
    keeps_sign_of_zero=True,
)
