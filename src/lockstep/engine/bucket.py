"""Gradients that travel together, for parameters whose gradient every rank keeps whole."""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from lockstep import _torch, kernels
from lockstep.comm import streams
from lockstep.comm.transport import Pending, Transport
from lockstep.engine import layout
from lockstep.engine.precision import grad_dtype
from lockstep.errors import notice

# What a rank holds for one parameter: bits of a byte that is ORed over the ranks.
DENSE = 1
SPARSE = 2
CARRIED = 4  # A shard of an earlier mean, to be added to.
CLEARED = 8  # No such shard.
BROKEN = 16  # Part of it was lost with an abandoned backward.


class Slot:
    """One parameter's place in a bucket, and what is known of when its gradient comes."""

    bucket: "Bucket"  # A weak proxy: without cycles, a dropped wrapper frees its memory at once.

    def __init__(self, name: str, param: torch.Tensor) -> None:
        self.name = name
        self.param = param
        self.offset = 0
        self.numel = _torch.local(param).numel()
        self.owned = range(self.numel)  # Under a sharded optimizer, the elements stepped here.
        self.arrivals = 0  # In this backward.
        self.expected = 1  # Going by earlier ones.
        self.nested = False  # It has come from a reentrant backward, which autograd cannot foresee.
        self.foreseen: bool | None = None

    def unreduced(self) -> torch.Tensor | None:
        """The part of the gradient that the next sync will average."""
        return self.param.grad

    def drop_unreduced(self) -> None:
        """Forget that part."""
        self.param.grad = None

    def view_in(self, flat: torch.Tensor) -> torch.Tensor:
        """The part of a bucket-sized buffer that is this parameter's, in its memory format."""
        like = _torch.local(self.param)
        part = flat[self.offset : self.offset + self.numel]
        return (
            part.as_strided(like.shape, like.stride())
            if kernels.is_dense(like)
            else part.view(like.shape)
        )


class Hook(Protocol):
    """A replacement for averaging a bucket."""

    @property
    def overlaps(self) -> bool:
        """Whether it may be called before the ranks have met."""

    def __call__(self, bucket: "Bucket") -> Pending:
        """Start replacing `bucket.flat` by its reduction."""


class Bucket:
    """Copies gradients into a flat buffer, averages it, and copies the mean back.

    `.grad` stays local and untouched until then. So a gradient that is added to after its bucket
    left, or a backward that fails half way, needs only another launch.
    """

    takes_gradients = False  # Whether a launch empties `.grad`, so that it cannot be repeated.

    def __init__(
        self, slots: Sequence[Slot], transport: Transport, dtype: torch.dtype, sharded_state: bool
    ) -> None:
        self.slots = slots
        self.transport = transport
        self.dtype = dtype  # On the wire.
        self.grad_dtype = grad_dtype(slots[0].param)
        # Called with each parameter and its gradient, before a mean is written there.
        self.prepare: Callable[[torch.Tensor, torch.Tensor], None] | None = None
        self.producers = streams.Producers(transport.device)
        self.position = 0  # In the order of launches.
        self.last = False
        self.arrivals = 0
        self.expected = 1  # Until this many gradients have come, it is not worth a look.
        self.on_demand = False  # Left out of that order: its gradient should be sparse.
        self.late = False  # A gradient was added to after the launch.
        self.pending: Pending | None = None
        self._sent: Sequence[torch.Tensor | None] = []
        self._versions: list[int] = []  # Of what was sent.
        shards = transport.size if sharded_state else None
        offsets, self.numel = layout.place([slot.numel for slot in slots], shards)
        for slot, offset in zip(slots, offsets, strict=True):
            slot.bucket, slot.offset = weakref.proxy(self), offset
            if shards:
                slot.owned = layout.owned(offset, slot.numel, self.numel, transport.rank, shards)
        self.flat = transport.buffer(self.numel, self.dtype)
        self.views = [slot.view_in(self.flat) for slot in slots]
        self._own = self.flat, self.views
        self._digests: torch.Tensor | None = None
        self._reserve(0)

    def widen(self) -> None:
        """Reduce in fp32 until the next `reset`. Nothing may be in flight."""
        self.flat = torch.empty_like(self.flat, dtype=torch.float32)
        self.views = [slot.view_in(self.flat) for slot in self.slots]
        self._reserve(0)

    def audit(self) -> None:
        """Hash what was just sent, so that `written_since` also sees writes through `.data`."""
        self._digests = kernels.digest(self._dense_sent())

    def _dense_sent(self) -> list[torch.Tensor]:
        return [_torch.local(g) for g in self._sent if g is not None and not g.is_sparse]

    def holdings(self) -> list[int]:
        """What this rank holds for each slot."""
        grads = [slot.param.grad for slot in self.slots]
        return [0 if g is None else SPARSE if g.is_sparse else DENSE for g in grads]

    def launch(self, hook: Hook | None, blank: bool = False) -> None:
        """Start the reduction of this rank's gradients, or with `blank`, of zeros."""
        grads = [None if blank else slot.param.grad for slot in self.slots]
        self._pack([None if g is None or g.is_sparse else g for g in grads], hook)
        self._remember(grads)
        self.pending = hook(self) if hook else self.transport.average(self.flat)

    def written_since(self) -> list[Slot]:
        """Slots whose gradient has changed since the launch. Some layers write theirs by hand."""
        replaced = map(operator.is_not, [slot.unreduced() for slot in self.slots], self._sent)
        edited = map(operator.ne, _torch.versions(self._sent), self._versions)
        written = list(itertools.compress(self.slots, map(operator.or_, replaced, edited)))
        if self._digests is not None and not written:
            same = iter((kernels.digest(self._dense_sent()) == self._digests).tolist())
            pairs = zip(self.slots, self._sent, strict=True)
            written = [s for s, g in pairs if g is not None and not g.is_sparse and not next(same)]
            for slot in written:
                notice(
                    f"the gradient of {slot.name!r} was edited through `.data` after its bucket "
                    "had left, so from now on that waits for the end of backward. Such edits are "
                    "looked for only now and then: edit `.grad` itself, under torch.no_grad()."
                )
        return written

    def land(self, holdings: Sequence[int], factor: float) -> None:
        """Wait, and give `factor` times the mean to each slot that some rank had a gradient for."""
        if self.pending is None:
            return
        self._wait()
        if factor != 1:
            self.flat.mul_(factor)
        self._unpack(holdings)
        self._release()

    def _unpack(self, holdings: Sequence[int]) -> None:
        targets, sources = [], []
        for slot, view, has in zip(self.slots, self.views, holdings, strict=True):
            if has & DENSE:
                grad = slot.param.grad
                if grad is None:
                    grad = slot.param.grad = torch.empty_like(slot.param, dtype=self.grad_dtype)
                if self.prepare is not None:
                    self.prepare(slot.param, grad)
                targets.append(grad)
                sources.append(view)
        _torch.copy_all(_torch.local_all(targets), sources)

    def discard(self) -> None:
        """Wait, and drop the result."""
        if self.pending is not None:
            self._wait()
            self._release()

    def abandon(self) -> None:
        """The backward that launched this bucket has failed."""

    def reset(self) -> None:
        """Get ready for the next backward."""
        self.late, self.arrivals, self._sent = False, 0, []
        self.prepare = self._digests = None
        if self.pending is None:
            self.flat, self.views = self._own

    def _pack(self, grads: Sequence[torch.Tensor | None], hook: Hook | None) -> list[torch.Tensor]:
        """Fill the buffer, and return the tensors that were read."""
        self.late = False
        self._reserve(self.numel)
        self.producers.join()
        present = [view for view, grad in zip(self.views, grads, strict=True) if grad is not None]
        if hook or not present:
            self.flat.zero_()  # A hook sees the gaps too.
        elif len(present) < len(grads):
            _torch.zero_all([v for v, grad in zip(self.views, grads, strict=True) if grad is None])
        sources = _torch.local_all([grad for grad in grads if grad is not None])
        _torch.copy_all(present, sources)
        return sources

    def _remember(self, grads: Sequence[torch.Tensor | None]) -> None:
        self._sent, self._versions = grads, _torch.versions(grads)

    def _wait(self) -> None:
        assert self.pending is not None
        pending, self.pending = self.pending, None
        pending.wait()

    def _release(self) -> None:
        if self.producers.foreign():
            streams.hold([self.flat])
        self._reserve(0)

    def _reserve(self, numel: int) -> None:
        """On a GPU the buffer has memory only while in use; its views survive the resizing."""
        if self.flat.is_cuda:
            storage, nbytes = self.flat.untyped_storage(), numel * self.flat.element_size()
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)
