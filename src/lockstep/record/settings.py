"""What often explains why two runs differ: their software, their switches, their optimizers."""

import contextlib
import numbers
import os
import platform
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep import _torch
from lockstep._version import __version__
from lockstep.kernels import backend
from lockstep.params.protocols import Fused, algorithm_of
from lockstep.record.digests import HostCopy, PerTensor, as_doubles
from lockstep.record.words import to_number

_PLAIN = {float, int, bool, str, type(None)}
_LIBRARIES = ("numpy", "triton", "transformers", "accelerate", "lightning")
# No other variable is read, as any might hold a secret.
_VARIABLES = """CUBLAS_WORKSPACE_CONFIG CUBLASLT_WORKSPACE_SIZE NVIDIA_TF32_OVERRIDE
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE NCCL_ALGO NCCL_PROTO NCCL_NVLS_ENABLE MKL_CBWR PYTHONHASHSEED
    LOCKSTEP_TRANSPORT""".split()  # noqa: SIM905


def of_process(device: torch.device) -> dict[str, Any]:
    """Versions, the device, and the switches that choose kernels."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    settings: dict[str, Any] = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lockstep": __version__,
        **{name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES},
        "device": f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.deterministic": cudnn.deterministic,
        "cudnn.benchmark": cudnn.benchmark,
        "TF32 matmul": _torch.fp32_precision("cuda", "matmul") == "tf32",
        "TF32 convolution": _torch.fp32_precision("cuda", "conv") == "tf32",
        "CPU matmul precision": _torch.fp32_precision("mkldnn", "matmul"),
        "cuBLAS fp16 reduction": cuda.matmul.allow_fp16_reduced_precision_reduction,
        "cuBLAS bf16 reduction": cuda.matmul.allow_bf16_reduced_precision_reduction,
        "cuBLAS fp16 accumulation": cuda.matmul.allow_fp16_accumulation,
        "flash attention": cuda.flash_sdp_enabled(),
        "efficient attention": cuda.mem_efficient_sdp_enabled(),
        "cuDNN attention": cuda.cudnn_sdp_enabled(),
        "torch.compile": bool(_torch.compiled_graphs()),
        **{name: os.environ.get(name) for name in _VARIABLES},
    }
    if device.type == "cuda":
        settings |= {
            "device": torch.cuda.get_device_name(device),
            "CUDA": torch.version.cuda,
            "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
            "Triton kernels": backend.uses_triton(device),
        }
        with contextlib.suppress(RuntimeError):  # A broken cuDNN is no matter if no layer uses it.
            settings["cuDNN"] = cudnn.version()
    return {name: value for name, value in settings.items() if value is not None}


class Update:
    """An optimizer's hyperparameters as they are now, and whether it has skipped its step."""

    def __init__(self, optimizer: torch.optim.Optimizer, skip: Tensor | None) -> None:
        self._tensors = [skip]
        self._groups = list(map(self._settings_of, optimizer.param_groups))
        self._shared = {"class": type(optimizer).__name__, "algorithm": algorithm_of(optimizer)}
        if isinstance(optimizer, Fused):
            self._shared["max_grad_norm"] = self._plain(optimizer.max_grad_norm)
            self._shared["skip_grad_norm"] = self._plain(optimizer.skip_grad_norm)
        self._scalars = PerTensor(as_doubles, self._tensors)
        self._copy = HostCopy(self._scalars.vectors)
        self.has_arrived = self._copy.has_arrived

    def _settings_of(self, group: dict[Any, Any]) -> dict[str, Any]:
        return {
            str(name): value if type(value) in _PLAIN else self._plain(value)
            for name, value in group.items()
            if name not in ("params", "param_names")
        }

    def _plain(self, value: Any, nested: bool = False) -> Any:
        if type(value) in _PLAIN or isinstance(value, str):
            return value
        if isinstance(value, (list, tuple)) and len(value) <= 4 and not nested:
            return [self._plain(item, nested=True) for item in value]
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            self._tensors.append(value)
            return _Row(len(self._tensors) - 1)
        return str(value) if isinstance(value, torch.dtype) else f"a {type(value).__name__}"

    def is_skipped(self) -> bool:
        return bool(self._scalars.get(self._copy, np.float64)[0])

    def columns(self) -> dict[str, list[Any]]:
        """For each hyperparameter its value in each group, or only once if they all agree."""
        values = self._scalars.get(self._copy, np.float64).tolist()
        columns = {name: [_filled(value, values)] for name, value in self._shared.items()}
        for name in {name: None for group in self._groups for name in group}:
            column = [_filled(group.get(name), values) for group in self._groups]
            columns[name] = column[:1] if column.count(column[0]) == len(column) else column
        return columns


class _Row(int):
    """Stands for the value of a tensor."""


def _filled(value: Any, values: Sequence[float]) -> Any:
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    value = values[value] if isinstance(value, _Row) else value
    return to_number(value) if isinstance(value, float) else value
