"""CUDA streams and graphs."""

import functools
from collections.abc import Callable

import torch


def stream_reader(device: torch.device) -> Callable[[], int]:
    """What gives the handle of a GPU's current stream, without the cost of a `Stream` object."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def stall_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy for that many clock cycles, without blocking the host."""
    torch.cuda._sleep(cycles)
