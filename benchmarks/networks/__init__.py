"""Ordinary models in the styles of several libraries. None of them knows of jax_devops."""

from collections.abc import Callable

from benchmarks.networks import (
    bert,
    convnext,
    diffusion,
    from_examples,
    gemma,
    gpt,
    mobilenet,
    resnet,
    unet,
    vit,
    whisper,
)
from benchmarks.networks.model import Model, Size

MODELS: dict[str, Callable[[Size], Model]] = {
    "llama-prefill": from_examples.llama_prefill,
    "llama-decode": from_examples.llama_decode,
    "gemma-bfloat16": gemma.prefill,
    "bert": bert.embed,
    "whisper": whisper.encode,
    "vit": vit.classify,
    "diffusion-unet": diffusion.denoise,
    "unet-3d": unet.segment_volume,
    "resnet-18": from_examples.resnet18,
    "resnet-50": resnet.classify,
    "mobilenet": mobilenet.classify,
    "convnext": convnext.classify,
    "train-gpt": gpt.train,
    "train-resnet": resnet.train,
    "train-unet": unet.train,
}
