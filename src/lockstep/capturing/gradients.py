"""The fixed memory in which graphs leave gradients, lent to `.grad` after each replay."""

import weakref

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.capturing.pool import Pool


class GradientBuffer:
    """For one parameter's gradient in one dtype. All the graphs of a pool share it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._storage = tensor, tensor.untyped_storage()
        self._lent: weakref.ref[Tensor] | None = None

    @classmethod
    def of(
        cls, param: Tensor, dtype: torch.dtype, pool: Pool, memory: Tensor | None = None
    ) -> "GradientBuffer":
        """The pool's buffer. A new one takes `memory`, or else allocates."""
        key = id(param), dtype, param.shape, param.stride()
        if (buffer := pool.gradients.get(key)) is None:
            memory = torch.empty_like(param, dtype=dtype) if memory is None else memory
            buffer = pool.gradients[key] = cls(memory.detach())
        return buffer

    def holds(self, grad: Tensor) -> bool:
        return grad.is_set_to(self.tensor)

    def lend(self) -> Tensor:
        """A new tensor on this memory."""
        self._lent = weakref.ref(alias := self.tensor.detach())
        return alias

    def reclaim(self) -> bool:
        """Make sure that writing here changes no old gradient that someone has kept."""
        if self._lent is not None and (kept := self._lent()) is not None and self.holds(kept):
            kept.data = kept.detach().clone()
        return _torch.storage_users(self._storage) == 1

    def move_in(self, grad: Tensor) -> bool:
        """Have `grad` lie here. False if that would part it from its views."""
        if self.holds(grad):
            return True
        shared = _torch.storage_users(grad.untyped_storage()) > 1
        if shared or grad.dtype != self.tensor.dtype or not self.reclaim():
            return False
        grad.data = self.tensor.copy_(grad)
        self._lent = weakref.ref(grad)
        return True
