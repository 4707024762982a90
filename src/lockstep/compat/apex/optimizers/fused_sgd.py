"""`apex.optimizers.FusedSGD`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from lockstep.compat.apex.optimizers._shared import ClearsAsBuilt, evaluate, with_gradients


class FusedSGD(ClearsAsBuilt):
    """torch's SGD with apex's arguments.

    Args:
        wd_after_momentum: Keep weight decay out of the momentum.
        materialize_master_grads: Saved a copy in apex, and changes no result.
        set_grad_none: Whether `zero_grad()` drops the gradients, or else fills them with zeros.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        rates = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in rates.items():
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be 0 or more, but is {value}.")
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening.")
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        self.set_grad_none = set_grad_none
        super().__init__(params, rates | {"dampening": dampening, "nesterov": nesterov})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and (self.defaults | param_group)["lr"] is None:
            raise ValueError("FusedSGD needs lr, as an argument or in every parameter group.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return what `closure` returned."""
        loss = evaluate(closure)
        for group in self.param_groups:
            params, grads = with_gradients(group)
            decay, moving = group["weight_decay"], params if group["momentum"] else []
            if self.wd_after_momentum and decay:
                for param in params:
                    param.mul_(1 - group["lr"] * decay)
            buffers = [self.state[param].get("momentum_buffer") for param in moving]
            sgd(
                params,
                # torch's foreach path would add the momentum to the user's gradients.
                [grad.clone() for grad in grads] if group["nesterov"] else grads,
                buffers,
                weight_decay=0.0 if self.wd_after_momentum else decay,
                maximize=False,
                **{name: group[name] for name in ("lr", "momentum", "dampening", "nesterov")},
            )
            for param, buffer in zip(moving, buffers, strict=True):
                self.state[param]["momentum_buffer"] = buffer
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._switches("wd_after_momentum")
