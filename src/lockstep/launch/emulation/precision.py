"""CUDA's autocast and loss scaling, done by the CPU's."""

import functools
from typing import Any

import torch

from lockstep.launch.emulation.machine import is_gpu
from lockstep.launch.emulation.patching import (
    Function,
    called_by_script,
    convert,
    hide_from_compile,
    wrap,
)

# What CUDA's autocast runs in fp32 and the CPU's leaves in half, where it overflows.
_IN_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "pow"),
    *("reciprocal", "rsqrt", "sinh", "softplus", "tan"),
    *("cumprod", "cumsum", "log_softmax", "logsumexp", "softmax", "sum"),
    *("cosine_similarity", "dist", "linalg_matrix_norm", "linalg_vector_norm", "norm", "pdist"),
    *("group_norm", "layer_norm", "renorm"),
)
_AUTOCAST = "AutocastCPU"
_kernels = torch.library.Library("aten", "IMPL")  # They last as long as this object.


def install() -> None:
    """Patch `torch.amp`, on which `torch.cuda.amp` is built."""
    wrap(torch.autocast, "__init__", _autocast)
    convert(torch.amp.GradScaler, "__init__", device=_on_cpu)
    for name in ("custom_fwd", "custom_bwd"):
        convert(torch.amp, name, device_type=_on_cpu)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        wrap(torch, name, _ask)
    wrap(torch, "get_autocast_gpu_dtype", lambda original: torch.get_autocast_dtype("cuda"))
    hide_from_compile(_in_fp32)
    for name in _IN_FP32:
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if operator._schema.is_mutable or not torch._C._dispatch_has_kernel(operator.name()):
                continue
            if not operator.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, _AUTOCAST)):
                _kernels.impl(operator, functools.partial(_in_fp32, operator), _AUTOCAST)


def _in_fp32(operator: Function, *args: Any, **kwargs: Any) -> Any:
    autocast = torch.DispatchKeySet(getattr(torch.DispatchKey, _AUTOCAST))
    with torch._C._ExcludeDispatchKeyGuard(autocast):
        if not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            args = tuple(map(_widened, args))
        return operator(*args, **kwargs)


def _widened(value: Any) -> Any:
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.half, torch.bfloat16)
    return value.float() if is_half else value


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
