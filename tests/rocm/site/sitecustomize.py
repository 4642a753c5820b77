"""Tells JAX's ROCm plugin of the emulated GPUs. It asks the kernel's driver before it asks HIP."""

import os
import sys


class BeforePlugin:
    """Finds no module. It lets a script import JAX as late as it likes."""

    def find_spec(self, name, path, target=None):
        if name.startswith("jax_plugins.xla_rocm"):
            from jax._src import hardware_utils

            count = len(os.environ["AMD_EMULATOR_GPUS"].split(","))
            hardware_utils.num_available_amd_gpus = lambda stop_at=None: count


sys.meta_path.insert(0, BeforePlugin())
