"""The thread that speaks for a rank while it is quiet, and that ends waits stuck on a GPU."""

import atexit
import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Callable


class Watchdog:
    """Calls a bound method every `interval` seconds, until it returns False or its object dies."""

    def __init__(self, tick: Callable[[], bool], interval: float) -> None:
        self._tick = weakref.WeakMethod(tick)
        self._interval = interval
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lockstep-watchdog", daemon=True)
        self._thread.start()
        _running.add(self)

    def stop(self) -> None:
        """End the thread without waiting for it."""
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(self._interval):
            tick = self._tick()
            if tick is None or not tick():
                return
            del tick


@functools.cache
def forbid_success() -> None:
    """Have this process exit with 1 when it ends, after all of Python's own clean-up.

    A scheduler takes 0 for a finished run, and no Python handler can change the status that late.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


_running: weakref.WeakSet[Watchdog] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    # A thread that asks a finalized interpreter for the GIL from C++ aborts the process. Gloo's
    # threads ask for it too, just after an operation, to let go of its tensors.
    if _running:
        time.sleep(0.05)
    for watchdog in list(_running):
        watchdog.stop()
        watchdog._thread.join(1)
