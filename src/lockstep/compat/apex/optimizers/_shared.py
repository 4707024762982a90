"""What apex's optimizers have in common."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.errors import LockstepError
from lockstep.params import registry


class ClearsAsBuilt(torch.optim.Optimizer):
    """An optimizer whose constructor decides what `zero_grad()` does."""

    set_grad_none: bool

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear the gradients, by default as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _switches(self, *names: str) -> dict[str, Any]:
        """Attributes to add to a pickle, in which torch keeps only groups and state."""
        return {name: getattr(self, name) for name in ("set_grad_none", *names)}


def refuse_amsgrad(amsgrad: bool) -> None:
    if amsgrad:
        raise LockstepError("amsgrad is not supported, as in apex. Use torch.optim.AdamW for it.")


class TorchScaler:
    """A `torch.amp.GradScaler` as the `Scaler` of one fused step."""

    def __init__(self, scaler: torch.amp.GradScaler, optimizer: object) -> None:
        unscaled, self._found = _torch.grad_scaler_record(scaler, optimizer)
        scale = _torch.grad_scaler_scale(scaler)
        self._scale = torch.ones_like(scale) if unscaled else scale

    def grad_scale(self) -> Tensor:
        return self._scale

    def agree(self, overflow: Tensor) -> Tensor:
        for found in self._found.values():
            overflow = overflow | found.to(overflow.device).any()
        self._found.clear()
        self._found[overflow.device] = overflow.float()  # What `GradScaler.update` goes by.
        return overflow

    def after_step(self, overflow: Tensor, params: Sequence[Tensor], norms: Tensor) -> None:
        """The user calls `GradScaler.update`."""

    def unscale(self, grads: Sequence[Tensor]) -> None:
        """Divide the gradients by the scale, which the step only did as it read them."""
        # The step has waited for the device already.
        if (scale := self._scale.item()) != 1:
            for grad in dict.fromkeys(grads):
                grad.detach().mul_(1 / scale)  # The foreach form rounds the factor to fp16.


@contextlib.contextmanager
def scaled_by(scaler: torch.amp.GradScaler | None, optimizer: Any) -> Iterator[TorchScaler | None]:
    """Have a fused step unscale its gradients, and skip an overflow, on behalf of `scaler`."""
    before, serving = optimizer._scaler, None
    if scaler is not None and scaler.is_enabled():
        if before is not None:
            raise LockstepError("amp scales this optimizer's loss already. Drop the GradScaler.")
        optimizer._scaler = serving = TorchScaler(scaler, optimizer)
    try:
        yield serving
    finally:
        optimizer._scaler = before


def evaluate(closure: Callable[[], Any] | None) -> Any:
    """What a step's closure returns, if it has one."""
    with torch.enable_grad():
        return None if closure is None else closure()


def with_gradients(group: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters of `group` that have a gradient, and those gradients."""
    params = [param for param in group["params"] if param.grad is not None]
    for param in params:
        if param.grad.is_sparse:
            raise LockstepError(
                f"{registry.describe(param)} has a sparse gradient, which apex's optimizers do "
                "not take. Build its layer with sparse=False, or give it to one of torch's."
            )
    return params, [param.grad for param in params]
