"""Calls that launch every kernel of the pools."""

import jax_devops as jd
from tests.gpu.case import integers
from tests.gpu.cases_memory import FLOATS, op, together


def _pools(name, dtype, *calls):
    """Both pools of each `(shape, window, arguments)`. Small integers make ties."""
    pools = [
        (op(function, window, **params, **option), integers(shape, dtype, -4, 9))
        for shape, window, params in calls
        for function, option in [(jd.max_pool, {}), (jd.avg_pool, {"count_padding": False})]
    ]
    return together(f"pools-{name}-{dtype}", *pools, grad=True)


def _sliding(dtype):
    return _pools(
        "sliding",
        dtype,
        ((2, 3, 7, 21), 3, {"stride": 2, "padding": 1}),
        ((1, 3, 4, 5, 16), (2, 3, 3), {"stride": (1, 2, 3), "padding": "SAME", "layout": "NDHWC"}),
    )


CASES = [
    *map(_sliding, FLOATS),
    _pools(
        "shared-windows",
        "float32",
        ((3, 5, 1100), 1100, {"layout": "NCW"}),
        ((2, 9, 40, 3), (8, 17), {"stride": 9, "padding": 3, "layout": "NHWC"}),
    ),
]
