"""Code for one instruction set must never reach a CPU that has only another."""

import subprocess

import pytest

from tests.cpu.replay import library_setting
from tests.native import LIBRARY_BUILD, ROOT

# The compiler's own helpers for exceptions, which have no vector code.
HARMLESS = {"DW.ref.__gxx_personality_v0", "__clang_call_terminate"}


@pytest.mark.parametrize("isa", library_setting("JAX_DEVOPS_CPU_ISAS").split(";"))
def test_every_shared_symbol_names_its_instruction_set(isa):
    """The linker keeps one copy of each name, whichever instruction set it was compiled for."""
    sources = ROOT / "ffi" / "cpu"
    folder = LIBRARY_BUILD / "ffi" / "cpu" / "CMakeFiles" / f"jax_devops_cpu_{isa}.dir"
    objects = [folder / f"{cc.relative_to(sources)}.o" for cc in sources.glob("kernels/**/*.cc")]
    listing = subprocess.check_output(
        ["nm", "--defined-only", "--extern-only", "--portability", *objects], text=True
    )
    names = {line.split()[0] for line in listing.splitlines() if " " in line.rstrip()}
    assert len(names) > len(objects)
    assert {name for name in names if f"3cpu{len(isa)}{isa}" not in name} <= HARMLESS
