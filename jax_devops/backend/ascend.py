"""CANN operators on an Ascend NPU, staged from host arrays."""

from jax_devops.backend.base import Backend


class Ascend(Backend):
    name = "ascend"
    platform = "cpu"

    def __init__(self, chip: str | None = None) -> None:
        self.chip = chip

    def unavailable(self) -> str | None:
        return "this build has no Ascend operators"


ASCEND = Ascend()
