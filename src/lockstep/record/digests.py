"""Numbers about tensors on any devices, taken without waiting for any.

Where the host limits a step, each launch, allocation and copy adds to it, and so does each line of
Python, which finds the CPU's caches cold. So the training thread only starts kernels and copies,
and all that can wait is left to the writer, which works on many steps at a time.
"""

import collections
import functools
import operator
import threading
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.kernels import backend
from lockstep.kernels.hashing import Numbers, TritonHasher

_BLOCK = 2048  # Digests. All are copied at each step, which takes a GPU microseconds.
_nbytes = operator.attrgetter("nbytes")
# A cache of its own, or batches of ever new shapes would push the guard's tables out.
_hasher = functools.lru_cache(maxsize=256)(TritonHasher)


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
        self._arrays: dict[int, np.ndarray] = {}

    def has_arrived(self) -> bool:
        while self._events and self._events[-1].query():
            self._events.pop()
        return not self._events

    def number(self, tensor: Tensor) -> float:
        """The value of a tensor of one element. Like `array`, it waits for the copies."""
        return float(self._arrived(tensor))

    def array(self, tensor: Tensor) -> np.ndarray:
        if (key := id(tensor)) not in self._arrays:
            self._arrays[key] = self._arrived(tensor).numpy()
        return self._arrays[key]

    def _arrived(self, tensor: Tensor) -> Tensor:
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


def by_device(tensors: Sequence[Tensor]) -> Collection[Sequence[int]]:
    """The indices of those on each device."""
    if len(set(map(Tensor.get_device, tensors))) == 1:
        return [range(len(tensors))]
    found = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        found[tensor.device].append(index)
    return found.values()


class Digests:
    """The `kernels.digest` of dense tensors on any devices, or with `origins` `part_digests`.

    Attributes:
        vectors: What `get` needs a copy of.
    """

    def __init__(self, tensors: Sequence[Tensor], origins: Numbers | None = None) -> None:
        self._length, self._indices = len(tensors), by_device(tensors)
        self.vectors: list[Tensor] = []
        self._rows: list[int] = []  # Of the first digest in each.
        for own in self._indices:
            if len(own) == len(tensors):
                self._start(tensors, origins)
            else:
                self._start([tensors[i] for i in own], origins and tuple(origins[i] for i in own))

    def _start(self, tensors: Sequence[Tensor], origins: Numbers | None) -> None:
        device, row = tensors[0].device, 0
        if backend.uses_triton(device):
            stream = backend.stream_of(device)
            vector, row = _zeros_on(device, stream).take(len(tensors))
            hasher = _hasher(tuple(map(_nbytes, tensors)), origins, device, stream)
            hasher(tensors, vector, row)
        else:
            vector = kernels.part_digests(tensors, origins) if origins else kernels.digest(tensors)
        self.vectors.append(vector)
        self._rows.append(row)

    def get(self, copy: HostCopy) -> np.ndarray:
        if len(self.vectors) == 1:
            return copy.array(self.vectors[0])[self._rows[0] : self._rows[0] + self._length]
        values = np.empty(self._length, np.int64)
        for own, vector, row in zip(self._indices, self.vectors, self._rows, strict=True):
            values[own] = copy.array(vector)[row : row + len(own)]
        return values
