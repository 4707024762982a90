"""Keeping half-precision gradients within 0.5% of the exact mean, at the least cost.

Note [Precision]
Each addition in bf16 rounds the running sum by 0.17%, and those errors add up like a random walk,
until the sum is so large that it swallows what is added. So there is room for a short loop and a
ring of a few ranks. Beyond that:

- Many ranks reduce in fp32.
- A long loop turns `.grad` into fp32 where it is, and autograd goes on adding to it.
- A mean that a further synced backward adds to would be rounded by the ring again each time, so it
  is reduced in fp32, and stays fp32 for the optimizer that has its master.
- The sum of a long `accumulate()` is divided before it goes into an fp16 bucket, where only the
  mean may fit.
- With token counts, the loss scale suits a micro-batch's sum, and fp16 has no room for a token's
  share of that. So that last division is in fp32, and so is its result, if there is a master.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterable
from itertools import chain

import torch

from lockstep.engine.accumulation import Accumulation
from lockstep.errors import notice
from lockstep.params import masters, ownership, wide_grads
from lockstep.params.changes import grad_dtype
from lockstep.params.masters import HALVES
from lockstep.params.parameter_set import ParameterSet

_FEW_RANKS = 8
SHORT_LOOP = 4


def wire_dtype(
    param: torch.Tensor, reduce_dtype: torch.dtype | None, ranks: int, reproducible: bool
) -> torch.dtype:
    """The dtype of the bucket of `param`. A reproducible sum over ranks is in fp32 anyway."""
    dtype = grad_dtype(param)
    if reduce_dtype is not None and not dtype.is_complex:
        return reduce_dtype
    return torch.float32 if dtype in HALVES and ranks > _FEW_RANKS and not reproducible else dtype


class Precision:
    """Counts the additions to one reducer's gradients, and widens them. See Note [Precision]."""

    def __init__(
        self, params: ParameterSet, reduce_dtype: torch.dtype | None, ranks: int, reproducible: bool
    ) -> None:
        self._params = params
        if reduce_dtype not in (None, *HALVES, torch.float32, torch.float64):
            raise ValueError(
                f"reduce_dtype must be None or a floating-point dtype of 16 bits or more, such as "
                f"torch.float32, not {reduce_dtype!r}."
            )
        self._chosen, self._ranks, self._reproducible = reduce_dtype, ranks, reproducible
        self._wide = torch.promote_types(reduce_dtype or torch.float32, torch.float32)
        self._local = 0  # Backwards since the last sync.
        self._synced = 0  # Backwards before those, since the gradients were stepped or cleared.
        self._unstepped: list[torch.Tensor] = []  # With masters, and left for another optimizer.
        self._growing: Collection[torch.Tensor] = ()

    def begin_backward(self) -> None:
        """Start counting anew if the gradients have been cleared."""
        if (self._local or self._synced) and not [p for p in self._counted() if p.grad is not None]:
            self.stepped(())
        # FSDP2 adds each mean to `.grad` by itself.
        self._growing = self._params.reduced_elsewhere if self.many_means else ()
        for param in self._growing:
            if param.grad is not None:
                self.widen_for_master(param, param.grad)

    def _counted(self) -> Iterable[torch.Tensor]:
        return self._unstepped or chain(self._params.owned.values(), self._params.reduced_elsewhere)

    @property
    def is_long_loop(self) -> bool:
        """Whether the next backward is the last that half precision has room for, or later."""
        return self._local >= SHORT_LOOP - 1

    def end_local_backward(self, accumulation: Accumulation) -> bool:
        """Count a backward that did not sync. Returns whether it is time to `widen`."""
        self._local += 1
        if self._chosen is not None:
            return self._chosen not in HALVES
        if self.counts_in_fp16(accumulation):
            return True
        # NCCL rounds 1/6 and 1/7, and a mean over more ranks has no room for an inexact division.
        share, is_exact = (
            accumulation.terms / self._ranks,
            math.log2(accumulation.factor).is_integer(),
        )
        tight = self._ranks in (6, 7) or (self._ranks > 4 and not is_exact)
        return tight or share > SHORT_LOOP or self._local + self._synced >= SHORT_LOOP

    def counts_in_fp16(self, accumulation: Accumulation) -> bool:
        """Whether fp16 gradients are to be divided by a count of tokens."""
        params = self._params.owned.values() if accumulation.total is not None else ()
        return any(param.dtype is torch.float16 for param in params)

    @property
    def many_means(self) -> bool:
        """Whether the next mean will be added to a sum of so many that it has to be in fp32."""
        depth = self._synced and self._synced + self._local
        return self._chosen is None and depth >= SHORT_LOOP - 1

    def adds_to_a_mean(self, params: Iterable[torch.Tensor]) -> bool:
        """Whether the sync that is due would round an earlier mean once too often."""
        rounds_often = self._ranks > 2 and not self._reproducible and self._chosen is None
        if not (self.many_means or (self._synced and rounds_often)):
            return False
        halves = [param for param in params if param.dtype in HALVES and param.grad is not None]
        return any(map(masters.has_master, halves))

    def keeps_means_wide(self, adding_to_a_mean: bool) -> bool:
        """Whether this sync leaves wide gradients on weights that have masters."""
        if adding_to_a_mean and self._ranks > 1 and not self._reproducible:
            notice(
                "several synced backwards add to the same half-precision gradients, so the later "
                "ones reduce in fp32, without overlap. Use accumulate() or no_sync()."
            )
        return adding_to_a_mean or self._chosen not in (None, *HALVES)

    def widen(self, param: torch.Tensor, grad: torch.Tensor) -> None:
        """Widen `grad`, a local or whole gradient of `param`."""
        wide_grads.widen(param, grad, self._wide)

    def widen_for_master(self, param: torch.Tensor, grad: torch.Tensor) -> None:
        """`widen`, if the optimizer of `param` can use a gradient that is wider than the weight."""
        if masters.has_master(param):
            self.widen(param, grad)

    def end_sync(self, keep_wide: bool) -> None:
        """Count a backward that synced."""
        self._local, self._synced = 0, self._synced + self._local + 1
        growing = set(map(id, self._growing))
        wide_grads.narrow(
            self._params.with_local(),
            lambda p: (keep_wide or id(p) in growing) and masters.has_master(p),
        )

    def stepped(self, weights: Collection[int]) -> None:
        """An optimizer is about to use the gradients of the parameters with these ids."""
        left = [p for p in self._counted() if id(p) not in weights and p.grad is not None]
        self._unstepped = list(filter(masters.has_master, left))
        if not self._unstepped:
            self._local = self._synced = 0
        wide_grads.narrow(self._params.with_local(), masters.has_master)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # Nobody else would narrow those that no reducer has taken over.
            wide_grads.narrow(self._params.with_local(), lambda p: ownership.owner(p) is not None)
