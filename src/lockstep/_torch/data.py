"""The start of a `DataLoader`'s worker."""

import sys
import traceback
from collections.abc import Callable

from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling


def is_starting_a_loader_worker() -> bool:
    """Whether a `DataLoader` is among the callers."""
    stack = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals is vars(dataloader) for frame, _ in stack)


def after_worker_signal_handlers(then: Callable[[], None]) -> None:
    """In a worker that has just been forked, call `then` once torch has set its own handlers."""
    theirs = signal_handling._set_worker_signal_handlers

    def both() -> None:
        theirs()
        then()

    signal_handling._set_worker_signal_handlers = both
