"""CUDA streams and graphs."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def stream_reader(device: torch.device) -> Callable[[], int]:
    """What gives the handle of the current stream, without the cost of a `Stream` object.

    That is 0 for a GPU's default stream, and on a CPU.
    """
    if device.type != "cuda":
        return int  # Called with nothing, it gives 0.
    index = -1 if device.index is None else device.index  # -1 is the current GPU.
    return functools.partial(torch._C._cuda_getCurrentRawStream, index)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.current_stream` for a GPU with an index, several times as fast."""
    return _stream_object(device.index, torch._C._cuda_getCurrentRawStream(device.index))


@functools.lru_cache(maxsize=256)
def _stream_object(index: int, handle: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(index)


def stall_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy for that many clock cycles, without blocking the host."""
    torch.cuda._sleep(cycles)


def abandon_capture(device: torch.device, pool: Any) -> None:
    """After `capture_end` has raised, stop the allocator from serving that capture from `pool`."""
    with contextlib.suppress(RuntimeError):  # From torch 2.12 on, it has stopped already.
        torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


# For a back end, and "matmul", "conv" or "rnn". The public getters raise once both of torch's ways
# to set it have been used.
fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter


def kernel_settings() -> str:
    """The global and per-thread switches that decide which kernels an operation launches."""
    guards: Any = torch._C._dynamo.guards
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    settings = (
        guards.GlobalStateGuard().__getstate__(),  # Grad mode, autocast, TF32 and determinism.
        (torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        (torch._C._len_torch_function_stack(), torch.get_default_device()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        [fp32_precision("cuda", op) for op in ("matmul", "conv", "rnn")],
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        (cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()),
    )
    return repr(settings)


def is_intercepted() -> bool:
    """Whether Python code is set to see each operation or saved tensor, as a FLOP counter is."""
    saving = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(saving or torch._C._len_torch_dispatch_stack())


def ignore_captures_of_other_threads() -> None:
    """Let this thread ask whether events have happened. By default that breaks any CUDA graph."""
    with contextlib.suppress(OSError):  # ROCm has no such library.
        relaxed = ctypes.c_int(2)  # CU_STREAM_CAPTURE_MODE_RELAXED
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))
