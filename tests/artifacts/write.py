"""Writes a `jax.export` artifact for each target that has none: `python -m tests.artifacts.write`.

Stored artifacts stand for those of our users, so they are never written again.
"""

import re
from pathlib import Path

import jax

import jax_devops as jd
from jax_devops.backend.choice import BACKENDS
from jax_devops.backend.targets import HANDLERS, target_name
from tests import calls, cann

FOLDER = Path(__file__).parent / "stored"
BATCH = 2


def _as_stored(call):
    """These artifacts make their operands valid themselves."""

    def batch_norm(x, scale, bias, mean, spread):
        return call.function(x, scale, bias, mean, 1 + spread**2)

    def border(features, boxes):
        return call.function(features, 2 + 1.5 * boxes)

    def max_pool(x):  # Another target runs where no derivative is taken.
        return call.function(x) + call.function(jax.lax.stop_gradient(-x))

    if call.name == "max_pool":
        return calls.program_of(call.name, max_pool, call.shapes)
    function = {"batch_norm": batch_norm, "border_sample": border, "border_align": border}.get(
        call.name
    )
    return calls.program_of(call.name, function, call.shapes) if function else call


CALLS = [_as_stored(call) for call in calls.FOR_EVERY_TARGET]


def targets_in(exported):
    return set(re.findall(r"@(jax_devops_\w+)\(", exported.mlir_module()))


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def uncovered_targets():
    covered = set().union(*(targets_in(load(path)) for path in FOLDER.glob("*/*.jaxexport")))
    return {target_name(*key) for key in HANDLERS} - covered


def main():
    # Source locations would store paths.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # The tests run the GPU artifacts on the emulator, which is on the CPU platform.
    checks = [*jd.export_checks(), jax.export.DisabledSafetyCheck.platform()]
    for backend in sorted({backend for backend, _ in HANDLERS}):
        (FOLDER / backend).mkdir(parents=True, exist_ok=True)
        for call in CALLS:
            path = FOLDER / backend / f"{call.name}.jaxexport"
            if path.exists() or not call.runs_on(backend):
                continue
            with cann.activate("Ascend910B"), jd.use_backend(backend):
                exporter = jax.export.export(
                    jax.jit(call.with_gradients),
                    platforms=[BACKENDS[backend].platform],
                    disabled_checks=checks,
                )
                path.write_bytes(exporter(*call.operands(BATCH)).serialize())
    if missing := uncovered_targets():
        raise SystemExit(f"no op's `batched` sample reaches {sorted(missing)}")


if __name__ == "__main__":
    main()
