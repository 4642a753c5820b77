"""Runs Python with an emulated device as the back end.

python -m tests.emulate gfx942 examples/classify.py
python -m tests.emulate Ascend910B -m jax_devops check
"""

import argparse
import functools
import os
import runpy
import sys
from pathlib import Path

from tests import amd
from tests.amd.assembly import TARGETS
from tests.devices import DEVICES, Device


def run_python(arguments):
    """Does what `python ARGUMENTS` does, in this process."""
    first, *rest = arguments
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(first).resolve().parent))
        runpy.run_path(first, run_name="__main__")


def main():
    emulated = {device.name: device for device in DEVICES if device.emulated}
    for gpu in TARGETS.keys() - emulated.keys():
        emulated[gpu] = Device(gpu, "hip", functools.partial(amd.activate, gpu), emulated=True)
    parser = argparse.ArgumentParser(
        "python -m tests.emulate",
        usage="%(prog)s DEVICE (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("device", choices=sorted(emulated))
    device = emulated[parser.parse_args(sys.argv[1:2]).device]
    arguments = sys.argv[2:]
    if arguments in ([], ["-m"], ["-c"]):
        parser.error("name a script, a module or code to run")
    os.environ["JAX_DEVOPS_BACKEND"] = device.backend
    with device.active():
        run_python(arguments)


if __name__ == "__main__":
    main()
