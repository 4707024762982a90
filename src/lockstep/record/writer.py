"""The thread that writes a rank's file, so that training waits for neither GPU nor disk."""

import collections
import contextlib
import json
import multiprocessing.util
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

from lockstep import _torch

_REST_SECONDS = 1.0  # Each waking takes the GIL from the training thread, and finds cold caches.
_POLL_SECONDS = 0.1  # At exit.
_EXIT_SECONDS = 5.0  # The GPU or the disk may be what has hung.
_MOST_WAITING = 10_000  # Lines.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class _Entry(NamedTuple):
    line: Callable[[], dict[str, Any]]
    conditions: Sequence[Callable[[], bool]]

    def is_ready(self) -> bool:
        return all(condition() for condition in self.conditions)


class Writer:
    """Appends lines of JSON to an unbuffered `file`, in order, as their values leave the GPU.

    After an error it calls `on_error` with the reason, once, and writes no more.
    """

    def __init__(self, file: IO[bytes], on_gpu: bool, on_error: Callable[[str], None]) -> None:
        self._file, self._on_gpu, self._on_error = file, on_gpu, on_error
        self._waiting: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        # Freeing pinned memory records an event, which must not fall into a graph's capture. So
        # that is left to the training thread.
        self._written: collections.deque[_Entry] = collections.deque()
        self.has_failed = self._abandoned = False
        self._is_exiting = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lockstep-record", daemon=True)
        self._thread.start()
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def put(self, line: Callable[[], dict[str, Any]], *conditions: Callable[[], bool]) -> None:
        """Have `line()` written once all `conditions` hold."""
        self._written.clear()
        if self._waiting.qsize() > _MOST_WAITING:
            self._fail("the disk does not keep up")
        if not self.has_failed:
            self._waiting.put(_Entry(line, conditions))

    def close(self) -> None:
        """End the file after the lines so far. It does not wait."""
        error = sys.exc_info()[1]  # A child of `multiprocessing` leaves no `last_value`.
        is_failing = error is not None and getattr(error, "code", 1) not in (0, None)
        line = {"type": "end", "raised": is_failing or hasattr(sys, "last_value")}
        self._waiting.put(_Entry(lambda: line, ()))
        self._waiting.put(None)

    def _finish(self) -> None:
        self.close()
        self._is_exiting.set()
        self._thread.join(_EXIT_SECONDS)
        self._abandoned = True
        self._thread.join(2 * _POLL_SECONDS)

    def _run(self) -> None:
        try:
            if self._on_gpu:
                _torch.ignore_captures_of_other_threads()
            self._write_all()
        except Exception as error:  # A disk's or a GPU's, but no other may go unnoticed either.
            self._fail(getattr(error, "strerror", None) or str(error).partition("\n")[0])
        finally:
            self._written.clear()
            with contextlib.suppress(OSError):
                self._file.close()

    def _write_all(self) -> None:
        text: list[str] = []
        while (entry := self._waiting.get()) is not None and not self.has_failed:
            while not entry.is_ready():
                self._write(text)
                if self._is_exiting.wait(_REST_SECONDS):
                    time.sleep(_POLL_SECONDS)
                if self._abandoned:
                    return
            text.append(_encode(entry.line()) + "\n")
            self._written.append(entry)
            del entry
            if self._waiting.empty() or len(text) >= 100:
                self._write(text)
            if self._on_gpu and self._waiting.empty():
                self._is_exiting.wait(_REST_SECONDS)
        self._write(text)

    def _write(self, text: list[str]) -> None:
        rest = memoryview("".join(text).encode())
        text.clear()
        while rest:
            rest = rest[self._file.write(rest) :]

    def _fail(self, reason: str) -> None:
        if not self.has_failed:
            self.has_failed = True
            self._on_error(reason)
