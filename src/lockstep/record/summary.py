"""A model's record, reduced to what a report shows."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lockstep.record import stragglers
from lockstep.record.reader import Model, Progress, Start, Step

_MOST_BINS = 400


class Columns(NamedTuple):
    """One value for each step. NaN stands for none."""

    step: np.ndarray
    step_ms: np.ndarray
    wait_ms: np.ndarray
    grad_squares: np.ndarray
    loss_scale: np.ndarray
    was_skipped: np.ndarray
    less_work: np.ndarray


class Launch(NamedTuple):
    start: Start
    last_step: int
    time: float  # When its first step ended.
    used_until: float  # Its steps from here on were run again, or given up.


class Late(NamedTuple):
    rank: int
    host: str
    ms: float
    first_step: int
    last_step: int


@dataclasses.dataclass
class Summary:
    """Of one model.

    Attributes:
        steps: Those of the first rank, but with the squares of all ranks' gradients.
        edges: Where each bin of steps begins in `steps`, and where the last ends.
        waits: For each rank, its median wait in each bin.
    """

    name: str
    launches: list[Launch]
    steps: Columns
    edges: np.ndarray
    waits: dict[int, np.ndarray]
    late: list[Late]
    is_whole: np.ndarray  # Whether all ranks have written the step.

    @property
    def grad_norm(self) -> np.ndarray:
        """Before clipping, and without the loss scale."""
        with np.errstate(all="ignore"):
            norm = np.sqrt(self.steps.grad_squares) / np.nan_to_num(self.steps.loss_scale, nan=1)
        return np.where(self.is_whole, norm, np.nan)

    @property
    def overflowed(self) -> np.ndarray:
        return ~np.isfinite(self.steps.grad_squares)

    @property
    def skipped(self) -> np.ndarray:
        """A loss scaler skips the steps that overflow, mostly without calling the optimizer."""
        return (self.steps.was_skipped > 0) | (self.overflowed & ~np.isnan(self.steps.loss_scale))


def summarize(model: Model, progress: Progress) -> Summary:
    """It reads one rank at a time, so that memory does not grow with steps times ranks."""
    lineage = [(start, stop) for start, stop in model.lineage if start.is_whole]
    firsts = [_columns(start.steps_of(0, stop, progress)) for start, stop in lineage]
    steps = Columns(*np.concatenate(firsts, axis=1))
    count = len(steps.step)
    width = max(1, -(-count // _MOST_BINS))
    window = max(stragglers.WINDOW, width)
    edges, windows = (np.append(np.arange(0, count, n), count) for n in (width, window))
    waits: dict[int, np.ndarray] = {}
    profiles: dict[int, np.ndarray] = {}
    hosts, is_whole, offset = {}, np.ones(count, dtype=bool), 0
    for (start, stop), first in zip(lineage, firsts, strict=True):
        for index, header in enumerate(start.headers):
            own = _columns(start.steps_of(index, stop, progress)) if index else first
            own = Columns(*(column[: len(first.step)] for column in own))
            end, rank = offset + len(own.step), int(header["rank"])
            is_whole[end : offset + len(first.step)] = False
            if index:
                steps.grad_squares[offset:end] += own.grad_squares
            hosts[rank] = header["host"]
            medians = waits.setdefault(rank, np.full(len(edges) - 1, np.nan))
            for row, part in _bins(edges, offset, end):
                medians[row] = median(own.wait_ms[part])
            table = profiles.setdefault(
                rank, np.zeros((len(windows) - 1, len(stragglers.Profile._fields)))
            )
            for row, part in _bins(windows, offset, end):
                times = np.stack([own.step_ms[part], own.wait_ms[part], 1 - own.less_work[part]], 1)
                table[row] = stragglers.profile(times[~np.isnan(times[:, 0])].tolist())
        offset += len(first.step)
    late = _late_ranks(profiles, hosts, steps.step, windows)
    return Summary(model.name, _launches(model), steps, edges, waits, late, is_whole)


def _columns(steps: Iterator[Step]) -> Columns:
    return Columns(*np.fromiter(map(_row, steps), (np.float64, len(Columns._fields))).T)


def _row(step: Step) -> tuple[float, ...]:
    names = "step_ms", "wait_ms", "grad_squares", "loss_scale"
    numbers = [float(step.line.get(name, math.nan)) for name in names]
    return step.number, *numbers, step.was_skipped, "less_work" in step.line


def _bins(edges: np.ndarray, begin: int, end: int) -> Iterator[tuple[int, slice]]:
    """The bins that meet the steps from `begin` to `end`, each with its part of those."""
    clipped = (edges.clip(begin, end) - begin).tolist()
    pairs = enumerate(itertools.pairwise(clipped))
    return ((row, slice(first, stop)) for row, (first, stop) in pairs if first < stop)


def median(values: np.ndarray) -> float:
    """Of those that are finite."""
    finite = np.sort(values[np.isfinite(values)])
    return float(finite[len(finite) // 2]) if len(finite) else math.nan


def _late_ranks(
    profiles: dict[int, np.ndarray], hosts: dict[int, str], steps: np.ndarray, windows: np.ndarray
) -> list[Late]:
    """By the rule of the notice that a run gives. Those that cost the most time come first."""
    ranks, tables = list(profiles), np.stack(list(profiles.values()), axis=1)
    verdicts: dict[int, dict[int, float]] = {}
    for row, table in enumerate(tables):
        for index, ms in stragglers.lateness(table).items():
            verdicts.setdefault(ranks[index], {})[row] = ms
    needed = min(stragglers.PERSISTENT, max(len(steps) // stragglers.WINDOW, 1))
    found = []
    for rank, rows in sorted(verdicts.items(), key=lambda pair: -sum(pair[1].values())):
        if streaks := [row for row in rows if all(row + i in rows for i in range(needed))]:
            first, last = steps[windows[streaks[0]]], steps[windows[streaks[-1] + needed] - 1]
            ms = median(np.array([rows[row + i] for row in streaks for i in range(needed)]))
            found.append(Late(rank, hosts[rank], ms, int(first), int(last)))
    return found


def _launches(model: Model) -> list[Launch]:
    stops, launches = dict(model.lineage), []
    for start in (start for start in model.starts if start.files):
        steps = start.steps_of(0, math.inf, lambda _: None)
        if (first := next(steps, None)) is not None:
            last = max((step.number for step in steps), default=first.number)
            launches.append(Launch(start, last, first.line["time"], stops.get(start, 0)))
    return launches
