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
# What CUDA's runs in half. The CPU's mixes dtypes in these, or picks a kernel that is missing.
_IN_HALF = (
    *("gru", "lstm", "rnn_relu", "rnn_tanh"),
    *("gru_cell", "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell"),
    *("addmv", "addr", "mv"),
)
# What CUDA's runs in the widest dtype of the arguments, and the CPU's refuses if they differ.
_IN_WIDEST = ("bilinear", "cross", "dot", "index_put", "scatter_add", "tensordot", "vdot")
_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)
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
    hide_from_compile(_run_cast)
    for names, cast in ((_IN_FP32, _to_fp32), (_IN_HALF, _to_half), (_IN_WIDEST, _to_widest)):
        for packet in (getattr(torch.ops.aten, name) for name in names):
            for operator in (getattr(packet, overload) for overload in packet.overloads()):
                if _lacks_autocast(operator):
                    _kernels.impl(operator, functools.partial(_run_cast, operator, cast), _AUTOCAST)


def _lacks_autocast(operator: Any) -> bool:
    if operator._schema.is_mutable or not torch._C._dispatch_has_kernel(operator.name()):
        return False
    return not operator.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, _AUTOCAST))


def _run_cast(operator: Function, cast: Function, *args: Any, **kwargs: Any) -> Any:
    autocast = torch.DispatchKeySet(getattr(torch.DispatchKey, _AUTOCAST))
    with torch._C._ExcludeDispatchKeyGuard(autocast):
        if not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            args = cast(args)
        return operator(*args, **kwargs)


def _is_eligible(value: Any) -> bool:
    """Autocast leaves doubles and integers alone."""
    return isinstance(value, torch.Tensor) and value.dtype in _ELIGIBLE


def _to(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to(dtype, item) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _to_fp32(args: Any) -> Any:
    return _to(torch.float32, args)


def _to_half(args: Any) -> Any:
    return _to(torch.get_autocast_dtype("cpu"), args)


def _to_widest(args: Any) -> Any:
    return _to_fp32(args) if len({a.dtype for a in args if _is_eligible(a)}) > 1 else args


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
