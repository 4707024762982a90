"""The transport over shared memory, for CPU ranks on one Linux host.

Note [Whoever waits does the work]
A launch only leaves this rank's data where the peers can reach it. No thread stands behind it, and
the rank may next block in a control all-reduce, so a wait must need nothing more of a peer than its
launch.

- Copies and small sums: the launch makes a copy, which no one changes. Each waiting rank reads what
  it needs from those of its peers.
- Large sums work in place, in one slice a rank. A waiting rank takes its own slice, then any that
  is still free, and writes the result to every rank that wants it. It returns when all slices are
  done, so from then on no peer touches its memory.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor

from lockstep.comm import descriptors
from lockstep.comm.channel import Channel
from lockstep.comm.shm_mailbox import Mailbox, Message, Request
from lockstep.comm.shm_memory import Handle
from lockstep.comm.transport import (
    AllToAll,
    Finished,
    Parts,
    PartsUser,
    Pending,
    Sizes,
    Transport,
    add_up,
    as_real,
)
from lockstep.errors import LockstepError

# Up to this many elements over all peers, adding them all is faster than a second round of waits.
# It is also below the size at which torch uses threads, whose number the ranks need not share.
_SMALL = 1 << 15
_KEPT_BROADCAST_BYTES = 16 << 20  # Larger ones are the first weights, and will not come again.

# Is given all ranks' messages. That of an all-to-all returns its parts.
_Finish = Callable[[list[Message]], Any]


class _Operation:
    def __init__(self, transport: "ShmTransport", request: Request, finish: _Finish) -> None:
        self._rest: tuple[ShmTransport, Request, _Finish] | None = transport, request, finish

    def wait(self, use: PartsUser | None = None) -> None:
        if self._rest is not None:
            transport, request, finish = self._rest
            transport._finish(request, finish, use)
            self._rest = None


class ShmTransport(Transport):
    """Collectives on memory that the peers can reach. See Note [Whoever waits does the work]."""

    def __init__(self, channel: Channel, mailbox: Mailbox) -> None:
        super().__init__(channel.rank, channel.size, torch.device("cpu"))
        self._channel = channel
        self._mailbox = mailbox
        self._arena = mailbox.arena
        self._interrupted = False

    def buffer(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._arena.lend(numel, dtype) if numel else super().buffer(numel, dtype)

    def _reduce_scatter(self, out: Tensor, flat: Tensor, sizes: Sizes) -> Pending:
        widths = [as_real(part).numel() for part in self.parts(_run(flat), sizes)]
        out, flat = _run(as_real(out)), _run(as_real(flat))

        def part(message: Message, owner: int) -> Tensor:
            return _read(message, flat, sum(widths[:owner]), widths[owner])

        def reduce(messages: list[Message], owner: int) -> None:
            parts = [part(message, owner) for message in messages]
            add_up(parts, [out if owner == self.rank else parts[owner]], self.size)

        def finish(messages: list[Message]) -> None:
            if self.rank not in self._share_work(messages, reduce):
                out.copy_(part(messages[self.rank], self.rank))

        return self._launch("reduce_scatter", flat, flat, finish, in_place=True)

    def _all_gather(self, flat: Tensor, sizes: Sizes) -> Pending:
        parts = self.parts(flat, sizes)

        def finish(messages: list[Message]) -> None:
            for rank, part in enumerate(parts):
                if rank != self.rank:
                    part.copy_(_read(messages[rank], part))

        mine = parts[self.rank]
        return self._launch("all_gather", flat, mine if len(mine) else None, finish)

    def _all_to_all(self, flat: Tensor, sizes: Sizes) -> AllToAll:
        flat, parts = _run(flat), self.parts(flat, sizes)
        mine = parts[self.rank]
        if not flat.numel():
            return Parts(Finished(), parts)

        def locate(messages: list[Message]) -> list[Tensor]:
            start = sum(map(len, parts[: self.rank]))
            return [
                mine if r == self.rank else _read(m, mine, start) for r, m in enumerate(messages)
            ]

        self._check()
        request = self._mailbox.new_request()
        offset, copy = self._block(request, flat, keep=True)
        for source, target in zip(parts, self.parts(copy, sizes), strict=True):
            if source is not mine:
                target.copy_(source)
        self._mailbox.publish(request, _signature("all_to_all", flat.dtype) ^ flat.numel(), offset)
        return _Operation(self, request, locate)

    def _broadcast(self, flat: Tensor, source: int) -> Pending:
        flat, sends = _run(flat), self.rank == source

        # The source waits for the launches too, or its copies could pile up without bound.
        def finish(messages: list[Message]) -> None:
            if not sends:
                flat.copy_(_read(messages[source], flat))

        keep = flat.nbytes <= _KEPT_BROADCAST_BYTES
        return self._launch(f"broadcast {source}", flat, flat if sends else None, finish, keep=keep)

    def _all_reduce(self, flat: Tensor, mean: bool) -> Pending:
        kind, divisor = ("all_reduce_mean", self.size) if mean else ("all_reduce", 1)
        flat = _run(as_real(flat))
        numel = flat.numel()
        if numel * (self.size - 1) <= _SMALL:
            return self._launch(
                kind,
                flat,
                flat,
                lambda messages: add_up([_read(m, flat) for m in messages], [flat], divisor),
            )

        def reduce(messages: list[Message], owner: int) -> None:
            start, stop = (numel * edge // self.size for edge in (owner, owner + 1))
            parts = [_read(message, flat, start, stop - start) for message in messages]
            add_up(parts, parts, divisor)

        def finish(messages: list[Message]) -> None:
            self._share_work(messages, reduce)
            result = _read(messages[self.rank], flat)
            if result.data_ptr() != flat.data_ptr():
                flat.copy_(result)

        return self._launch(kind, flat, flat, finish, in_place=True)

    def _launch(
        self,
        kind: str,
        flat: Tensor,
        data: Tensor | None,
        finish: _Finish,
        in_place: bool = False,
        keep: bool = True,
    ) -> Pending:
        """Offer `data`, or a copy of it. With `in_place`, also offer the work on one slice."""
        if not flat.numel():
            return Finished()
        self._check()
        request = self._mailbox.new_request()
        offset = self._arena.locate(flat) if in_place else None
        if offset is not None:
            request.tensor = flat
        elif data is not None:
            offset, copy = self._block(request, data, keep)
            copy.copy_(data)
        if in_place:
            request.message.work_available.post()
        self._mailbox.publish(request, _signature(kind, flat.dtype) ^ flat.numel(), offset or 0)
        return _Operation(self, request, finish)

    def _block(self, request: Request, like: Tensor, keep: bool) -> tuple[int, Tensor]:
        """Shared room for a copy of `like`, until the peers are done with `request`."""
        offset = self._arena.allocate(like.nbytes)
        request.block = offset, like.nbytes, keep
        return offset, self._arena.tensor(offset, like.numel(), like.dtype)

    def _finish(self, request: Request, finish: _Finish, use: PartsUser | None) -> None:
        self._check()
        self._interrupted = True
        parts = finish(self._mailbox.collect(request))
        if use is not None:
            use(parts)
        self._mailbox.close(request)
        self._interrupted = False

    def _share_work(
        self, messages: list[Message], reduce: Callable[[list[Message], int], None]
    ) -> list[int]:
        """See to it that every slice is reduced. Returns the owners of those that this rank did."""
        done = []
        for owner in (*range(self.rank, self.size), *range(self.rank)):
            if self._mailbox.take_work(messages[owner]):
                reduce(messages, owner)
                self._mailbox.complete(messages[owner])
                done.append(owner)
        self._mailbox.await_work(messages)
        return done

    def _check(self) -> None:
        self._channel.check()
        if self._interrupted:
            raise LockstepError(
                "an exception, such as KeyboardInterrupt, broke off an exchange with the other "
                "ranks half way. Wrap the model again and build a new optimizer, on every rank."
            )


def open_shm(channel: Channel) -> ShmTransport | str:
    """A transport on all ranks, or on all the reason why not. Only after a control all-reduce."""
    refusals = OSError, LockstepError, psutil.Error, AttributeError  # A libc with no memfd.
    offer: object
    try:
        descriptors.reserve(channel.size, channel.size)
        mailbox = Mailbox(channel)
        offer = tuple(mailbox.arena.handle), mailbox.first_offset
    except refusals as error:
        offer = str(error)
    offers: list = channel.all_gather(offer)
    if not any(isinstance(offer, str) for offer in offers):
        try:
            mailbox.connect([(Handle(*handle), first) for handle, first in offers])
        except refusals as error:
            offer = str(error)
        offers = channel.all_gather(offer)
    for rank, offer in zip(channel.ranks, offers, strict=True):
        if isinstance(offer, str):
            return f"rank {rank} cannot share memory ({offer})"
    return ShmTransport(channel, mailbox)


def _run(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.view(-1)


def _read(message: Message, like: Tensor, start: int = 0, numel: int | None = None) -> Tensor:
    """Elements of a message's data, by default as many as `like` has."""
    dtype, numel = like.dtype, like.numel() if numel is None else numel
    offset = message.header.data + start * dtype.itemsize
    return message.file.tensor(offset, numel, dtype) if numel else like.new_empty(0)


@functools.cache
def _signature(kind: str, dtype: torch.dtype) -> int:
    return zlib.crc32(f"{kind} {dtype}".encode()) << 31
