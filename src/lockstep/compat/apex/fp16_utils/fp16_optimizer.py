"""An optimizer wrapper with fp32 masters and a loss scale."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.amp.optimizer import handler_of
from lockstep.compat.apex.fp16_utils.loss_scaler import DynamicLossScaler, LossScaler
from lockstep.errors import LockstepError, logger
from lockstep.kernels.pieces import reconciled
from lockstep.params.masters import HALVES
from lockstep.params.protocols import Sharded


class FP16_Optimizer:
    """Steps half weights through fp32 masters. Call its `backward(loss)`, not the loss's.

    Args:
        init_optimizer: Its half weights are replaced by their masters.
        dynamic_loss_scale: Use a `DynamicLossScaler`, made with `dynamic_loss_args`, in place of
            `static_loss_scale`, and skip the steps that overflow.
        verbose: Log skipped steps as warnings.
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if handler_of(init_optimizer) or isinstance(init_optimizer, Sharded):
            raise LockstepError(
                "FP16_Optimizer cannot wrap a sharded optimizer, or one that has been through "
                "amp.initialize: they have masters of their own. Use amp.initialize alone."
            )
        self.loss_scaler = (
            DynamicLossScaler(**dynamic_loss_args or {})
            if dynamic_loss_scale
            else LossScaler(static_loss_scale)
        )
        self.optimizer = init_optimizer
        self.dynamic_loss_scale = dynamic_loss_scale
        self.verbose = verbose
        self.overflow = False
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        self._masters: dict[Tensor, Tensor] = {}
        self._plain: list[Tensor] = []
        self._unit = 1.0  # What the half gradients are multiplied by.
        self._plain_unit = 1.0  # And those of fp32 weights, which are unscaled in place.
        for group in init_optimizer.param_groups:
            self._replace_halves(group["params"])

    def _replace_halves(self, params: list[Tensor]) -> None:
        halves = [param for param in params if param.requires_grad and param.dtype in HALVES]
        plain = [param for param in params if param.requires_grad and param.dtype not in HALVES]
        masters: dict[Tensor, Tensor] = {p: nn.Parameter(p.detach().float()) for p in halves}
        params[:] = [masters.get(param, param) for param in params]
        for param in filter(self.state.__contains__, halves):
            self.state[masters[param]] = {
                key: value.float() if torch.is_tensor(value) and value.dtype in HALVES else value
                for key, value in self.state.pop(param).items()
            }
        self._masters |= masters
        self._plain += plain
        self.fp16_groups.append(halves)
        self.fp32_from_fp16_groups.append(list(masters.values()))
        self.fp32_from_fp32_groups.append(plain)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler.cur_scale = value

    @property
    def state(self) -> collections.defaultdict[Tensor, Any]:
        return self.optimizer.state

    @state.setter
    def state(self, value: collections.defaultdict[Tensor, Any]) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        """Clear the gradients of the weights and of their masters."""
        for param in (*self._masters, *self._stepped()):
            if set_grads_to_None:
                param.grad = None
            elif param.grad is not None:
                param.grad.detach().zero_()

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Add the gradients of the scaled loss to those that are there."""
        scale = float(self.loss_scale)
        _multiply(list(self._masters), scale / self._unit)
        _multiply(self._plain, scale / self._plain_unit)
        self._unit = self._plain_unit = scale
        self.loss_scaler.backward(loss.float(), retain_graph)
        if update_master_grads:
            self.update_master_grads()

    @torch.no_grad()
    def update_master_grads(self) -> None:
        """Give the masters unscaled gradients, set `overflow`, and update a dynamic scale."""
        for param, master in self._masters.items():
            master.grad = None if param.grad is None else param.grad.float() / self._unit
        _multiply(self._plain, 1 / self._plain_unit)
        self._plain_unit = 1.0
        self.overflow = self.loss_scaler.has_overflow(self._stepped())
        self.loss_scaler.update_scale(self.overflow)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | float:
        """Clip the unscaled gradients, and return their norm; after an overflow, -1."""
        if self.overflow:
            return -1
        return nn.utils.clip_grad_norm_(self._stepped(), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients of each group; after an overflow, None."""
        if self.overflow:
            return None
        return [[param.grad for param in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step, unless the gradients overflowed. A closure that overflows is run again."""
        if self.overflow and closure is None:
            if self.verbose:
                logger.warning(_SKIPPED, self.loss_scale)
            return None
        with torch.no_grad():
            for param, master in self._masters.items():  # The weight may have been loaded since.
                master.copy_(reconciled(master, param))
        result = self.optimizer.step(*([lambda: self._finite(closure)] if closure else []))
        self._write_weights()
        return result

    def _finite(self, closure: Callable[[], Any]) -> Any:
        self._write_weights()
        while True:
            scale, loss = self.loss_scale, closure()
            if not self.overflow:
                return loss
            if self.loss_scale == scale:
                raise LockstepError(
                    "the closure's gradients are not finite even at a loss scale of 1. Look for "
                    "NaN or inf in the data and the forward."
                )

    def _stepped(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @torch.no_grad()
    def _write_weights(self) -> None:
        for param, master in self._masters.items():
            param.copy_(master)

    def state_dict(self) -> dict[str, Any]:
        """apex's keys, with the loss scaler as a dict so that `torch.load` accepts it."""
        return {
            "loss_scaler": dict(vars(self.loss_scaler)),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[m.detach() for m in group] for group in self.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned. The model's weights are loaded separately."""
        saved = [master for group in state_dict["fp32_from_fp16"] for master in group]
        if [value.shape for value in saved] != [param.shape for param in self._masters]:
            raise ValueError("the state dict's masters do not fit. Is it another model's?")
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        with torch.no_grad():
            for master, value in zip(self._masters.values(), saved, strict=True):
                master.copy_(value)
        self.dynamic_loss_scale = state_dict["dynamic_loss_scale"]
        self.overflow = state_dict["overflow"]
        self.loss_scaler = DynamicLossScaler() if self.dynamic_loss_scale else LossScaler()
        scaler = state_dict["loss_scaler"]
        vars(self.loss_scaler).update(scaler if isinstance(scaler, Mapping) else vars(scaler))


_SKIPPED = "lockstep: Gradient overflow. Skipped a step; the loss scale is now %g."


def _multiply(params: list[Tensor], factor: float) -> None:
    for param in params if factor != 1 else ():
        if param.grad is not None:
            param.grad.detach().mul_(factor)
