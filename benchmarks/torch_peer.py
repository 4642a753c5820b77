"""PyTorch as a contender."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.machine import cores
from jax_devops.cli.timing import Contender
from jax_devops.core.samples import Sample

NAME = "PyTorch"
VERSION = torch.__version__

torch.set_num_threads(cores())
torch.set_grad_enabled(False)


def conv(x: Any, w: Any, **params: Any) -> Any:
    return F.conv2d(x, w, **params)


def attention(q: Any, k: Any, v: Any, causal: bool = False, grouped: bool = False) -> Any:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def batch_norm(
    x: Any, scale: Any, bias: Any, mean: Any, var: Any, axis: int, epsilon: float
) -> Any:
    return F.batch_norm(x.movedim(axis, 1), mean, var, scale, bias, eps=epsilon).movedim(1, axis)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: torch.relu(x),
    "leaky_relu": lambda x: F.leaky_relu(x),
    "celu": lambda x: F.celu(x),
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "round": lambda x: torch.round(x),
    "cross": lambda a, b: torch.linalg.cross(a, b),
    "concat": lambda arrays, axis: torch.cat(arrays, axis),
    "batch_norm": batch_norm,
    "rms_norm": lambda x, scale, axis: F.rms_norm(x, scale.shape, scale, 1e-6),
    "gemm": lambda a, b, trans_b=False: a @ (b.mT if trans_b else b),
    "conv": conv,
    "attention": attention,
    "im2col": lambda x, **window: F.unfold(x, **window),
    "col2im": lambda columns, **window: F.fold(columns, **window),
}


def tensor(array: Any, channels_last: bool = False) -> Any:
    copy = torch.from_numpy(np.array(array)).clone()  # PyTorch aligns its own memory.
    return copy.contiguous(memory_format=torch.channels_last) if channels_last else copy


def contender(start: Callable[[], Any]) -> Contender:
    return Contender(NAME, start, fetch=lambda result: result.numpy())


def contenders(case: Sample) -> list[Contender]:
    if case.op not in FUNCTIONS:
        return []
    layouts = [False, True] if case.op == "conv" else [False]
    operands = [{k: tensor(x, last) for k, x in case.arrays().items()} for last in layouts]
    return [contender(functools.partial(case.call, FUNCTIONS[case.op], each)) for each in operands]
