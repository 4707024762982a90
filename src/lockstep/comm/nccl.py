"""The transport over NCCL."""

import collections
import math
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.clock import Clocks
from lockstep.comm.transport import (
    All,
    AllToAll,
    Parts,
    Pending,
    Sizes,
    Transport,
    as_bytes,
    as_real,
    in_bytes,
)
from lockstep.comm.watchdog import forbid_success
from lockstep.errors import logger


class _Issued(NamedTuple):
    """An operation, and the verdict of the back end's own thread on it.

    `Work.is_completed()` would not do: it is also true after an error, while the kernel goes on
    waiting, and its CUDA call breaks a graph that another thread is capturing.
    """

    at: float
    result: torch.futures.Future

    @property
    def succeeded(self) -> bool:
        return self.result.done() and int(self.result.value()) == 0

    @property
    def failed(self) -> bool:
        return self.result.done() and not self.succeeded


class _Communicator:
    """A private NCCL communicator, and the operations on it that may be unfinished."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        self.device = device
        with channel.talking():
            store, seconds = channel.fresh_store(), 10 * channel.timeout
            self.backend = _torch.open_nccl(store, channel.rank, channel.ranks, device, seconds)
        self.user: Callable[[], object] = lambda: None
        self.unwaited = 0
        self.issuing_since: float | None = None
        self.issued: collections.deque[_Issued] = collections.deque()
        self._close = weakref.finalize(self, _close, self.backend, self.issued, channel.patience)
        channel.links.add(self)

    def stalled_for(self) -> float:
        issued = list(self.issued)
        if any(each.failed for each in issued) or _torch.has_failed(self.backend):
            return math.inf
        began = next((each.at for each in issued if not each.result.done()), self.issuing_since)
        return 0.0 if began is None else time.monotonic() - began

    def abort(self) -> None:
        if self._close.detach():
            forbid_success()
            self.backend.abort()


def _close(backend: Any, issued: collections.deque[_Issued], patience: float) -> None:
    """Abort once the last operation is out. An orderly shutdown would wait for the peers."""
    crashing = hasattr(sys, "last_value")
    deadline = time.monotonic() + (min(patience, 10) if crashing else patience)
    while issued and not issued[-1].result.done() and time.monotonic() < deadline:
        time.sleep(0.01)
    if not all(each.succeeded for each in issued):
        logger.error("lockstep: a collective never finished, so what used its result is wrong.")
        forbid_success()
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
    taken = channel.all_reduce_or(sum(bit << i for i, bit in enumerate(busy)), len(pool))
    free = [c for i, c in enumerate(pool) if not taken >> i & 1]
    if not free:
        pool.append(_Communicator(channel, device))
    return free[0] if free else pool[-1]


class _Work:
    def __init__(self, communicator: _Communicator, work: dist.Work, clocks: Clocks) -> None:
        self._communicator, self._work, self._clocks = communicator, work, clocks
        communicator.unwaited += 1

    def wait(self) -> None:
        self._communicator.unwaited -= 1
        with self._clocks.waiting():
            self._work.wait()


def _differ(sizes: Sizes) -> bool:
    """Then torch runs a reduce or a broadcast for each part, all in one group of NCCL's."""
    return len(set(sizes or ())) > 1


class NcclTransport(Transport):
    """Collectives on a private communicator. Each runs on its stream, after the current one."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        super().__init__(channel.rank, channel.size, device)
        self._channel = channel
        self._communicator = _lease(channel, device)
        self._communicator.user = weakref.ref(self)
        self._nccl = self._communicator.backend
        # NCCL connects at first use, blocking the host. Now all ranks are known to be here.
        self.all_reduce(torch.zeros(1, device=device)).wait()

    def _all_reduce(self, flat: torch.Tensor, mean: bool) -> Pending:
        operation = dist.ReduceOp.AVG if mean else dist.ReduceOp.SUM
        return self._issue(self._nccl.allreduce, as_real(flat), operation)

    def _reduce_scatter(self, out: torch.Tensor, flat: torch.Tensor, sizes: Sizes) -> Pending:
        whole = list(map(as_real, self.parts(flat, sizes))) if _differ(sizes) else as_real(flat)
        return self._issue(_torch.reduce_scatter, self._nccl, as_real(out), whole)

    def _all_gather(self, flat: torch.Tensor, sizes: Sizes) -> Pending:
        if _differ(sizes):
            parts = self.parts(as_bytes(flat), in_bytes(sizes, flat))
            if parts[0].data_ptr() != parts[1].data_ptr():
                return self._issue(self._nccl.allgather, [parts], [parts[self.rank]])
            # From torch 2.16 on, two empty parts at the front pass for a list of equal aliases.
            return All([self._broadcast(part, r) for r, part in enumerate(parts) if len(part)])
        flat = as_bytes(flat)
        return self._issue(_torch.all_gather, self._nccl, flat, self.mine(flat))

    def _all_to_all(self, flat: torch.Tensor, sizes: Sizes) -> AllToAll:
        mine, outgoing = self.mine(flat, sizes), in_bytes(sizes, flat)
        inbox, incoming = flat.new_empty(self.size * len(mine)), [mine.nbytes] * len(outgoing)
        send = self._nccl.alltoall_base
        arrival = self._issue(send, as_bytes(inbox), as_bytes(flat), incoming, outgoing)
        return Parts(arrival, self.parts(inbox))

    def _broadcast(self, flat: torch.Tensor, source: int) -> Pending:
        return self._issue(self._nccl.broadcast, as_bytes(flat), source)

    def _issue(self, operation: Callable[..., dist.Work], *args: object) -> Pending:
        communicator = self._communicator
        issued = communicator.issued
        while issued and issued[0].succeeded:
            issued.popleft()
        with self._channel.talking():
            began = communicator.issuing_since = time.monotonic()
            try:
                work = operation(*args)
            finally:
                communicator.issuing_since = None
        issued.append(_Issued(began, _torch.work_result(work)))
        return _Work(communicator, work, self._channel.clocks)
