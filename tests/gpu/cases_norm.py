"""Calls that launch every kernel of the norms."""

import jax_devops as jd
from jax_devops.core import operands
from tests.gpu.case import normal, sample


def _operands(dtype, shape, axis):
    vector = normal((shape[axis],), dtype)
    x = operands.normal(*shape, mean=30, scale=2).of(dtype)
    return {"x": x, "scale": vector, "bias": vector}


def _layer(name, dtype, *shape, axis=-1):
    arrays = _operands(dtype, shape, axis)
    return sample(f"layer_norm-{name}-{dtype}", jd.layer_norm, **arrays, axis=axis, grad=True)


def _group(name, dtype, *shape, groups, layout):
    arrays = _operands(dtype, shape, layout.index("C"))
    options = {"groups": groups, "layout": layout, "activation": "silu"}
    return sample(f"group_norm-{name}-{dtype}", jd.group_norm, **arrays, **options, grad=True)


def _of(dtype):
    yield _layer("lines", dtype, 2, 21, 37, axis=1)
    yield _group("groups", dtype, 3, 6, 35, groups=2, layout="NCW")
    if dtype != "float64":
        yield _layer("rows", dtype, 37, 200)
        yield _group("planes", dtype, 2, 6, 76, groups=3, layout="NCW")
        yield _group("pixels", dtype, 2, 19, 100, groups=10, layout="NWC")


CASES = [
    *(case for dtype in ("float16", "bfloat16", "float32", "float64") for case in _of(dtype)),
    _layer("long-rows", "float32", 3, 17_000),
    _layer("long-lines", "float32", 530, 19, axis=0),
    _group("cut-planes", "float32", 1, 8, 4500, groups=1, layout="NCW"),
    _group("cut-pixels", "float32", 2, 1100, 40, groups=4, layout="NWC"),
    _group("wide-group", "float32", 2, 3, 1100, groups=1, layout="NWC"),
]
