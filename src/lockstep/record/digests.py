"""Numbers about tensors on any devices, taken without waiting for any.

Where the host limits a step, each launch, allocation and copy adds to it, and so does each line of
Python, which finds the CPU's caches cold. So the training thread only starts kernels and copies,
and all that can wait is left to the writer, which works on many steps at a time.
"""

import functools
import operator
import threading
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.kernels import backend, hashing
from lockstep.kernels.memory import densified

_BLOCK = 2048  # Digests. All are copied at each step, which takes a GPU microseconds.
_nbytes = operator.attrgetter("nbytes")


class HostCopy:
    """Small tensors as they are now, on their way to the host."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # They are kept, as another stream may own their memory.
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self._copies, gpus = {}, set()
        for key, tensor in self._tensors.items():
            self._copies[key] = tensor.to("cpu", non_blocking=True, copy=True)
            if tensor.is_cuda:
                gpus.add(tensor.device)
        self._events = [_torch.current_stream(gpu).record_event() for gpu in gpus]

    def has_arrived(self) -> bool:
        while self._events and self._events[-1].query():
            self._events.pop()
        return not self._events

    def __getitem__(self, tensor: Tensor) -> Tensor:
        """Waits for the copies."""
        while self._events:
            self._events.pop().synchronize()
        return self._copies[id(tensor)]


class _Zeros:
    """Hands out rows of one block after another, so that a step's digests leave in one copy."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._block, self._used = torch.zeros(_BLOCK, dtype=torch.int64, device=device), 0

    def take(self, count: int) -> tuple[Tensor, int]:
        """A block, and the first of `count` rows in it."""
        with self._lock:
            if self._used + count > _BLOCK:
                size = max(count, _BLOCK)
                self._block = torch.zeros(size, dtype=torch.int64, device=self._device)
                self._used = 0
            self._used += count
            return self._block, self._used - count


@functools.lru_cache(maxsize=32)
def _zeros_on(device: torch.device, stream: int) -> _Zeros:
    return _Zeros(device)


def by_device(tensors: Sequence[Tensor | None]) -> dict[torch.device, dict[int, Tensor]]:
    """Those on each device, by their indices."""
    found: dict[torch.device, dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            found.setdefault(tensor.device, {})[index] = tensor
    return found


class Digests:
    """A digest of each tensor, or with `origins` its `kernels.part_digests`. That of None is 0.

    Attributes:
        vectors: What `get` needs a copy of.
    """

    def __init__(self, tensors: Sequence[Tensor | None], origins: Sequence[int] = ()) -> None:
        self._length = len(tensors)
        self.vectors: list[Tensor] = []
        self._places: list[tuple[list[int], int]] = []  # For each vector: indices, its first row.
        for device, own in by_device(tensors).items():
            starts = [origins[index] for index in own] if origins else None
            vector, row = _start(device, densified(list(own.values())), starts)
            self.vectors.append(vector)
            self._places.append((list(own), row))

    def get(self, copy: HostCopy) -> list[int]:
        values = [0] * self._length
        for vector, (indices, row) in zip(self.vectors, self._places, strict=True):
            found = copy[vector].numpy()[row : row + len(indices)].tolist()
            for index, value in zip(indices, found, strict=True):
                values[index] = value
        return values


def _start(
    device: torch.device, tensors: Sequence[Tensor], origins: Sequence[int] | None
) -> tuple[Tensor, int]:
    """A vector that will have their digests, and its row of the first."""
    if not backend.uses_triton(device):
        return kernels.part_digests(tensors, origins) if origins else kernels.digest(tensors), 0
    block, row = _zeros_on(device, backend.stream_of(device)).take(len(tensors))
    if origins:
        hashing.add_part_digests(tensors, origins, block, row)
    else:
        hashing.add_digests(tensors, list(map(_nbytes, tensors)), block, row)
    return block, row
