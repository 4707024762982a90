"""What often explains why two runs differ: their software, their switches, their optimizers."""

import contextlib
import itertools
import numbers
import os
import platform
import sys
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch
from lockstep._version import __version__
from lockstep.kernels import backend
from lockstep.params.protocols import Fused, algorithm_of
from lockstep.record.digests import HostCopy
from lockstep.record.words import to_number

Values = list[dict[Any, Any]]  # Those of a whole optimizer, and then those of each of its groups.

_PLAIN = {float, int, bool, str, type(None)}
_NO_COPY = HostCopy([])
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
        self._skip, self._tensors = skip, [] if skip is None else [skip]
        shared: dict[str, Any]
        shared = {"class": type(optimizer).__name__, "algorithm": algorithm_of(optimizer)}
        if isinstance(optimizer, Fused):
            shared["max_grad_norm"] = optimizer.max_grad_norm
            shared["skip_grad_norm"] = optimizer.skip_grad_norm
        self._values = list(map(self._settings_of, [shared, *optimizer.param_groups]))
        self._copy = _NO_COPY
        if self._tensors:
            with _torch.profiled("lockstep::record"), _torch.unobserved(), torch.no_grad():
                self._copy = HostCopy(self._tensors)
        self.has_arrived = self._copy.has_arrived

    def _settings_of(self, group: dict[Any, Any]) -> dict[Any, Any]:
        settings = dict(group)
        settings.pop("params", None)
        settings.pop("param_names", None)
        for name, value in settings.items():
            if type(value) not in _PLAIN:
                settings[name] = self._plain(value)
        return settings

    def _plain(self, value: Any, nested: bool = False) -> Any:
        if isinstance(value, (list, tuple)) and len(value) <= 4 and not nested:
            return [v if type(v) in _PLAIN else self._plain(v, nested=True) for v in value]
        if isinstance(value, Tensor):
            with _torch.unobserved():
                if (own := _torch.local(value)).numel() == 1 and not own.is_complex():
                    self._tensors.append(own)
                    return own
        if isinstance(value, str):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        return str(value) if isinstance(value, torch.dtype) else f"a {type(value).__name__}"

    def is_skipped(self) -> bool:
        return self._skip is not None and bool(self._copy.number(self._skip))

    def values(self) -> Values:
        if not self._tensors:
            return self._values
        return [{name: self._filled(v) for name, v in each.items()} for each in self._values]

    def _filled(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._filled, value))
        return self._copy.number(value) if isinstance(value, Tensor) else value


def changes(before: Values, now: Values) -> dict[str, Any]:
    """For each hyperparameter that has changed its value in each group, or once if all agree."""
    changed = {}
    for old, new in itertools.zip_longest(before, now, fillvalue=dict[Any, Any]()):
        for name in old | new if old != new else ():
            if str(name) not in changed and old.get(name, ...) != new.get(name, ...):
                changed[str(name)] = _column(before, name), _column(now, name)
    return {name: new for name, (old, new) in changed.items() if old != new}


def _column(values: Values, name: Any) -> list[Any] | None:
    for level in values[1:], values[:1]:  # A group's setting overrides the optimizer's.
        if any(name in each for each in level):
            column = [_for_json(each.get(name)) for each in level]
            return column[:1] if column.count(column[0]) == len(column) else column
    return None


def _for_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_for_json, value))
    return to_number(value) if isinstance(value, float) else value
