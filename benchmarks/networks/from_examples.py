"""The networks of examples/, in plain JAX."""

import functools

import jax
import numpy as np

from benchmarks.networks.model import Model, Size, floats, integers
from examples import llama, resnet


def _llama(size: Size, count: int, position: int, capacity: int) -> Model:
    config = size.pick(llama.Config(), llama.Config(99, 64, 96, 2, 4, 2))
    config = config._replace(num_hidden_layers=config.num_hidden_layers * size.depth)
    weights = jax.tree.map(
        lambda shape: floats(*shape), llama.shapes(config), is_leaf=lambda x: isinstance(x, tuple)
    )
    cache = jax.eval_shape(lambda: llama.empty_cache(config, 1, capacity))
    args = cache, integers(config.vocab_size, 1, count), np.int32(position)
    return Model(functools.partial(llama.step, config), weights, args, lambda _, shape: shape[-1])


def llama_prefill(size: Size) -> Model:
    """SmolLM2-135M, a prompt of 256 tokens (jnp, scan)"""
    return _llama(size, size.pick(256, 12), 0, size.pick(512, 16))


def llama_decode(size: Size) -> Model:
    """SmolLM2-135M, one token after 256 (jnp, scan)"""
    return _llama(size, 1, size.pick(256, 12), size.pick(512, 16))


def resnet18(size: Size) -> Model:
    """ResNet-18, 8 images (lax)"""
    images = floats(*size.pick((8, 224, 224, 3), (2, 32, 32, 3)))
    return Model(resnet.logits, resnet.from_checkpoint(resnet.random_checkpoint()), (images,))
