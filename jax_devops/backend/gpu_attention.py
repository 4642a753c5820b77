"""The workspace of GPU attention, which holds partial results when the keys are split."""

import math

from jax_devops.backend.base import KernelCall

# These follow ffi/gpu/launchers/attention.cc, which splits as far as the workspace allows.
_FEW_QUERIES = 32
_LEAST_SPLIT_KEYS = 128
_PARTS_PER_SPLIT = 4
# With more queries than this in all, the largest GPU is busy without splitting.
_MOST_STARVED_QUERIES = 8192
# Enough splits to fill a GPU, and the most that is worth spending on a single one.
_AMPLE_BYTES = 16 << 20
_MOST_BYTES = 256 << 20


def attention_workspace(call: KernelCall) -> int:
    q, k, v = call.operands[:3]
    axis = call.attributes["sequence_axis"]
    features = max(q.shape[-1], v.shape[-1], 64)
    queries = math.prod(call.results[0].shape[:-1])
    splits = max(k.shape[axis] // _LEAST_SPLIT_KEYS, 1)
    may_starve = queries <= _MOST_STARVED_QUERIES and splits >= 4
    if q.dtype == "float64" or features > 256 or not (q.shape[axis] <= _FEW_QUERIES or may_starve):
        return 0
    width = 1 << (features - 1).bit_length()
    split_bytes = queries * _PARTS_PER_SPLIT * (width + 2) * 4
    if split_bytes > _MOST_BYTES:
        return 0
    return min(splits * split_bytes, max(split_bytes, _AMPLE_BYTES))
