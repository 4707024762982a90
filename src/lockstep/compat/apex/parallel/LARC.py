"""Layer-wise adaptive rate control, around any optimizer."""

from typing import Any

import torch
from torch import Tensor

from lockstep import amp
from lockstep.amp.optimizer import handler_of


class LARC:
    """Scales each gradient by `trust_coefficient * |p| / (|g| + weight_decay * |p| + eps)`.

    Weight decay is added to the gradient first, and the inner optimizer steps without it. A tensor
    whose weight or gradient is all zero is left alone, and does not decay.

    Args:
        clip: Take that ratio as a ceiling on the learning rate, not as a factor on it.
    """

    def __init__(
        self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def __repr__(self) -> str:
        return f"LARC({self.optim!r})"

    @property
    def state(self) -> Any:
        return self.optim.state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optim.param_groups = value

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self) -> None:
        """Rescale the gradients in place, and step the inner optimizer."""
        if handler_of(self.optim) is not None:
            amp.master_params(self.optim)  # Leaves masters, with true gradients, in the groups.
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._rescale(param, param.grad, group["lr"], group.get("weight_decay", 0))
        decays = [(g, g["weight_decay"]) for g in self.param_groups if "weight_decay" in g]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay

    @torch.no_grad()
    def _rescale(self, param: Tensor, grad: Tensor, lr: float, decay: float) -> None:
        wide = torch.promote_types(param.dtype, torch.float32)
        size, length = (torch.linalg.vector_norm(t, dtype=wide) for t in (param, grad))
        rate = self.trust_coefficient * size / (length + decay * size + self.eps)
        if self.clip:
            rate = (rate / lr).clamp(max=1.0)
        applies = (size != 0) & (length != 0)
        if decay:
            grad.add_(param * applies, alpha=decay)
        grad.mul_(torch.where(applies, rate, 1.0))
