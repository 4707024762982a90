"""The lists of GPUs that data-parallel wrappers take."""

from typing import Any

import torch

from lockstep.launch.emulation.machine import Machine
from lockstep.launch.emulation.patching import convert
from lockstep.launch.imports import after_import


def install(machine: Machine) -> None:
    """Patch torch's two wrappers, and ours once it is imported."""

    def real(device: Any) -> Any:
        placed = machine.place(device)
        return placed if machine.real else None

    def each_real(devices: Any) -> Any:
        placed = [real(device) for device in devices or ()]
        return list(dict.fromkeys(placed)) if machine.real and placed else None

    def patch(cls: type) -> None:
        convert(cls, "__init__", device_ids=each_real, output_device=real)

    patch(torch.nn.DataParallel)
    patch(torch.nn.parallel.distributed.DistributedDataParallel)
    after_import("lockstep.ddp.wrapper", lambda module: patch(module.DistributedDataParallel))
