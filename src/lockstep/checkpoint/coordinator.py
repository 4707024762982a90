"""All the ranks of a job, going through the stages of a save or a load together."""

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lockstep.checkpoint import background
from lockstep.comm import grid
from lockstep.comm.channel import Channel, channel_of, checksum, resolve_group
from lockstep.comm.side_channel import SideChannel
from lockstep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    DivergenceError,
    LockstepError,
    OutOfStepError,
    listed,
    ranks_phrase,
)

PARTLY_LOADED = "The objects are partly loaded: load again before using them."
_BUSY, _STALLED = 1, 2
# The errors that keep their type on the way to other ranks. The first that fits counts.
_KINDS = (CheckpointNotFoundError, DamagedCheckpointError, CheckpointError, DivergenceError)


def world_channel(what: str) -> Channel:
    """The channel of all the job's ranks."""
    return channel_of(dist.group.WORLD if resolve_group(None) is not None else None, what)


class Coordinator:
    """Making one waits for any background save, and is a collective on the default group.

    Attributes:
        grid: The numbers of pipeline stages, of replicas and of tensor-parallel ranks.
    """

    def __init__(self, verb: str, path: Path, options: str = "") -> None:
        earlier = background.wait()
        self._what, self._doing = f"lockstep.{verb}({options})", f"{verb} {path}"
        self.channel = world_channel(self._what)
        self.rank, self.size = self.channel.rank, self.channel.size
        context = grid.current() if dist.is_initialized() else None
        pp, tp = (context.pp_pg.size(), context.tp_pg.size()) if context else (1, 1)
        self.grid = [pp, self.size // (pp * tp), tp]
        self._progress_at = time.monotonic()
        self._lost: LockstepError | None = None
        if not self.agree(str(path)):
            paths = dict.fromkeys(self.channel.all_gather(str(path)))
            raise CheckpointError(
                f"the ranks passed different paths to {self._what}: {listed(paths)}. A checkpoint "
                "is one directory, which all ranks pass."
            )
        with self.stage():
            if earlier is not None:
                raise CheckpointError(
                    f"the background save before it failed: {earlier}"
                ) from earlier
        self._start_reporter()

    def move_aside(self) -> None:
        """Leave the group's channel to the training thread from now on."""
        self.channel = SideChannel(self.channel)

    def _start_reporter(self) -> None:
        """Now, because Python starts no thread once the program has ended."""
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        if not self.channel.alone:
            threading.Thread(target=_run_all, args=[self._jobs], daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    def agree(self, value: object) -> bool:
        """Whether all ranks have the same `value`."""
        return self.channel.control_all_reduce(self._what, [checksum(value)]).agreed[0]

    @contextlib.contextmanager
    def stage(self, outcome: str = "") -> Iterator[None]:
        """If the body fails on any rank, raise on all. `outcome` says what that leaves behind."""
        failure: Exception | None = None
        try:
            yield
        except OutOfStepError:
            raise
        except Exception as error:
            failure = error
        if not self.channel.control_all_reduce(self._what, flags=failure is not None).flags:
            return
        reports = self.channel.all_gather(None if failure is None else _report(failure))
        raise self._common(reports, outcome) from failure

    def _common(self, reports: list[list[Any] | None], outcome: str) -> LockstepError:
        errors = {rank: _KINDS[each[0]](*each[1:]) for rank, each in enumerate(reports) if each}
        first = next(iter(errors.values()))
        if isinstance(first, DivergenceError):
            return first
        if all(isinstance(errors.get(rank), CheckpointNotFoundError) for rank in range(self.size)):
            return first
        alike = [rank for rank, error in errors.items() if str(error) == str(first)]
        where = f" on {ranks_phrase(alike)}" if len(alike) < self.size else ""
        # Damage means that an older checkpoint may do, which it may not if objects have changed.
        is_damage = isinstance(first, DamagedCheckpointError) and outcome != PARTLY_LOADED
        kind = DamagedCheckpointError if is_damage else CheckpointError
        return kind(f"cannot {self._doing}{where}: {first} {outcome}".strip())

    @contextlib.contextmanager
    def disk_stage(self, outcome: str = "") -> Iterator[None]:
        """A `stage` that may last as long as every rank calls `tick` within the group's time-out.

        A thread runs control all-reduces meanwhile, so the body must not use the channel.
        """
        with self.stage(outcome):
            if self.channel.alone:
                yield
                return
            done, reported = threading.Event(), threading.Event()
            self.tick()
            self._jobs.put(lambda: self._report_progress(done))
            self._jobs.put(reported.set)
            try:
                yield
            finally:
                done.set()
                reported.wait()
                self.tick()

    def tick(self, nbytes: int = 0) -> None:
        """Record progress; raise if the other ranks have gone."""
        if self._lost is not None:
            raise self._lost
        self._progress_at = time.monotonic()

    def _report_progress(self, done: threading.Event) -> None:
        channel, flags = self.channel, _BUSY
        try:
            while flags:
                busy = not done.wait(min(1.0, channel.patience / 8))
                stalled = busy and time.monotonic() - self._progress_at > channel.timeout
                flags = channel.control_all_reduce(
                    self._what, flags=_BUSY * busy | _STALLED * stalled
                ).flags
                if flags & _STALLED:
                    ranks = channel.ranks_where(stalled)
                    message = (
                        f"cannot {self._doing}: {ranks_phrase(ranks)} made no progress for "
                        f"{channel.timeout:g} s. Check the disk, or raise the group's time-out."
                    )
                    raise channel.fail(OutOfStepError(message, ranks))
        except LockstepError as error:
            self._lost = error


def _run_all(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while (job := jobs.get()) is not None:
        job()
        del job


def _report(error: Exception) -> list[Any]:
    """The index of one of `_KINDS` and its arguments, for the other ranks to raise."""
    if not isinstance(error, _KINDS):
        error = CheckpointError(f"{type(error).__name__}: {error}".rstrip(". ") + ".")
    kind = [isinstance(error, each) for each in _KINDS].index(True)
    details = [error.step, error.tensors, error.ranks] if isinstance(error, DivergenceError) else []
    return [kind, str(error), *details]
