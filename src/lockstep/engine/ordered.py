"""Buckets whose sums come out the same on any number of ranks.

Micro-batch `i` runs on rank `i % N`. After each backward the ranks trade parts of their gradients,
and the owner of each part adds them, in rank order, to an fp32 total. Every element therefore sees
the micro-batches in the order 0, 1, 2, ..., just as it would in one process.
"""

from collections.abc import Sequence

import torch

from lockstep import _torch
from lockstep.comm import streams
from lockstep.comm.transport import Transport
from lockstep.engine.bucket import DENSE, SPARSE, Bucket, Hook, Slot
from lockstep.engine.schedule import Schedule
from lockstep.engine.shard import Shard, ShardedSlot
from lockstep.engine.sharded_bucket import ShardedBucket
from lockstep.errors import LockstepError


class Ordered(Bucket):
    """The running total. Gradients stay local until the bucket lands, and are then taken away."""

    schedule: Schedule
    _parts: torch.Tensor | None = None
    _total: torch.Tensor | None = None
    _used: frozenset[int] = frozenset()

    takes_gradients = False

    def launch(self, hook: Hook | None, blank: bool = False) -> None:
        grads = [None if blank else slot.unreduced() for slot in self.slots]
        self._pack([None if grad is None or grad.is_sparse else grad for grad in grads], None)
        self._remember(grads)
        if self._parts is None:
            self._parts = torch.empty_like(self.flat)
        self.pending = self.transport.exchange(self._parts, self.flat)

    def land(self, holdings: Sequence[int], factor: float) -> None:
        for slot, has in zip(self.slots, holdings, strict=True):
            if has & SPARSE:
                raise LockstepError(
                    f"{slot.name!r} has a sparse gradient, which reproducible=True cannot sum in a "
                    "fixed order. Build the embedding with sparse=False."
                )
        self._used |= {index for index, has in enumerate(holdings) if has & DENSE}
        if self.pending is not None:
            self._wait()
            self._add_parts()
        if not self.schedule.last:
            for slot in self.slots:
                slot.drop_unreduced()
        elif self._total is not None:
            self._deliver(self._total.div_(self.schedule.divisor))
            self.forget_total()
        self._release()

    def forget_total(self) -> None:
        """Start a new sum."""
        self._total, self._used = None, frozenset()

    @property
    def has_total(self) -> bool:
        """Whether a sum is under way."""
        return self._total is not None

    def _add_parts(self) -> None:
        assert self._parts is not None
        first, *rest = parts = self._parts.view(self.transport.size, -1)
        if self._total is None:
            # Adding zero turns -0 into 0, as the zeros of an idle rank would on other world sizes.
            self._total = first.to(torch.promote_types(self.dtype, torch.float32)) + 0.0
        else:
            rest = list(parts)
        for part in rest:
            self._total += part

    def _deliver(self, mean: torch.Tensor) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        super()._release()
        if self._parts is not None and self._parts.device.type == "cuda":
            if self.producers.foreign():
                streams.hold([self._parts])
            self._parts = None


class OrderedBucket(Ordered):
    """Ends with the whole mean on every rank."""

    def __init__(self, slots: Sequence[Slot], transport: Transport, schedule: Schedule) -> None:
        super().__init__(slots, transport, sharded_state=True)
        self.schedule = schedule

    def _deliver(self, mean: torch.Tensor) -> None:
        self._reserve(self.numel)
        self.transport.mine(self.flat).copy_(mean)
        self.transport.gather(self.flat).wait()
        self._unpack([DENSE * (index in self._used) for index in range(len(self.slots))])


class OrderedShardedBucket(Ordered, ShardedBucket):
    """Ends with this rank's part of the mean added to its shard."""

    slots: Sequence[ShardedSlot]

    def __init__(
        self, slots: Sequence[ShardedSlot], transport: Transport, schedule: Schedule
    ) -> None:
        super().__init__(slots, transport)
        self.schedule = schedule

    def launch(self, hook: Hook | None, blank: bool = False) -> None:
        self._begin()
        super().launch(hook, blank)

    def abandon(self) -> None:
        pass

    def _deliver(self, mean: torch.Tensor) -> None:
        empty = [slot.piece for slot in self.slots if slot.shard is not Shard.MEAN]
        if len(empty) == len(self.slots):
            self.shard.copy_(mean)
        else:
            _torch.zero_all(empty)
            self.shard += mean.to(self.dtype)
        for index, slot in enumerate(self.slots):
            slot.shard, slot.local = Shard.MEAN, None
            if index in self._used:
                slot.attach()
