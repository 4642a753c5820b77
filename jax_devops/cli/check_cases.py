"""What `check` runs: each case in every dtype of its op."""

import re

from jax_devops.cli.cases import (
    Case,
    Operand,
    attention,
    batch_norm,
    border,
    col2im,
    concat,
    conv,
    cross,
    gemm,
    im2col,
    unary,
)

FLOATS = ("float16", "bfloat16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
INTEGERS = (*SIGNED, "uint8", "uint16", "uint32", "uint64")
COMPLEX = ("complex64", "complex128")
ALL = (*FLOATS, *INTEGERS, "bool", *COMPLEX)

_BEYOND_FLOATS = {
    "relu": (*FLOATS, *INTEGERS),
    "cast": (*FLOATS, *INTEGERS, "bool"),
    "round": (*FLOATS, "int32", "int64"),
    "cross": (*FLOATS, *SIGNED, "uint8", *COMPLEX),
    "concat": ALL,
    "im2col": ALL,
}

# Odd sizes that end inside a vector and a tile, and every optional operand.
SMALL = [
    unary("relu", 5, 211),
    unary("leaky_relu", 5, 211, alpha=0.2),
    unary("celu", 5, 211, alpha=1.5),
    unary("softmax", 5, 211),
    unary("softmax", 3, 10, 37, axis=1),
    unary("cast", 5, 211, dtype="bfloat16"),
    unary("cast", 5, 211, dtype="int8"),
    unary("round", 5, 211, decimals=2),
    unary("round", 5, 211, decimals=-1),
    cross(67, 3),
    concat(5, 3, 64, 17),
    batch_norm(2, 5, 7, 9),
    gemm(37, 45, 67, activation="gelu").plus(c=Operand((67,))),
    gemm(1, 136, 72, trans_b=True),
    conv((2, 5, 9, 11), 19, 3, activation="gelu").plus(
        bias=Operand((19,)), residual=Operand((2, 19, 9, 11))
    ),
    conv((1, 16, 9, 8), 24, 3, stride=2, groups=2, layout="NHWC"),
    conv((1, 10, 8, 9), 10, 3, groups=10),
    attention(2, 37, 37, 32, causal=True),
    attention(4, 3, 70, 24, kv_heads=2).plus(
        bias=Operand((4, 1, 70)),
        mask=Operand((3, 70), dtype="bool"),
        kv_length=Operand((4,), below=70, dtype="int32"),
    ),
    im2col((2, 3, 7, 9), 3),
    col2im((2, 3, 7, 9), 3),
    border("border_sample", (2, 12, 6, 7), 5, 3),
    border("border_align", (2, 12, 6, 7), 5, 3),
]

# Enough tiles to fill a large GPU, which is when the kernels with the largest tiles are chosen.
# The sums are short, so that the CPU still works out the right answer quickly.
LARGE = [
    unary("celu", 1_000_003),
    unary("softmax", 9, 50_257),
    unary("softmax", 512, 1024),
    unary("softmax", 64, 4096),
    batch_norm(4, 28, 28, 96, axis=3),
    gemm(2312, 72, 2320),
    gemm(261, 1031, 277, trans_a=True, trans_b=True),
    gemm(4, 2048, 1024),
    conv((4, 16, 104, 100), 128, 3, layout="NHWC"),
    conv((2, 64, 28, 28), 64, 3),
    conv((2, 64, 28, 28), 64, 3, groups=64, layout="NHWC"),
    attention(8, 520, 520, 64, causal=True),
    attention(2, 300, 400, 128),
    attention(8, 1, 2100, 128, kv_heads=2),
    im2col((2, 32, 28, 28), 3),
]


def in_every_dtype(cases: list[Case]) -> list[Case]:
    return [case.using(dtype=d) for case in cases for d in _BEYOND_FLOATS.get(case.op, FLOATS)]


def in_floats(cases: list[Case]) -> list[Case]:
    return [case.using(dtype=dtype) for case in cases for dtype in FLOATS]


def abbreviate(dtype: str) -> str:
    """bfloat16 to bf16, uint8 to u8."""
    return re.sub(r"(loat|(?<=u)int|nt|omplex)(?=\d)", "", dtype)
