"""Hypothesis strategies that several ops share."""

from hypothesis import strategies as st


def sizes(largest, smallest=1):
    """Spread evenly: `st.integers` would spend most of a short run on its bounds."""
    return st.sampled_from(range(smallest, largest + 1))


def shapes(min_rank=0, max_rank=3, largest=12):
    return st.lists(sizes(largest), min_size=min_rank, max_size=max_rank).map(tuple)


def pairs(largest, smallest=1):
    return st.tuples(sizes(largest, smallest), sizes(largest, smallest))


def axes(rank):
    return sizes(rank - 1, -rank)


@st.composite
def broadcastable(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(sizes(len(shape), 0)) :]
    return tuple(1 if draw(st.booleans()) else size for size in kept)


activations = st.sampled_from([None, "relu", "gelu", "silu", "gelu_exact"])
