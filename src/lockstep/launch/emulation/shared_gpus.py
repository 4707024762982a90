"""More GPUs than there are: emulated GPU `i` is real GPU `i % real`."""

import os
import socket
from typing import Any

import torch

from lockstep.launch.emulation.machine import Machine, is_gpu, is_index
from lockstep.launch.emulation.patching import Function, called_by_script, convert, wrap


def install(machine: Machine) -> None:
    """Patch what takes or gives a GPU's number, and let NCCL accept ranks that share a GPU."""
    _set_host_id()
    os.register_at_fork(after_in_child=_set_host_id)

    def real_index(original: Function, *args: Any, **kwargs: Any) -> int:
        index = original(*args, **kwargs)
        return index if index < 0 else machine.index(index) % machine.real

    def choose(device: Any) -> None:
        if not is_gpu(device) or (is_index(device) and device < 0):
            return
        index = machine.index(device)
        # torch often selects the current device again, by its real number.
        if called_by_script() or index != machine.current % machine.real:
            machine.current = index

    def set_device(original: Function, device: Any) -> None:
        original(device)
        choose(device)

    def current_device(original: Function) -> int:
        real = original()
        deceive = real == machine.current % machine.real and called_by_script()
        return machine.current if deceive else real

    def remember(original: Function, context: Any, device: Any) -> None:
        original(context, device)
        context.emulated = device

    def enter(original: Function, context: Any) -> None:
        original(context)
        context.outer = machine.current
        choose(getattr(context, "emulated", None))

    def leave(original: Function, context: Any, *error: object) -> Any:
        machine.current = context.outer
        return original(context, *error)

    # Nearly every function of these two packages reads its argument through this one.
    for module in (torch.cuda, torch.accelerator):
        wrap(module, "_get_device_index", real_index)
    wrap(torch.cuda, "set_device", set_device)
    wrap(torch.accelerator, "set_device_index", set_device)
    wrap(torch.cuda, "current_device", current_device)
    wrap(torch.accelerator, "current_device_index", current_device)
    wrap(torch.cuda.device, "__init__", remember)
    wrap(torch.cuda.device, "__enter__", enter)
    wrap(torch.cuda.device, "__exit__", leave)
    convert(
        torch.accelerator.device_index,
        "__init__",
        device=lambda index: index and machine.place(index).index,
    )
    for name in ("get_rng_state", "set_rng_state"):
        convert(torch.cuda, name, device=machine.place)


def _set_host_id() -> None:
    """NCCL refuses two ranks on one GPU of one host. It reads this when it is first used."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-lockstep-{os.getpid()}"
