# mypy: warn-unused-ignores
"""What a user's type checker must accept, infer and refuse. `make lint` runs mypy on it.

Each `type: ignore` marks a line that must be an error.
"""

from typing import assert_type

from jax import Array

import jax_devops as jd


def accepted(x: Array, flag: bool) -> None:
    assert_type(jd.conv(x, x, layout="NHWC", padding="SAME", activation="gelu"), Array)
    assert_type(jd.conv(x, x, padding=((0, 1), (2, 3)), stride=(1, 2)), Array)
    for name in jd.backends():
        with jd.use_backend(name):
            assert_type(jd.relu(1.0, backend=name), Array)
    assert_type(jd.nn.conv_general_dilated(x, x, (1, 1), "SAME"), Array)
    assert_type(jd.nn.flax_attention(x, x, x), Array)
    attend = jd.nn.dot_product_attention
    assert_type(attend(x, x, x, implementation="xla"), Array)
    assert_type(attend(x, x, x, return_residual=True), tuple[Array, Array])
    assert_type(attend(x, x, x, return_residual=flag), Array | tuple[Array, Array])


def refused(x: Array) -> None:
    jd.conv(x, x, layout="NWHC")  # type: ignore[arg-type]
    jd.conv(x, x, padding="FULL")  # type: ignore[arg-type]
    jd.conv(x, x, activation="tanh")  # type: ignore[arg-type]
    jd.gemm(x, x, activation="tanh")  # type: ignore[arg-type]
    jd.im2col(x, 3, padding="same")  # type: ignore[arg-type]
    jd.softmax(x, backend="gpu")  # type: ignore[arg-type]
    jd.use_backend("gpu")  # type: ignore[arg-type]
    jd.nn.dot_product_attention(x, x, x, implementation="flash")  # type: ignore[call-overload]
