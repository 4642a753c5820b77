"""quantize, and the format that users store."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jax_devops as jd
from tests.rewrite.harness import normal

# Written by the first release of the format, and never again. Each also holds its `matrix`.
STORED = Path(__file__).parent / "stored"


def as_documented(arrays):
    """The matrix, read element by element as docs/quantize.md says."""
    _, bits, group_size, rows, columns = arrays["header"]
    k, j = np.arange(rows)[:, None], np.arange(columns)
    group, place = k // group_size, k % group_size * bits
    word = arrays["values"][..., j // 16, group, place // 32, j % 16]
    value = (word >> place % 32) % 2**bits - 2 ** (bits - 1)
    return value.astype(np.float32) * arrays["scales"][..., j // 16, group, j % 16]


@pytest.mark.parametrize(
    "bits, group_size", [(8, 32), (4, 32), (4, 5), (8, None), (8, 1), (4, 999)]
)
def test_each_group_is_rounded_to_its_own_scale(bits, group_size):
    (w,) = normal((2, 70, 19))
    w = w * np.logspace(-30, 30, 19, dtype=np.float32)
    w[0, :40] = 0
    q = jd.quantize(w, bits=bits, group_size=group_size)
    found, size = q.dequantize(), min(group_size or 70, 70)
    assert (q.shape, q.bits, q.group_size, found.dtype) == (w.shape, bits, size, np.float32)
    np.testing.assert_array_equal(found, as_documented(q.to_arrays()))
    for start in range(0, 70, size):
        given, kept = (np.float64(x[:, start : start + size]) for x in (w, np.asarray(found)))
        step = np.abs(given).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
        assert (np.abs(kept - given) <= 0.5001 * step).all()
        np.testing.assert_allclose(np.abs(kept).max(1), np.abs(given).max(1), rtol=1e-6)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_ends_of_float32(bits):
    w = np.array([[np.finfo(np.float32).max, 2e-38]], np.float32)
    np.testing.assert_allclose(jd.quantize(w, bits=bits).dequantize(), w, rtol=1e-6, atol=2e-38)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_what_is_not_finite_is_refused_or_spoils_its_group(bad):
    w = np.ones((64, 3), np.float32)
    w[40, 1] = bad
    with pytest.raises(ValueError, match=r"w must be finite .* in 1 of its groups"):
        jd.quantize(w)
    found = np.isnan(jax.jit(jd.quantize)(w).dequantize())
    assert found[32:, 1].all() and found.sum() == 32


@pytest.mark.parametrize(
    "error, message, w, options",
    [
        (ValueError, "bits must be 8 or 4, got 3", np.ones((2, 2)), {"bits": 3}),
        (TypeError, "bits must be an int", np.ones((2, 2)), {"bits": 8.0}),
        (ValueError, "group_size must be at least 1", np.ones((2, 2)), {"group_size": 0}),
        (ValueError, "w must have rank 2", np.ones(2), {}),
        (TypeError, "dtype of w", np.ones((2, 2), np.int8), {}),
    ],
)
def test_bad_arguments(error, message, w, options):
    with pytest.raises(error, match=message):
        jd.quantize(w, **options)


def test_it_is_mapped_over_like_an_array():
    (w,) = normal((3, 40, 20), dtype=jnp.bfloat16)
    q = jax.vmap(jd.quantize)(w)
    assert q.shape == w.shape
    np.testing.assert_array_equal(
        jax.lax.map(jd.Quantized.dequantize, q), jd.quantize(w).dequantize()
    )


def test_saving_and_restoring(tmp_path):
    q = jd.quantize(normal((2, 40, 20))[0], bits=4, group_size=24)
    np.savez(tmp_path / "q.npz", **q.to_arrays())
    save_file(q.to_arrays(), tmp_path / "q.safetensors")
    swapped = {name: x.astype(x.dtype.newbyteorder()) for name, x in q.to_arrays().items()}
    with np.load(tmp_path / "q.npz") as archive:
        sources = [archive, load_file(tmp_path / "q.safetensors"), swapped]
        restored = [*map(jd.Quantized.from_arrays, sources), pickle.loads(pickle.dumps(q))]
    for each in restored:
        assert jax.tree.structure(each) == jax.tree.structure(q)
        np.testing.assert_array_equal(each.dequantize(), q.dequantize())


@pytest.mark.parametrize("name", ["version1_8bits", "version1_4bits"])
def test_a_stored_sample_opens(name):
    with np.load(STORED / f"{name}.npz") as stored:
        q, matrix = jd.Quantized.from_arrays(stored), stored["matrix"]
        np.testing.assert_array_equal(as_documented(stored), matrix)
    np.testing.assert_array_equal(q.dequantize(), matrix)
    np.testing.assert_array_equal(jd.gemm(np.eye(q.shape[-2], dtype=np.float32), q), matrix)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("scales", None, "arrays must have"),
        ("header", lambda x: x + np.array([1, 0, 0, 0, 0]), "must be 1, got 2; a later release"),
        ("header", lambda x: x[:4], r"header must be \[version"),
        ("header", np.float32, "header must be a list of integers"),
        ("header", lambda _: np.array([1, 5, 32, 40, 20]), "bits must be 8 or 4"),
        ("header", lambda _: np.array([1, 8, 0, 40, 20]), "group_size must be at least 1"),
        ("header", lambda _: np.array([1, 8, 32, -1, 20]), "K must be at least 0"),
        ("header", lambda _: np.array([1, 4, 32, 40, 20]), "values .* must have shape"),
        ("values", np.int64, "values .* must be uint32, got int64"),
        ("values", np.ravel, "values .* must have shape"),
        ("scales", np.float64, "scales .* must be float32, got float64"),
        ("scales", lambda x: x[0], "scales .* must have shape"),
    ],
)
def test_a_malformed_one_is_refused(name, change, message):
    arrays = jd.quantize(np.ones((40, 20))).to_arrays()
    old = arrays.pop(name)
    with pytest.raises((TypeError, ValueError), match=f"from_arrays: .*{message}"):
        jd.Quantized.from_arrays(arrays | ({name: change(old)} if change else {}))
