"""The one save that a process may have under way, and seeing to it that its failure is noticed."""

import atexit
import concurrent.futures
import os
import threading
from collections.abc import Callable

from lockstep.comm.watchdog import forbid_success
from lockstep.errors import CheckpointError, LostRankError, OutOfStepError, logger


class PendingSave(concurrent.futures.Future[None]):
    """A future that knows whether anyone has been told its outcome."""

    is_known = False

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_known = True
        return error

    @property
    def has_failed(self) -> bool:
        return self.done() and super().exception() is not None


_latest: list[PendingSave] = []


def start(work: Callable[[], None], what: str) -> PendingSave:
    """Run `work` in a thread that the end of the program waits for."""

    def run() -> None:
        try:
            work()
        except BaseException as cause:
            error = _as_checkpoint_error(cause, what)
            logger.error("lockstep: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    future = PendingSave()
    future.set_running_or_notify_cancel()  # One rank cannot call it off.
    threading.Thread(target=run, name="lockstep-save", daemon=False).start()
    _latest[:] = [future]
    return future


def _as_checkpoint_error(cause: BaseException, what: str) -> CheckpointError:
    if isinstance(cause, CheckpointError):
        return cause
    error = CheckpointError(f"cannot {what}: {cause}")
    if isinstance(cause, OutOfStepError):
        error = LostRankError(str(error), cause.ranks)
    error.__cause__ = cause
    return error


def wait() -> BaseException | None:
    """Wait for the latest save. Returns its error, unless someone has asked for that before."""
    if not _latest or _latest[0].is_known:
        return None
    return _latest[0].exception()


@atexit.register
def _at_exit() -> None:
    if wait() is not None:
        logger.error("lockstep: the last save failed, so this process exits with an error.")
        forbid_success()


os.register_at_fork(after_in_child=_latest.clear)  # The thread stays with the parent.
