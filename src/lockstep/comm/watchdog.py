"""The thread that speaks for a rank while it is quiet, and that ends waits stuck on a GPU."""

import atexit
import threading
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


_running: weakref.WeakSet[Watchdog] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    # A daemon thread that returns from C++ into a finalized interpreter aborts the process.
    for watchdog in list(_running):
        watchdog.stop()
        watchdog._thread.join(1)
