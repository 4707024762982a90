"""The transport over Gloo."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.transport import (
    AllToAll,
    Finished,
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


class _Work:
    def __init__(self, channel: Channel, *works: dist.Work) -> None:
        self._channel, self._works = channel, list(works)

    def wait(self) -> None:
        with self._channel.waiting() as patience:
            while self._works:
                self._works[-1].wait(patience())
                self._works.pop()


class GlooTransport(Transport):
    """Collectives on a private Gloo group, which closes when this object goes."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        super().__init__(channel.rank, channel.size, device)
        self._channel = channel
        self._tag = 0
        store = channel.fresh_store()
        with channel.waiting():
            # Waits are timed by the channel. Gloo's clock starts at the launch, which is too early.
            self._gloo = _torch.open_gloo(store, self.rank, self.size, 10 * channel.timeout)
        channel.links.add(self)

    def all_reduce_mean(self, flat: torch.Tensor) -> Pending:
        # Divide first: a sum can overflow where the mean does not.
        return self.all_reduce(as_real(flat).div_(self.size))

    def all_reduce(self, flat: torch.Tensor) -> Pending:
        return _Work(self._channel, self._gloo.allreduce([as_real(flat)]))

    def reduce_scatter(self, out: torch.Tensor, flat: torch.Tensor, sizes: Sizes = None) -> Pending:
        def add(parts: Sequence[torch.Tensor]) -> None:
            add_up(list(map(as_real, parts)), [as_real(out)], self.size)

        # Gloo's own reduce-scatter is an all-reduce, with twice the bytes.
        pending = self.all_to_all(flat, sizes)
        return Then(Finished(), lambda: pending.wait(add))

    def all_gather(self, flat: torch.Tensor, sizes: Sizes = None) -> Pending:
        parts = self.parts(as_bytes(flat), in_bytes(sizes, flat))
        if flat.is_cpu:
            return self._send_recv(parts, [parts[self.rank]] * self.size)
        if sizes:
            works = (self._gloo.broadcast(part, r) for r, part in enumerate(parts) if len(part))
            return _Work(self._channel, *works)
        return _Work(self._channel, self._gloo.allgather([parts], [parts[self.rank]]))

    def all_to_all(self, flat: torch.Tensor, sizes: Sizes = None) -> AllToAll:
        mine, outgoing = self.mine(flat, sizes), in_bytes(sizes, flat)
        inbox = flat.new_empty(self.size * len(mine))
        parts, into, sent = self.parts(inbox), as_bytes(inbox), as_bytes(flat)
        if not flat.is_cpu:
            incoming = [mine.nbytes] * len(outgoing)
            work = self._gloo.alltoall_base(into, sent, incoming, outgoing)
            return Parts(_Work(self._channel, work), parts)
        parts[self.rank] = mine
        return Parts(self._send_recv(self.parts(into), self.parts(sent, outgoing)), parts)

    def broadcast(self, flat: torch.Tensor, source: int) -> Pending:
        return _Work(self._channel, self._gloo.broadcast(as_bytes(flat), source))

    def _send_recv(self, inboxes: list[torch.Tensor], outboxes: list[torch.Tensor]) -> Pending:
        """Fill an inbox from each peer, and send each its outbox.

        Receives go first. Gloo's all-to-all sends first, so its word that it is ready to receive
        queues behind its data, and the two directions of a link take turns.
        """
        tag = self._tag = (self._tag + 1) % 2**31
        peers = [(self.rank + hop) % self.size for hop in range(1, self.size)]
        with self._channel.waiting():  # These raise at once if a connection has broken.
            works = [self._gloo.recv([inboxes[p]], p, tag) for p in peers if len(inboxes[p])]
            works += [self._gloo.send([outboxes[p]], p, tag) for p in peers if len(outboxes[p])]
        return _Work(self._channel, *works)

    def stalled_for(self) -> float:
        return 0.0

    def abort(self) -> None:
        _torch.leak(self._gloo)
