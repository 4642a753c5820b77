"""Shapes that reach each path of the CPU conv and its gradients, and cross their block edges."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jax_devops as jd
from jax_devops.core.compare import SUM_EPSILONS
from tests.calls import assert_within
from tests.cpu import products
from tests.table.conv import CONV, both, conv
from tests.table.im2col import pair

# As ((N, C, H, W), filters, kernel, parameters). Each runs in both layouts, under every plan.
LAYERS = {
    "pointwise": ((2, 19, 9, 7), 35, 1, {}),
    "pointwise, one pixel": ((5, 40, 1, 1), 33, 1, {}),
    "pointwise with a stride": ((2, 34, 9, 8), 33, 1, {"stride": 2}),
    "stem": ((1, 3, 61, 47), 64, 7, {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 24, 36), 70, 12, {"stride": 12}),
    "direct, channel blocks": ((3, 118, 7, 6), 37, 3, {"stride": 2, "padding": 1}),
    "direct, packed while summing": ((1, 61, 7, 4), 139, (3, 2), {"stride": (1, 2), "padding": 1}),
    "direct, filter blocks": ((1, 5, 6, 5), 263, (2, 3), {"padding": 1}),
    "direct, long rows": ((1, 6, 1, 1100), 33, (1, 5), {"padding": (0, 2)}),
    "direct, groups": ((2, 15, 9, 9), 99, 3, {"groups": 3, "dilation": 2}),
    "taps far apart": ((1, 4, 40, 45), 32, 3, {"dilation": (19, 20), "stride": (1, 2)}),
    "stride beyond the kernel": ((2, 4, 20, 23), 32, 2, {"stride": (5, 3), "padding": 4}),
    "stride and dilation": ((1, 6, 23, 25), 34, 3, {"stride": (4, 3), "dilation": (6, 2)}),
    "planar, tiny groups": ((2, 36, 19, 21), 36, 3, {"groups": 9, "padding": 1}),
    "planar, channel blocks": ((1, 35, 37, 40), 3, 3, {"padding": 1}),
    "planar, many groups": ((1, 70, 9, 36), 140, 3, {"groups": 70, "stride": 2}),
    "planar, long rows": ((1, 1, 2, 4200), 1, (2, 9), {"padding": (0, 4)}),
    "depthwise": ((2, 67, 33, 34), 67, 3, {"groups": 67, "padding": 1}),
    "depthwise with a stride": ((1, 24, 17, 19), 24, 3, {"groups": 24, "stride": 2, "padding": 1}),
    "depthwise, long rows": ((1, 16, 3, 250), 16, (2, 5), {"groups": 16, "dilation": 2}),
    "depthwise, narrow": ((3, 32, 5, 3), 32, 3, {"groups": 32, "padding": 1}),
    "winograd, many tiles": ((1, 32, 35, 70), 67, 3, {"padding": 1}),
    "winograd, odd channels": ((3, 29, 18, 19), 35, 3, {"padding": ((2, 0), (0, 5))}),
    "winograd, many weights": ((2, 131, 8, 7), 70, 3, {"padding": 1}),
    "winograd, several rounds": ((1, 32, 4, 600), 160, 3, {"padding": 1}),
}


def gradients(x, w, dy, stride=1, padding=0, dilation=1, groups=1):
    """Tap by tap, with channels first."""
    pads = [pair(side) for side in pair(padding)]
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    dx, dw = np.zeros_like(padded), np.zeros_like(w)
    images, _, height, width = dy.shape
    dy = dy.reshape(images, groups, -1, height * width)
    for i, j in itertools.product(*map(range, w.shape[2:])):
        rows, columns = (
            slice(tap * gap, tap * gap + (size - 1) * step + 1, step)
            for tap, gap, size, step in zip(
                (i, j), pair(dilation), (height, width), pair(stride), strict=True
            )
        )
        seen = padded[..., rows, columns].reshape(images, groups, -1, height * width)
        dw[..., i, j] = (dy @ seen.mT).sum(0).reshape(w.shape[:2])
        tap = w[..., i, j].reshape(groups, -1, w.shape[1])
        dx[..., rows, columns] += (tap.mT @ dy).reshape(images, -1, height, width)
    (top, _), (left, _) = pads
    return dx[..., top : top + x.shape[2], left : left + x.shape[3]], dw


on_cpu = functools.partial(jd.conv, backend="cpu")


def channels_last(x):
    return x.transpose(0, 2, 3, 1)


def filters_last(w):
    return w.transpose(2, 3, 1, 0)


@products.each_dtype
@pytest.mark.parametrize("name", LAYERS)
def test_every_path_and_its_gradients(name, dtype):
    shape, filters, kernel, parameters = LAYERS[name]
    x = products.exact_normal(0, shape)
    w = products.exact_normal(1, (filters, shape[1] // parameters.get("groups", 1), *pair(kernel)))
    bias, y = products.exact_normal(2, filters), conv(x, w, **parameters)
    dy = products.exact_normal(3, y.shape)  # Also serves as the residual.
    y = np.maximum(y + bias[:, None, None] + dy, 0)
    dx, dw = gradients(x, w, dy, **parameters)

    def passes(layout, x, w, bias, dy):
        plain = functools.partial(on_cpu, layout=layout, **parameters)
        return [plain(x, w, bias, residual=dy, activation="relu"), *jax.vjp(plain, x, w)[1](dy)]

    products.assert_matches(
        dtype,
        lambda first, last: passes("NCHW", *first) + passes("NHWC", *last),
        [(x, w, bias, dy), (channels_last(x), filters_last(w), bias, channels_last(dy))],
        [y, dx, dw, channels_last(y), channels_last(dx), filters_last(dw)],
        products.on_each_isa_and_plan,
    )


def test_a_huge_stride_and_padding_take_no_memory():
    x, w = products.exact_normal(0, (1, 3, 4, 4)), products.exact_normal(1, (40, 3, 2, 2))
    y = np.zeros((1, 40, 3, 3))
    y[..., 1, 1] = (w * x[..., :2, :2]).sum((1, 2, 3))
    far = functools.partial(on_cpu, stride=2**29, padding=2**29)
    products.assert_matches(
        "float32",
        lambda first, last: [far(*first), far(*last, layout="NHWC")],
        [(x, w), (channels_last(x), filters_last(w))],
        [y, channels_last(y)],
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_an_extreme_input_reaches_only_its_own_windows(value):
    shape, filters, _, parameters = LAYERS["planar, tiny groups"]
    x = products.exact_normal(0, shape)
    w = products.exact_normal(1, (filters, shape[1] // parameters.get("groups", 1), 3, 3)) / 8
    x[0, 1, 5, 5] = value
    with np.errstate(invalid="ignore"):
        expected, sizes = conv(x, w, **parameters), conv(abs(x), abs(w), **parameters)
    run = functools.partial(on_cpu, **parameters)
    for isa, y in products.on_each_isa(run, x.astype(np.float32), w.astype(np.float32)):
        assert_within(y, expected, SUM_EPSILONS * sizes, note=isa)


@pytest.mark.ci
def test_threads_change_no_bit():
    samples = [sample for *layer, rest in LAYERS.values() for sample in both(*layer, **rest)]
    products.assert_threads_change_no_bit(CONV, samples, gradients=True)
