"""The dot drop-in, and the equation behind it, against `lax.dot_general`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import export, lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_devops as jd
from jax_devops.nn._dot import dot_as_gemm, dot_refusal
from jax_devops.ops.epilogue import activate
from tests.calls import assert_all_close, program_of
from tests.strict import strict_modes

pytestmark = pytest.mark.filterwarnings("error:jax_devops")
SIZES = dict(zip("bhmpknjoz", (2, 3, 5, 4, 7, 6, 2, 1, 0), strict=True))
MATRICES = (((1,), (0,)), ((), ()))
# A letter in both operands is summed, unless it is b or h.
IN_PLACE = [
    *["mk,kn", "km,kn", "mk,nk", "km,nk", "k,k", "mk,k", "k,kn", "m,n", ",n", ","],
    *["pmk,kn", "pmk,knj", "mkj,kjn", "bhmk,bhnk", "bkm,bkn", "pkm,kn", "mok,kon"],
]
COPIED = ["bmhk,bnhk", "mkj,jkn", "kbm,nkb", "hbmk,bhkn", "kmj,njpk", "mz,zn", "zk,kn"]


def numbers_of(spec):
    lhs, rhs = spec.split(",")
    both = [letter for letter in lhs if letter in rhs]
    roles = [[x for x in both if x not in "bh"], [x for x in both if x in "bh"]]
    return tuple(tuple(tuple(map(side.index, role)) for side in (lhs, rhs)) for role in roles)


def operands_of(spec, *dtypes):
    rng = np.random.default_rng(0)
    return [
        jnp.asarray(rng.standard_normal([SIZES[letter] for letter in side]), dtype)
        for side, dtype in zip(spec.split(","), dtypes or ["float32"] * 2, strict=True)
    ]


def pair(spec, **options):
    dots = (jd.nn.dot_general, lax.dot_general)
    return [functools.partial(dot, dimension_numbers=numbers_of(spec), **options) for dot in dots]


def with_gradients(function):
    return jax.jit(program_of("", function, []).with_gradients)


def steps(function, *operands):
    return re.findall(r"stablehlo\.(\w+)", jax.jit(function).lower(*operands).as_text())


@pytest.mark.parametrize("spec", IN_PLACE + COPIED)
def test_values_and_gradients(spec):
    assert_all_close(*(with_gradients(dot)(*operands_of(spec)) for dot in pair(spec)))


@pytest.mark.parametrize("spec", IN_PLACE)
def test_one_call_and_no_copy(spec):
    found = steps(pair(spec)[0], *operands_of(spec))
    assert found.count("custom_call") == 1 and not {"transpose", "dot_general"} & set(found)


@pytest.mark.parametrize(
    "lhs, rhs, preferred",
    [
        ("float32", "bfloat16", None),
        ("float16", "float32", None),
        ("bfloat16", "bfloat16", None),
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "bfloat16", "float32"),
    ],
)
def test_dtypes(lhs, rhs, preferred):
    ours, original = pair("pmk,kn", preferred_element_type=preferred)
    operands = operands_of("pmk,kn", lhs, rhs)
    with strict_modes():
        found = ours(*operands)
    wide = original(*(x.astype("float32") for x in operands))
    assert_all_close(found, wide.astype(jax.eval_shape(original, *operands).dtype))


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("float16", "float32")])
def test_16_bit_weights_on_either_side_are_not_widened(dtypes):
    spec = "k,kn" if dtypes[0] == "float32" else "nk,k"
    assert "convert" not in steps(pair(spec)[0], *operands_of(spec, *dtypes))


def test_weak_types_and_loose_arguments():
    for arguments in [
        (2.0, 3.0, (((), ()), ((), ()))),
        (np.ones(3), np.ones(3), [(0, 0), ([], [])]),
    ]:
        found, expected = (dot(*arguments) for dot in (jd.nn.dot_general, lax.dot_general))
        assert jax.typeof(found) == jax.typeof(expected) and found == expected


@pytest.mark.parametrize(
    "dtype, options, lacking",
    [
        ("int32", {}, "dtype int32"),
        ("complex64", {}, "dtype complex64"),
        ("float32", {"precision": "F32_F32_F32"}, "precision=F32_F32_F32"),
    ],
)
def test_other_options_run_the_original(dtype, options, lacking):
    (ours, original), operands = pair("mk,kn", **options), operands_of("mk,kn", dtype, dtype)
    with pytest.warns(UserWarning, match=f"lack {lacking}") as caught:
        found = ours(*operands)
    assert len(caught) == 1
    np.testing.assert_array_equal(found, original(*operands))


def test_bad_dimension_numbers_get_the_error_of_the_original():
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        jd.nn.dot_general(jnp.ones((2, 3)), jnp.ones((4, 5)), MATRICES)


def equation_of(spec, *operands):
    (equation,) = jax.make_jaxpr(pair(spec)[1])(*operands).eqns
    assert dot_refusal(*(x.aval for x in equation.invars), **equation.params) is None
    return equation.params


@pytest.mark.parametrize(
    "spec, permutation, bias, residual, activation",
    [
        ("pmk,kn", None, (6,), (4, 5, 6), "gelu_exact"),
        ("pmk,knj", None, (6, 1), (5, 6, 2), "silu"),
        ("mk,kn", (1, 0), (5,), (6, 5), "relu"),
        ("bmk,bkn", (1, 0, 2), (), (5, 1, 6), None),
    ],
)
def test_an_equation_with_an_epilogue(spec, permutation, bias, residual, activation):
    rng = np.random.default_rng(1)
    operands = operands_of(spec) + [rng.standard_normal(s, np.float32) for s in (bias, residual)]
    params = equation_of(spec, *operands[:2])

    def fused(a, b, bias, residual):
        epilogue = {"bias": bias, "residual": residual, "activation": activation}
        return dot_as_gemm(a, b, permutation=permutation, **epilogue, **params)

    def apart(a, b, bias, residual):
        y = lax.dot_general_p.bind(a, b, **params)
        return activate(
            (y.transpose(permutation) if permutation else y) + bias + residual, activation
        )

    assert "add" not in steps(fused, *operands)
    assert_all_close(*(with_gradients(function)(*operands) for function in (fused, apart)))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"bias": np.ones(5, np.float32)}, "bias must broadcast"),
        ({"permutation": (1, 1)}, "permutation must"),
        ({"activation": "tanh"}, "activation must"),
    ],
)
def test_a_bad_epilogue_is_named(options, message):
    operands = operands_of("mk,kn")
    with pytest.raises(ValueError, match=f"dot_general: {message}"):
        dot_as_gemm(*operands, **options, **equation_of("mk,kn", *operands))


def mesh_of(kind):
    return jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize(
    "spec, lhs, rhs, out",
    [
        ("pmk,kn", P("x"), P(), None),
        ("pmk,knj", P(), P(None, "x"), None),
        ("pmk,knj", P(), P(None, None, "x"), None),
        ("mpk,kn", P(None, "x"), P(), P(None, None, "x")),
        ("pjk,jkn", P(None, "x"), P("x"), P()),
        ("pkj,kjn", P(None, None, "x"), P(None, "x"), P("x")),
    ],
)
def test_sharding(kind, spec, lhs, rhs, out):
    with jax.set_mesh(mesh_of(kind)):
        operands = list(map(jax.device_put, operands_of(spec), (lhs, rhs)))
        dots = pair(spec, out_sharding=out if kind == AxisType.Explicit else None)
        found, expected = (with_gradients(dot)(*operands) for dot in dots)
        assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))
    assert_all_close(found, expected)


def test_shard_map_with_shared_weights():
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
        mapped = [jax.shard_map(dot, **specs) for dot in pair("pmk,kn")]
        assert_all_close(*(with_gradients(dot)(*operands_of("pmk,kn")) for dot in mapped))


def test_symbolic_sizes():
    (ours, original), operands = pair("pmk,knj"), operands_of("pmk,knj")
    types = export.symbolic_args_specs(operands, ["p, m, k", "k, n, 2"])
    exported = export.export(jax.jit(ours), disabled_checks=jd.export_checks())(*types)
    assert_all_close(exported.call(*operands), original(*operands))


def test_assigned_over_the_original(monkeypatch):
    (ours, original), operands = pair("mk,kn"), operands_of("mk,kn")
    monkeypatch.setattr(lax, "dot_general", jd.nn.dot_general)
    with jd.use_backend("xla"):
        assert_all_close(ours(*operands), original(*operands))


def test_flax_layers():
    x, _ = operands_of("pmk,")

    def outputs(dot):
        dense = linen.DenseGeneral((3, 2), axis=(-2, -1), dot_general=dot)
        linear = nnx.Linear(7, 3, dot_general=dot, rngs=nnx.Rngs(0))
        return dense.init_with_output(jax.random.key(0), x)[0], linear(x)

    assert_all_close(outputs(jd.nn.dot_general), outputs(lax.dot_general))
