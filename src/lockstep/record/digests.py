"""Numbers about tensors on any devices, taken without waiting for any.

Where the host limits a step, each launch, allocation and copy adds to it. So results stay on their
device until the step ends, and then go to the host together.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep import kernels
from lockstep.comm.streams import Readback
from lockstep.kernels import backend

_MOST_ROWS, _MOST_WORDS = 64, 1 << 15  # Of zeros that are made at once.


def digest(tensors: Sequence[Tensor]) -> Tensor:
    return kernels.digest(tensors, _zeros_for(tensors))


def part_digests(parts: Sequence[Tensor], origins: Sequence[int]) -> Tensor:
    return kernels.part_digests(parts, origins, _zeros_for(parts))


def _zeros_for(tensors: Sequence[Tensor]) -> Tensor | None:
    if not backend.uses_triton(device := tensors[0].device):
        return None
    length = len(tensors)
    spare = _spare_zeros(device, backend.stream_of(device), length)
    try:
        return spare.pop()
    except IndexError:
        width = length + length % 2  # Triton relies on 16-byte alignment.
        shape = min(_MOST_ROWS, _MOST_WORDS // width + 1), width
        first, *others = torch.zeros(shape, dtype=torch.int64, device=device)[:, :length].unbind()
        spare += others
        return first


@functools.lru_cache(maxsize=32)
def _spare_zeros(device: torch.device, stream: int, length: int) -> list[Tensor]:
    return []


def as_doubles(tensors: Sequence[Tensor]) -> Tensor:
    """The values that some tensors of one element have now."""
    if len({tensor.dtype for tensor in tensors}) > 1:
        tensors = [tensor.double() for tensor in tensors]
    return torch.stack([tensor.detach().reshape(()) for tensor in tensors]).double()


class HostCopy:
    """Vectors of int64 or fp64 on their way to the host, in one copy from each device."""

    def __init__(self, vectors: Iterable[Tensor]) -> None:
        # They are kept, as another stream may own their memory.
        self._vectors: dict[torch.device, list[Tensor]] = collections.defaultdict(list)
        for vector in vectors:
            self._vectors[vector.device].append(vector)
        self._copies = [
            Readback(torch.cat([v if v.dtype is torch.int64 else v.view(torch.int64) for v in own]))
            for own in self._vectors.values()
        ]
        self._arrived: dict[int, np.ndarray] = {}

    def has_arrived(self) -> bool:
        return all(copy.has_arrived() for copy in self._copies)

    def __getitem__(self, vector: Tensor) -> np.ndarray:
        """Waits for the copies."""
        if not self._arrived:
            for own, copy in zip(self._vectors.values(), self._copies, strict=True):
                words, ends = copy.get().numpy(), itertools.accumulate(map(Tensor.numel, own))
                for each, end in zip(own, ends, strict=True):
                    self._arrived[id(each)] = words[end - each.numel() : end]
        values = self._arrived[id(vector)]
        return values if vector.dtype is torch.int64 else values.view(np.float64)


class PerTensor:
    """One number for each tensor. That of None is 0.

    Args:
        function: Is given the tensors of one device, and their rows of the `columns`.

    Attributes:
        vectors: What it returned.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        tensors: Sequence[Tensor | None],
        *columns: Sequence[Any],
    ) -> None:
        by_device: dict[torch.device, list[int]] = {}
        for row, tensor in enumerate(tensors):
            if tensor is not None:
                by_device.setdefault(tensor.device, []).append(row)
        self._length, self._rows = len(tensors), by_device.values()
        self.vectors: list[Tensor] = []
        for rows in self._rows:
            given: Sequence[Sequence[Any]] = tensors, *columns
            if len(rows) < len(tensors):
                given = [[column[row] for row in rows] for column in given]
            self.vectors.append(function(*given))

    def get(self, copy: HostCopy, dtype: type = np.int64) -> np.ndarray:
        values: np.ndarray = np.zeros(self._length, dtype)
        for rows, vector in zip(self._rows, self.vectors, strict=True):
            values[rows] = copy[vector]
        return values
