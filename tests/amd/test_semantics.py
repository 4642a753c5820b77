"""Compiled arithmetic gives NumPy's bits on the emulator, subnormals and NaNs included."""

import numpy as np
import pytest
from jax.numpy import bfloat16

from tests import amd
from tests.amd.probes import HipError, Probes

COUNT = 128 * 128


@pytest.fixture(scope="module", params=["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def probes(request, tmp_path_factory):
    return Probes("semantics", request.param, tmp_path_factory.mktemp("semantics"))


def operands(dtype, count=COUNT):
    """Random bits of every magnitude, and for floats every pair of special values."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, (2, count * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    if not np.issubdtype(dtype, np.floating):
        return x, y >> rng.integers(0, 8 * y.itemsize, count).astype(dtype)
    info = np.finfo(dtype)
    special = np.array(
        [0, 1, 3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype
    )
    special = np.concatenate([special, -special])
    x[:256], y[:256] = np.repeat(special, 16), np.tile(special, 16)
    return x, y


def swapped(x):
    return x.reshape(-1, 2)[:, ::-1].ravel()


def truncating(a, b):
    return np.where(b > 0, (a - np.fmod(a, b)) // b, 0)


MAPS = {
    "divide_f32": ("f4", np.divide),
    "divide_f64": ("f8", np.divide),
    "divide_i32": ("i4", truncating),
    "divide_i64": ("i8", truncating),
    "remainder_u64": ("u8", np.remainder),
    "sqrt_f32": ("f4", lambda a, b: np.sqrt(a)),
    "sqrt_f64": ("f8", lambda a, b: np.sqrt(a)),
    "max_f32": ("f4", lambda a, b: np.nan_to_num(np.maximum(-a, abs(b)), posinf=np.inf)),
    "f32_to_f16": ("f4", lambda a, b: a.astype("f2")),
    "f32_to_bf16": ("f4", lambda a, b: a.astype(bfloat16)),
    "f64_to_f16": ("f8", lambda a, b: a.astype("f2")),
    "f16_to_f32": ("f2", lambda a, b: a.astype("f4") * b + 1),
    "i64_to_f32": ("i8", lambda a, b: a.astype("f4")),
    "u64_to_f64": ("u8", lambda a, b: a.astype("f8")),
    "packed_f16": ("f2", lambda a, b: swapped(a) * -b),
    "packed_f32": ("f4", lambda a, b: swapped(a) - np.repeat(b[::2], 2)),
    "packed_i16": ("i2", lambda a, b: np.maximum(a * swapped(b), b >> 3)),
    "bytes": ("u4", lambda a, b: (a >> 8 & 255) * (b >> 24) + a.byteswap()),
}


@pytest.mark.parametrize("kernel", MAPS)
def test_arithmetic(probes, kernel):
    dtype, reference = MAPS[kernel]
    x, y = operands(dtype, 2 * COUNT if kernel.startswith("packed") else COUNT)
    with np.errstate(all="ignore"):
        want = reference(x, y)
        got = np.zeros_like(want)
        probes.launch(kernel, x, y, got, grid=(COUNT // 128, 1, 1))
        wrong = (got != want) & ((got == got) | (want == want))
    assert not wrong.any(), (x[wrong], y[wrong], got[wrong], want[wrong])


def test_scalar_unit(probes):
    x, y = operands("u8", 256)
    z = np.zeros_like(x)
    probes.launch("uniform_divide", x, y, z, grid=(len(x), 1, 1), block=(1, 1, 1))
    leading = np.array([64 - int(a | 1).bit_length() for a in x], "u8")
    shifted = (y.view("i8") >> (x & 63).view("i8")).view("u8")
    np.testing.assert_array_equal(z, x // (y | 1) + leading + shifted)


def test_atomics_and_scans(probes):
    x = np.arange(1, 101, dtype="i4")
    total, before = np.zeros(1, "i4"), np.zeros_like(x)
    probes.launch("tickets", x, total, before, block=(100, 1, 1))
    assert total[0] == x.sum()
    np.testing.assert_array_equal(before, x.cumsum() - x)


def test_constants_in_the_code_object(probes):
    z = np.zeros(128, "i4")
    probes.launch("primes", z)
    np.testing.assert_array_equal(z, [11, 13, 17, 19] * 32)


def test_every_work_item_learns_its_position(probes):
    z = np.zeros(12 * 24, "i4")
    probes.launch("positions", z, grid=(2, 3, 2), block=(4, 3, 2))
    np.testing.assert_array_equal(z, 3 + 2 * 4)


@pytest.mark.parametrize(("stride", "ways"), [(1, 1), (2, 2), (32, 32), (33, 1)])
def test_profile_counts_bytes_and_bank_conflicts(probes, stride, ways):
    x, z = np.zeros(64, "f4"), np.zeros(128, "f4")
    with amd.launches(profile=True) as launches:
        probes.launch("strided", x, z, stride, lds=512 * stride)
    (launch,) = launches
    assert sum(line.bytes_read for line in launch.profile) == x.nbytes
    assert sum(line.bytes_written for line in launch.profile) == z.nbytes
    assert [line.conflict_ways for line in launch.profile if line.conflict_ways] == [ways, 1]


# From AMD's matrix instruction calculator: (lanes, element) of A[i][k], and (lane, register) of
# D[i][j]. B is laid out as A, with j for i.
LAYOUTS = {
    "gfx9": {
        (16, 4, "f4"): (lambda i, k: ([16 * k + i], 0), lambda i, j: (i // 4 * 16 + j, i % 4)),
        (16, 16, "f2"): (
            lambda i, k: ([k // 4 * 16 + i], k % 4),
            lambda i, j: (i // 4 * 16 + j, i % 4),
        ),
        (32, 8, "f2"): (
            lambda i, k: ([k // 4 * 32 + i], k % 4),
            lambda i, j: (i // 4 % 2 * 32 + j, i // 8 * 4 + i % 4),
        ),
    },
    "gfx11": {
        (16, 16, "f2"): (lambda i, k: ([i, i + 16], k), lambda i, j: (i % 2 * 16 + j, i // 2)),
    },
    "gfx12": {
        (16, 16, "f2"): (
            lambda i, k: ([k // 4 % 2 * 16 + i], k // 8 * 4 + k % 4),
            lambda i, j: (i // 8 * 16 + j, i % 8),
        ),
    },
}


def test_matrix_instructions_have_amds_layouts(probes):
    rng = np.random.default_rng(0)
    for (size, depth, dtype), (operand, result) in LAYOUTS[probes.architecture[:-2]].items():
        a, b = rng.integers(-9, 10, (2, size, depth))
        c = rng.integers(-9, 10, (size, size))
        lanes, element = operand(*np.indices(a.shape))
        registers = np.zeros((2, probes.lanes, np.max(element) + 1), dtype)
        for lane in lanes:
            registers[:, lane, element] = a, b
        where = result(*np.indices(c.shape))
        d = np.zeros((probes.lanes, c.size // probes.lanes), "f4")
        d[where] = c
        kernel, block = f"product_{size}x{size}x{depth}", (probes.lanes, 1, 1)
        probes.launch(kernel, *registers, d, block=block)
        np.testing.assert_array_equal(d[where], a @ b.T + c)
        if len(lanes) > 1:
            registers[0, -1, 0] += 1
            with pytest.raises(HipError, match="both halves"):
                probes.launch(kernel, *registers, d, block=block)
