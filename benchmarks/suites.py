"""The list of suites, and running them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from benchmarks import comparisons, models, properties, quantized, report, runtimes, sweep
from benchmarks.machine import cores
from benchmarks.session import Session
from jax_devops.cli.info import describe_device

SUITES: dict[str, Callable[[Session], report.Section | None]] = {
    "ceilings": comparisons.machine_ceilings,
    "workloads": comparisons.headline,
    "layers": comparisons.layers,
    "others": comparisons.other_ops,
    "untuned": comparisons.other_shapes,
    "sweep": sweep.sweep,
    "models": models.models,
    "runtimes": runtimes.runtimes,
    "rewriting": models.rewriting,
    "conv-backward": comparisons.conv_backward,
    "attention-backward": comparisons.attention_backward,
    "layers-backward": comparisons.layers_backward,
    "bfloat16": properties.bfloat16,
    "narrow-weights": properties.narrow_weights,
    "quantized": quantized.quantized,
    "threads": properties.threads,
    "overhead": properties.overhead,
    "scaling": properties.scaling,
    "memory": properties.memory,
}
_CHARTED = ("workloads", "models")


def run(names: Sequence[str], session: Session, chart: Path | None) -> bool:
    """Prints each suite's table as it is done. Returns whether there was any row."""
    hardware = f"{describe_device('cpu')}, {cores()} cores"
    versions = [f"jax {jax.__version__}"]
    versions += [f"{peer.NAME} {peer.VERSION}" for peer in session.peers.values()]
    forced = " AVX2 is forced, except on ONNX Runtime." * ("ATEN_CPU_CAPABILITY" in os.environ)
    print(f"{hardware}; {', '.join(versions)}.{forced}")
    sections = {}
    for name in names:
        if section := SUITES[name](session):
            sections[name] = section
            print(f"\n{section}", flush=True)
    races = [race for name in _CHARTED if name in sections for race in sections[name].races]
    if chart and any(race.peers for race in races):
        report.draw(races, hardware, chart)
        print(f"\nThe chart is in {chart}.")
    return bool(sections)
