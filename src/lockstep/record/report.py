"""`lockstep report`: a record's summary in words."""

import datetime
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lockstep._terminal import Bar, shown
from lockstep.errors import listed
from lockstep.record import reader
from lockstep.record.summary import Launch, Summary, median, summarize

_MOST_LISTED = 8


class Section(NamedTuple):
    """About one model."""

    title: str
    rows: list[tuple[str, str]]
    settings: dict[str, object]
    summary: Summary


class Report(NamedTuple):
    sections: list[Section]
    notes: list[str]


def read(folder: Path) -> Report:
    with reader.as_one_error(shown(folder)):
        models, notes = reader.open_record(folder)
        with (bar := Bar())(sum(model.nbytes() for model in models)):
            summaries = [summarize(model, bar.advance) for model in models]
        return Report(list(map(_section, summaries)), notes)


def as_text(report: Report) -> str:
    blocks = []
    for title, rows, _, _ in report.sections:
        width = max(len(name) for name, _ in rows)
        lines = [title, *(f"  {name:<{width}}  {text}" for name, text in rows)]
        blocks.append("\n".join(map(shown, lines)))
    return "\n\n".join([*blocks, *report.notes])


def _section(model: Summary) -> Section:
    header, steps = model.launches[-1].start.headers[0], model.steps.step
    settings = dict(header["settings"])
    title = (
        f"{model.name} ({settings['module']}): steps {steps[0]:.0f} to {steps[-1]:.0f}, "
        f"on {_ranks(header['size'])}, {settings['device']}"
    )
    return Section(title, _rows(model), settings, model)


def _rows(model: Summary) -> list[tuple[str, str]]:
    steps, rows = model.steps, []
    if not np.isnan(steps.step_ms).all():
        worst = int(np.nanargmax(steps.step_ms))
        longest = f"{_ms(steps.step_ms[worst])} at step {steps.step[worst]:.0f}"
        rows.append(("step time", f"median {_ms(median(steps.step_ms))}, longest {longest}"))
    waits = {rank: ms for rank, bins in model.waits.items() if math.isfinite(ms := median(bins))}
    if len(waits) > 1:
        ends = (pick(waits, key=waits.__getitem__) for pick in (min, max))
        text = " to ".join(f"{_ms(waits[rank])} on rank {rank}" for rank in ends)
        late = [
            f"rank {rank} on {host}, by {_ms(ms)} a step, between steps {first} and {last}"
            for rank, host, ms, first, last in model.late
        ]
        rows += [("waiting", f"medians from {text}"), *_each("slow rank", late or ["none"])]
    norms = model.grad_norm
    if (finite := np.flatnonzero(np.isfinite(norms))).size:
        top = finite[norms[finite].argmax()]
        largest = f"{norms[top]:.3g} at step {steps.step[top]:.0f}"
        text = f"median {median(norms):.3g}, largest {largest}, last {norms[finite[-1]]:.3g}"
        rows.append(("gradient norm", text))
    if (scales := steps.loss_scale[~np.isnan(steps.loss_scale)]).size:
        rows.append(("loss scale", f"{scales.min():g} to {scales.max():g}, last {scales[-1]:g}"))
    rows.append(("skipped steps", _counted(steps.step[model.skipped])))
    if (unskipped := model.overflowed & ~model.skipped).any():
        rows.append(("not finite, yet not skipped", _counted(steps.step[unskipped])))
    if len(model.launches) == 1:
        return [*rows, ("restarts", "none")]
    starts = _each("start", list(map(_described, model.launches)))
    return [*rows, ("restarts", str(len(model.launches) - 1)), *starts]


def _each(name: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    rest = [f"and {len(texts) - _MOST_LISTED} more"] * (len(texts) > _MOST_LISTED)
    return [(name, text) for text in [*texts[:_MOST_LISTED], *rest]]


def _described(launch: Launch) -> str:
    start, last, time, used_until = launch
    when = datetime.datetime.fromtimestamp(time, datetime.timezone.utc)
    text = f"{start.number}, {when:%Y-%m-%d %H:%M} UTC: steps {start.first_step} to {last}"
    repeated = max(used_until, start.first_step)
    again = f"; a later start goes back to step {repeated:.0f}" if repeated <= last else ""
    return f"{text} on {_ranks(start.size)}{again}"


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"


def _counted(steps: np.ndarray) -> str:
    where = f"at step{'s' * (len(steps) > 1)} {listed(steps.astype(int).tolist())}"
    return f"{len(steps)}, {where}" if len(steps) else "none"


def _ms(ms: float) -> str:
    return f"{ms:.3g} ms" if ms < 999 else f"{ms / 1000:,.1f} s"
