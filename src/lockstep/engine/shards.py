"""This rank's shard of a bucket's mean gradients.

Note [Sharded gradients]
A parameter's gradient is the sum of two parts: its piece of the ranks' shards, which is a mean, and
a whole local tensor that has not been reduced yet. While the first exists, `.grad` is a
`ShardedGrad`, and the second lives in the slot. Otherwise `.grad` is the second, as usual. Whoever
replaces `.grad` has therefore dropped both.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lockstep import _torch, kernels
from lockstep.comm import streams
from lockstep.engine.partition import Slot
from lockstep.engine.reconcile import BROKEN, CARRIED, CLEARED, DENSE
from lockstep.engine.shard_norms import ShardNorms
from lockstep.params import registry
from lockstep.params.changes import grad_dtype


class ShardedSlot(Slot):
    """A slot whose gradient is sharded. See Note [Sharded gradients]."""

    shard: "Shard"  # A weak proxy: without cycles, a dropped wrapper frees its memory at once.
    piece: torch.Tensor  # The owned elements, in the shard.
    norms: ShardNorms
    row: int  # Among the norms.
    state = CLEARED  # Of `piece`: CLEARED counts as zero, CARRIED is a mean, or BROKEN.
    local: torch.Tensor | None = None
    sharded_grad: Any = None
    references = -1  # To `sharded_grad`, while nobody else has kept it.

    @property
    def attached(self) -> bool:
        """Whether `.grad` is the sharded gradient."""
        return self.sharded_grad is not None and self.param.grad is self.sharded_grad

    def owned_part(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements of `piece` in a tensor that broadcasts to the parameter's shape."""
        laid_out = torch.empty_like(_torch.local(self.param), dtype=whole.dtype)
        run = kernels.flat(laid_out.copy_(_torch.local(whole).detach()))
        return run[self.owned.start : self.owned.stop]


class Shard:
    """The pieces of some slots, in one tensor that a reduce-scatter can write to.

    Args:
        first: Where `values` begins in the bucket.
        make_grad: Makes the `.grad` for a slot.
        settle: A weak method to call before a gradient is used, in case its backward has failed.
    """

    def __init__(
        self,
        slots: Sequence[ShardedSlot],
        values: torch.Tensor,
        first: int,
        make_grad: Callable[[ShardedSlot], torch.Tensor],
        settle: Callable[[], Callable[[], None] | None],
    ) -> None:
        self.slots, self.values, self.settle = slots, values, settle
        self.in_flight = False  # Whether the running backward has taken the gradients.
        self._first, self._make_grad, self._dtype = first, make_grad, values.dtype
        self._output = values
        self._found: bytes | None = None  # The slots' states when this backward began.
        for slot in slots:
            slot.shard, slot.piece = weakref.proxy(self), self._piece_of(slot).detach()

    def local_gradients(self) -> list[torch.Tensor | None]:
        """The parts that are not reduced yet."""
        return [
            slot.local
            if (grad := slot.param.grad) is slot.sharded_grad and grad is not None
            else grad
            for slot in self.slots
        ]

    def is_reduced(self) -> bool:
        """Whether each gradient is None, or wholly in the shards."""
        return not [
            slot
            for slot in self.slots
            if (grad := slot.param.grad) is not None
            and (grad is not slot.sharded_grad or slot.state != CARRIED or slot.local is not None)
        ]

    def begin(self) -> bytes:
        """The slots' states as this backward found them. Pieces of dropped gradients are void."""
        if self._found is None:
            for slot in self.slots:
                if (grad := slot.param.grad) is None or grad is not slot.sharded_grad:
                    slot.state, slot.local = CLEARED, None
            self._found = bytes([slot.state for slot in self.slots])
        return self._found

    def holdings(self) -> bytes:
        """This rank's part of a `Report`."""
        pairs = zip(self.slots, self.begin(), strict=True)
        return bytes([state if slot.param.grad is None else state | DENSE for slot, state in pairs])

    def take(self) -> list[torch.Tensor | None]:
        """Remove the local gradients, which are about to go into the shards."""
        grads = self.local_gradients()
        self.drop_local()
        self.attach([DENSE * (grad is not None) for grad in grads])
        return grads

    def drop_local(self) -> None:
        """Forget the local gradients."""
        for slot in self.slots:
            slot.local = None
            if slot.param.grad is not slot.sharded_grad:
                slot.param.grad = None

    def output(self, wide: bool) -> torch.Tensor:
        """Where the next mean is to be written: the shard itself, unless that is to be added to.

        With `wide`, the shard is a long sum, and is kept in fp32. See Note [Precision].
        """
        empty = [slot.piece for slot in self.slots if slot.state != CARRIED]
        if wide or len(empty) < len(self.slots):
            _torch.zero_all(empty)
            self._output = torch.empty_like(self.values, dtype=self._dtype)
        dtype = torch.promote_types(self._dtype, torch.float32) if wide else self._dtype
        if dtype != self.values.dtype:
            streams.hold([self.values] * self.values.is_cuda)
            self.values.data = self.values.to(dtype)
            for slot in self.slots:  # Others keep the pieces, so those stay the same tensors.
                slot.piece.data = self._piece_of(slot)
        return self._output

    def keep_output(self, factor: float) -> None:
        """The mean has arrived. Add `factor` times it to the shard."""
        if self._output is not self.values:
            self.values.add_(self._output, alpha=factor)
        elif factor != 1:
            self.values.mul_(factor)
        for slot in self.slots:
            slot.state = CARRIED

    def release_output(self, on_another_stream: bool) -> None:
        """The output has been used, or is not wanted."""
        if on_another_stream:
            streams.hold([self._output])
        self._output = self.values

    def attach(self, holdings: Sequence[int], bit: int = DENSE) -> None:
        """Give a sharded gradient to each slot that has none, and whose holdings have `bit`."""
        for slot, has in zip(self.slots, holdings, strict=False):
            if has & bit and slot.param.grad is None:
                # Making one is slow, so the last serves again, unless someone has kept it.
                if sys.getrefcount(slot.sharded_grad) > slot.references:
                    slot.sharded_grad = self._make_grad(slot)
                    slot.references = sys.getrefcount(slot.sharded_grad)
                slot.param.grad = slot.sharded_grad

    def follow(self, holdings: bytes) -> None:
        """Keep the pieces that the other ranks keep, on a rank that runs no backward."""
        self._found = holdings
        for slot, has in zip(self.slots, holdings, strict=True):
            slot.state = CARRIED if has & CARRIED else CLEARED
        self.attach(holdings, CARRIED)

    def unshard(self, means: Sequence[torch.Tensor], weight: float) -> None:
        """Make whole gradients again: the local parts, plus `weight` times the whole `means`."""
        for slot, grad, mean in zip(self.slots, self.local_gradients(), means, strict=True):
            if grad is None and slot.attached:
                grad = torch.zeros_like(slot.param, dtype=grad_dtype(slot.param))
            if grad is not None and slot.state == CARRIED:
                _torch.local(grad).add_(mean, alpha=weight)
            if grad is not None and grad.dtype != (slot.param.grad_dtype or grad.dtype):
                grad = grad.to(slot.param.grad_dtype)  # A long loop has widened it.
            old, slot.param.grad = slot.param.grad, grad
            if old is not None and (scale := registry.info(slot.param).scale) is not None:
                scale.moved(slot.param, old)

    def end(self, failed: bool) -> None:
        """A backward has ended. If it failed, the gradients that it took are lost."""
        for slot in self.slots if failed and self.in_flight else ():
            slot.state = BROKEN
        self._found, self.in_flight = None, False

    def _piece_of(self, slot: ShardedSlot) -> torch.Tensor:
        start = slot.offset + slot.owned.start - self._first if slot.owned else 0
        return self.values[start : start + len(slot.owned)]
