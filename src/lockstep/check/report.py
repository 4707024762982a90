"""The outcome of a run, as JSON and as a table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import typer

from lockstep.check.worker import Answer
from lockstep.errors import ranks_phrase

_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}
_MOST_REASONS = 4
# Causes before consequences: the peers of a rank that dies raise errors about their connections.
_TROUBLES = ("died", "wrong", "broken", "hung", "stopped")


@dataclass
class Result:
    """One check's verdict. `failures` has an entry for each rank that did not end well."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float
    failures: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Report:
    """All that a run found. Its fields are the keys of the JSON file."""

    implementation: str
    world_size: int
    backend: str
    versions: dict[str, str]
    devices: list[dict[str, Any]]
    bandwidth: list[dict[str, float]]
    checks: list[Result]
    notes: list[str]
    passed: bool


def summarize(name: str, answers: Sequence[Answer], seconds: float) -> Result:
    """A check has passed only if it has on every rank."""
    failures = [
        {"rank": rank, "reason": answer.value, "traceback": answer.traceback}
        for rank, answer in enumerate(answers)
        if answer.kind in _TROUBLES
    ]
    if failures:
        return Result(name, "failed", explain(answers), seconds, failures)
    if skips := [answer.value for answer in answers if answer.kind == "skipped"]:
        return Result(name, "skipped", skips[0], seconds)
    return Result(name, "passed", answers[0].value, seconds)


def explain(answers: Sequence[Answer]) -> str:
    """What went wrong, one line for each reason."""
    troubled = [pair for pair in enumerate(answers) if pair[1].kind in _TROUBLES]
    troubled.sort(key=lambda pair: _TROUBLES.index(pair[1].kind))
    lines = _by_rank((rank, answer.value) for rank, answer in troubled)
    if len(lines) > _MOST_REASONS:
        lines[_MOST_REASONS:] = [f"and {len(lines) - _MOST_REASONS} more"]
    return "\n".join(lines)


def render(report: Report) -> str:
    """The table. Lines are never wrapped, so that a log can be searched."""
    devices = _by_rank(
        (each["rank"], f"{each['device']} ({each['name']}) on {each['host']}")
        for each in report.devices
    )
    transport = report.devices[0]["transport"]
    own = f"; lockstep's own tensors over {transport}" * (transport != report.backend)
    lines = [
        _row("class", [report.implementation]),
        _row("ranks", [f"{report.world_size}, over {report.backend}{own}"]),
        _row("versions", [", ".join(map(" ".join, report.versions.items()))]),
        _row("devices", devices),
    ]
    if report.bandwidth:
        lines += ["", f"{'all-reduce':<12}{'time':>12}{'bandwidth':>16}{'bus bandwidth':>16}"]
    for row in report.bandwidth:
        kib = int(row["bytes"]) >> 10
        size = f"{kib} KiB" if kib < 1024 else f"{kib >> 10} MiB"
        rates = f"{row['gb_per_s']:>11.3f} GB/s{row['bus_gb_per_s']:>11.3f} GB/s"
        lines.append(f"{size:>10}  {row['seconds'] * 1e3:>9.3f} ms{rates}")
    lines.append("")
    for result in report.checks:
        status = typer.style(f"{result.status:<9}", fg=_COLOURS[result.status])
        detail = result.detail.replace("\n", "\n" + " " * (14 + 9))
        lines.append(f"{result.name:<14}{status}{detail}")
    statuses = [result.status for result in report.checks]
    counts = [f"{statuses.count(status)} {status}" for status in _COLOURS if status in statuses]
    return "\n".join([*lines, "", *report.notes, ", ".join(counts)])


def _row(label: str, values: Sequence[str]) -> str:
    return f"{label:<14}" + ("\n" + " " * 14).join(values)


def _by_rank(texts: Iterable[tuple[int, str]]) -> list[str]:
    ranks = defaultdict(list)
    for rank, text in texts:
        ranks[text].append(rank)
    return [f"{ranks_phrase(ranks[text])}: {text}" for text in ranks]
