"""One run of `lockstep check`, from its options to its exit status."""

import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import typer

from lockstep.check.mailbox import Mailbox
from lockstep.check.report import Report, Result, explain, render, summarize
from lockstep.check.suite import CHECKS
from lockstep.check.supervisor import Supervisor
from lockstep.check.worker import BANDWIDTH, Answer, Job, split_name
from lockstep.errors import LockstepError

PASSED, FAILED, COULD_NOT_RUN = 0, 1, 2
# Seconds without progress. On a GPU the first step compiles kernels and opens communicators.
_DEFAULT_LIMITS = {"cpu": 15, "cuda": 60}
_START_SECONDS = 120


def check(n: int | None, implementation: str, json_file: Path | None, limit: float | None) -> int:
    """Run every check, report from rank 0, and return the exit status, the same on all ranks."""
    split_name(implementation)
    device_type = "cuda" if torch.cuda.is_available() and dist.is_nccl_available() else "cpu"
    limit = limit or _DEFAULT_LIMITS[device_type]
    # Longer than any wait of the supervisor's, so that the supervisor reports a hang first.
    timeout = timedelta(seconds=5 * max(limit, _START_SECONDS))
    mailbox = Mailbox(n, timeout)
    job = Job(implementation, mailbox.world_size, device_type, mailbox.address, timeout)
    # An exception, unlike the default action, ends the ranks on its way out.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _as_leader(mailbox, lambda: _try_writing(json_file))
        with closing(Supervisor(mailbox, job)) as supervisor:
            report = _examine(supervisor, job, limit)
        _as_leader(mailbox, lambda: _publish(report, json_file))
        status = PASSED if report.passed else FAILED
    except LockstepError as error:
        if mailbox.is_leader:
            typer.echo(f"lockstep check: {error}", err=True)
        status = COULD_NOT_RUN
    # A launcher ends all ranks once one has failed, which would replace their status with its own.
    signal.signal(signal.SIGTERM, signal.SIG_IGN if mailbox.shared else handler)
    mailbox.all_gather(dict.fromkeys(mailbox.ranks))
    mailbox.close()
    return status


def _examine(supervisor: Supervisor, job: Job, limit: float) -> Report:
    start_limit = max(limit, _START_SECONDS)
    devices = _values(supervisor.start(start_limit), "could not start")
    bandwidth = []
    if job.world_size > 1:
        bandwidth = _values(supervisor.run(BANDWIDTH, start_limit), "torch's all-reduce failed")[0]
    results = [_run_check(supervisor, name, limit, start_limit) for name in CHECKS]

    notes = []
    if job.world_size == 1:
        notes.append("One rank cannot show sync: no gradient was exchanged. Use 2 ranks or more.")
    versions = devices[0]["versions"]
    if odd := next((each for each in devices if each["versions"] != versions), None):
        notes.append(f"Versions differ between ranks: rank {odd['rank']} has {odd['versions']}.")
    return Report(
        implementation=job.implementation,
        world_size=job.world_size,
        backend=devices[0]["backend"],
        versions=versions,
        devices=devices,
        bandwidth=bandwidth,
        checks=results,
        notes=notes,
        passed=all(result.status != "failed" for result in results),
    )


def _run_check(supervisor: Supervisor, name: str, limit: float, start_limit: float) -> Result:
    began = time.monotonic()
    answers = [] if supervisor.ready else supervisor.start(start_limit)
    if supervisor.ready:
        answers = supervisor.run(name, limit)
    return summarize(name, answers, round(time.monotonic() - began, 3))


def _values(answers: list[Answer], failure: str) -> list[Any]:
    if reasons := explain(answers):
        raise LockstepError(f"{failure}.\n{reasons}")
    return [answer.value for answer in answers]


def _as_leader(mailbox: Mailbox, write: Callable[[], None]) -> None:
    """Call `write` for rank 0 alone, and raise everywhere if it cannot."""
    problem = None
    if mailbox.is_leader:
        try:
            write()
        except OSError as error:
            problem = f"cannot write the report: {error}. Give --json a file that can be written."
    if problem := mailbox.all_gather(dict.fromkeys(mailbox.ranks, problem))[0]:
        raise LockstepError(problem)


def _try_writing(file: Path | None) -> None:
    """Fail now, not after the checks, and leave the file as it was."""
    if file is not None:
        existed = file.exists()
        file.open("a").close()
        if not existed:
            file.resolve().unlink()


def _publish(report: Report, file: Path | None) -> None:
    try:
        typer.echo(render(report))
    finally:  # A closed pipe must not cost the file.
        if file is not None:
            file.write_text(json.dumps(asdict(report), indent=2) + "\n")
