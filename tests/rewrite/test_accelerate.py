"""accelerate among JAX's transformations, and the arguments that it takes."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_devops as jd
from tests.devices import LEADERS, on
from tests.rewrite.harness import accelerate, assert_close, calls, check, normal, reasons

LAYER = "gemm + relu"
BLOCK = ["attention + causal", LAYER, "rms_norm"]


def layer(x, w):
    return jax.nn.relu(x @ w)


def block(x, w):
    x = layer(x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3), w)
    scores = jnp.where(jnp.tri(x.shape[-2], dtype=bool), x @ x.mT / 8, -1e9)
    return jax.nn.softmax(scores) @ x


@jax.custom_vjp
def doubled_gradient(x, w):
    return layer(x, w)


doubled_gradient.defvjp(lambda *xs: jax.vjp(layer, *xs), lambda vjp, t: vjp(2 * t))
doubled_tangent = jax.custom_jvp(layer)
doubled_tangent.defjvp(lambda xs, ts: jax.jvp(layer, xs, tuple(2 * t for t in ts)))

AROUND = {
    "jit with a constant": (jax.jit(lambda x, w: layer(x, w) * np.arange(4.0)), [LAYER]),
    "scan": (
        lambda x, w: lax.scan(lambda x, w: (layer(x, w), x), x, w * jnp.ones((2, 1, 1))),
        [LAYER] * 2,
    ),
    "cond": (lambda x, w: lax.cond(w[0, 0] > 0, layer, jnp.matmul, x, w), ["gemm", LAYER]),
    "checkpoint": (jax.checkpoint(block), BLOCK),
    "vmap": (jax.vmap(block, (0, None)), BLOCK),
    "custom_vjp": (doubled_gradient, [LAYER]),
    "custom_jvp": (doubled_tangent, [LAYER]),
    "accelerate": (lambda x, w: accelerate(layer)(x, w) @ w, ["gemm", "gemm"]),
    "our own op": (lambda x, w: jd.softmax(layer(x, w)), [LAYER, "softmax"]),
}


@pytest.fixture
def args():
    return normal((4, 3, 4), (4, 4))


@pytest.mark.parametrize("name", AROUND)
def test_within(name, args):
    fn, expected = AROUND[name]
    check(fn, args, expected)


def test_within_while(args):
    def fn(x, w):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1], w)), (0, x))

    assert calls(accelerate(fn), *args) == [LAYER]
    assert_close(accelerate(fn)(*args), fn(*args))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(f, (1, None)),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w.T)),
        lambda f: jax.hessian(lambda x, w: f(x, w).sum(), 1),
        lambda f: jax.vmap(jax.grad(lambda x, w: jax.checkpoint(f)(x, w).sum(), 1), (0, None)),
    ],
    ids=["vmap", "jvp", "hessian", "per-example gradients"],
)
def test_around(transform, args):
    got, want = (jax.jit(transform(f))(*args) for f in (accelerate(block), block))
    assert_close(got, want, 4)


@pytest.mark.parametrize(
    "policy",
    [
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names("kept"),
        jax.checkpoint_policies.nothing_saveable,
    ],
)
def test_a_policy_saves_what_it_saved(policy, capsys):
    def mlp(x, w, v):
        return jnp.sin(jax.nn.gelu(checkpoint_name(layer(x, w) @ v, "kept") + 1) @ w[:3]).sum()

    def saved(fn):
        print_saved_residuals(fn, *normal((2, 5, 4), (4, 6), (6, 3)))
        lines = capsys.readouterr().out.splitlines()
        return sorted(line.split()[0] for line in lines if "argument" not in line)

    fn = jax.checkpoint(mlp, policy=policy)
    assert saved(accelerate(fn)) == saved(fn)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_where_it_is(kind, args):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        x, w = jax.device_put(args[0], P("data")), args[1]
        check(block, (x, w), BLOCK)
        compiled = jax.jit(accelerate(block)).lower(x, w).compile()
        assert compiled(x, w).sharding.is_equivalent_to(x.sharding, 3)
        assert "all-gather" not in compiled.as_text()


def test_sharded_features(args):
    def fn(x, w):
        y = jnp.einsum("bsd,de->bse", x, w, out_sharding=P(None, None, "model")) + 1
        return y * lax.rsqrt((y * y).mean(-1, keepdims=True))

    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Explicit,))):
        x, w = jax.device_put(args, [P(None, None, "model"), P("model")])
        check(fn, (x, w), ["gemm + bias"])
        assert "must not be sharded" in reasons(accelerate(fn), x, w)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_inside_and_outside(check_vma, args):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    spread = jax.shard_map(
        mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), check_vma=check_vma
    )
    check(spread(block), args, BLOCK)
    assert "jax_devops_cpu_attention" in jax.jit(spread(accelerate(block))).lower(*args).as_text()
    assert_close(jax.jit(spread(accelerate(block)))(*args), jax.jit(spread(block))(*args))


def test_export_with_a_symbolic_batch(args):
    (n,) = export.symbolic_shape("n")
    types = jax.ShapeDtypeStruct((n, 3, 4), np.float32), args[1]
    exported = export.export(jax.jit(accelerate(block)), disabled_checks=jd.export_checks())(*types)
    assert "jax_devops_cpu_attention" in exported.mlir_module()
    assert_close(exported.call(*args), block(*args))


def test_effects_stay_in_order(args):
    seen = []

    def fn(x, w, total):
        jax.debug.callback(lambda z: seen.append(z.min()), z := x @ w, ordered=True)
        jax.debug.callback(lambda y: seen.append(y.min()), y := jax.nn.relu(z), ordered=True)
        total[...] += y

    total = jax.new_ref(jnp.ones_like(args[0]))
    assert accelerate(fn)(*args, total) is None
    jax.effects_barrier()
    assert seen[0] < 0 == seen[1]
    assert_close(total[...], 1 + layer(*args))


def test_weak_types_and_strict_modes(args):
    weak = jnp.full((3, 3), 2.0)
    assert jax.typeof(accelerate(layer)(weak, weak)) == jax.typeof(layer(weak, weak))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check(lambda x, w: block(x[0], w), args, BLOCK)
        check(lambda x, w: x[0] @ w.astype("bfloat16").astype("float32"), args, ["gemm"])


def test_names_and_lines_reach_the_compiler(args):
    def fn(x, w):
        with jax.named_scope("encoder"):
            return jax.jit(layer)(x, w)

    text = jax.jit(accelerate(fn)).lower(*args).compile().as_text()
    assert any("custom-call" in line and "encoder" in line for line in text.splitlines())
    assert "test_accelerate.py" in text


def test_other_leaves_reach_the_function_as_they_are(args):
    traces = []

    @accelerate
    def fn(x, *, w, options):
        """Its own."""
        traces.append(options)
        return {"y": options["then"](x @ w), "n": options["n"], "text": "done"}

    for n in (1, 1, True, 1.0, 0.0, -0.0):
        result = fn(args[0], w=args[1], options={"n": n, "then": jax.nn.relu})
        assert repr(result["n"]) == repr(n) and result["text"] == "done"
    assert len(traces) == 5
    assert fn.__doc__ == "Its own." and "options" in inspect.signature(fn).parameters


def test_an_object_that_changes_between_calls_is_read_again(args):
    class Model:
        @accelerate
        def __call__(self, x):
            return layer(x, self.w)

        def method(self, x):
            return layer(x, self.w)

    model, (x, w) = Model(), args
    call = accelerate(lambda method, x: method(x))
    for model.w in (w, -w):
        assert_close(call(model.method, x), layer(x, model.w))
        assert_close(model(x), layer(x, model.w))


def test_changing_an_argument_raises():
    def fn(state):
        state["count"] += 1

    with pytest.raises(ValueError, match=r"must be pure.*nnx\.split"):
        jd.accelerate(fn)({"count": jnp.zeros(())})


def test_bad_arguments():
    with pytest.raises(TypeError, match="accelerate: fn must be callable"):
        jd.accelerate(3)
    with pytest.raises(ValueError, match="accelerate: backend must be one of"):
        jd.accelerate(layer, backend="tpu")
    if not jd.backends()["cuda"]:
        with pytest.raises(jd.BackendError, match="'cuda' is not available"):
            jd.accelerate(layer, backend="cuda")


def test_use_backend_is_followed(args):
    fast = jd.accelerate(layer)
    for name, expected in (("cpu", True), ("xla", False)):
        with jd.use_backend(name):
            assert ("custom_call" in jax.jit(fast).lower(*args).as_text()) == expected


@on([device for device in LEADERS if device.emulated])
def test_a_named_back_end_takes_what_it_can(device, args, x64):
    def fn(x, w):
        return block(x, w), layer(x.astype(jnp.float64), w)

    fast = jd.accelerate(fn, backend=device.backend)
    assert set(BLOCK) <= set(calls(fast, *args))
    assert_close(fast(*args), fn(*args))


def test_the_report(args):
    def fn(x, w):
        y = lax.scan(lambda x, _: (layer(x, w), None), x, length=3)[0]
        return jnp.sin(y), jnp.ones((2, 2), int) @ x[0, :2, :2].astype(int)

    report = jd.explain(accelerate(fn), *args)
    product, rest, refused = report.rows
    line = inspect.getsourcelines(layer)[1] + 1
    assert product[:5] == (f"test_accelerate.py:{line}", LAYER, True, "", 3)
    assert report.flops == 3 * 48 * (8 + 1) + 48 + 16
    assert report.share == product.share == 3 * 48 * 9 / report.flops
    assert (rest.call, refused.reason) == ("the rest", "our kernels lack dtype int32")
    assert all(text in str(report) for text in (product.source, refused.reason, "95.3%"))
