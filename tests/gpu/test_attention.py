"""How attention's launcher divides its work."""

import pytest

from jax_devops.backend import gpu
from tests import amd
from tests.gpu.case import check
from tests.gpu.cases_attention import attention

pytestmark = pytest.mark.parametrize("architecture", amd.ARCHITECTURES[:1])


def launches_of(case, architecture):
    with amd.activate(architecture), amd.launches() as launches:
        check(case, "hip")
    return [(launch.kernel, launch.grid[0]) for launch in launches]


# One split of one query takes 4 parts of 64 + 2 floats.
@pytest.mark.parametrize(("size", "splits"), [(1055, 0), (1056, 1), (3200, 3), (1 << 20, 5)])
def test_keys_are_split_as_far_as_the_workspace_allows(architecture, size, splits, monkeypatch):
    monkeypatch.setattr(gpu.HIP, "workspace", lambda call: size)
    # Lowerings are cached, so each size has a shape of its own.
    found = launches_of(attention("decode", "float32", 1, 650 + splits, 8), architecture)
    split = [("attention_decode_64_f32", splits), ("attention_merge_f32", 1)]
    assert found == (split if splits else [("attention_64_f32", 1)])


def test_grouped_heads_share_a_block(architecture):
    case = attention("grouped", "bfloat16", 2, 100, 8, heads=(24,), kv=(3,), grouped=True)
    assert launches_of(case, architecture)[0] == ("attention_decode_64_bf16", 3)
