"""Sends each request for an emulated GPU to the real device behind it.

Functions are patched one by one. A `TorchFunctionMode` would be shorter, but holds for one thread,
and not within backward.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._device

from lockstep.launch.emulation.machine import Machine, is_gpu, is_index
from lockstep.launch.emulation.patching import (
    Function,
    called_by_script,
    convert,
    convert_first_argument,
    wrap,
)

_MORE_FACTORIES = ("asarray", "as_tensor", "normal", "scalar_tensor")  # Documented in other words.
# What a script gets for `torch.device("cpu")`. Only its identity tells it from the `device` of a
# tensor that passes for a CUDA tensor.
HOST = torch.device("cpu")


def factories() -> Iterator[tuple[Any, str]]:
    """The owner and name of each built-in function or tensor method that takes `device=`."""
    for module in (torch, torch.fft):
        for name, function in list(vars(module).items()):
            if not inspect.isroutine(function) or not inspect.isbuiltin(inspect.unwrap(function)):
                continue
            if "device=" in (function.__doc__ or ""):
                yield module, name
    yield from ((torch, name) for name in _MORE_FACTORIES)
    yield from ((torch.Tensor, name) for name in dir(torch.Tensor) if name.split("_")[0] == "new")


def install(machine: Machine) -> None:
    """Patch everything that puts a tensor on a device."""

    def make(original: Function, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = machine.place(kwargs["device"])
        return original(*args, **kwargs)

    def move(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = machine.place(args[0]), *args[1:]
        return make(original, self, *args, **kwargs)

    def move_module(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and is_index(args[0]):
            args = _as_device(args[0]), *args[1:]
        elif "device" in kwargs:
            kwargs["device"] = _as_device(kwargs["device"])
        return original(self, *args, **kwargs)

    def restore(storage: Any, location: str) -> Any:
        if not is_gpu(location):
            return None
        return storage.to(device=torch.device(machine.place(location)))

    # `with torch.device(...)` knows the factories by identity, and looks them up on first use.
    torch.utils._device._device_constructors()
    for owner, name in dict.fromkeys(factories()):
        wrap(owner, name, make)
    wrap(torch.Tensor, "to", move)
    wrap(torch.nn.Module, "to", move_module)
    convert(torch.utils._device.DeviceContext, "__init__", device=machine.place)
    convert(torch.UntypedStorage, "to", device=machine.place)  # Its `cuda` calls this too.
    convert_first_argument(torch.Generator, machine.place)
    torch.serialization.register_package(11, lambda storage: None, restore)  # CUDA's own is 20.
    if machine.real:
        wrap(torch.Tensor, "cuda", move)
    else:
        convert_first_argument(
            torch.device,
            lambda to: f"cuda:{to}" if is_index(to) else to,
            shared=lambda *args: HOST if args == ("cpu",) and called_by_script() else None,
        )


def _as_device(device: Any) -> Any:
    """A bare number as a device; anything else as it is."""
    return torch.device("cuda", device) if is_index(device) else device
