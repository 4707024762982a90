"""The times and traffic of a wrapper's last steps. A step runs from one sync's end to the next."""

import collections
import itertools
import statistics
from typing import Any, NamedTuple

import torch

from lockstep.comm.channel import Channel
from lockstep.comm.clock import Reading, is_capturing
from lockstep.record import stragglers

KEPT = 100  # Steps.


class Lap(NamedTuple):
    """One step. Its times are valid once `end.is_known()`."""

    start: Reading
    end: Reading
    bytes_sent: int
    has_full_share: bool  # Whether no rank had more micro-batches.

    @property
    def step_ms(self) -> float:
        return self.end.elapsed - self.start.elapsed

    @property
    def wait_ms(self) -> float:
        return self.end.waited - self.start.waited


class Timeline:
    def __init__(self) -> None:
        self.stragglers = stragglers.Stragglers()
        self._laps: collections.deque[Lap] = collections.deque(maxlen=2 * KEPT)  # Some are pending.
        self._last: tuple[Reading, int] | None = None

    def lap(
        self, channel: Channel, device: torch.device, bytes_sent: int, has_full_share: bool = True
    ) -> Lap | None:
        """End a step, and begin the next. `bytes_sent` counts from the start of the run."""
        last, self._last = self._last, None
        if is_capturing(device):
            return None
        self._last = channel.clocks[device].read(), bytes_sent
        if last is None or last[0].clock is not self._last[0].clock:  # Or the model has moved.
            return None
        self._laps.append(Lap(last[0], self._last[0], bytes_sent - last[1], has_full_share))
        return self._laps[-1]

    def compare_ranks(self, channel: Channel, step: int) -> None:
        """Now and then, look for stragglers. Only after a control all-reduce."""
        if step % stragglers.WINDOW == 0 and not channel.alone:
            laps = self._newest(stragglers.WINDOW) if self._last else []  # Not in a CUDA graph.
            times = [(lap.step_ms, lap.wait_ms, lap.has_full_share) for lap in laps]
            self.stragglers.judge(stragglers.profile(times), channel)

    def stats(self, steps: int) -> dict[str, Any]:
        """See `DistributedDataParallel.stats`."""
        if not isinstance(steps, int) or not 1 <= steps <= KEPT:
            raise ValueError(f"steps must be a whole number from 1 to {KEPT}, not {steps!r}.")
        laps = self._newest(steps)
        return {
            "steps": len(laps),
            "step_ms": statistics.median([lap.step_ms for lap in laps] or [0.0]),
            "wait_ms": statistics.median([lap.wait_ms for lap in laps] or [0.0]),
            "bytes_sent": statistics.median_high([lap.bytes_sent for lap in laps] or [0]),
            "slowest_rank": next(iter(self.stragglers.late), None),
        }

    def _newest(self, count: int) -> list[Lap]:
        known = itertools.dropwhile(lambda lap: not lap.end.is_known(), reversed(self._laps.copy()))
        return list(itertools.islice(known, count))
