"""How the lower layers learn that `lockstep.capture` is recording, and what they tell it.

While a function is recorded no kernel runs, so nothing that keeps state may act. It hands its work
to the recorder, to be done at each replay, or it calls `refuse`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

import torch

COMMUNICATES = "it has a collective of its own"
STEPS = "it steps an optimizer. Call step() after the captured function"
SEVERAL_BACKWARDS = "it runs several backwards. Add the losses, or capture one at a time"

_recorders: list["Recorder"] = []  # Of all threads.


class Recorder(Protocol):
    def is_recording_here(self) -> bool:
        """Whether the caller is part of the recording, and not of another thread's work."""

    def refuse(self, reason: str) -> NoReturn:
        """Give up. `reason` says what the function does, and begins with "it"."""

    def output_reached(self, reducer: Any, syncs: bool) -> None:
        """In place of the call of that name on `reducer`."""

    def grad_ready(self, reducer: Any, param: torch.Tensor) -> None:
        """Likewise."""

    def record_differentiation(self, reducer: Any) -> None:
        """Likewise."""

    def around_replay(self, key: object, context: Callable[[], AbstractContextManager]) -> bool:
        """Have each replay run inside `context()`. False, and no effect, if `key` has one."""

    def valid_while(self, condition: Callable[[], bool]) -> None:
        """Have the graph dropped once `condition()` is false."""


def recorder() -> Recorder | None:
    """The recorder of this thread, or of the thread whose backward this one runs."""
    for each in _recorders:
        if each.is_recording_here():
            return each
    return None


def refuse(reason: str) -> None:
    """`Recorder.refuse`, if there is a recorder."""
    if (active := recorder()) is not None:
        active.refuse(reason)


@contextlib.contextmanager
def recording(by: Recorder) -> Iterator[None]:
    """Have `recorder` return `by`."""
    _recorders.append(by)
    try:
        yield
    finally:
        _recorders.remove(by)
