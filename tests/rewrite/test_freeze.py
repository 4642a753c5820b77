"""What freeze prepares, shares and frees."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jax_devops as jd
from tests.rewrite.harness import assert_close, calls, normal
from tests.rewrite.test_products import nhwc


def layer(x, w):
    """`sinh` marks the work on the weights."""
    return jax.nn.relu(x @ jnp.sinh(w).T)


def stacked(w, x):
    def step(x, own):
        return jax.checkpoint(layer)(x, own) + jnp.sinh(w[0, 0]), x.sum()

    return lax.scan(step, x, w, reverse=True)


def looped(w, x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1], w[0])), (0, x))[1]


own_gradient = jax.custom_vjp(layer)
own_gradient.defvjp(lambda *xs: jax.vjp(layer, *xs), lambda vjp, t: vjp(2 * t))

FORMS = {
    "plain": lambda w, x: layer(layer(x, w[0]), w[1]),
    "jit with a constant": jax.jit(lambda w, x: layer(x, w[0] * np.arange(4.0))),
    "a call on the weights": lambda w, x: layer(x, jax.nn.relu(w[0])),
    "scan": stacked,
    "while": looped,
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: layer(x, w[0]), lambda: layer(-x, w[1])),
    "custom_vjp": lambda w, x: own_gradient(x, w[0]),
}


def live():
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays())


@pytest.mark.parametrize("name", FORMS)
def test_work_on_weights_is_done_once_for_all_shapes(name):
    fn, (w, *inputs) = FORMS[name], normal((2, 4, 4), (3, 4), (5, 4), (2, 1, 4))
    run, held = jd.freeze(fn, w, backend="cpu"), []
    for x in inputs:
        assert_close(run(x), fn(w, x))
        held.append(live())
    assert len(set(held)) == 1
    text = run.lower(inputs[0]).as_text()
    assert "jax_devops_cpu_gemm" in text and "sinh" not in text
    if name != "while":

        def gradient(f):
            return jax.jit(jax.grad(lambda x: jax.tree.leaves(f(x))[0].sum()))(inputs[0])

        assert_close(gradient(run), gradient(lambda x: fn(w, x)))


def test_a_norm_folds_into_large_weights_only_when_frozen():
    def fn(params, x):
        w, scale = params
        return jax.nn.relu(nhwc(x, w) * scale + 1).reshape(4, 8) @ w[0, 0] * scale

    *params, x = normal((3, 3, 8, 8), (8,), (1, 2, 2, 8))
    run = jd.freeze(fn, params, backend="cpu")
    assert calls(run, x) == ["conv + scale + bias + relu", "gemm + scale"]
    assert calls(jd.accelerate(fn, backend="cpu"), params, x) == ["conv", "gemm"]
    assert_close(run(x), fn(params, x))
    assert "multiply" not in run.lower(x).as_text()


def test_an_infinite_scale_is_not_folded():
    def fn(params, x):
        return jax.nn.relu((x @ params[0] + 1) / params[1])

    w, x = normal((4, 4), (9, 4))
    params = w, np.arange(4, dtype=np.float32)
    np.testing.assert_allclose(
        jd.freeze(fn, params, backend="cpu")(x), jax.jit(fn)(params, x), 1e-4
    )


def test_a_weight_is_not_stored_for_each_step():
    def fn(w, x):
        return lax.scan(lambda x, t: (x @ (w * jnp.cos(t)) / 8, None), x, w[0, :9])[0]

    w, x = map(jnp.asarray, normal((64, 64), (2, 64)))
    before, run = live(), jd.freeze(fn, w)
    run(x)
    assert live() - before < w.nbytes
    assert_close(run(x), fn(w, x), 4)


def test_each_layer_keeps_its_random_numbers():
    def fn(keys, x):
        return lax.scan(lambda x, key: (x + jax.random.normal(key), None), x, keys)[0]

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    assert_close(jd.freeze(fn, keys)(jnp.ones(())), fn(keys, jnp.ones(())))


def test_a_callback_in_a_branch_waits_for_the_branch():
    seen = []

    def fn(w, taken):
        return lax.cond(taken, lambda: jax.pure_callback(seen.append, w, w), lambda: w)

    assert jd.freeze(fn, jnp.ones(()))(False) == 1 and not seen


def test_a_mesh_does_not_stick():
    w, x = normal((4, 4), (4, 4))
    run = jd.freeze(lambda w, x: layer(x, w), w)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        run(jax.device_put(x, jax.P("data")))
    assert_close(run(jax.device_put(x, jax.devices()[0])), layer(x, w))


def test_weights_for_few_rows_are_neither_copied_nor_kept():
    w, x = map(jnp.asarray, normal((256, 256), (4, 256)))
    before = live()
    run = jd.freeze(lambda w, x: layer(x @ w, w), w, backend="cpu")
    run(x), run(x[:1])
    assert live() - before == w.nbytes
    del run
    assert sum(x.nbytes for x in jax.live_arrays()) == before


def test_arguments_and_results():
    traces = []

    def fn(params, x, *, gain):
        traces.append(gain)
        return params["then"](x * params["w"]) * gain, params["w"] + 1, "text"

    w = np.arange(3.0)
    run = jd.freeze(fn, {"w": w, "then": jnp.negative})
    w[:] = 9
    for gain in (1.0, 2.0):
        y, more, text = run(np.ones(3), gain=gain)
        assert (y.tolist(), more.tolist(), text) == ([0, -gain, -2 * gain], [1, 2, 3], "text")
    assert len(traces) == 1
    assert jax.vmap(lambda x: run(x, gain=1.0)[0])(np.ones((2, 3))).shape == (2, 3)


def test_effects_happen_on_every_call():
    seen = []
    run = jd.freeze(lambda w, x: (jax.debug.callback(seen.append, w + 1), x)[1], jnp.ones(()))
    run(1), run(2)
    jax.effects_barrier()
    assert seen == [2, 2]


@pytest.mark.parametrize("wrap", [lambda run: run, jax.jit])
def test_exporting_raises(wrap):
    w, x = normal((4, 4), (3, 4))
    with pytest.raises(ValueError, match=r"cannot be exported.*jd\.accelerate"):
        export.export(wrap(jd.freeze(layer, x)), disabled_checks=jd.export_checks())(w)


def test_traced_params_are_refused():
    with pytest.raises(TypeError, match=r"params must be concrete.*jd\.accelerate"):
        jax.grad(lambda w: jd.freeze(jnp.multiply, w)(2.0))(1.0)
