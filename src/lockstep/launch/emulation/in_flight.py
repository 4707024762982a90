"""NCCL's order for the asynchronous calls that a script makes on Gloo.

NCCL runs a group's collectives one after another, whether or not their handles are waited for or
even kept, and `torch.cuda.synchronize()` waits for them all. Gloo runs several at once, cancels a
send whose handle is dropped, and fills the output of a reduce-scatter only in `wait()`.
"""

import atexit
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_THREAD = "lockstep-emulated-nccl"
_unfinished: list["Work"] = []
os.register_at_fork(after_in_child=_unfinished.clear)  # Their threads stay with the parent.


class Work(dist.Work):
    """A handle of Gloo's, which a thread waits for, once. Sends and receives have no `group`."""

    def __init__(self, work: dist.Work, output: Any, group: Any) -> None:
        super().__init__()
        self.group, self._work = group, work
        self._outputs = list(output) if isinstance(output, list | tuple) else [output]
        self._done = done = threading.Event()
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        self._future.add_done_callback(lambda _: done.set())  # Ahead of the script's callbacks.
        _unfinished.append(self)
        inference = torch.is_inference_mode_enabled()
        # A daemon, so that a rank that fails exits without waiting for its peers.
        threading.Thread(target=self._finish, name=_THREAD, args=(inference,), daemon=True).start()

    def _finish(self, inference: bool) -> None:
        with torch.inference_mode(inference), torch.no_grad():
            try:
                self._work.wait()
            except Exception as error:
                self._error = error  # It stays listed, so that the next call raises it.
                self._future.set_exception(error)
                return
            self._forget()
            self._future.set_result(self.result())

    def _forget(self) -> None:
        with suppress(ValueError):
            _unfinished.remove(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"the operation timed out after {timeout}.")
        if self._error is not None:
            self._forget()
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._done.is_set()

    def get_future(self) -> "torch.futures.Future[Any]":
        return self._future

    def result(self) -> list[torch.Tensor]:
        return [output for output in self._outputs if isinstance(output, torch.Tensor)]


def follow(work: Any, output: Any, group: Any = None) -> Any:
    """A `Work` for a handle of Gloo's; anything else as it is."""
    return Work(work, output, group) if type(work) is dist.Work else work


def finish(group: Any = None) -> None:
    """Wait for the collectives of `group`, or for everything."""
    for work in list(_unfinished):
        if group is None or work.group is group:
            work.wait()


@atexit.register
def _let_threads_end() -> None:
    """A thread that returns from torch while Python shuts down aborts the process."""
    deadline = time.monotonic() + 1
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join(max(deadline - time.monotonic(), 0))
