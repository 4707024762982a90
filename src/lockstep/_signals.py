"""Putting off a scheduler's signal until all ranks can act on it together.

A scheduler signals every process of a job, and torch takes the death of a `DataLoader` worker for
an error. So workers put the signal off too, for as long as their rank does.
"""

import ctypes
import functools
import multiprocessing
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from lockstep import _torch
from lockstep.errors import notice

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_active: list["Deferred"] = []


@functools.cache
def deferring() -> Any:
    """Whether a `Deferred` is entered, in memory that this process shares with its workers."""
    return multiprocessing.RawValue(ctypes.c_bool, False)


class Deferred:
    """While it is entered, `signals` only go into `received`, and to any handler that they had."""

    def __init__(self, signals: tuple[signal.Signals, ...] = SIGNALS) -> None:
        self.received: set[int] = set()
        self._signals = signals
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Deferred":
        if threading.current_thread() is not threading.main_thread():
            notice("only the main thread can catch signals, so a pre-emption will save nothing.")
            return self
        self._before = {number: signal.signal(number, self._handle) for number in self._signals}
        _active.append(self)
        deferring().value = True
        return self

    def __exit__(self, *error: object) -> None:
        if self in _active:
            _active.remove(self)
            deferring().value = bool(_active)
            self.restore_handlers()

    def restore_handlers(self) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received.add(number)
        if callable(earlier := self._before.get(number)):
            earlier(number, frame)


def shield_worker(flag: Any) -> None:
    """Have this worker outlive `SIGNALS` while `flag`, its rank's `deferring()`, is set."""

    def end_later() -> None:
        while flag.value:
            time.sleep(0.05)
        os._exit(0)

    signal.signal(
        signal.SIGTERM, lambda *_: threading.Thread(target=end_later, daemon=True).start()
    )
    signal.signal(signal.SIGUSR1, lambda *_: None)


def _after_fork() -> None:
    """A child that kept the handlers could not be terminated."""
    if _active and _torch.is_starting_a_loader_worker():
        _torch.after_worker_signal_handlers(functools.partial(shield_worker, deferring()))
    else:
        for deferred in _active[::-1]:
            deferred.restore_handlers()
    _active.clear()
    deferring.cache_clear()


os.register_at_fork(after_in_child=_after_fork)
