"""Keeping half-precision gradients within 0.5% of the exact mean, at the least cost.

Note [Precision]
Each addition in bf16 rounds the running sum by 0.17%, and those errors add up like a random walk,
until the sum is so large that it swallows what is added. So there is room for a short loop and a
ring of a few ranks. Beyond that:

- Many ranks reduce in fp32.
- A long loop turns `.grad` into fp32 where it is, and autograd goes on adding to it.
- A mean that a further synced backward adds to would be rounded by the ring again each time, so it
  is reduced in fp32, and stays fp32 for the optimizer that has its master.
"""

import math
from collections.abc import Iterable

import torch

from lockstep import _torch
from lockstep.params import masters

HALVES = (torch.float16, torch.bfloat16)
_FEW_RANKS = 8
_SHORT_LOOP = 4


def grad_dtype(param: torch.Tensor) -> torch.dtype:
    """The dtype of the gradients that autograd gives `param`."""
    return (param.is_leaf and param.grad_dtype) or param.dtype


class Precision:
    """Counts the additions to one reducer's gradients, and widens them. See Note [Precision]."""

    def __init__(self, reduce_dtype: torch.dtype | None, ranks: int) -> None:
        if reduce_dtype not in (None, *HALVES, torch.float32, torch.float64):
            raise ValueError(
                f"reduce_dtype must be None or a floating-point dtype of 16 bits or more, such as "
                f"torch.float32, not {reduce_dtype!r}."
            )
        self.reduce_dtype, self._ranks = reduce_dtype, ranks
        self.in_order = False  # With `reproducible=True`, sums over ranks are in fp32 anyway.
        self.long_loop = False  # Set by a caller that knows so in advance.
        self._wide = torch.promote_types(reduce_dtype or torch.float32, torch.float32)
        self._local = 0  # Backwards since the last sync.
        self._synced = 0  # Backwards before those, since the gradients were stepped or cleared.
        self._widened: dict[torch.Tensor, torch.dtype | None] = {}  # With its own `grad_dtype`.

    def on_the_wire(self, param: torch.Tensor) -> torch.dtype:
        """The dtype of the bucket of `param`."""
        dtype = grad_dtype(param)
        if dtype.is_complex:
            return dtype
        if self.reduce_dtype is not None:
            return self.reduce_dtype
        many = self._ranks > _FEW_RANKS and not self.in_order
        return torch.float32 if many and dtype in HALVES else dtype

    def is_long(self, microbatches: int) -> bool:
        """Whether a mean over that many micro-batches on all ranks needs fp32 from the start."""
        exact_scale = math.log2(microbatches / self._ranks).is_integer()
        limit = _SHORT_LOOP if exact_scale or self._ranks <= 4 else 1
        return microbatches > limit * self._ranks

    def begin_backward(self, params: Iterable[torch.Tensor]) -> None:
        """Start counting anew if the gradients have been cleared."""
        if (self._local or self._synced) and all(param.grad is None for param in params):
            self.stepped()

    def end_local_backward(self) -> bool:
        """Count a backward that did not sync. Returns whether it is time to `widen`."""
        self._local += 1
        if self.reduce_dtype is not None:
            return self.reduce_dtype not in HALVES
        # NCCL rounds 1/6 and 1/7, which leaves their rings no room for a loop.
        limit = 1 if self.long_loop or self._ranks in (6, 7) else _SHORT_LOOP
        return self._local + self._synced >= limit

    @property
    def many_means(self) -> bool:
        """Whether the next mean will be added to a sum of so many that it has to be in fp32."""
        depth = self._synced and self._synced + self._local
        return self.reduce_dtype is None and depth >= _SHORT_LOOP - 1

    def adds_to_a_mean(self, params: Iterable[torch.Tensor]) -> bool:
        """Whether the sync that is due would round an earlier mean once too often."""
        rounds_often = self._ranks > 2 and not self.in_order
        if not (self.many_means or (self._synced and rounds_often and self.reduce_dtype is None)):
            return False
        return any(param.grad is not None and self.keeps(param) for param in params)

    def end_sync(self) -> None:
        """Count a backward that synced."""
        self._local, self._synced = 0, self._synced + self._local + 1

    @property
    def keeps_means_wide(self) -> bool:
        """Whether the user has asked for more than half precision."""
        return self.reduce_dtype is not None and self.reduce_dtype not in HALVES

    def keeps(self, param: torch.Tensor) -> bool:
        """Whether the optimizer of `param` can use a gradient that is wider than the weight."""
        return param.dtype in HALVES and masters.has_master(param)

    def widen(self, param: torch.Tensor, grad: torch.Tensor | None) -> None:
        """Widen `grad`, a local or whole gradient of `param`. It stays the same tensor."""
        if grad is None or grad.is_sparse or grad.dtype.itemsize >= self._wide.itemsize:
            return
        if grad is param.grad:
            self._widened.setdefault(param, param.grad_dtype)
            param.grad_dtype = None
        _torch.set_data(grad, grad.detach().to(self._wide))

    def narrow(self, keep_for_masters: bool) -> None:
        """Undo `widen`, so that stock optimizers get gradients of their weights' dtypes."""
        for param, dtype in list(self._widened.items()):
            grad = param.grad
            if grad is not None and dtype is not None and grad.dtype != dtype:
                if keep_for_masters and self.keeps(param):
                    continue
                _torch.set_data(grad, grad.detach().to(dtype))
            param.grad_dtype = self._widened.pop(param)

    def stepped(self) -> None:
        """An optimizer is about to use the gradients."""
        self._local = self._synced = 0
        self.narrow(keep_for_masters=True)
