"""The networks of examples/ in eager PyTorch, from the same weights."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.torch_peer import contender, tensor
from examples import gpt2, resnet
from jax_devops.cli.timing import Contender


def _resnet_logits(weights: dict[str, Any], x: Any) -> Any:
    def conv(name: str, x: Any, stride: int = 1) -> Any:
        w, bias = weights[name]
        return F.conv2d(x, w, bias, stride, w.shape[-1] // 2)

    x = F.max_pool2d(conv("conv1", x, 2).relu_(), 3, 2, 1)
    for block in sorted(name.removesuffix(".conv2") for name in weights if ".conv2" in name):
        stride = 2 if f"{block}.downsample.0" in weights else 1
        shortcut = conv(f"{block}.downsample.0", x, stride) if stride > 1 else x
        x = conv(f"{block}.conv2", conv(f"{block}.conv1", x, stride).relu_()).add_(shortcut).relu_()
    return F.linear(x.mean((2, 3)), *weights["fc"])


def resnet18(folded: resnet.Weights, images: np.ndarray) -> list[Contender]:
    """In both layouts, with the batch norms folded as they are for us."""

    def convert(x: Any, channels_last: bool) -> Any:
        return tensor(x.transpose(3, 2, 0, 1), channels_last) if x.ndim == 4 else tensor(x)

    def in_layout(last: bool) -> Contender:
        weights = {name: [convert(x, last) for x in layer] for name, layer in folded.items()}
        batch = tensor(images.transpose(0, 3, 1, 2).copy(), last)
        return contender(functools.partial(_resnet_logits, weights, batch))

    return [in_layout(False), in_layout(True)]


def _gpt2_step(weights: dict[str, Any], cache: list[Any], tokens: Any, position: int) -> Any:
    def linear(name: str, x: Any) -> Any:
        return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"])

    def norm(name: str, x: Any) -> Any:
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return F.layer_norm(x, scale.shape, scale, bias, gpt2.EPSILON)

    count, end = len(tokens), position + len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][position:end]
    for layer, (keys, values) in enumerate(cache):
        block = f"h.{layer}"
        qkv = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        q, k, v = qkv.view(count, 3, -1, gpt2.HEAD_DIM).permute(1, 2, 0, 3)
        keys[:, position:end], values[:, position:end] = k, v
        # Either a whole prompt, or one token that sees all before it.
        mixed = F.scaled_dot_product_attention(
            q[None], keys[None, :, :end], values[None, :, :end], is_causal=count > 1
        )
        x += linear(f"{block}.attn.c_proj", mixed[0].transpose(0, 1).reshape(count, -1))
        hidden = linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x += linear(f"{block}.mlp.c_proj", F.gelu(hidden, approximate="tanh"))
    return F.linear(norm("ln_f", x[-1]), weights["wte.weight"])


def gpt2_step(
    weights: gpt2.Weights, cache: gpt2.Cache, tokens: np.ndarray, position: int
) -> list[Contender]:
    tensors = {name: tensor(x) for name, x in weights.items()}
    layers = [(tensor(keys), tensor(values)) for keys, values in cache]
    return [contender(functools.partial(_gpt2_step, tensors, layers, tensor(tokens), position))]
