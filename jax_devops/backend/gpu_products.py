"""Workspace for the GPU kernels of gemm, conv and conv's gradients.

These are upper bounds on what ffi/gpu/launchers/product can use on any GPU. With less, it makes
fewer splits or loads single elements, and is still right.
"""

import math
from collections.abc import Callable

import jax

from jax_devops.backend.base import KernelCall

# Partial sums that keep the largest GPU busy: about two tiles for each of 304 compute units.
_BUSY_SUMS = 5 << 20
# A shorter share of the summed axis costs more to write and add than it saves.
_SPLIT_TERMS = 128
_MOST_SPLITS = 512
# As in launchers/product/gemm.cc and correlation.h.
_REPACK_REUSE, _REPACK_ELEMENTS, _DEPTHWISE_WEIGHTS = 128, 1 << 14, 8
# Each part of the workspace is rounded up to this.
_SLACK = 128


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _partials(examples: int, m: int, n: int, k: int, itemsize: int) -> int:
    sums = examples * max(m * _round_up(n, 8), n * _round_up(m, 8))
    splits = min(k // _SPLIT_TERMS, _BUSY_SUMS // max(sums, 1), _MOST_SPLITS)
    return splits * sums * max(itemsize, 4) if splits > 1 else 0


def _is_ragged(array: jax.ShapeDtypeStruct, size: int) -> bool:
    return bool(size * array.dtype.itemsize % 16)


def _repacked(array: jax.ShapeDtypeStruct, channels: int) -> int:
    """The bytes of a copy in which every run of `channels` is padded to 16 bytes."""
    if array.size == 0 or array.dtype.itemsize == 8:
        return 0
    return array.size // channels * _round_up(channels * array.dtype.itemsize, 16) + _SLACK


def _gemm(call: KernelCall) -> int:
    (a, b, *_), (out,) = call.operands, call.results
    *batch, m, n = out.shape
    k = a.shape[-2 if call.attributes["trans_a"] else -1]
    # With b shared, the examples are the rows of one product.
    if math.prod(b.shape[:-2]) == 1 and not call.attributes["trans_a"]:
        batch, m = [], math.prod(batch) * m
    copies = sum(
        _repacked(array, array.shape[-1])
        for array, size, reuse in [(a, m, n), (b, n, m)]
        if _is_ragged(array, array.shape[-1])
        and reuse >= _REPACK_REUSE
        and size * k >= _REPACK_ELEMENTS
    )
    return copies + _partials(math.prod(batch), m, n, k, out.dtype.itemsize)


def _conv(call: KernelCall) -> int:
    first, second, result = *call.operands[:2], call.results[0]
    x, w, y = {
        "conv": (first, second, result),
        "conv_input_grad": (result, second, first),
        "conv_weight_grad": (first, result, second),
    }[call.op]
    if 0 in (x.size, w.size, y.size):
        return 0
    last, groups = call.attributes["channels_last"], call.attributes["groups"]
    channels, filters = w.shape[-2 if last else -3], w.shape[-1 if last else -4] // groups
    taps = math.prod(w.shape[-4:-2] if last else w.shape[-2:])
    itemsize = x.dtype.itemsize
    depthwise = channels * filters <= _DEPTHWISE_WEIGHTS

    def image_copy(image: jax.ShapeDtypeStruct, size: int) -> int:
        return 0 if depthwise or (last and not _is_ragged(image, size)) else _repacked(image, size)

    if call.op == "conv_weight_grad":
        examples = w.size // (taps * channels * filters)
        pixels = math.prod(y.shape[-4:]) // (groups * filters)
        rows = taps * (channels if depthwise else _round_up(channels, 8))
        copies = image_copy(x, channels) + image_copy(y, filters)
        return copies + _partials(examples, rows, filters, pixels, itemsize)
    if depthwise:
        return 0
    summed, kept = (channels, filters) if call.op == "conv" else (filters, channels)
    copies = image_copy(first, summed)
    if not last or _is_ragged(w, summed) or _is_ragged(w, filters):
        copies += _repacked(w, summed)
    pixels = result.size // (groups * kept)
    return copies + _partials(groups, pixels, kept, taps * summed, itemsize)


WORKSPACE: dict[str, Callable[[KernelCall], int]] = {
    "gemm": _gemm,
    "conv": _conv,
    "conv_input_grad": _conv,
    "conv_weight_grad": _conv,
}
