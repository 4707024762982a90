"""Ordering between the CUDA streams that gradients come from and the one that uses them."""

from collections.abc import Iterable
from typing import Any

import torch

from lockstep import _torch


class Producers:
    """The streams on which some tensors of one device were written. Does nothing on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        on_gpu, self.current = device.type == "cuda", _torch.stream_reader(device)
        self.streams: dict[int, Any] = {} if on_gpu else {0: None}  # By the handle.

    def add_current(self) -> None:
        """Count the current stream in, if it is not among `streams`."""
        self.streams[self.current()] = torch.cuda.current_stream(self._device)

    def foreign(self) -> list[torch.cuda.Stream]:
        """Those that are not the current stream."""
        current = self.current()
        return [stream for handle, stream in self.streams.items() if handle != current]

    def join(self) -> None:
        """Make the current stream wait for them all."""
        for stream in self.foreign():
            torch.cuda.current_stream(self._device).wait_stream(stream)

    def clear(self) -> None:
        """Forget a GPU's streams."""
        self.streams.clear()


def hold(tensors: Iterable[torch.Tensor]) -> None:
    """Keep memory from another stream's pool from being reused until this stream is past here."""
    for tensor in tensors:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


class Readback:
    """A small tensor on its way to the host, so that reading it later does not stall the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host, self._on_gpu = tensor.to("cpu", non_blocking=True), tensor.is_cuda
        self._pending = None
        if self._on_gpu:
            self._pending = _torch.current_stream(tensor.device).record_event()

    @property
    def lags(self) -> bool:
        """Whether `get` could stall if it were called at once."""
        return self._on_gpu

    def has_arrived(self) -> bool:
        """Whether `get` would return at once."""
        if (event := self._pending) is not None and event.query():  # Read once: threads share it.
            self._pending = None
        return self._pending is None

    def get(self) -> torch.Tensor:
        """The values. Waits for the copy alone, not for work that was queued after it."""
        # Even a needless wait would hand the GIL to another thread.
        if not self.has_arrived() and (event := self._pending) is not None:
            event.synchronize()
        return self._host
