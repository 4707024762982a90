"""The transport over Gloo."""

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.transport import Pending, Then, Transport, add_up, as_bytes, as_real


class _Work:
    def __init__(self, channel: Channel, work: dist.Work) -> None:
        self._channel, self._work = channel, work

    def wait(self) -> None:
        with self._channel.waiting() as patience:
            self._work.wait(patience())


class GlooTransport(Transport):
    """Collectives on a private Gloo group, which closes when this object goes."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        super().__init__(channel.rank, channel.size, device)
        self._channel = channel
        store = channel.fresh_store()
        with channel.waiting():
            # Waits are timed by the channel. Gloo's clock starts at the launch, which is too early.
            self._gloo = _torch.open_gloo(store, self.rank, self.size, 10 * channel.timeout)
        channel.links.add(self)

    def average(self, flat: torch.Tensor) -> Pending:
        # Divide first: a sum can overflow where the mean does not.
        return self.add(as_real(flat).div_(self.size))

    def add(self, flat: torch.Tensor) -> Pending:
        return _Work(self._channel, self._gloo.allreduce([as_real(flat)]))

    def average_scatter(self, out: torch.Tensor, flat: torch.Tensor) -> Pending:
        # Gloo's own reduce-scatter is an all-reduce, with twice the bytes.
        inbox = torch.empty_like(flat)
        parts = as_real(inbox).view(self.size, -1).unbind()
        return Then(self.exchange(inbox, flat), lambda: add_up(parts, [as_real(out)], self.size))

    def gather(self, flat: torch.Tensor) -> Pending:
        parts = list(as_bytes(flat).view(self.size, -1))
        return _Work(self._channel, self._gloo.allgather([parts], [parts[self.rank]]))

    def exchange(self, out: torch.Tensor, flat: torch.Tensor) -> Pending:
        return _Work(self._channel, self._gloo.alltoall_base(as_bytes(out), as_bytes(flat), [], []))

    def broadcast(self, flat: torch.Tensor, source: int) -> Pending:
        return _Work(self._channel, self._gloo.broadcast(as_bytes(flat), source))

    def stalled_for(self) -> float:
        return 0.0

    def abort(self) -> None:
        _torch.leak(self._gloo)
