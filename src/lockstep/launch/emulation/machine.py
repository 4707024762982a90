"""The GPUs that a script sees, and the real device behind each."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.errors import LockstepError
from lockstep.launch import switches
from lockstep.launch.emulation.patching import Function, answer_scripts, wrap

# Made before `torch.device` is patched: it is not the one that stands for the host.
_CPU = torch.device("cpu")


def is_index(device: object) -> bool:
    """Whether `device` is a bare number, which torch takes for a GPU."""
    return hasattr(device, "__index__") and not isinstance(device, bool | torch.Tensor)


def is_gpu(device: object) -> bool:
    """Whether `device`, which may be any argument at all, names a GPU."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return device.startswith("cuda") if isinstance(device, str) else is_index(device)


@dataclass
class Machine:
    """`gpus` emulated GPUs on `real` real ones, or on the CPU if that is 0."""

    gpus: int
    real: int
    real_visible: str | None
    current: int = 0

    @classmethod
    def from_environment(cls) -> "Machine":
        """The machine that the launcher found."""
        gpus, real = os.environ[switches.EMULATED_GPUS], os.environ[switches.REAL_GPUS]
        return cls(int(gpus), int(real), os.environ.get(switches.REAL_VISIBLE))

    def count(self) -> int:
        """How many GPUs the script sees. If it sets CUDA_VISIBLE_DEVICES, it means ours."""
        visible = os.environ.get(switches.VISIBLE)
        if visible is None or visible == self.real_visible:
            return self.gpus
        known = {str(index) for index in range(self.gpus)}
        words = [word.strip() for word in visible.split(",")]
        return len(set(itertools.takewhile(known.__contains__, words)))

    def index(self, device: Any) -> int:
        """The number of the emulated GPU that `device` names; the current one if it names none."""
        if not is_gpu(device):
            return self.current
        index = int(device) if is_index(device) else torch.device(device).index
        if index is None:
            return self.current
        if not 0 <= index < self.count():
            raise LockstepError(
                f"invalid device ordinal: there is no GPU {index}, as the program sees "
                f"{self.count()}. Check --emulate-gpus, and CUDA_VISIBLE_DEVICES if it sets that."
            )
        return index

    def place(self, device: Any) -> Any:
        """The real device behind `device`. Anything that names no GPU is returned as it is."""
        if not is_gpu(device):
            return device
        index = self.index(device)
        if not self.real:
            return _CPU
        if not is_index(device) and torch.device(device).index is None:
            return device
        return torch.device("cuda", index % self.real)

    def install(self) -> None:
        """Show scripts the emulated GPUs, and CUDA the real ones."""
        for name in ("_cuda_init", "_cuda_getDeviceCount"):
            wrap(torch._C, name, self._with_real_gpus_visible)
        wrap(torch.cuda, "_parse_visible_devices", self._with_real_gpus_visible)
        for module in (torch.cuda, torch.accelerator):
            answer_scripts(module, "device_count", self.count)
            answer_scripts(module, "is_available", lambda: self.count() > 0)

    def _with_real_gpus_visible(self, function: Function) -> Any:
        visible = os.environ.get(switches.VISIBLE)
        if visible == self.real_visible:
            return function()
        _set_visible(self.real_visible)
        try:
            return function()
        finally:
            _set_visible(visible)


def _set_visible(value: str | None) -> None:
    if value is None:
        del os.environ[switches.VISIBLE]
    else:
        os.environ[switches.VISIBLE] = value
