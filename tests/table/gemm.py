import itertools

import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import normal
from jax_devops.core.samples import Sample
from tests.table.elementwise import ACTIVATIONS
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import activations, broadcastable, shapes, sizes


def gemm(
    a, b, c=None, alpha=1.0, beta=1.0, trans_a=False, trans_b=False, residual=0.0, activation=None
):
    y = alpha * ((a.mT if trans_a else a) @ (b.mT if trans_b else b)) + residual
    return ACTIVATIONS[activation](y if c is None or beta == 0 else y + beta * c)


def slack(
    a, b, c=None, alpha=1.0, beta=1.0, trans_a=False, trans_b=False, residual=0.0, activation=None
):
    c = None if c is None else np.abs(c)
    size = gemm(np.abs(a), np.abs(b), c, abs(alpha), abs(beta), trans_a, trans_b, np.abs(residual))
    return size * sum_slack(a.shape[-2 if trans_a else -1])


def product(m, k, n, batch_a=(), batch_b=(), **rest):
    a = (k, m) if rest.get("trans_a") else (m, k)
    b = (n, k) if rest.get("trans_b") else (k, n)
    return Sample(a=normal(*batch_a, *a), b=normal(*batch_b, *b), **rest)


def narrow(dtype, *sizes, **rest):
    """float32 times 16 bits."""
    arguments = product(*sizes, **rest).keywords
    return Sample(**arguments | {"b": arguments["b"].of(dtype)}, only=["float32"])


@st.composite
def samples(draw):
    m, k, n = (draw(sizes(70)) for _ in range(3))
    batch = draw(shapes(0, 2, 3))
    rest = {"trans_a": draw(st.booleans()), "trans_b": draw(st.booleans())}
    if draw(st.booleans()):
        rest |= {"c": normal(*draw(broadcastable((*batch, m, n)))), "beta": -0.5}
    if draw(st.booleans()):
        rest["residual"] = normal(*draw(broadcastable((*batch, m, n))))
    return product(m, k, n, batch, draw(broadcastable(batch)), activation=draw(activations), **rest)


TRANSPOSES = [{"trans_a": a, "trans_b": b} for a in (False, True) for b in (False, True)]
TILE_EDGES = [
    *[(1, 1, 1), (5, 7, 15), (6, 8, 16), (7, 9, 17), (13, 31, 33), (15, 33, 47), (16, 16, 16)],
    *[(17, 15, 49), (31, 65, 63), (32, 32, 32), (33, 17, 65), (64, 64, 64), (65, 3, 129)],
    *[(127, 20, 9), (129, 33, 130), (128, 64, 128), (9, 257, 25), (8, 513, 8)],
]
SKINNY = [(1, 67, 131), (2, 130, 65), (4, 64, 256), (131, 67, 1), (70, 33, 3), (1, 1031, 1)]
HALVES = itertools.cycle(["bfloat16", "float16", "bfloat16"])

GEMM = OpTests(
    "gemm",
    reference=gemm,
    slack=slack,
    typical=[
        product(2, 4, 3, c=normal(3), alpha=0.5, beta=-2.0, activation="gelu"),
        product(3, 2, 4, (2,), trans_a=True, trans_b=True, c=normal(3, 1), activation="relu"),
        product(2, 3, 4, (2,), c=normal(4), residual=normal(2, 2, 4), activation="gelu_exact"),
    ],
    core=[
        *(product(19, 21, 35, **transposes) for transposes in TRANSPOSES),
        product(5, 6, 7, c=normal(5, 7)),
        product(5, 6, 7, c=normal(), alpha=-1.5),
        product(5, 6, 7, c=normal(5, 7).put([..., np.nan]), beta=0.0),
        product(5, 6, 7, (2, 1), (3,), c=normal(2, 1, 1, 7)),
        product(5, 6, 7, (3,), c=normal(3, 1, 7)),
        product(5, 6, 8, (3,), c=normal(8), residual=normal(5, 8), beta=0.0, activation="silu"),
        product(1, 6, 8, (3,), c=normal(3, 1, 1), residual=normal(3, 1, 8), beta=2.0),
        product(5, 6, 8, residual=normal(5, 1)),
        Sample(a=normal(2, 5, 9), b=normal(9), residual=normal(2, 5)),
        product(3, 0, 4, residual=normal(3, 4), activation="gelu_exact"),
        Sample(a=normal(9), b=normal(9)),
        Sample(a=normal(9), b=normal(2, 9, 4), c=normal(2, 4)),
        Sample(a=normal(2, 5, 9), b=normal(9), c=normal(5)),
        product(3, 0, 4, c=normal(4), beta=2.0, activation="relu"),
        product(3, 0, 4),
        product(0, 3, 4),
        product(2, 3, 0),
        product(2, 3, 4, (0,)),
        Sample(
            a=normal(18, 9).put([(0, 8), np.nan], [(7, 0), np.inf]),
            b=normal(9, 20).put([(3, 19), -np.inf]),
            activation="relu",
        ),
    ],
    edges=[
        *(product(*size, **t) for size, t in zip(TILE_EDGES, itertools.cycle(TRANSPOSES))),
        *(product(*size, trans_b=trans_b) for size in SKINNY for trans_b in (False, True)),
        product(3, 70, 40, trans_a=True, c=normal(40), activation="gelu"),
        product(70, 300, 40, c=normal(70, 40), alpha=0.1, beta=0.5, activation="gelu"),
        product(70, 30, 72, c=normal(72), residual=normal(70, 72), activation="silu"),
        product(70, 33, 3, c=normal(70, 1), residual=normal(70, 3), activation="gelu_exact"),
        *(narrow(next(HALVES), *size, trans_b=t) for size in SKINNY[:5] for t in (False, True)),
        *(narrow(next(HALVES), 37, 41, 150, (2,), **t) for t in TRANSPOSES),
    ],
    large=[
        *(product(261, 530, 277, c=normal(277), activation="relu", **t) for t in TRANSPOSES),
        product(256, 256, 512),
        product(40, 70, 4200),
        product(2100, 40, 50),
        product(20, 4100, 30, c=normal(20, 30), beta=3.0),
        product(1, 1100, 1030, c=normal(1030)),
        product(3, 1100, 1030, trans_b=True),
        product(33, 40, 50, (37,), (37,)),
        product(20, 4100, 30, residual=normal(20, 30), activation="silu"),
        narrow("bfloat16", 70, 530, 277, residual=normal(70, 277)),
        narrow("float16", 70, 530, 277, trans_b=True),
        narrow("bfloat16", 1, 1100, 1030),
    ],
    bad=[
        Bad(ValueError, "b", "5", a=normal(2, 3), b=normal(5, 4)),
        Bad(ValueError, "b", "3", a=normal(2, 3), b=normal(3, 4), trans_b=True),
        Bad(ValueError, "a", "", a=normal(), b=normal(3, 4)),
        Bad(ValueError, "b", "5", a=normal(2, 2, 3), b=normal(5, 3, 4)),
        Bad(ValueError, "c", "5", a=normal(2, 3), b=normal(3, 4), c=normal(5)),
        Bad(ValueError, "c", "7", a=normal(2, 3), b=normal(3, 4), c=normal(7, 2, 4)),
        Bad(ValueError, "activation", "tanh", a=normal(2, 3), b=normal(3, 4), activation="tanh"),
        Bad(ValueError, "residual", "5", a=normal(2, 3), b=normal(3, 4), residual=normal(2, 5)),
        Bad(TypeError, "b", "float32", a=normal(2, 3).of("bfloat16"), b=normal(3, 4)),
        Bad(TypeError, "b", "float16", a=normal(3).of("bfloat16"), b=normal(3).of("float16")),
        Bad(
            TypeError,
            "residual",
            "float16",
            a=normal(3),
            b=normal(3).of("float16"),
            residual=normal().of("float16"),
        ),
        Bad(TypeError, "a", "int32", a=normal(2, 3).of("int32"), b=normal(3, 4).of("int32")),
    ],
    strategy=samples(),
)
