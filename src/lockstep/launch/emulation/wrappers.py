"""The lists of GPUs that data-parallel wrappers take."""

from typing import Any

import torch

from lockstep.launch.emulation.machine import Machine
from lockstep.launch.emulation.patching import convert, replace
from lockstep.launch.imports import after_import


def install(machine: Machine) -> None:
    """Patch torch's wrappers, and ours once it is imported."""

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
    if machine.real:
        convert(torch.nn.parallel, "data_parallel", device_ids=each_real, output_device=real)
    else:
        replace(torch.nn.parallel, "data_parallel", _on_one_device)


def _on_one_device(
    module: torch.nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return module(*inputs, **module_kwargs or {})
