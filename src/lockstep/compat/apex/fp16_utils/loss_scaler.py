"""The loss scales of `FP16_Optimizer`, which also serve on their own."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class LossScaler:
    """A static loss scale."""

    def __init__(self, scale: float = 1) -> None:
        if not 0 < scale < float("inf"):
            raise ValueError(f"a loss scale must be positive and finite, but got {scale}.")
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """A static scale never skips a step."""
        return False

    def update_scale(self, overflow: bool) -> None:
        """Nor does it change."""

    def scale_gradient(
        self, module: object, grad_in: Sequence[Tensor], grad_out: object
    ) -> tuple[Tensor, ...]:
        """A backward hook that multiplies a module's input gradients by the scale."""
        return tuple(self.loss_scale * grad for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Run the backward of the scaled loss."""
        (loss * float(self.loss_scale)).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """Divides by `scale_factor` on overflow, down to 1; multiplies after `scale_window` without."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        super().__init__(init_scale)
        self.scale_factor = scale_factor
        self.scale_window = scale_window
        self.cur_iter = 0
        self.last_overflow_iter = -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Whether any gradient is not finite. Waits for the device once."""
        grads = [param.grad for param in params if param.grad is not None]
        values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
        finite = [value.isfinite().all().to(grads[0].device) for value in values]
        return bool(finite) and not torch.stack(finite).all()

    def update_scale(self, overflow: bool) -> None:
        """Count one iteration in."""
        if overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
            self.last_overflow_iter = self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1
