"""Buckets whose sums come out the same on any number of ranks.

Micro-batch `i` runs on rank `i % N`. After each backward the ranks trade parts of their gradients,
and the owner of each part adds them, in rank order, to an fp32 total. Every element therefore sees
the micro-batches in the order 0, 1, 2, ..., just as it would in one process.
"""

import abc
from collections.abc import Sequence

import torch

from lockstep.comm.transport import Exchange, Transport, tiles
from lockstep.engine.bucket import DENSE, SPARSE, Bucket, Hook, Slot
from lockstep.engine.schedule import Schedule
from lockstep.engine.shard import Shard, ShardedSlot
from lockstep.engine.sharded_bucket import ShardedBucket
from lockstep.errors import LockstepError


class Ordered(Bucket, abc.ABC):
    """The running total. Gradients stay local until the bucket lands, and are then taken away."""

    schedule: Schedule
    pending: Exchange | None
    _total: torch.Tensor | None = None
    _used: frozenset[int] = frozenset()

    takes_gradients = False

    def launch(self, hook: Hook | None, blank: bool = False) -> None:
        grads = [None if blank else slot.unreduced() for slot in self.slots]
        self._pack([None if grad is None or grad.is_sparse else grad for grad in grads], None)
        self._remember(grads)
        self.pending = self.transport.exchange(self.flat)

    def land(self, holdings: Sequence[int], factor: float) -> None:
        for slot, has in zip(self.slots, holdings, strict=True):
            if has & SPARSE:
                raise LockstepError(
                    f"{slot.name!r} has a sparse gradient, which reproducible=True cannot sum in a "
                    "fixed order. Build the embedding with sparse=False."
                )
        self._used |= {index for index, has in enumerate(holdings) if has & DENSE}
        pending, self.pending = self.pending, None
        summed = pending is not None or self.has_total
        if pending is not None:
            pending.wait(self._add)
        elif summed and self.schedule.last:
            self._add([])
        if not self.schedule.last:
            for slot in self.slots:
                slot.drop_unreduced()
        elif summed:
            self._deliver()
            self.forget_total()
        self._release()

    def forget_total(self) -> None:
        """Start a new sum."""
        self._total, self._used = None, frozenset()

    @property
    def has_total(self) -> bool:
        """Whether a sum is under way."""
        return self._total is not None

    def _add(self, parts: Sequence[torch.Tensor]) -> None:
        """Add `parts` to the total. After the last micro-batch, write the mean instead."""
        wide = torch.promote_types(self.dtype, torch.float32)
        terms = list(parts) if self._total is None else [self._total, *parts]
        if self.schedule.last:
            target = self._room_for_mean()
        else:
            if self._total is None:
                self._total = torch.empty_like(parts[0], dtype=wide)
            target = self._total
        for out, first, *rest in tiles([target, *terms]):
            # The running total is ours to change; a part is not, and `out` may be one.
            total = first.to(wide, copy=terms[0] is not self._total)
            for term in rest:
                total += term
            if self.schedule.last:
                # Adding zero turns -0 into 0, as an idle rank's zeros would on other world sizes.
                out.copy_(total.add_(0.0).div_(self.schedule.divisor))
            elif terms[0] is not self._total:
                out.copy_(total)

    @abc.abstractmethod
    def _room_for_mean(self) -> torch.Tensor:
        """Where this rank's part of the mean is to be written."""

    @abc.abstractmethod
    def _deliver(self) -> None:
        """Make gradients of what has been written there."""


class OrderedBucket(Ordered):
    """Ends with the whole mean on every rank."""

    def __init__(
        self, slots: Sequence[Slot], transport: Transport, dtype: torch.dtype, schedule: Schedule
    ) -> None:
        super().__init__(slots, transport, dtype, sharded_state=True)
        self.schedule = schedule

    def _room_for_mean(self) -> torch.Tensor:
        self._reserve(self.numel)
        return self.transport.mine(self.flat)

    def _deliver(self) -> None:
        self.transport.gather(self.flat).wait()
        self._unpack([DENSE * (index in self._used) for index in range(len(self.slots))])


class OrderedShardedBucket(Ordered, ShardedBucket):
    """Ends with this rank's part of the mean added to its shard."""

    slots: Sequence[ShardedSlot]

    def __init__(
        self,
        slots: Sequence[ShardedSlot],
        transport: Transport,
        dtype: torch.dtype,
        schedule: Schedule,
    ) -> None:
        super().__init__(slots, transport, dtype)
        self.schedule = schedule

    def launch(self, hook: Hook | None, blank: bool = False) -> None:
        self._begin()
        super().launch(hook, blank)

    def abandon(self) -> None:
        pass

    def _room_for_mean(self) -> torch.Tensor:
        self._choose_output()
        return self._out

    def _deliver(self) -> None:
        self._keep_output(1)
        for index, slot in enumerate(self.slots):
            slot.shard, slot.local = Shard.MEAN, None
            if index in self._used:
                slot.attach()
