"""The tile layer's fragment layouts. NVIDIA's are held to the formulas of the PTX ISA manual.

Those are in its sections "Matrix Fragments for mma.m16n8k16 with floating point type" and
"Warp-level matrix load instruction: ldmatrix". The emulator checks AMD's by running them.
"""

import itertools
import json
import os
import shlex
import subprocess

import pytest

from tests.native import ROOT

LANES = range(32)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    program = tmp_path_factory.mktemp("layouts") / "layouts"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    source = ROOT / "tests" / "gpu" / "layouts.cc"
    subprocess.run([*compiler, "-std=c++20", "-I", ROOT / "ffi", source, "-o", program], check=True)
    lines = subprocess.check_output([program]).splitlines()
    return {layout["name"]: layout for layout in map(json.loads, lines)}


def manual_a(lane, i):
    """The row and term of A's element i."""
    group, thread = divmod(lane, 4)
    return group + (0 if i < 2 or 4 <= i < 6 else 8), thread * 2 + (i & 1) + (8 if i >= 4 else 0)


def manual_b(lane, i):
    """The term and column of B's element i."""
    group, thread = divmod(lane, 4)
    return thread * 2 + (i & 1) + (8 if i >= 2 else 0), group


def manual_c(lane, i):
    """The row and column of the accumulator's element i."""
    group, thread = divmod(lane, 4)
    return group + (8 if i >= 2 else 0), thread * 2 + (i & 1)


def ldmatrix(addresses, lane, transposed):
    """The places in a tile of the eight elements that `lane` gets from an x4 load."""
    places = []
    for matrix, half in itertools.product(range(4), range(2)):
        row, column = lane // 4, lane % 4 * 2 + half
        if transposed:
            row, column = column, row
        tile_row, tile_column = addresses[8 * matrix + row]
        places.append((tile_row, tile_column + column))
    return places


def loaded(layouts, side, lane, transposed):
    """As (row or column, term), whichever way the tile lies."""
    places = ldmatrix(layouts["mma"][side][transposed], lane, transposed)
    return [place[::-1] if transposed else place for place in places]


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_gives_mma_its_a(layouts, transposed):
    for lane in LANES:
        assert loaded(layouts, "a", lane, transposed) == [manual_a(lane, i) for i in range(8)]


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_gives_the_left_and_then_the_right_mma_its_b(layouts, transposed):
    for lane in LANES:
        one = [manual_b(lane, i) for i in range(4)]
        both = [(left + column, term) for left in (0, 8) for term, column in one]
        assert loaded(layouts, "b", lane, transposed) == both


def test_sums_lie_where_mma_puts_them(layouts):
    # The registers that MatrixMultiply hands to each instruction.
    for lane, (left, registers) in itertools.product(LANES, [(0, (0, 1, 4, 5)), (8, (2, 3, 6, 7))]):
        for i, register in enumerate(registers):
            row, column = manual_c(lane, i)
            assert layouts["mma"]["sums"][lane][register] == [row, left + column]


def test_sums_become_the_next_a_within_their_lane(layouts):
    # The order in which ToOperand packs them.
    for lane in LANES:
        sums = layouts["mma"]["sums"][lane]
        packed = [tuple(sums[register]) for register in (0, 1, 4, 5, 2, 3, 6, 7)]
        assert packed == [manual_a(lane, i) for i in range(8)]


@pytest.mark.parametrize("name", ["mfma", "wmma11", "wmma12", "fma32", "fma64", "mma"])
def test_lanes_hold_every_sum_once_and_share_rows_as_declared(layouts, name):
    sums, row_lanes = layouts[name]["sums"], layouts[name]["row_lanes"]
    held = sorted(tuple(place) for places in sums for place in places)
    assert held == list(itertools.product(range(16), repeat=2))
    rows = [{row for row, _ in places} for places in sums]
    for a, b in itertools.combinations(range(len(sums)), 2):
        assert rows[a] & rows[b] == (set() if (a ^ b) & ~row_lanes else rows[a])
