"""Numbers about tensors on any devices, taken without waiting for any."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.comm.streams import Readback


class PerTensor:
    """One number for each tensor, on its way to the host. That of None is 0.

    Args:
        function: Is given the tensors of one device and dtype, and their rows of the `columns`.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        tensors: Sequence[Tensor | None],
        *columns: Sequence[Any],
    ) -> None:
        by_kind: dict[object, list[int]] = {}
        for row, tensor in enumerate(tensors):
            if tensor is not None:
                by_kind.setdefault((tensor.device, tensor.dtype), []).append(row)
        self._length, self._parts = len(tensors), []
        for rows in by_kind.values():
            arguments = [list(map(column.__getitem__, rows)) for column in (tensors, *columns)]
            self._parts.append((rows, Readback(function(*arguments))))

    def has_arrived(self) -> bool:
        return all(part.has_arrived() for _, part in self._parts)

    def get(self, dtype: type = np.int64) -> np.ndarray:
        values: np.ndarray = np.zeros(self._length, dtype)
        for rows, part in self._parts:
            values[rows] = part.get().numpy()
        return values


class Scalars(PerTensor):
    """The values that some tensors of one element have now."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        super().__init__(_as_doubles, tensors)

    def values(self) -> list[float]:
        return self.get(np.float64).tolist()


def _as_doubles(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.detach().reshape(()) for tensor in tensors]).double()
