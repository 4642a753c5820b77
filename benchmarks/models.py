"""Whole networks from examples/, with random weights."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.report import Race, Section, of_races
from benchmarks.session import Session
from examples import gpt2, resnet
from jax_devops.cli.contenders import OURS, jitted
from jax_devops.cli.output import progress
from jax_devops.cli.timing import Contender

_PROMPT, _CAPACITY = 128, 256


def _torch(session: Session, model: str, *arguments: Any) -> list[Contender]:
    if "torch" not in session.peers:
        return []
    return getattr(importlib.import_module("benchmarks.torch_models"), model)(*arguments)


def _resnet18(session: Session, batch: int) -> list[Contender]:
    folded = resnet.fold_batch_norms(resnet.from_checkpoint(resnet.random_checkpoint()))
    images = np.random.default_rng(0).standard_normal((batch, 224, 224, 3), np.float32)
    ours, plain = (
        jitted(name, jax.vmap(logits, (None, 0)), folded, jax.device_put(images))
        for name, logits in ((OURS, resnet.fused_logits), ("XLA", resnet.plain_logits))
    )
    return [ours, *_torch(session, "resnet18", folded, images), plain]


def _gpt2_step(session: Session, count: int, position: int) -> list[Contender]:
    weights = gpt2.from_checkpoint(gpt2.random_checkpoint())
    rng = np.random.default_rng(0)
    tokens = rng.integers(len(weights["wte.weight"]), size=count, dtype=np.int32)
    stored = jax.tree.map(
        lambda x: rng.standard_normal(x.shape, np.float32), gpt2.empty_cache(weights, _CAPACITY)
    )
    arguments = jax.device_put((tokens, np.int32(position)))

    def stepper(name: str, ops: gpt2.Ops) -> Contender:
        step = jax.jit(functools.partial(gpt2.step, ops), donate_argnums=1)
        cache = jax.tree.map(jax.numpy.array, stored)

        def start() -> jax.Array:
            nonlocal cache
            logits, cache = step(weights, cache, *arguments)
            return logits

        return Contender(name, start, jax.block_until_ready)

    peers = _torch(session, "gpt2_step", weights, stored, tokens, position)
    return [stepper(OURS, gpt2.OURS), *peers, stepper("XLA", gpt2.PLAIN)]


_MODELS: dict[str, Callable[[Session], list[Contender]]] = {
    "ResNet-18, batch 1": functools.partial(_resnet18, batch=1),
    "ResNet-18, batch 8": functools.partial(_resnet18, batch=8),
    f"distilgpt2, prefill of {_PROMPT}": functools.partial(_gpt2_step, count=_PROMPT, position=0),
    f"distilgpt2, decoding after {_PROMPT}": functools.partial(
        _gpt2_step, count=1, position=_PROMPT
    ),
}


def models(session: Session) -> Section | None:
    """ResNet-18 and distilgpt2 against plain JAX and eager PyTorch"""
    # A whole network needs more calls' worth of time than one op.
    patient = Session(session.only, session.against, 5 * session.seconds)
    names = progress(session.select(_MODELS))
    races = [Race(name, patient.race(_MODELS[name](session))) for name in names]
    return of_races("Whole models", races) if races else None
