"""The transport over the group's Gloo connections.

A sum takes two rounds: each rank gets every rank's copy of its part and adds them, and then sends
the result to all. A thread does that, so that it overlaps backward and needs nothing more of a peer
than its launch. Tensors on a GPU go through host memory.
"""

import queue
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.sockets import Sockets
from lockstep.comm.transport import (
    AllToAll,
    Parts,
    Pending,
    Sizes,
    Then,
    Transport,
    add_up,
    as_bytes,
    as_real,
    in_bytes,
)

# Is called when an operation's first round is over. It may start a second.
_Continue = Callable[[], Sequence[dist.Work] | None]


class _Operation:
    def __init__(self, channel: Channel, works: list[dist.Work], then: _Continue | None) -> None:
        self._channel, self._works, self._then = channel, works, then
        self._done = threading.Event()
        self._error: Exception | None = None

    def run(self) -> None:
        # The channel times the caller's wait. This one starts at the launch, which is too early.
        limit = timedelta(seconds=10 * self._channel.timeout)
        try:
            for work in self._works:
                work.wait(limit)
            for work in (self._then and self._then()) or ():
                work.wait(limit)
            self._works, self._then = [], None
        except Exception as error:
            self._error = error
        self._done.set()

    def wait(self) -> None:
        with self._channel.waiting() as patience:
            if not self._done.wait(patience().total_seconds()):
                raise RuntimeError("a collective over Gloo ran out of time")
            if self._error is not None:
                raise self._error


class _Worker:
    """The thread that finishes a transport's operations, in order."""

    def __init__(self, channel: Channel, sockets: Sockets) -> None:
        self.operations: queue.SimpleQueue[_Operation | None] = queue.SimpleQueue()
        self.gathering = False  # Whether the last one is an all-gather, which may outlast a step.
        self._channel, self._sockets = channel, sockets
        self._thread = threading.Thread(target=self._run, name="lockstep-gloo", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with torch.inference_mode():  # The only mode in which every tensor may be written.
            while (operation := self.operations.get()) is not None:
                operation.run()
                del operation

    def stop(self) -> None:
        """At exit, a thread that came back from Gloo to a finalized interpreter would abort."""
        self.operations.put(None)
        if threading.main_thread().is_alive():  # The transport was dropped; the program goes on.
            return
        is_failing = self._channel.failure is not None or hasattr(sys, "last_value")
        self._thread.join(self._channel.patience if self.gathering and not is_failing else 0.2)
        if self._thread.is_alive():
            self._sockets.close()
            self._thread.join(1)


class GlooTransport(Transport):
    """Collectives under tags of their own, on connections that a group's transports share."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        super().__init__(channel.rank, channel.size, device)
        self._channel = channel
        self._first, self._second = (channel.fresh_sockets(bulk=True) for _ in range(2))
        self._worker = _Worker(channel, self._first)
        weakref.finalize(self, self._worker.stop)

    def _reduce_scatter(self, out: Tensor, flat: Tensor, sizes: Sizes) -> Pending:
        parts = list(map(as_real, self.parts(flat.cpu(), sizes)))
        total = as_real(out) if out.is_cpu else torch.empty_like(parts[self.rank])
        copies, size = self._room_for_copies(parts), self.size
        pending = self._launch(copies, parts, lambda: add_up(copies, [total], size))
        return _onto_device(pending, as_real(out), total)

    def _all_gather(self, flat: Tensor, sizes: Sizes) -> Pending:
        host = flat.cpu()
        parts = self.parts(as_bytes(host), in_bytes(sizes, flat))
        pending = self._launch(parts, [parts[self.rank]] * self.size)
        self._worker.gathering = True
        return _onto_device(pending, flat, host)

    def _all_to_all(self, flat: Tensor, sizes: Sizes) -> AllToAll:
        parts = self.parts(flat.cpu(), sizes)
        copies = self._room_for_copies(parts)
        pending = self._launch(copies, parts)
        if flat.is_cpu:
            return Parts(pending, copies)
        placed = [flat.new_empty(len(copy)) for copy in copies]
        return Parts(Then(pending, lambda: _torch.copy_all(placed, copies)), placed)

    def _broadcast(self, flat: Tensor, source: int) -> Pending:
        """The source sends each other rank one part, and they pass those on among themselves."""
        host = flat.cpu()
        parts = list(as_bytes(host).tensor_split(self.size - 1))
        parts.insert(source, nothing := parts[0][:0])
        if self.rank == source:
            return self._launch([], parts)
        mine, second = parts[self.rank], self._second
        passed_on = [nothing if peer == source else mine for peer in range(self.size)]
        received = [mine if peer == source else nothing for peer in range(self.size)]
        rest = self._expect(second, parts)
        pending = self._launch(received, [], lambda: rest + second.send(passed_on))
        return _onto_device(pending, flat, host)

    def _all_reduce(self, flat: Tensor, mean: bool) -> Pending:
        flat, divisor = as_real(flat), self.size if mean else 1
        host = flat.cpu()
        parts = host.view(-1).tensor_split(self.size)
        mine, copies, second = parts[self.rank], self._room_for_copies(parts), self._second
        # A peer's sum can only arrive over a part once that part has left.
        sums = self._expect(second, parts)

        def add_and_share() -> list[dist.Work]:
            add_up(copies, [mine], divisor)
            return sums + second.send([mine] * len(parts))

        return _onto_device(self._launch(copies, parts, add_and_share), flat, host)

    def _room_for_copies(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """For every rank's copy of this rank's part. Its own stays where it is."""
        mine = parts[self.rank]
        copies = list(mine.new_empty(self.size - 1, len(mine)))
        copies.insert(self.rank, mine)
        return copies

    def _expect(self, sockets: Sockets, inboxes: Sequence[Tensor]) -> list[dist.Work]:
        with self._channel.talking():  # It raises at once if a connection has broken.
            return sockets.receive(inboxes)

    def _launch(
        self, inboxes: Sequence[Tensor], outboxes: Sequence[Tensor], then: _Continue | None = None
    ) -> Pending:
        # Receives go first. Otherwise the word that this rank is ready to receive queues behind
        # its data, and the two directions of a link take turns.
        with self._channel.talking():
            works = self._first.receive(inboxes) + self._first.send(outboxes)
        self._worker.gathering = False
        self._worker.operations.put(operation := _Operation(self._channel, works, then))
        return operation


def _onto_device(pending: Pending, target: Tensor, host: Tensor) -> Pending:
    """`pending`, which fills `host`, and then a copy to `target` if that is on a GPU."""
    return pending if target.is_cpu else Then(pending, lambda: target.data.copy_(host))
