"""Supervising the ranks' processes: a crash or a hang costs one check, and never the command."""

import functools
import os
import re
import signal
import time
from dataclasses import asdict
from pathlib import Path

import torch

from lockstep.check import worker
from lockstep.check.mailbox import Mailbox
from lockstep.check.worker import HEARTBEAT, Answer, Job
from lockstep.launch.pool import Worker, WorkerPool

_GRACE_SECONDS = 1  # After one rank breaks, for the others to answer in their own words.
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


class Supervisor:
    """Runs tasks on the workers of the ranks that `mailbox` gives it. Each method is collective."""

    def __init__(self, mailbox: Mailbox, job: Job) -> None:
        self._mailbox, self._job = mailbox, job
        self._pool: WorkerPool | None = None

    @property
    def ready(self) -> bool:
        """Whether there are workers to run a task. After any failure there are none."""
        return self._pool is not None

    def start(self, limit: float) -> list[Answer]:
        """Start the workers, in a new process group. Each rank answers with its description."""
        serve = functools.partial(worker.serve, self._job, self._mailbox.new_key())
        ranks, device_type = self._mailbox.ranks, self._job.device_type
        self._pool = WorkerPool(serve, ranks, device_type, [worker.__name__])
        return self._collect(self._pool, limit)

    def run(self, task: str, limit: float) -> list[Answer]:
        """Every rank's answer to `task`. One that is quiet for `limit` seconds has hung."""
        assert self._pool is not None
        for each in self._pool.workers.values():
            each.send(task)
        return self._collect(self._pool, limit)

    def close(self) -> None:
        """End the workers."""
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _collect(self, pool: WorkerPool, limit: float) -> list[Answer]:
        trouble = self._mailbox.new_key()
        pending, answers = set(pool.workers), {}
        deadline, stopping = time.monotonic() + limit, False
        while pending and time.monotonic() < deadline:
            for rank, message in pool.poll(pending).items():
                if message != HEARTBEAT:
                    answers[rank] = message or _death(pool.workers[rank])
                    pending.remove(rank)
                    if answers[rank].kind in ("broken", "died"):
                        self._mailbox.set_flag(trouble)
                if not stopping:
                    deadline = time.monotonic() + limit
            if not stopping and self._mailbox.is_flagged(trouble):
                deadline, stopping = time.monotonic() + _GRACE_SECONDS, True
        if pending:
            self._mailbox.set_flag(trouble)
        for rank, stacks in pool.stacks(pending).items():
            if stopping:
                answers[rank] = Answer("stopped", f"was waiting{_where(stacks)}", stacks)
            else:
                reason = f"hung: no progress for {limit:g} s{_where(stacks)}"
                answers[rank] = Answer("hung", reason, stacks)

        posted = self._mailbox.all_gather({rank: asdict(each) for rank, each in answers.items()})
        everyone = [Answer(**fields) for fields in posted]
        if any(answer.kind not in ("done", "skipped") for answer in everyone):
            self.close()  # The class may have left a collective half done.
        return everyone


def _death(dead: Worker) -> Answer:
    code, stacks = dead.exit_code(_GRACE_SECONDS), dead.stacks()
    how = f"exit code {code}"
    if code is not None and code < 0:
        how = f"signal {-code} ({signal.strsignal(-code)})"
    return Answer("died", f"died with {how}{_where(stacks)}", stacks)


def _where(stacks: str) -> str:
    """The main thread's innermost frame outside torch and the standard library, as a clause."""
    threads = [frames for block in stacks.split("\n\n") if (frames := _FRAME.findall(block))]
    for file, line, function in threads[-1] if threads else ():
        path = Path(file)
        standard = path.is_relative_to(Path(os.__file__).parent) and "-packages" not in file
        if not (standard or path.is_relative_to(torch.__path__[0])):
            return f", in {function} ({path.name}:{line})"
    return ""
