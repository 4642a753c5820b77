import numpy as np
from hypothesis import strategies as st

from jax_devops.core.operands import Operand, given, indices, normal
from jax_devops.core.samples import Sample
from tests.table.records import Bad, OpTests, sum_slack
from tests.table.strategies import broadcastable, shapes, sizes


def weigh(
    q,
    k,
    v,
    bias=0.0,
    mask=True,
    scale=None,
    causal=False,
    grouped=False,
    q_offset=0,
    kv_length=None,
    window=None,
    softcap=None,
):
    """The probabilities, the values that they weigh, and the sizes of the scores' terms."""
    if grouped:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = 1 / np.sqrt(q.shape[-1]) if scale is None else scale
    query, key = np.arange(q.shape[-2])[:, None], np.arange(k.shape[-2])
    stored = key < np.asarray(len(key) if kv_length is None else kv_length)[..., None, None]
    seen = stored & mask
    ahead = key - query - np.asarray(q_offset, np.int64)[..., None, None]
    if causal:
        seen = seen & (ahead <= 0)
    if window:
        seen = seen & (-window[0] <= ahead) & (ahead <= window[1])
    scores = scale * q @ k.mT
    errors = sum_slack(q.shape[-1]) * abs(scale) * np.abs(q) @ np.abs(k).mT
    if softcap:
        # The slope of tanh, where it is steepest among the scores that rounding could give.
        nearest = np.maximum(np.abs(scores) - errors * np.finfo(np.float32).eps, 0)
        slopes = 1 - np.tanh(nearest / softcap) ** 2
        scores = softcap * np.tanh(scores / softcap)
        errors = np.where(slopes > 0, errors * slopes, 0) + 4 * np.abs(scores)
    scores = np.where(seen, scores + bias, -np.inf)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    with np.errstate(invalid="ignore"):  # A row may see no key.
        weights = np.exp(scores - top)
    p = np.where(top == -np.inf, 0, weights / weights.sum(-1, keepdims=True))
    return p, np.where(stored.mT, v, 0), np.where(p > 0, errors + 2 * np.abs(bias), 0)


def in_either_layout(function):
    def with_layout(q, k, v, layout="BHSD", **rest):
        if layout == "BHSD":
            return function(q=q, k=k, v=v, **rest)
        q, k, v = (x.swapaxes(-2, -3) for x in (q, k, v))
        return function(q=q, k=k, v=v, **rest).swapaxes(-2, -3)

    return with_layout


@in_either_layout
def attention(**arguments):
    p, v, _ = weigh(**arguments)
    return p @ v


@in_either_layout
def slack(**arguments):
    # A score's error scales its own probability, and through the row's sum all the others.
    p, v, errors = weigh(**arguments)
    shared = (p * errors).sum(-1, keepdims=True) + sum_slack(p.shape[-1])
    return (p * (errors + shared)) @ np.abs(v)


@in_either_layout
def narrow_slack(**arguments):
    p, v, _ = weigh(**arguments)
    return p @ np.abs(v)


def arguments(batch, queries, keys, head_dim, value_dim=None, kv_batch=None, **rest):
    kv_batch = batch if kv_batch is None else kv_batch
    return {
        "q": normal(*batch, queries, head_dim),
        "k": normal(*kv_batch, keys, head_dim),
        "v": normal(*kv_batch, keys, head_dim if value_dim is None else value_dim),
        **rest,
    }


def heads(*args, **kwargs):
    return Sample(**arguments(*args, **kwargs))


def rows_first(q, k, v=None, **rest):
    return Sample(q=normal(*q), k=normal(*k), v=normal(*v or k), layout="BSHD", **rest)


def mask(*shape):
    return normal(*shape).of("bool")


def cache(queries, keys, head_dim, lengths, **rest):
    """A key-value cache with NaN wherever nothing has been stored yet."""
    unwritten = [[np.s_[index, length:], np.nan] for index, length in enumerate(lengths)]
    rows = normal(len(lengths), keys, head_dim).put(*unwritten)
    ends = {"kv_length": given(lengths), "q_offset": given(np.subtract(lengths, queries))}
    ends = {name: tensor.of("int32") for name, tensor in ends.items()}
    rest |= {"k": rows, "v": rows, "causal": True, **ends}
    return heads((len(lengths),), queries, keys, head_dim, **rest)


@st.composite
def samples(draw):
    batch, queries, keys = draw(shapes(0, 2, 2)), draw(sizes(70)), draw(sizes(70))
    rest = {"causal": draw(st.booleans()), "kv_batch": draw(broadcastable(batch))}
    for name, tensor in (("bias", normal), ("mask", mask)):
        if draw(st.booleans()):
            rest[name] = tensor(*draw(broadcastable((*batch, queries, keys))))
    if draw(st.booleans()):
        rest["kv_length"] = indices(*draw(broadcastable(batch)), low=0, high=keys)
    if draw(st.booleans()):
        rest["window"] = draw(sizes(70)), draw(sizes(70))
    if draw(st.booleans()):
        rest["softcap"] = draw(st.sampled_from([0.5, 50.0]))
    if rest["causal"] or "window" in rest:
        rest["q_offset"] = indices(*draw(broadcastable(batch)), low=-3, high=keys)
    return heads(batch, queries, keys, draw(sizes(40)), draw(sizes(40)), **rest)


# A row that sees only one key would have no gradient but in v.
FEW_HIDDEN = Operand((3, 4), lambda rng, *_: np.arange(4) != rng.integers(0, 4, (3, 1))).of("bool")
SMALL = arguments((2,), 3, 5, 4)
LATE_START = np.arange(150) >= np.array([[140], [0], [150]])

ATTENTION = OpTests(
    "attention",
    reference=attention,
    slack=slack,
    typical=[
        Sample(
            **arguments((), 3, 4, 2, bias=normal(3, 4), mask=FEW_HIDDEN, causal=True),
            q_offset=indices(low=1, high=2),
            kv_length=indices(low=3, high=4),
        ),
        heads((4,), 2, 3, 2, kv_batch=(2,), grouped=True, scale=0.7),
        rows_first(
            (3, 4, 2), (5, 2, 2), bias=normal(3, 5), grouped=True, window=(1, 1), softcap=1.5
        ).plus(q_offset=indices(low=1, high=2)),
    ],
    core=[
        heads((2,), 19, 35, 16, 24),
        heads((2,), 35, 35, 8, causal=True),
        heads((), 9, 5, 8, causal=True, q_offset=-2, scale=-0.5),
        heads((), 4, 9, 8, causal=True, q_offset=2**31 - 1, kv_length=100),
        heads((2, 1), 5, 7, 4, kv_batch=(3,), bias=normal(3, 1, 7).wide(), mask=mask(2, 1, 5, 1)),
        heads((2, 6), 1, 20, 8, kv_batch=(2, 2), grouped=True, bias=normal(6, 1, 20)),
        heads((3,), 4, 9, 8, kv_length=given([9, 0, 4]).of("int32")),
        heads((), 3, 150, 8, mask=given(LATE_START, "late start").of("bool")),
        heads((), 5, 70, 8, scale=8.0),
        cache(3, 40, 8, [17, 3]),
        heads(
            (), 4, 6, 8, bias=normal(4, 6).put([0, -np.inf], [(1, 2), -np.inf], [(2, 0), np.inf])
        ),
        heads((), 4, 6, 8, q=normal(4, 8).put([(1, 3), np.nan])),
        heads((), 6, 6, 8, k=normal(6, 8).put([(4, 0), np.nan]), causal=True),
        heads((0,), 3, 4, 8),
        heads((2,), 0, 4, 8),
        heads((2,), 3, 0, 8),
        heads((2,), 3, 4, 8, 0),
        heads((2,), 3, 4, 0, 5, scale=1.0),
        heads((2,), 35, 35, 8, window=(3, 2)),
        heads((), 20, 9, 8, window=(1, 0), q_offset=-4, mask=mask(20, 9)),
        heads((), 4, 9, 8, window=(2**40, 2**40), q_offset=-(2**31)),
        heads((), 4, 9, 8, window=(2**31 - 3, 0), q_offset=2**31 - 1),
        heads((), 9, 9, 8, k=normal(9, 8).put([(4, 0), np.nan]), window=(1, 1), softcap=2.0),
        heads((), 9, 9, 8, k=normal(9, 8).put([(4, 0), np.inf]), softcap=2.0, scale=-3.0),
        heads((2,), 3, 70, 8, softcap=1e6, bias=normal(70).put([5, -np.inf])),
        cache(3, 40, 8, [37, 3], window=(5, 9)),
        rows_first((2, 5, 3, 8), (7, 1, 8), (2, 7, 3, 4), mask=mask(3, 5, 7)),
        rows_first((2, 5, 3, 8), (2, 7, 3, 8), kv_length=indices(2, 1, low=0, high=7)),
        rows_first((2, 0, 3, 8), (2, 7, 3, 8), window=(1, 1)),
    ],
    edges=[
        *(heads((), 17, 33, head_dim) for head_dim in (1, 7, 32, 64, 80, 128, 129, 256)),
        *(heads((), n, n, 16, causal=True) for n in (1, 16, 63, 64, 65, 129)),
        *(heads((2,), queries, 131, 64) for queries in (1, 2, 5)),
        heads((), 130, 3, 8, 300),
        heads((), 33, 130, 16, causal=True, q_offset=97),
        heads((), 66, 67, 16, bias=normal(66, 67), mask=mask(66, 67)),
        heads((), 66, 67, 16, bias=normal(66, 1).wide(), mask=mask(67)),
        cache(1, 300, 32, [257, 64, 1]),
        cache(35, 140, 16, [129, 35]),
        *(heads((), 200, 200, 8, window=sides) for sides in ((0, 0), (63, 0), (64, 1), (17, 130))),
        heads((), 66, 200, 16, window=(70, 3), q_offset=131, bias=normal(66, 200), softcap=3.0),
        heads((3,), 30, 300, 8, kv_batch=(), window=(9, 0), q_offset=indices(3, low=0, high=300)),
        heads((3,), 1, 300, 8, kv_batch=(), window=(70, 0), q_offset=indices(3, low=0, high=300)),
        cache(1, 300, 32, [257, 64, 1], window=(100, 0), softcap=2.0),
    ],
    large=[
        heads((3,), 197, 197, 64),
        heads((2,), 530, 530, 64, causal=True),
        heads((4,), 70, 1100, 80, kv_batch=(2,), grouped=True, bias=normal(4, 1, 1100)),
        heads((8,), 1, 2100, 128, kv_batch=(2,), grouped=True),
        cache(1, 4200, 64, [4100, 1000]),
        cache(2, 4200, 64, [4100, 1000], window=(1500, 0)),
        rows_first((700, 4, 32), (700, 2, 32), grouped=True, window=(150, 20), softcap=4.0),
    ],
    bad=[
        Bad(ValueError, "q", "4", **SMALL | {"q": normal(4)}),
        Bad(ValueError, "k", "6", **SMALL | {"k": normal(2, 5, 6)}),
        Bad(ValueError, "v", "6", **SMALL | {"v": normal(2, 6, 4)}),
        Bad(ValueError, "k|q", "4", **SMALL | {"q": normal(4, 3, 4)}),
        Bad(ValueError, "k|q", "3", **SMALL | {"q": normal(3, 3, 4)}, grouped=True),
        Bad(ValueError, "bias", "6", **SMALL, bias=normal(3, 6)),
        Bad(ValueError, "mask", "6", **SMALL, mask=mask(6, 5)),
        Bad(ValueError, "kv_length", "7", **SMALL, kv_length=indices(7, low=0, high=5)),
        Bad(TypeError, "mask", "float32", **SMALL, mask=normal(3, 5)),
        Bad(TypeError, "bias", "float16", **SMALL, bias=normal(3, 5).of("float16")),
        Bad(TypeError, "q_offset", "float", **SMALL, causal=True, q_offset=normal()),
        Bad(TypeError, "v", "bfloat16", **SMALL | {"v": SMALL["v"].of("bfloat16")}),
        Bad(ValueError, "window", "-1", **SMALL, window=(2, -1)),
        Bad(ValueError, "window", "3", **SMALL, window=(1, 2, 3)),
        Bad(TypeError, "window", "int", **SMALL, window=4),
        Bad(TypeError, "window", "float", **SMALL, window=(1.5, 0)),
        Bad(ValueError, "softcap", "0", **SMALL, softcap=0),
        Bad(ValueError, "softcap", "inf", **SMALL, softcap=np.inf),
        Bad(ValueError, "layout", "SBHD", **SMALL, layout="SBHD"),
        Bad(ValueError, "q", "3, 4", **arguments((), 3, 5, 4), layout="BSHD"),
    ],
    strategy=samples(),
    narrow_slack=narrow_slack,
)
