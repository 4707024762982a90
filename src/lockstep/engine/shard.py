"""Gradients of which each rank keeps one shard.

Note [Sharded gradients]
A parameter's gradient is the sum of two parts: its piece of the ranks' shards, which is a mean, and
a whole local tensor that has not been reduced yet. While the first exists, `.grad` is a `StandIn`
and the second lives in the slot. Otherwise `.grad` is the second, as usual. Whoever replaces
`.grad` has therefore dropped both.
"""

import enum
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from lockstep import _torch, kernels
from lockstep.engine import bucket
from lockstep.engine.bucket import Slot
from lockstep.errors import LockstepError

if TYPE_CHECKING:
    from lockstep.engine.norms import Norms
    from lockstep.engine.sharded_bucket import ShardedBucket


class Shard(enum.IntEnum):
    """What a slot's piece of the shard holds. The values are how a rank reports it."""

    EMPTY = bucket.CLEARED  # Nothing: it counts as zero.
    MEAN = bucket.CARRIED
    BROKEN = bucket.BROKEN  # The remains of a backward that failed.


class ShardedSlot(Slot):
    """A slot whose gradient is sharded. See Note [Sharded gradients]."""

    bucket: "ShardedBucket"
    piece: torch.Tensor  # The owned elements, in the bucket's shard.
    norms: "Norms"

    def __init__(
        self, name: str, param: torch.Tensor, make: Callable[["ShardedSlot"], torch.Tensor]
    ) -> None:
        super().__init__(name, param)
        self._make = make
        self.index = 0  # Among the sharded slots.
        self.shard = Shard.EMPTY
        self.local: torch.Tensor | None = None
        self.stand_in: torch.Tensor | None = None
        self._references = 0

    @property
    def attached(self) -> bool:
        """Whether `.grad` is the stand-in."""
        return self.stand_in is not None and self.param.grad is self.stand_in

    @property
    def reduced(self) -> bool:
        """Whether the gradient is None, or wholly in the shards."""
        grad = self.param.grad
        return grad is None or (
            grad is self.stand_in and self.shard is Shard.MEAN and self.local is None
        )

    def attach(self) -> None:
        """Make `.grad` a stand-in."""
        if not self.attached:
            self._replace_grad()

    def _replace_grad(self) -> None:
        # Making one is slow, so it is used again, unless someone has kept it as an old gradient.
        if self.stand_in is None or sys.getrefcount(self.stand_in) > self._references:
            self.stand_in = self._make(self)
            self._references = sys.getrefcount(self.stand_in)
        self.param.grad = self.stand_in

    def unreduced(self) -> torch.Tensor | None:
        grad = self.param.grad
        return self.local if grad is self.stand_in and grad is not None else grad

    def drop_unreduced(self) -> None:
        self.local = None
        if not self.attached:
            self.param.grad = None

    def owned_part(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements of `piece` in a tensor that broadcasts to the parameter's shape."""
        laid_out = torch.empty_like(_torch.local(self.param), dtype=whole.dtype)
        run = kernels.flat(laid_out.copy_(_torch.local(whole).detach()))
        return run[self.owned.start : self.owned.stop]

    def add_whole(self, grad: torch.Tensor) -> None:
        """Add a gradient that is the same on every rank to the shards."""
        self.piece += self.owned_part(grad)
        self.norms.forget()

    def take(self) -> torch.Tensor | None:
        """Remove the local part of the gradient, which is about to go into the shards."""
        grad = self.param.grad
        if attached := grad is self.stand_in and grad is not None:
            grad = self.local
        self.local = None
        if grad is not None:
            if grad.is_sparse:
                raise LockstepError(
                    f"{self.name!r} has a sparse gradient, which Adam cannot use. Build the "
                    "embedding with sparse=False, or give it to torch.optim.SparseAdam."
                )
            if not attached:
                self._replace_grad()
        return grad
