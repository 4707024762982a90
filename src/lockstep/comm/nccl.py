"""The transport over NCCL."""

import collections
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.transport import Exchange, Parts, Pending, Transport, as_bytes, as_real


class _Communicator:
    """A private NCCL communicator, and the operations on it that may be unfinished."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        self.device = device
        self.backend = _torch.open_nccl(
            channel.fresh_store(), channel.group(), 10 * channel.timeout
        )
        self.user: Callable[[], object] = lambda: None
        self.unwaited = 0
        self.issuing_since: float | None = None
        self.issued: collections.deque[tuple[float, dist.Work]] = collections.deque()
        self._close = weakref.finalize(self, _close, self.backend, self.issued)
        channel.links.add(self)

    def stalled_for(self) -> float:
        began = next((at for at, work in list(self.issued) if not work.is_completed()), None)
        began = began or self.issuing_since
        return 0.0 if began is None else time.monotonic() - began

    def abort(self) -> None:
        if self._close.detach():
            self.backend.abort()


def _close(backend: Any, issued: collections.deque[tuple[float, dist.Work]]) -> None:
    """Abort once the last operation is out. An orderly shutdown would wait for the peers."""
    deadline = time.monotonic() + 10
    while issued and not issued[-1][1].is_completed() and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)  # NCCL's proxy thread may still be sending what the last kernel wrote.
    backend.abort()


_pools: weakref.WeakKeyDictionary[Channel, list[_Communicator]] = weakref.WeakKeyDictionary()


def _lease(channel: Channel, device: torch.device) -> _Communicator:
    """A communicator that is free on every rank.

    Ranks collect their garbage at different times, and NCCL cannot safely end a communicator that
    a peer still uses. So those of dropped wrappers are used again, and end with the group.
    """
    pool = _pools.setdefault(channel, [])
    busy = [c.user() is not None or c.unwaited > 0 or c.device != device for c in pool]
    taken = channel.union(sum(bit << i for i, bit in enumerate(busy)), len(pool))
    free = [c for i, c in enumerate(pool) if not taken >> i & 1]
    if not free:
        pool.append(_Communicator(channel, device))
    return free[0] if free else pool[-1]


class _Work:
    def __init__(self, communicator: _Communicator, work: dist.Work) -> None:
        self._communicator, self._work = communicator, work
        communicator.unwaited += 1

    def wait(self) -> None:
        self._communicator.unwaited -= 1
        self._work.wait()


class NcclTransport(Transport):
    """Collectives on a private communicator. Each runs on its stream, after the current one."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        super().__init__(channel.rank, channel.size, device)
        self._channel = channel
        self._communicator = _lease(channel, device)
        self._communicator.user = weakref.ref(self)
        self._nccl = self._communicator.backend
        # NCCL connects at first use, blocking the host. Now all ranks are known to be here.
        self.add(torch.zeros(1, device=device)).wait()

    def average(self, flat: torch.Tensor) -> Pending:
        return self._issue(self._nccl.allreduce, as_real(flat), dist.ReduceOp.AVG)

    def add(self, flat: torch.Tensor) -> Pending:
        return self._issue(self._nccl.allreduce, as_real(flat), dist.ReduceOp.SUM)

    def average_scatter(self, out: torch.Tensor, flat: torch.Tensor) -> Pending:
        return self._issue(_torch.average_scatter, self._nccl, as_real(out), as_real(flat))

    def gather(self, flat: torch.Tensor) -> Pending:
        flat = as_bytes(flat)
        return self._issue(_torch.all_gather, self._nccl, flat, self.mine(flat))

    def exchange(self, flat: torch.Tensor) -> Exchange:
        inbox = torch.empty_like(flat)
        arrival = self._issue(self._nccl.alltoall_base, as_bytes(inbox), as_bytes(flat), [], [])
        return Parts(arrival, self.parts(inbox))

    def broadcast(self, flat: torch.Tensor, source: int) -> Pending:
        return self._issue(self._nccl.broadcast, as_bytes(flat), source)

    def _issue(self, operation: Callable[..., dist.Work], *args: object) -> Pending:
        communicator = self._communicator
        issued = communicator.issued
        while issued and issued[0][1].is_completed():
            issued.popleft()
        with self._channel.waiting():
            began = communicator.issuing_since = time.monotonic()
            try:
                work = operation(*args)
            finally:
                communicator.issuing_since = None
        issued.append((began, work))
        return _Work(communicator, work)
