"""Supervising the ranks' processes: a crash or a hang costs one check, and never the command."""

import multiprocessing
import os
import re
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil
import torch

from lockstep.check import worker
from lockstep.check.board import Board
from lockstep.check.worker import Answer, Job

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1  # After one rank breaks, for the others to answer in their own words.
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


class Crew:
    """The processes of the ranks that `board` gives this supervisor. Each method is collective."""

    def __init__(self, board: Board, job: Job) -> None:
        self._board, self._job = board, job
        self._members: dict[int, _Member] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="lockstep-check-")

    @property
    def ready(self) -> bool:
        """Whether there are processes to run a task. After any failure there are none."""
        return bool(self._members)

    def start(self, limit: float) -> list[Answer]:
        """Start the processes, in a new process group. Each rank answers with its description."""
        prefix = self._board.new_topic()
        for rank in self._board.ranks:
            stack_file = Path(self._folder.name, str(rank))
            self._members[rank] = _Member(self._job, rank, prefix, stack_file)
        return self._collect(limit)

    def run(self, task: str, limit: float) -> list[Answer]:
        """Every rank's answer to `task`. One that is quiet for `limit` seconds has hung."""
        for member in self._members.values():
            with suppress(OSError):  # If it has died, collecting says so.
                member.pipe.send(task)
        return self._collect(limit)

    def close(self) -> None:
        """End the processes, and remove their files."""
        self._kill()
        self._folder.cleanup()

    def _collect(self, limit: float) -> list[Answer]:
        trouble = self._board.new_topic()
        pending, answers = dict(self._members), {}
        deadline, stopping = time.monotonic() + limit, False
        while pending and time.monotonic() < deadline:
            wait([member.pipe for member in pending.values()], _POLL_SECONDS)
            for rank in [rank for rank, member in pending.items() if member.has_news()]:
                if (answer := pending[rank].receive()) is not None:
                    answers[rank] = answer
                    del pending[rank]
                    if answer.kind in ("broken", "died"):
                        self._board.raise_flag(trouble)
                if not stopping:
                    deadline = time.monotonic() + limit
            if not stopping and self._board.is_flagged(trouble):
                deadline, stopping = time.monotonic() + _GRACE_SECONDS, True
        if pending:
            self._board.raise_flag(trouble)
        for rank, member in pending.items():
            stacks = member.stacks()
            if stopping:
                answers[rank] = Answer("stopped", f"was waiting{_where(stacks)}", stacks)
            else:
                reason = f"hung: no progress for {limit:g} s{_where(stacks)}"
                answers[rank] = Answer("hung", reason, stacks)

        posted = self._board.gather({rank: asdict(answer) for rank, answer in answers.items()})
        everyone = [Answer(**fields) for fields in posted]
        if any(answer.kind not in ("done", "skipped") for answer in everyone):
            self._kill()  # The class may have left a collective half done.
        return everyone

    def _kill(self) -> None:
        members, self._members = self._members.values(), {}
        for member in members:
            member.kill()
        for member in members:
            member.process.join(10)  # One that is stuck in a driver may never go.
            member.pipe.close()


class _Member:
    """One rank's process."""

    def __init__(self, job: Job, rank: int, prefix: str, stack_file: Path) -> None:
        context: Any
        if job.device_type == "cuda":
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        else:
            context = multiprocessing.get_context("forkserver")
            # Optimizers import torch._dynamo on first use, which takes as long as torch itself.
            context.set_forkserver_preload([worker.__name__, "torch._dynamo"])
        self._stack_file = stack_file
        self.pipe, theirs = context.Pipe()
        arguments = job, rank, prefix, stack_file, theirs
        self.process = context.Process(target=worker.serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def has_news(self) -> bool:
        # The pipe alone would not tell of a death while a child of the rank holds it open.
        return bool(self.pipe.poll() or not self.process.is_alive())

    def receive(self) -> Answer | None:
        """Its answer, or None for a sign of progress."""
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
        self.process.join(_GRACE_SECONDS)
        code, stacks = self.process.exitcode, self._read_stacks()
        how = f"exit code {code}"
        if code is not None and code < 0:
            how = f"signal {-code} ({signal.strsignal(-code)})"
        return Answer("died", f"died with {how}{_where(stacks)}", stacks)

    def stacks(self) -> str:
        """Where its threads are. Empty if it cannot say."""
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGUSR1)
        text = ""
        for _ in range(20):
            time.sleep(0.05)
            earlier, text = text, self._read_stacks()
            if text and text == earlier:
                break
        return text

    def kill(self) -> None:
        descendants = []
        with suppress(psutil.Error):
            if self.process.is_alive():
                descendants = psutil.Process(self.process.pid).children(recursive=True)
        self.process.kill()
        for each in descendants:
            with suppress(psutil.Error):
                each.kill()

    def _read_stacks(self) -> str:
        return self._stack_file.read_text(errors="replace") if self._stack_file.exists() else ""


def _where(stacks: str) -> str:
    """The main thread's innermost frame outside torch and the standard library, as a clause."""
    threads = [frames for block in stacks.split("\n\n") if (frames := _FRAME.findall(block))]
    for file, line, function in threads[-1] if threads else ():
        path = Path(file)
        standard = path.is_relative_to(Path(os.__file__).parent) and "-packages" not in file
        if not (standard or path.is_relative_to(torch.__path__[0])):
            return f", in {function} ({path.name}:{line})"
    return ""
