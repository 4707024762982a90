"""What amp, checkpoints and the guard may ask of lockstep's own optimizers."""

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from torch import Tensor


class Scaler(Protocol):
    """Loss scaling as a step sees it. No call should wait for the GPU."""

    def agree(self, overflow: Tensor) -> Tensor:
        """Whether to skip the step, given whether the gradients here are non-finite."""

    def grad_scale(self) -> Tensor:
        """The scalar by which the gradients are multiplied at present."""

    def after_step(self, overflow: Tensor, params: Sequence[Tensor], norms: Tensor) -> None:
        """Told whether the step was skipped, and the unscaled gradient norm of each parameter."""


class Fused(abc.ABC):
    """Keeps its own masters, and unscales, clips and skips inside its step. All calls are local."""

    _scaler: Scaler | None = None
    max_grad_norm: float | None
    param_groups: list[dict[str, Any]]

    @abc.abstractmethod
    def _export_slots(self) -> list[Any]:
        """The state that this rank holds, in place, as `optim.slots.StateSlot`s."""

    @abc.abstractmethod
    def _checked_groups(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What `load_state_dict` would make of these saved groups. Changes nothing."""

    @abc.abstractmethod
    def _import_slots(self, params: Collection[Tensor], fill: Callable[[Any], None]) -> None:
        """Replace all state: that of `params` by what `fill` writes, and the rest by zeros."""


class Sharded(Fused):
    """Each rank has a part of the state."""

    @abc.abstractmethod
    def _audit(self, what: str) -> None:
        """Raise if the state was damaged, or edited on some ranks only. A collective."""
