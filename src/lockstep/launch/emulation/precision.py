"""CUDA's autocast and loss scaling, done by the CPU's."""

from typing import Any

import torch

from lockstep.launch.emulation.machine import is_gpu
from lockstep.launch.emulation.patching import Function, called_by_script, convert, wrap


def install() -> None:
    """Patch `torch.amp`, on which `torch.cuda.amp` is built."""
    wrap(torch.autocast, "__init__", _autocast)
    convert(torch.amp.GradScaler, "__init__", device=_on_cpu)
    for name in ("custom_fwd", "custom_bwd"):
        convert(torch.amp, name, device_type=_on_cpu)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        wrap(torch, name, _ask)
    wrap(torch, "get_autocast_gpu_dtype", lambda original: torch.get_autocast_dtype("cuda"))


def _on_cpu(device: Any) -> Any:
    return "cpu" if is_gpu(device) else device


def _autocast(
    original: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if is_gpu(device_type):  # Whoever asks: `torch.compile` does so for the script.
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    original(self, device_type, dtype, *args, **kwargs)


def _ask(original: Function, device_type: str = "cuda") -> Any:
    deceive = is_gpu(device_type) and called_by_script() and torch.is_autocast_enabled("cpu")
    return original("cpu" if deceive else device_type)
