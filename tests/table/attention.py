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
):
    """The probabilities, the values that they weigh, and the sizes of the scores' terms."""
    if grouped:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = 1 / np.sqrt(q.shape[-1]) if scale is None else scale
    query, key = np.arange(q.shape[-2])[:, None], np.arange(k.shape[-2])
    stored = key < np.asarray(len(key) if kv_length is None else kv_length)[..., None, None]
    seen = stored & mask
    if causal:
        seen = seen & (key <= query + np.asarray(q_offset, np.int64)[..., None, None])
    scores = np.where(seen, scale * q @ k.mT + bias, -np.inf)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - top)
    p = np.where(top == -np.inf, 0, weights / weights.sum(-1, keepdims=True))
    sizes = sum_slack(q.shape[-1]) * abs(scale) * np.abs(q) @ np.abs(k).mT + 2 * np.abs(bias)
    return p, np.where(stored.mT, v, 0), np.where(p > 0, sizes, 0)


def attention(**arguments):
    p, v, _ = weigh(**arguments)
    return p @ v


def slack(**arguments):
    # A score's error scales its own probability, and through the row's sum all the others.
    p, v, errors = weigh(**arguments)
    shared = (p * errors).sum(-1, keepdims=True) + sum_slack(p.shape[-1])
    return (p * (errors + shared)) @ np.abs(v)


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


def mask(*shape):
    return normal(*shape).of("bool")


def cache(queries, keys, head_dim, lengths):
    """A key-value cache with NaN wherever nothing has been stored yet."""
    unwritten = [[np.s_[index, length:], np.nan] for index, length in enumerate(lengths)]
    rows = normal(len(lengths), keys, head_dim).put(*unwritten)
    ends = {"kv_length": given(lengths), "q_offset": given(np.subtract(lengths, queries))}
    ends = {name: tensor.of("int32") for name, tensor in ends.items()}
    return heads((len(lengths),), queries, keys, head_dim, k=rows, v=rows, causal=True, **ends)


@st.composite
def samples(draw):
    batch, queries, keys = draw(shapes(0, 2, 2)), draw(sizes(70)), draw(sizes(70))
    rest = {"causal": draw(st.booleans()), "kv_batch": draw(broadcastable(batch))}
    for name, tensor in (("bias", normal), ("mask", mask)):
        if draw(st.booleans()):
            rest[name] = tensor(*draw(broadcastable((*batch, queries, keys))))
    if draw(st.booleans()):
        rest["kv_length"] = indices(*draw(broadcastable(batch)), low=0, high=keys)
    if rest["causal"]:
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
    ],
    large=[
        heads((3,), 197, 197, 64),
        heads((2,), 530, 530, 64, causal=True),
        heads((4,), 70, 1100, 80, kv_batch=(2,), grouped=True, bias=normal(4, 1, 1100)),
        heads((8,), 1, 2100, 128, kv_batch=(2,), grouped=True),
        cache(1, 4200, 64, [4100, 1000]),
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
    ],
    strategy=samples(),
    narrow_slack=narrow_slack,
)
