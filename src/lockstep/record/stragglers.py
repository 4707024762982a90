"""Finding the ranks that hold the others up, step after step.

A rank is *busy* for the part of a step in which it does not wait for others. It is late only if its
quicker steps are slower than a typical other rank's slower ones. Jitter therefore raises the bar,
and a pause in some steps, to log or to evaluate, does not count.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lockstep.errors import notice

if TYPE_CHECKING:  # `lockstep report` has no need of torch.
    from lockstep.comm.channel import Channel

WINDOW = 10  # Steps between verdicts.
PERSISTENT = 3  # Verdicts in a row before a notice, so that warm-up gets none.
_LEAST_MS, _LEAST_SHARE = 5.0, 0.1  # Less than this, or this share of a step, is not worth saying.
_MOST_NAMED = 8


class Profile(NamedTuple):
    """One rank's milliseconds over a window. All zeros if it has no say."""

    step: float  # The median.
    low: float  # The quartiles of its busy time.
    busy: float
    high: float
    has_full_share: float  # 1 if no rank had more micro-batches, in most steps.


def profile(steps: Sequence[Sequence[float]]) -> Profile:
    """Each of `steps` has its milliseconds, those of them spent waiting, and `has_full_share`."""
    if 2 * len(steps) < WINDOW:
        return Profile(0, 0, 0, 0, 0)
    times, waits, shares = zip(*steps, strict=True)
    busy = sorted(time - wait for time, wait in zip(times, waits, strict=True))
    quarter, half = len(busy) // 4, len(busy) // 2
    quartiles = busy[quarter], busy[half], busy[-1 - quarter]
    return Profile(sorted(times)[half], *quartiles, 2 * sum(shares) > len(shares))


def lateness(profiles: np.ndarray) -> dict[int, float]:
    """By how many milliseconds each late rank is, worst first, given a `Profile` for each rank."""
    step, low, busy, _, has_full_share = profiles.T
    if not len(full := profiles[has_full_share > 0]):
        return {}
    typical = Profile(*np.sort(full, axis=0)[(len(full) - 1) // 2].tolist())
    gap = max(_LEAST_MS, _LEAST_SHARE * typical.step)
    (ranks,) = np.nonzero((step > 0) & (low - typical.high > gap))
    found = zip(ranks.tolist(), (busy - typical.busy)[ranks].tolist(), strict=True)
    return dict(sorted(found, key=lambda pair: -pair[1]))


_named: set[int] = set()  # In this process, whichever wrapper found them.


class Stragglers:
    """The verdicts on one wrapper's ranks.

    Attributes:
    late: The last verdict: milliseconds a step, by the job's rank, worst first.
    """

    def __init__(self) -> None:
        self.late: dict[int, float] = {}
        self._streaks: dict[int, int] = {}

    def judge(self, own: Profile, channel: "Channel") -> None:
        """Every rank gets the same verdict. Only after a control all-reduce."""
        profiles = np.zeros((channel.size, len(own)), dtype="<f4")
        profiles[channel.rank] = own
        profiles = np.frombuffer(channel.all_reduce_bytes(profiles.tobytes()), "<f4")
        late = lateness(profiles.reshape(channel.size, -1))
        self.late = {channel.ranks[rank]: ms for rank, ms in late.items()}
        self._streaks = {rank: self._streaks.get(rank, 0) + 1 for rank in late}
        due = [r for r in late if self._streaks[r] >= PERSISTENT and channel.ranks[r] not in _named]
        if due and not channel.rank:
            _named.update(channel.named(due))
            notice(_message({rank: late[rank] for rank in due}, own.step, channel))


def _message(late: dict[int, float], step_ms: float, channel: "Channel") -> str:
    named = [
        f"rank {channel.ranks[rank]} on {channel.hosts[rank].host} by {ms:.0f} ms"
        for rank, ms in list(late.items())[:_MOST_NAMED]
    ]
    rest = f", and {len(late) - len(named)} more" * (len(late) > len(named))
    return (
        f"the others have been held up for {PERSISTENT * WINDOW} steps"
        + f" of {step_ms:.0f} ms" * bool(step_ms)
        + f": {', '.join(named)} a step{rest}. Likely causes: slower data loading, longer "
        "samples, logging in every step, a throttled device, or another process on that host."
    )
