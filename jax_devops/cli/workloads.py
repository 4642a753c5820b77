"""What `bench` times."""

from jax_devops.cli.cases import (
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
from jax_devops.cli.check_cases import SMALL

# The rows that the CPU's headline figure is the geometric mean of.
HEADLINE = [
    conv((8, 64, 56, 56), 64, 3),
    conv((8, 256, 14, 14), 256, 3),
    conv((8, 3, 224, 224), 64, 7, stride=2),
    conv((8, 256, 56, 56), 64, 1),
    conv((8, 128, 56, 56), 128, 3, groups=128),
    attention(12, 512, 512, 64),
    attention(12, 2048, 2048, 64, causal=True),
    attention(32, 1, 2048, 128),
    gemm(1024, 1024, 1024),
    gemm(128, 768, 3072),
    gemm(1, 4096, 4096),
    im2col((8, 64, 28, 28), 3),
    unary("softmax", 1024, 1024),
    unary("relu", 1024, 1024),
    unary("celu", 1024, 1024),
    unary("round", 1024, 1024),
    cross(1_000_000, 3),
]

OTHER_OPS = [
    unary("leaky_relu", 1024, 1024),
    unary("cast", 1024, 1024, dtype="bfloat16"),
    concat(1024, 256, 512, 256),
    batch_norm(8, 64, 56, 56),
    col2im((8, 64, 28, 28), 3),
    border("border_sample", (2, 128, 32, 32), 1024, 10),
    border("border_align", (2, 128, 32, 32), 1024, 10),
]

CPU = HEADLINE + OTHER_OPS

# Each moves hundreds of megabytes: more than a GPU's cache holds, for far longer than a launch.
_STREAMING = [
    unary("relu", 8192, 8192),
    unary("celu", 8192, 8192),
    unary("softmax", 65536, 1024),
    unary("softmax", 2048, 32768),
    batch_norm(64, 256, 56, 56),
    im2col((32, 64, 56, 56), 3),
]
_PRODUCTS = [
    gemm(4096, 4096, 4096),
    gemm(8, 8192, 16384),
    conv((64, 64, 56, 56), 64, 3),
    conv((128, 256, 14, 14), 256, 3),
    conv((64, 256, 56, 56), 64, 1),
    conv((64, 128, 56, 56), 128, 3, groups=128),
    attention(16, 4096, 4096, 64, batch=2, causal=True),
    attention(16, 4096, 4096, 128, batch=2, causal=True),
    attention(32, 1, 4096, 128, batch=16, kv_heads=8),
]

GPU = [
    *_STREAMING,
    unary("leaky_relu", 8192, 8192),
    unary("round", 8192, 8192),
    unary("cast", 8192, 8192, dtype="bfloat16"),
    cross(16_000_000, 3),
    concat(16384, 1024, 2048, 1024),
    col2im((32, 64, 56, 56), 3),
    border("border_sample", (4, 256, 64, 64), 4096, 10),
    border("border_align", (4, 256, 64, 64), 4096, 10),
    _PRODUCTS[0],
    *(case.using(dtype="bfloat16") for case in _STREAMING + _PRODUCTS),
    *(_PRODUCTS[index].using(dtype="bfloat16", backward=True) for index in (0, 3, 6)),
]

# The baseline of attention takes no mask.
QUICK = [case for case in SMALL if "mask" not in case.operands]
