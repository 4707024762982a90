"""The control channel: where the ranks of a group check that they are doing the same thing.

Note [Control all-reduce]
Ranks that call different collectives would hang, or mix unrelated tensors. So before a lockstep
operation waits for any tensor, its ranks run a *control all-reduce*: a bitwise OR of one small
record, on the host, over the group's own sockets. The record holds:

- Flags, which come back set if any rank set them.
- The operation id, which says which reducer or optimizer is calling, for ranks under `Join`.
- Checksums: one of the operation's description, and up to four of the caller's. Each is sent beside
  its complement, so the ranks agree on it exactly when no bit comes back set in both.

Zeros agree with anything, which is how a rank that has run out of data under `Join` follows along.
Every record has the same size, so ranks that are out of step get an explanation, not a transport
error. The channel's other collectives check nothing: call them only after a control all-reduce has
shown that all ranks are at the same point.
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
import torch.distributed as dist
import xxhash

from lockstep import _recording, _torch
from lockstep.comm import clock, descriptors, environment, grid, hosts, messages
from lockstep.comm.heartbeat import Heartbeat, whereabouts
from lockstep.comm.sockets import Patience, Sockets
from lockstep.comm.watchdog import Watchdog, forbid_success
from lockstep.errors import LockstepError, OutOfStepError, logger, ranks_phrase

T = TypeVar("T")

_WORD = (1 << 64) - 1
_CHECKSUMS = 5  # One of the operation's description, and four of the caller's.
_RECORD_BITS = 128 * (_CHECKSUMS + 1)


class Consensus(NamedTuple):
    """The result of a control all-reduce, the same on every rank."""

    agreed: list[bool]  # For each checksum, whether all ranks that sent one sent the same.
    flags: int  # The OR of the ranks' flags.
    op_id: int  # The caller's operation id, from `Channel.register`, or 0.
    joined: bool  # Whether some rank only follows along, under `Join`.


class Link(Protocol):
    """What a channel needs of the connections opened through it."""

    def stalled_for(self) -> float:
        """Seconds since the oldest unfinished operation that no host thread waits for began.

        Infinite if one has failed. It must not break another thread's capture of a CUDA graph.
        """

    def abort(self) -> None:
        """Give up all operations, so that neither the device nor the process's exit hangs."""


def checksum(*values: object) -> int:
    """A 64-bit checksum of values that have a stable `repr`."""
    return xxhash.xxh3_64_intdigest(repr(values).encode())


def minority(values: Sequence[Hashable]) -> list[int]:
    """Positions that differ from the majority's value; all of them if there is no majority."""
    common, count = collections.Counter(values).most_common(1)[0]
    return [i for i, value in enumerate(values) if 2 * count <= len(values) or value != common]


class Channel:
    """Host-side agreement among the ranks of one process group. See Note [Control all-reduce]."""

    def __init__(self, group: dist.ProcessGroup | None, what: str) -> None:
        self.rank = group.rank() if group is not None else 0
        self.size = group.size() if group is not None else 1
        self.ranks = dist.get_process_group_ranks(group) if group is not None else [0]
        # One rank, or torch's `fake` group: there is nobody to talk to.
        self.alone = self.size == 1 or dist.get_backend(group) == "fake"
        self.hosts = [hosts.this_host()] * self.size
        self.participants: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.links: weakref.WeakSet[Link] = weakref.WeakSet()
        # Set by `Join`, and called before each control all-reduce that has an operation id.
        self.announce: Callable[[], object] | None = None
        self.announced = False  # Whether a forward has done that for the next one.
        self.clocks = clock.TRAINING
        self.failure: LockstepError | None = None
        self.lock = threading.RLock()  # Held through a sync: each thread may run a backward.
        self.what = what  # What this rank is about to do with the others, for messages.
        self.timeout = self.patience = 0.0
        self._op_ids = itertools.count(1)
        self._stores = itertools.count()
        self._tags = itertools.count(1)
        self._bulk: list[Sockets] = []
        self._opened: list[Any] = []  # All Gloo connections, those of subchannels too.
        if group is not None and not self.alone:
            self._connect(group, what)

    def _connect(self, group: dist.ProcessGroup, what: str) -> None:
        self.group = weakref.ref(group)
        self.timeout = _torch.group_timeout(group)
        # Give up early enough to explain before the group's own time-out ends any process.
        margin = min(self.timeout / 5, 20.0)
        self.patience = self.timeout - margin
        self._interval = margin / 4
        # The store may live in rank 0, and each rank's heartbeat has a connection to it.
        descriptors.reserve(self.size * (1 + (dist.get_rank() == 0)), self.size)
        store, place = group.get_group_store(), (self.rank, self.ranks)
        self._store, self.hosts = hosts.introduce(store, *place, what, self.patience)
        self._heartbeat = Heartbeat(cast(Any, self._store).clone(), *place, self.hosts)
        self._heartbeat.post()
        self.sockets = self._open_sockets(what)
        self._thread = threading.get_ident()
        self._last = what
        self._last_at = time.monotonic()
        self._waiting = False
        self._failing = threading.Lock()
        self._watchdog = Watchdog(self._tick, self._interval)
        weakref.finalize(self, self._watchdog.stop)

    def _open_sockets(self, what: str) -> Sockets:
        interface = os.environ.get(hosts.INTERFACE)
        address = None if interface else hosts.listening_address(self.hosts, self.rank)
        try:
            gloo = _torch.open_gloo(
                self.fresh_store(), self.rank, self.size, self.patience, address
            )
        except RuntimeError as error:
            raise LockstepError(
                f"{what} could not connect rank {self.ranks[self.rank]} to the others through "
                f"{interface or address}: {error}\n  Set {hosts.INTERFACE} on each host to an "
                "interface that all the others can reach, on any TCP port."
            ) from error
        self._opened.append(gloo)
        return Sockets(gloo, self.rank, self.size)

    def register(self, participant: object) -> int:
        """A new operation id. It is the same on all ranks if drawn after a control all-reduce."""
        op_id = next(self._op_ids)
        self.participants[op_id] = participant
        return op_id

    def fresh_store(self) -> dist.Store:
        """An unused store prefix, for one rendezvous. Only after a control all-reduce."""
        return dist.PrefixStore(str(next(self._stores)), self._store)

    def is_first_to(self, deed: str) -> bool:
        """True on only one of the ranks that ask, for as long as the store answers. Any thread."""
        with contextlib.suppress(RuntimeError):
            return self.alone or self._store.add(f"first to {deed}", 1) == 1
        return True

    def fresh_sockets(self, bulk: bool = False) -> Sockets:
        """Connections under an unused tag. Only after a control all-reduce.

        Those for `bulk` data are a second set, so that no control message waits behind a bucket.
        """
        if bulk and not self._bulk:
            descriptors.reserve(self.size, self.size)
            self._bulk.append(self._open_sockets(self.what))
        return (self._bulk[0] if bulk else self.sockets)._replace(tag=next(self._tags))

    def control_all_reduce(
        self, what: str | None, checksums: Sequence[int | None] = (), flags: int = 0, op_id: int = 0
    ) -> Consensus:
        """Raise unless all ranks pass the same `what`; None matches whatever the others pass.

        `checksums` are up to four 64-bit values to compare, None to abstain. `flags` has 64 bits.
        """
        _recording.refuse(_recording.COMMUNICATES)
        if self.alone:
            return Consensus([True] * (_CHECKSUMS - 1), flags, op_id, False)
        self._check_group(what)
        if what is not None:
            self.what = what
            if op_id and self.announce is not None:
                announced, self.announced = self.announced, False
                if not announced:
                    self.announce()
        record = flags | op_id << 64 | (what is None) << 127
        for i, value in enumerate([None if what is None else checksum(what), *checksums], 1):
            if value is not None:
                record |= (value | (value ^ _WORD) << 64) << 128 * i
        with _torch.profiled("lockstep::control_all_reduce"):
            record = self.all_reduce_or(record, _RECORD_BITS)
        pairs = (record >> 128 * i for i in range(1, _CHECKSUMS + 1))
        in_step, *agreed = (not pair & pair >> 64 & _WORD for pair in pairs)
        if not in_step:
            raise self.fail(self._out_of_step(what))
        self._last, self._last_at = self.what, time.monotonic()
        return Consensus(agreed, record & _WORD, record >> 64 & _WORD >> 1, bool(record >> 127 & 1))

    def all_reduce_or(self, value: int, bits: int) -> int:
        """The OR of every rank's `value`, in log2(size) hops. Only after a control all-reduce."""
        if self.alone:
            return value
        with self.waiting() as patience:
            return self.sockets.all_reduce_or(value, bits // 8 + 1, patience)

    def all_reduce_bytes(self, data: bytes) -> bytes:
        """`all_reduce_or` for byte strings of one length."""
        joint = self.all_reduce_or(int.from_bytes(data, "little"), 8 * len(data))
        return joint.to_bytes(len(data), "little")

    def ranks_where(self, condition: bool) -> list[int]:
        """The group ranks on which `condition` holds. Only after a control all-reduce."""
        mask = self.all_reduce_or(condition << self.rank, self.size)
        return [rank for rank in range(self.size) if mask >> rank & 1]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's plain `value`, equal ones as one object. Only after a control all-reduce."""
        if self.alone:
            return [value] * self.size
        with self.waiting() as patience:
            found = self.sockets.all_gather(messages.dumps(value), patience)
        values: list[Any] = [None] * self.size
        for message, ranks in found.items():
            theirs = messages.loads(message, self.what)
            while ranks:
                values[rank := ranks.bit_length() - 1] = theirs
                ranks ^= 1 << rank
        return values

    def broadcast(self, value: T, source: int) -> T:
        """The plain `value` of the group rank `source`. Only after a control all-reduce."""
        return cast(
            T, self.all_gather(value if self.rank == source or self.alone else None)[source]
        )

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data` on the first, and none elsewhere. Only after a control all-reduce."""
        if self.alone:
            return [data] * self.size
        with self.waiting() as patience:
            if self.rank:
                return self.sockets.exchange([], {0: data}, patience)
            return [data, *self.sockets.exchange(range(1, self.size), {}, patience)]

    def scatter(self, data: Sequence[bytes]) -> bytes:
        """This rank's part of the first one's `data`. Only after a control all-reduce."""
        if self.alone:
            return data[self.rank]
        with self.waiting() as patience:
            if self.rank:
                return self.sockets.exchange([0], {}, patience)[0]
            self.sockets.exchange([], dict(enumerate(data[1:], 1)), patience)
            return data[0]

    @contextlib.contextmanager
    def waiting(self) -> Iterator[Patience]:
        """`talking`, for what blocks until other ranks have done their part."""
        with self.clocks.waiting(), _torch.profiled("lockstep::wait"), self.talking() as patience:
            yield patience

    @contextlib.contextmanager
    def talking(self) -> Iterator[Patience]:
        """Turn a transport's error into one that names a rank. Yields the time that is left."""
        self.check()
        deadline = time.monotonic() + self.patience
        self._waiting = True
        try:
            yield lambda: timedelta(seconds=max(deadline - time.monotonic(), 0.002))
        except LockstepError:
            raise
        except RuntimeError as error:
            if _is_from_this_gpu(error):
                raise self._give_up(functools.partial(self._gpu_failure, error)) from error
            raise self._diagnose(time.monotonic() < deadline - 0.01, self.what) from error
        finally:
            self._waiting = False

    def check(self) -> None:
        """Raise if the group has failed: nothing that it delivered since can be trusted."""
        if self.failure is not None:
            forbid_success()  # The program has gone on without its peers.
            raise self.failure

    def fail(self, error: LockstepError) -> LockstepError:
        """Shut the channel for good, and return the error to raise."""
        if self.failure is None:
            self.failure = error
            # All at once: freeing one NCCL communicator waits for the kernels of the others.
            threads = [threading.Thread(target=link.abort, daemon=True) for link in self.links]
            for thread in threads:
                thread.start()
            deadline = time.monotonic() + (self.timeout - self.patience) / 4
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
        return self.failure

    def named(self, ranks: Sequence[int]) -> list[int]:
        """Group ranks as the job numbers them."""
        return [self.ranks[rank] for rank in ranks]

    def _check_group(self, what: str | None) -> None:
        if (group := self.group()) is None or not _torch.group_is_open(group):
            raise LockstepError(
                f"{what} needs its process group, which has been destroyed. For work of one rank "
                "alone, use no_sync(), or keep `model.module` and drop the wrapper."
            )

    def _diagnose(self, lost: bool, what: str) -> LockstepError:
        seconds = 2.5 * self._interval
        return self._give_up(lambda: self._heartbeat.blame(what, self._last, lost, seconds))

    def _give_up(self, explain: Callable[[], LockstepError]) -> LockstepError:
        """`fail`, while operations may be in flight. Only the first thread to come explains."""
        with self._failing:
            if self.failure is None:
                for gloo in self._opened:
                    _torch.leak(gloo)
                forbid_success()
            return self.failure or self.fail(explain())

    def _gpu_failure(self, error: RuntimeError) -> LockstepError:
        return LockstepError(
            f"a CUDA call failed on rank {self.ranks[self.rank]}, during {self.what}. If memory "
            "ran out, leave more of it free: NCCL cannot use what torch has cached. Otherwise an "
            "earlier kernel may be the cause, which CUDA_LAUNCH_BLOCKING=1 would show. "
            f"The error was: {error}"
        )

    def _out_of_step(self, what: str | None) -> OutOfStepError:
        reports = self.all_gather((what or "the end of its Join", whereabouts(self._thread)))
        operations = [operation for operation, _ in reports]
        lines = ["the ranks are out of step:"]
        for operation in dict.fromkeys(operations):
            ranks = [rank for rank, other in enumerate(operations) if other == operation]
            lines.append(
                f"{ranks_phrase(self.named(ranks))}: {operation}, at {reports[ranks[0]][1]}"
            )
        lines.append(
            "Every rank must run the same synced backwards, optimizer steps and other lockstep "
            "calls, on the same wrappers, in the same order. Look for a branch that depends on the "
            "rank or on its data. Put work of one rank alone under no_sync(), and clear its "
            "gradients before the next sync."
        )
        return OutOfStepError("\n  ".join(lines), self.named(minority(operations)))

    def _tick(self) -> bool:
        """The watchdog's periodic check. Returns whether there is anything left to watch."""
        group = self.group()
        if self.failure is not None or group is None or not _torch.group_is_open(group):
            return False
        if time.monotonic() - self._last_at < self._interval:
            return True
        stalled = max((link.stalled_for() for link in list(self.links)), default=0.0)
        if stalled > self.patience - self._interval:
            # The training thread may be blocked on the GPU, so say it now; it raises when it can.
            logger.error("lockstep: %s", self._diagnose(stalled == math.inf, self.what))
            return False
        status = self._heartbeat.status
        status.waiting = status.gave_up or self._waiting or stalled > self._interval
        status.where = whereabouts(self._thread)
        with contextlib.suppress(RuntimeError):
            self._heartbeat.post()
            return True
        return bool(stalled)  # The store has gone, as it does when the rank that hosts it is done.


def _is_from_this_gpu(error: RuntimeError) -> bool:
    """Such an error says nothing about the other ranks."""
    from_torch = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return from_torch or "ncclUnhandledCudaError" in str(error)


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def resolve_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """`group`, or else the data-parallel group; None in a plain one-process program."""
    if group is not None:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                f"rank {dist.get_rank()} is not in the process group that it passed. "
                "Make this call only on the group's members."
            )
        return group
    if not dist.is_initialized():
        # Under a launcher, training alone would be silently wrong.
        return grid.init().dp_pg if environment.world_size() > 1 else None
    context = grid.current()
    return context.dp_pg if context is not None else dist.group.WORLD


def channel_of(group: dist.ProcessGroup | None, what: str) -> Channel:
    """The channel of a resolved group. The first call on a group connects its ranks."""
    if group is None:
        return Channel(None, what)
    if group not in _channels:
        _channels[group] = Channel(group, what)
    return _channels[group]
