"""Gradients that travel together and end up sharded. See Note [Sharded gradients]."""

from collections.abc import Sequence

import torch

from lockstep import _torch
from lockstep.comm import streams
from lockstep.comm.transport import Then, Transport
from lockstep.engine.bucket import CARRIED, DENSE, Bucket, Hook
from lockstep.engine.shard import Shard, ShardedSlot
from lockstep.params import registry


class ShardedBucket(Bucket):
    """Moves gradients into a flat buffer, and adds this rank's part of the mean to its shard."""

    slots: Sequence[ShardedSlot]
    takes_gradients = True

    def __init__(
        self, slots: Sequence[ShardedSlot], transport: Transport, dtype: torch.dtype
    ) -> None:
        super().__init__(slots, transport, dtype, sharded_state=True)
        self.shard = self._out = self.flat.new_zeros(self.numel // transport.size)
        for slot in slots:
            slot.piece = self._piece_of(slot).detach()
        self.wide = False  # Whether the shard is a long sum of means: see Note [Precision].
        self.taken = False  # Whether the running backward has launched it.
        self._found: list[int] | None = None  # The state of the shards when this backward began.

    def holdings(self) -> list[int]:
        found = self._begin()
        return [
            has | DENSE * (slot.param.grad is not None)
            for slot, has in zip(self.slots, found, strict=True)
        ]

    def launch(self, hook: Hook | None, blank: bool = False) -> None:
        self._begin()
        self._take_and_pack(hook, blank)
        self.taken = True
        self._remember([None] * len(self.slots))
        self._choose_output()
        if hook:
            out, mine = self._out, self.transport.mine(self.flat)
            self.pending = Then(hook(self), lambda: out.copy_(mine))
        else:
            self.pending = self.transport.average_scatter(self._out, self.flat)

    def land(self, holdings: Sequence[int], factor: float) -> None:
        if self.pending is not None:
            self._wait()
            self._keep_output(factor)
            self._release()
            for slot in self.slots:
                slot.shard = Shard.MEAN
        for slot, has in zip(self.slots, holdings, strict=False):
            if has & DENSE and slot.param.grad is None:
                slot.attach()

    def abandon(self) -> None:
        for slot in self.slots:
            slot.shard = Shard.BROKEN

    def reset(self) -> None:
        super().reset()
        self._found, self.taken = None, False

    def follow(self, holdings: Sequence[int]) -> None:
        """Keep the shards that the other ranks keep, on a rank that runs no backward."""
        self._found = list(holdings)
        for slot, has in zip(self.slots, holdings, strict=True):
            slot.shard = Shard.MEAN if has & CARRIED else Shard.EMPTY
            if has & CARRIED:
                slot.attach()

    def gather(self) -> None:
        """Put all the shards in the buffer. A collective."""
        self._reserve(self.numel)
        self.transport.mine(self.flat).copy_(self.shard)
        self.transport.gather(self.flat).wait()

    def unshard(self, weight: float) -> None:
        """Turn stand-ins into whole gradients, with `weight` times the mean that was gathered."""
        for slot, view in zip(self.slots, self.views, strict=True):
            grad = slot.unreduced()
            if grad is None and slot.attached:
                grad = torch.zeros_like(slot.param, dtype=self.grad_dtype)
            if grad is not None and slot.shard is Shard.MEAN:
                _torch.local(grad).add_(view, alpha=weight)
            old, slot.param.grad = slot.param.grad, grad
            if old is not None and (scale := registry.info(slot.param).scale) is not None:
                scale.moved(slot.param, old)
        self._release()

    def _begin(self) -> list[int]:
        if self._found is None:
            for slot in self.slots:
                if not slot.attached:
                    slot.shard, slot.local = Shard.EMPTY, None
            self._found = [slot.shard for slot in self.slots]
        return self._found

    def _take_and_pack(self, hook: Hook | None, blank: bool) -> None:
        read = self._pack([None if blank else slot.take() for slot in self.slots], hook)
        if self.producers.foreign():
            streams.hold(read)

    def _choose_output(self) -> None:
        """Write straight to the shard, unless it holds something to add to."""
        empty = [slot.piece for slot in self.slots if slot.shard is not Shard.MEAN]
        if len(empty) < len(self.slots) or self.wide:
            _torch.zero_all(empty)
            self._out = torch.empty_like(self.shard, dtype=self.dtype)
        dtype = torch.promote_types(self.dtype, torch.float32) if self.wide else self.dtype
        if dtype != self.shard.dtype:
            if self.producers.foreign():
                streams.hold([self.shard])
            self.shard.data = self.shard.to(dtype)
            for slot in self.slots:  # Others keep the pieces, so those stay the same tensors.
                slot.piece.data = self._piece_of(slot)

    def _keep_output(self, factor: float) -> None:
        if self._out is not self.shard:
            self.shard.add_(self._out, alpha=factor)
        elif factor != 1:
            self.shard.mul_(factor)

    def _piece_of(self, slot: ShardedSlot) -> torch.Tensor:
        first = self.transport.rank * len(self.shard)
        start = slot.offset + slot.owned.start - first if slot.owned else 0
        return self.shard[start : start + len(slot.owned)]

    def _release(self) -> None:
        super()._release()
        if self.producers.foreign():
            streams.hold([self._out])
        self._out = self.shard
