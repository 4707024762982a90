"""Finding what a backward's loss was multiplied by, under amp or under torch's `GradScaler`."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.params import registry


class _Last:
    scaler: Any = None  # The one that has scaled a loss since the last forward.


_last = _Last()


@functools.cache
def _watch_scalers() -> None:
    """Nothing leads from a model or a stock optimizer to its scaler, and that has no hooks."""
    original = torch.amp.GradScaler.scale

    @functools.wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        _last.scaler = self  # `torch.compile` follows this without a break in its graph.
        return original(self, outputs)

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign]


def begin_forward() -> None:
    _last.scaler = None


class LossScale:
    """Of one model."""

    def __init__(self) -> None:
        self._scaler: Any = None
        _watch_scalers()

    def of(self, weights: Iterable[Tensor], captured: bool) -> Tensor | None:
        """That in the gradients of `weights`, or None for 1. A graph's replay calls no scaler."""
        trained = next((weight for weight in weights if weight.grad is not None), None)
        if trained is not None and (scale := registry.loss_scale(trained)) is not None:
            return scale
        scaler = self._scaler = _last.scaler or (self._scaler if captured else None)
        return _torch.grad_scaler_scale(scaler) if scaler and scaler.is_enabled() else None
