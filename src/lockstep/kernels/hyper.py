"""What one step takes besides gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.kernels import backend


class Hyper(NamedTuple):
    """One parameter group's settings. The Triton kernels read them in this order."""

    lr: float | Tensor
    beta1: float | Tensor
    beta2: float | Tensor
    eps: float
    weight_decay: float
    decoupled: bool = True
    bias_correction: bool = True
    maximize: bool = False


class MuonHyper(NamedTuple):
    """Likewise. `StepInputs` puts as many of them on the device as `Hyper` has."""

    lr: float | Tensor
    momentum: float | Tensor
    weight_decay: float
    eps: float
    a: float
    b: float
    c: float
    ns_steps: int
    nesterov: bool
    adjust_lr_fn: str | None

    def ratio(self, rows: int, columns: int) -> float:
        """The factor on the learning rate for a matrix of this shape."""
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(max(1, rows / columns))


class StepInputs:
    """Made once a step and shared by all its plans' `run` calls, which go on one stream.

    Args:
        groups: Indexed by `Piece.group`.
        multiplier: A floating-point scalar by which every gradient is multiplied.
        skip: A boolean scalar; if true, the step changes nothing.
    """

    def __init__(
        self, groups: Sequence[Any], multiplier: Tensor | None = None, skip: Tensor | None = None
    ) -> None:
        self.groups = groups
        self.multiplier = multiplier
        self.skip = skip
        self._on_device: dict[torch.device, tuple[Tensor, Tensor | None, Tensor | None]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The groups as rows of an fp64 table, the multiplier and the skip flag, on `device`."""
        if device not in self._on_device:
            multiplier = None if self.multiplier is None else self.multiplier.to(device)
            skip = None if self.skip is None else self.skip.to(device)
            self._on_device[device] = self._table(device), multiplier, skip
        return self._on_device[device]

    def _table(self, device: torch.device) -> Tensor:
        values = [value for group in self.groups for value in group[: len(Hyper._fields)]]
        # Reading these on the host would wait for the GPU.
        remote = {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and not v.is_cpu}
        numbers = [0.0 if i in remote else float(value) for i, value in enumerate(values)]
        table = backend.upload(numbers, torch.float64, device)
        for index, value in remote.items():
            table[index].copy_(value.detach().reshape(()))
        return table.view(len(self.groups), len(Hyper._fields))
