"""The GPU kernels, on AMD and on NVIDIA."""

import jax

from jax_devops.backend.base import Backend, KernelCall
from jax_devops.backend.gpu_products import WORKSPACE


class Gpu(Backend):
    def __init__(self, name: str, platform: str, is_default: bool) -> None:
        self.name, self.platform, self.is_default = name, platform, is_default

    def unavailable(self) -> str | None:
        try:
            jax.devices(self.platform)
        except RuntimeError:
            return f"JAX has no {self.platform} device"
        return None

    def workspace(self, call: KernelCall) -> int:
        return WORKSPACE[call.op](call) if call.op in WORKSPACE else 0


HIP = Gpu("hip", "rocm", is_default=True)
CUDA = Gpu("cuda", "cuda", is_default=False)
