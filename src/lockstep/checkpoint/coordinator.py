"""All the ranks of a job, going through the stages of a save or a load together."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from lockstep.comm import grid
from lockstep.comm.channel import channel_of, checksum, resolve_group
from lockstep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DivergenceError,
    LockstepError,
    OutOfStepError,
    listed,
    ranks_phrase,
)

_BUSY, _STALLED = 1, 2


class Coordinator:
    """Making one is a collective on the default group.

    Attributes:
        grid: The numbers of pipeline stages, of replicas and of tensor-parallel ranks.
    """

    def __init__(self, verb: str, path: Path) -> None:
        self._what, self._doing = f"lockstep.{verb}()", f"{verb} {path}"
        world = dist.group.WORLD if resolve_group(None) is not None else None
        self.channel = channel_of(world, self._what)
        self.rank, self.size = self.channel.rank, self.channel.size
        context = grid.current() if world is not None else None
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
        mine = None if failure is None else _portable(failure)
        raise self._common(self.channel.all_gather(mine), outcome) from failure

    def _common(self, reports: list[LockstepError | None], outcome: str) -> LockstepError:
        errors = {rank: error for rank, error in enumerate(reports) if error is not None}
        first = next(iter(errors.values()))
        if isinstance(first, DivergenceError):
            return first
        if all(isinstance(report, CheckpointNotFoundError) for report in reports):
            return first
        alike = [rank for rank, error in errors.items() if str(error) == str(first)]
        where = f" on {ranks_phrase(alike)}" if len(alike) < self.size else ""
        return CheckpointError(f"cannot {self._doing}{where}: {first} {outcome}".strip())

    @contextlib.contextmanager
    def disk_stage(self, outcome: str = "") -> Iterator[None]:
        """A `stage` that may last as long as every rank calls `tick` within the group's time-out.

        A thread runs control all-reduces meanwhile, so the body must not use the channel.
        """
        with self.stage(outcome):
            if self.channel.alone:
                yield
                return
            done = threading.Event()
            self.tick()
            thread = threading.Thread(target=self._report_progress, args=[done], daemon=True)
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()
                self.tick()

    def tick(self) -> None:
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


def _portable(error: Exception) -> LockstepError:
    """`error` in a form that can be sent to other ranks."""
    if isinstance(error, (CheckpointError, DivergenceError)):
        return error
    return CheckpointError(f"{type(error).__name__}: {error}".rstrip(". ") + ".")
