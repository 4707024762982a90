"""`lockstep.Checkpointer`."""

import contextlib
import functools
import os
import signal
from collections.abc import Mapping
from typing import Any

from lockstep._numbers import whole_number
from lockstep._signals import SIGNALS, Deferred
from lockstep._triton_signals import protect_handlers
from lockstep.checkpoint import directory as directories
from lockstep.checkpoint import history, manifest
from lockstep.checkpoint.background import PendingSave
from lockstep.checkpoint.coordinator import Coordinator, world_channel
from lockstep.checkpoint.loading import load
from lockstep.checkpoint.saving import save_then
from lockstep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    OutOfStepError,
    logger,
    notice,
)

_FAILED = 1  # A flag beside those of the signals, each of which has the bit of its number.


class Checkpointer:
    """Keeps a run's checkpoints: resumes, saves in the background, and saves when pre-empted.

    Use it as a context manager. Every rank makes the same calls. Leaving waits for the last save,
    and raises its error.

    Args:
        directory: Gets a directory `step-00000500` for each checkpoint. No other file is touched.
        state: As for `lockstep.save`. It is read at each save, and `resume` fills it.
        every: How many steps lie between saves. By default `step` saves only after a signal.
        keep: How many checkpoints stay. The last one with finite weights stays besides.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        every: int | None = None,
        keep: int = 3,
    ) -> None:
        self.directory, self.state = directories.locate(directory), state
        self.every = None if every is None else whole_number("every", every, least=1)
        self.keep = whole_number("keep", keep, least=1)
        self._signals: Deferred | None = None
        self._pending: PendingSave | None = None
        self._damaged: set[int] = set()

    def __enter__(self) -> "Checkpointer":
        protect_handlers()
        self._signals = Deferred().__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        assert self._signals is not None
        try:
            if kind is None or issubclass(kind, SystemExit):
                self._wait()
            else:  # The save's error has been logged, and must not hide this one.
                with contextlib.suppress(CheckpointError):
                    self._wait()
            if kind is None and (number := self._agreed_signal("the end of a Checkpointer")):
                raise SystemExit(128 + number)
        finally:
            self._signals.__exit__()
            self._signals = None

    def resume(self) -> int:
        """Load the newest whole checkpoint and return its step, or 0 if there is none.

        Raises:
            CheckpointError: If all are damaged, or if the newest whole one does not fit `state`.
        """
        self._wait()
        coordinator = Coordinator("resume", self.directory)
        with coordinator.disk_stage():
            steps = history.steps_in(self.directory) if coordinator.rank == 0 else []
            if coordinator.rank == 0 and not steps and (self.directory / manifest.NAME).exists():
                raise CheckpointError(
                    "it is a checkpoint itself. Give a Checkpointer the directory above its "
                    "step-N directories, or read this one with lockstep.load()."
                )
        damage = []
        for step in coordinator.channel.broadcast(steps, 0):
            try:
                load(history.path_of(self.directory, step), self.state)
                return step
            except CheckpointNotFoundError as error:  # Its deletion was cut short.
                notice(f"{error} Looking for an older one.")
            except DamagedCheckpointError as error:
                notice(f"passing over a damaged checkpoint: {error}")
                self._damaged.add(step)
                damage.append(error)
        if damage:
            raise DamagedCheckpointError(
                f"every checkpoint in {self.directory} is damaged. To start afresh, move them "
                f"away. The newest: {damage[0]}"
            )
        return 0

    def step(self, n: int) -> None:
        """Say that step `n` is done. If it is a multiple of `every`, save in the background.

        Raises:
            SystemExit: With 128 + the signal, after a save, if any rank got SIGTERM or SIGUSR1.
            CheckpointError: If a background save has failed.
        """
        n = whole_number("the step", n, least=0)
        if self._signals is None:
            notice("outside its `with` block, a Checkpointer does not save on a signal.")
        if number := self._agreed_signal(f"Checkpointer.step({n})"):
            self.save(n)
            if world_channel("").rank == 0:
                saved = history.path_of(self.directory, n)
                logger.warning("lockstep: saved %s after %s.", saved, signal.Signals(number).name)
            raise SystemExit(128 + number)
        if self.every is not None and n % self.every == 0:
            self._save(n, background=True)

    def save(self, n: int) -> None:
        """Save now, as step `n`, and wait for the commit."""
        self._save(whole_number("the step", n, least=0), background=False)

    def _save(self, step: int, background: bool) -> None:
        self._wait()
        self._damaged.discard(step)
        prune = functools.partial(history.prune, self.directory, step, self.keep, {*self._damaged})
        self._pending = save_then(
            history.path_of(self.directory, step), self.state, background, prune
        )

    def _wait(self) -> None:
        if self._pending is not None:
            error, self._pending = self._pending.exception(), None
            if error is not None:
                raise error

    def _agreed_signal(self, what: str) -> int:
        """A signal that any rank has got, or 0. Raises if a save has failed. A collective."""
        flags = sum(
            1 << number for number in tuple(self._signals.received if self._signals else ())
        )
        flags |= _FAILED * (self._pending is not None and self._pending.has_failed)
        try:
            flags = world_channel(what).control_all_reduce(what, flags=flags).flags
        except OutOfStepError:
            self._wait()  # If a save was under way, its error says that too.
            raise
        if flags & _FAILED:
            self._wait()
        return next((number for number in SIGNALS if flags >> number & 1), 0)
