"""extras.py PYTHON_WITH_PIP WHEEL: checks the extras of the wheel, which this Python has.

Each must name an extra that the newest JAX has, since pip only warns of one that it has not. Those
that need nothing from AMD's own index must resolve.
"""

import re
import subprocess
import sys
from importlib import metadata

NEEDS_AMD_INDEX = re.compile(r"rocm\d*(-device-\w+)?")

python_with_pip, wheel = sys.argv[1:]
of_jax = metadata.metadata("jax").get_all("Provides-Extra", [])
requirements = "\n".join(metadata.requires("jax-devops") or [])
for extra in metadata.metadata("jax-devops").get_all("Provides-Extra", []):
    assert extra in of_jax, f"JAX has no extra {extra}"
    assert f"jax[{extra}]" in requirements, f"{extra} does not ask for JAX's extra of that name"
    if not NEEDS_AMD_INDEX.fullmatch(extra):
        pip = [python_with_pip, "-m", "pip", "--python", sys.executable, "--quiet"]
        resolve = ["install", "--dry-run", "--ignore-installed", "--use-feature=fast-deps"]
        subprocess.run([*pip, *resolve, f"{wheel}[{extra}]"], check=True)
        print(f"[{extra}] resolves")
