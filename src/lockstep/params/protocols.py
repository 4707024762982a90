"""What amp, checkpoints and the guard may ask of lockstep's own optimizers."""

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer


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
    skip_grad_norm: float | None
    param_groups: list[dict[str, Any]]

    @property
    def _needs_norm(self) -> bool:
        """Whether a step depends on the gradient norm of the whole model."""
        return self.max_grad_norm is not None or self.skip_grad_norm is not None

    @property
    @abc.abstractmethod
    def _algorithm(self) -> str:
        """The name that optimizers share if they can take each other's state."""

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


def algorithm_of(optimizer: Optimizer) -> str:
    """The name that optimizers share if they can take each other's state."""
    if isinstance(optimizer, Fused):
        return optimizer._algorithm
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(inner, Optimizer):
        return algorithm_of(inner)
    kinds = type(optimizer).__mro__
    name = next((k for k in kinds if k.__module__.startswith("torch.optim.")), Optimizer).__name__
    if name == "AdamW":
        return "Adam"
    return kinds[0].__name__ if name == "Optimizer" else name
