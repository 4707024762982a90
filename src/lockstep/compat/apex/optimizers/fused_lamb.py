"""`apex.optimizers.FusedLAMB`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import _torch
from lockstep.compat.apex.optimizers._shared import (
    ClearsAsBuilt,
    evaluate,
    refuse_amsgrad,
    with_gradients,
)
from lockstep.optim.adam import MOMENTS, Group, check_group


class FusedLAMB(ClearsAsBuilt):
    """LAMB: Adam's direction, with each tensor moved by `lr` times its own norm.

    Moments and arithmetic are in fp32 at least, and nothing waits for the device.

    Args:
        adam_w_mode: Add weight decay to the direction if true, else to the gradient.
        grad_averaging: If false, gradients enter the first moment whole, not times `1 - beta1`.
        max_grad_norm: Clip the norm of all gradients to this, without changing them; 0 for none.
        use_nvlamb: Scale by the norm also in groups that have no weight decay.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad)
        if not (max_grad_norm or 0) >= 0:
            raise ValueError(f"max_grad_norm must be 0 or more, but is {max_grad_norm}.")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.use_nvlamb = use_nvlamb
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            check_group(group := self.defaults | param_group)
            if group["max_grad_norm"] != self.defaults["max_grad_norm"]:
                raise ValueError(
                    "max_grad_norm cannot be set for one group: the norm spans all of them. "
                    "Pass it to the optimizer."
                )
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return what `closure` returned."""
        loss = evaluate(closure)
        members = [with_gradients(group) for group in self.param_groups]
        clip = self._clip([grad for _, grads in members for grad in grads])
        for group, (params, grads) in zip(self.param_groups, members, strict=True):
            group["step"] = group.get("step", 0) + 1
            for param, grad in zip(params, grads, strict=True):
                self._update(group, param, grad, clip)
        return loss

    def _clip(self, grads: Sequence[Tensor]) -> Tensor | None:
        if not grads or not (limit := self.defaults["max_grad_norm"]):
            return None
        norms = [torch.linalg.vector_norm(g, dtype=_wide(g)).to(grads[0].device) for g in grads]
        return (limit / torch.stack(norms).norm()).clamp(max=1.0)

    def _update(self, group: Group, param: Tensor, grad: Tensor, clip: Tensor | None) -> None:
        weight, grad = param.to(_wide(param)), grad.to(_wide(param))
        state, decay = self.state[param], group["weight_decay"]
        for name in MOMENTS:
            state[name] = state[name].to(weight) if name in state else torch.zeros_like(weight)
        if clip is not None:
            grad = grad * clip.to(grad.device)
        if decay and not self.adam_w_mode:
            grad = grad.add(weight, alpha=decay)
        beta1, beta2 = group["betas"]
        share = 1 - beta1 if group["grad_averaging"] else 1
        first = state["exp_avg"].mul_(beta1).add_(grad, alpha=share)
        second = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if group["bias_correction"]:
            first = first / (1 - beta1 ** group["step"])
            second = second / (1 - beta2 ** group["step"])
        direction = first / second.sqrt().add_(group["eps"])
        if decay and self.adam_w_mode:
            direction.add_(weight, alpha=decay)
        if decay or self.use_nvlamb:
            size, length = weight.norm(), direction.norm()
            direction.mul_(torch.where((size != 0) & (length != 0), size / length, 1.0))
        param.sub_(direction.mul_(group["lr"]))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with _torch.casting_state_on_load():
            super().load_state_dict(state_dict)
        # torch has rounded the moments to the dtype of their weights.
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        for key, param in zip(keys, params, strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if name in MOMENTS and param.dtype != _wide(param):
                    self.state[param][name] = value.to(param.device, _wide(param), copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._switches("adam_w_mode", "use_nvlamb")


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
