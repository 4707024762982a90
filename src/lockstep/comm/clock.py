"""How much time has passed on a device, and how much of it went into waiting for other ranks.

A GPU runs behind its host, so its times come from events, and are known only some time later.
"""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from lockstep import _torch

_MOST_WAITS = 4096  # Between two readings. A program may go on communicating without training.


@dataclasses.dataclass(eq=False)
class Reading:
    """Milliseconds since the clock was made. They are valid once `is_known()`."""

    clock: "Clock"
    elapsed: float = 0.0
    waited: float = 0.0
    pending: bool = False

    def is_known(self) -> bool:
        """Never waits."""
        if self.pending:
            self.clock.poll()
        return not self.pending


class Clock(Protocol):
    def stamp(self) -> Any:
        """The present moment."""

    def waited_since(self, stamp: Any) -> None:
        """Count the time from `stamp` until now as waiting."""

    def read(self) -> Reading:
        """The times at the present moment."""

    def poll(self) -> None:
        """Fill in the readings that the device has passed."""


class HostClock:
    def __init__(self) -> None:
        self._origin, self._waited = self.stamp(), 0.0

    def stamp(self) -> float:
        return 1e3 * time.perf_counter()

    def waited_since(self, stamp: float) -> None:
        self._waited += self.stamp() - stamp

    def read(self) -> Reading:
        return Reading(self, self.stamp() - self._origin, self._waited)

    def poll(self) -> None:
        pass


class DeviceClock:
    """A moment is a place in the current stream. A wait costs nothing while the GPU has work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waits: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=_MOST_WAITS)
        self._pending: collections.deque[tuple[Reading, Any, list[Any]]] = collections.deque()
        self._last: tuple[Reading, Any] | None = None
        self._lock = threading.Lock()  # A record's writer polls too.

    def stamp(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(_torch.current_stream(self._device))
        return event

    def waited_since(self, stamp: Any) -> None:
        self._waits.append((stamp, self.stamp()))

    def read(self) -> Reading:
        self.poll()
        waits = [self._waits.popleft() for _ in range(len(self._waits))]
        self._pending.append((reading := Reading(self, pending=True), self.stamp(), waits))
        return reading

    def poll(self) -> None:
        with self._lock:
            while self._pending:
                reading, event, waits = self._pending[0]
                if not (event.query() and all(end.query() for _, end in waits)):
                    return
                if self._last is not None:
                    last, last_event = self._last
                    # Two threads' streams may pass their readings in either order.
                    elapsed = max(last_event.elapsed_time(event), 0.0)
                    waited = sum(begin.elapsed_time(end) for begin, end in waits)
                    reading.elapsed = last.elapsed + elapsed
                    reading.waited = last.waited + min(waited, elapsed)
                reading.pending, self._last = False, (reading, event)
                self._pending.popleft()


class Clocks(dict[torch.device, Clock]):
    """One for each device that is looked up."""

    def __missing__(self, device: torch.device) -> Clock:
        clock = self[device] = DeviceClock(device) if device.type == "cuda" else HostClock()
        return clock

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around what makes the host, or the current stream, wait for other ranks."""
        stamps = [
            (clock, clock.stamp()) for at, clock in list(self.items()) if not is_capturing(at)
        ]
        yield
        for clock, stamp in stamps:
            clock.waited_since(stamp)


TRAINING = Clocks()  # One for all groups: a wait in any is no work of this rank's.


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` goes into a CUDA graph now, where nothing can be timed or read."""
    # The default stream cannot be captured, and asking for it is cheaper than asking the driver.
    return bool(_torch.stream_reader(device)()) and torch.cuda.is_current_stream_capturing()
