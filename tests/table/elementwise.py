"""relu, leaky_relu and celu, and the activations that gemm and conv fuse."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

from jax_devops.core.operands import normal, uniform
from jax_devops.core.samples import Sample
from tests.table.dtypes import FLOATS
from tests.table.edges import VECTOR_EDGES, extremes
from tests.table.records import Bad, OpTests
from tests.table.strategies import shapes


def relu(x):
    return np.where(x < 0, np.zeros_like(x), x)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return x * special.expit(x)


def gelu_exact(x):
    return x * special.ndtr(x)


ACTIVATIONS = {
    None: lambda x: x,
    "relu": relu,
    "gelu": gelu,
    "silu": silu,
    "gelu_exact": gelu_exact,
}


def leaky_relu(x, alpha=0.01):
    return np.where(x >= 0, x, alpha * x)


def celu(x, alpha=1.0):
    return np.maximum(0, x) + np.minimum(0, alpha * np.expm1(x / alpha))


def celu_slack(x, alpha=1.0):
    # The rounding of x / alpha grows with the exponential, which it does for a negative alpha.
    return np.abs(celu(x, alpha)) * (4 + 2 * np.maximum(np.minimum(x, 0) / alpha, 0))


ANY_SHAPE = [Sample(x=x) for x in (normal(), normal(0), normal(3, 0, 2), extremes(131))]
EDGES = [Sample(x=normal(size)) for size in VECTOR_EDGES]
LARGE = [Sample(x=normal(3, 100_003))]
alphas = st.sampled_from([0.3, 1.0, 2.5, -0.7])

RELU = OpTests(
    "relu",
    reference=relu,
    typical=[Sample(x=normal(2, 5))],
    core=ANY_SHAPE,
    edges=EDGES,
    large=LARGE,
    bad=[
        Bad(TypeError, "x", "bool", x=normal(3).of("bool")),
        Bad(TypeError, "x", "complex64", x=normal(3).of("complex64")),
        Bad(TypeError, "x", "str", x="three"),
    ],
    strategy=shapes().map(lambda shape: Sample(x=normal(*shape))),
)

LEAKY_RELU = OpTests(
    "leaky_relu",
    reference=leaky_relu,
    slack=lambda x, alpha=0.01: 2 * np.abs(leaky_relu(x, alpha)),
    typical=[Sample(x=normal(2, 5), alpha=0.2)],
    core=[*ANY_SHAPE, *(Sample(x=extremes(131), alpha=alpha) for alpha in (0.0, -0.5, 3))],
    edges=EDGES,
    large=LARGE,
    bad=[
        Bad(TypeError, "x", "int32", x=normal(3).of("int32")),
        Bad(TypeError, "alpha", "steep", x=normal(3), alpha="steep"),
    ],
    strategy=st.builds(lambda shape, a: Sample(x=normal(*shape), alpha=a), shapes(), alphas),
)

CELU = OpTests(
    "celu",
    reference=celu,
    slack=celu_slack,
    typical=[Sample(x=normal(2, 5), alpha=1.5)],
    core=[
        *ANY_SHAPE,
        Sample(x=normal(70, scale=1e-3)),
        Sample(x=uniform(200, low=-30, high=1), alpha=0.3),
        Sample(x=normal(70, scale=2), alpha=-1.3),
        Sample(x=extremes(131), alpha=-1.0),
    ],
    edges=[*EDGES, Sample(x=normal(70, scale=1e-20), only=FLOATS[1:])],
    large=LARGE,
    bad=[
        Bad(TypeError, "x", "int32", x=normal(3).of("int32")),
        Bad(ValueError, "alpha", "0", x=normal(3), alpha=0.0),
        Bad(ValueError, "alpha", "inf", x=normal(3), alpha=np.inf),
        Bad(ValueError, "alpha", "nan", x=normal(3), alpha=np.nan),
    ],
    strategy=st.builds(lambda shape, a: Sample(x=normal(*shape), alpha=a), shapes(), alphas),
)
