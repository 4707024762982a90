"""`apex.optimizers.FusedAdam`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import kernels, optim
from lockstep.compat.apex.optimizers._shared import ClearsAsBuilt, refuse_amsgrad, scaled_by
from lockstep.errors import LockstepError
from lockstep.optim.adam import Group
from lockstep.optim.base import Gradients, OptimizerBase


class FusedAdam(optim.FusedAdam, ClearsAsBuilt):
    """`lockstep.optim.FusedAdam` with apex's arguments, and one step count for each group.

    Args:
        set_grad_none: Whether `zero_grad()` drops the gradients, or else fills them with zeros.
        capturable: Unscale and skip for a `GradScaler`, which lets it serve fp16 weights.
        master_weights: Half-precision weights have fp32 masters either way.
        max_grad_norm: Clip the norm of all gradients to this; 0 for no clipping.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float | None = 0.0,
    ) -> None:
        refuse_amsgrad(amsgrad)
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            adam_w_mode,
            max_grad_norm or None,
            bias_correction=bias_correction,
        )
        for group in (self.defaults, *self.param_groups):
            group.setdefault("bias_correction", True)
        self.set_grad_none = set_grad_none
        self.capturable = capturable
        self.master_weights = master_weights

    @property
    def adam_w_mode(self) -> int:
        return int(self.defaults["decoupled_weight_decay"])

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self.capturable

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> Any:
        """Update the parameters that have a gradient, and return what `closure` returned."""
        if any(value is not None for value in (grads, output_params, scale, grad_norms)):
            raise LockstepError(
                "FusedAdam.step() takes no grads, output_params, scale or grad_norms, as in apex "
                "since 2019. Use amp.initialize, and call step() with no arguments."
            )
        with scaled_by(grad_scaler, self) as scaler:
            # The parent's `step` may have been wrapped by torch, and would run step hooks again.
            loss = OptimizerBase.step(self, closure)
        if scaler is not None:
            params = (param for group in self.param_groups for param in group["params"])
            scaler.unscale([param.grad for param in params if param.grad is not None])
        return loss

    def _slots_changed(self) -> None:
        super()._slots_changed()
        self._counts: dict[Tensor, int] = {}  # The kernel's step counts, where they are known.

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        steps = [self._steps_of(group) for group in self.param_groups]
        active = [slot for slot, grad in zip(self._slots, grads, strict=True) if grad is not None]
        for slot in active:
            if self._counts.get(slot.param) != steps[slot.piece.group]:
                slot.piece.step.fill_(steps[slot.piece.group])
        super()._update(grads, inputs)
        # Under loss scaling this waits for the device, as apex did: the count is a Python int.
        taken = int(inputs.skip is None or not inputs.skip)
        self._counts.update((slot.param, steps[slot.piece.group] + taken) for slot in active)
        for group, step in zip(self.param_groups, steps, strict=True) if taken else ():
            group["step"] = step + 1

    def _steps_of(self, group: Group) -> int:
        if "step" in group:
            return int(group["step"])
        # The state is new, or was loaded from an optimizer that counts for each parameter.
        slots = (self._slot_of.get(param) for param in group["params"])
        return max((int(slot.piece.step) for slot in slots if slot and slot.used), default=0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        _copy_steps(state_dict.get("param_groups", ()), self.param_groups)

    def _checked_groups(self, groups: list[Group]) -> list[Group]:
        checked = super()._checked_groups(groups)
        _copy_steps(groups, checked)
        return checked


def _copy_steps(saved: Sequence[Group], groups: Sequence[Group]) -> None:
    for source, group in zip(saved, groups, strict=False):
        if "step" in source:
            group["step"] = int(source["step"])
