"""Starting ranks on this host, calling a function on them, and collecting what became of each."""

import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from lockstep.comm import loopback
from lockstep.comm.grid import grid_shape
from lockstep.errors import LockstepError
from lockstep.testing import worker
from lockstep.testing.worker import Grid, Job, Report

_EXIT_SECONDS = 30  # For a rank to leave its group, or to exit.
_POLL_SECONDS = 0.2


@dataclass
class Outcome:
    """What became of one rank.

    Attributes:
        rank: Its number.
        value: What the function returned.
        error: What it raised. An exception that cannot be pickled arrives as a RuntimeError.
        traceback: The text of that error's traceback, or the stack of a rank that hung.
        exitcode: 0 if it returned, 1 if it raised, -N if signal N killed it, None if it hung.
        hung: Whether it was still running when the wait ended.
        output: What it wrote to stdout and stderr.
        failed_at: When it raised or died, as `time.time()`; infinity if it did neither.
    """

    rank: int
    value: Any = None
    error: BaseException | None = None
    traceback: str | None = None
    exitcode: int | None = None
    hung: bool = False
    output: str = field(default="", repr=False)
    failed_at: float = field(default=math.inf, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the function returned."""
        return not self.hung and self.failed_at == math.inf


def run_ranks(
    function: Callable[..., Any],
    n: int,
    *args: Any,
    device: str = "cpu",
    tp: int = 1,
    pp: int = 1,
    group_timeout: float = 60,
    timeout: float = 120,
    abandon: Collection[int] = (),
) -> list[Outcome]:
    """Call `function(ctx, *args)` on `n` new processes, and return an `Outcome` for each rank.

    A rank may raise, die or stall: that is reported, not raised. One that raises exits, as a
    script would. One that returns stays alive until the others have ended, so that its exit
    cannot be what wakes them.

    Args:
        function: A module-level function. It, `args` and its result travel by pickle.
        n: The number of ranks.
        device: "cpu" for Gloo, also on a machine with GPUs, or "cuda" for NCCL.
        tp: As in `lockstep.init`.
        pp: As in `lockstep.init`.
        group_timeout: The process group's time-out, in seconds.
        timeout: Seconds, not counting start-up, after which ranks still running count as hung.
        abandon: Ranks not to wait for, such as one that stalls on purpose.
    """
    grid = Grid(n, device, tp, pp)
    check_grid(grid)
    if not set(abandon) < set(range(n)):
        raise ValueError(f"abandon must name some of ranks 0 to {n - 1}, not all: got {abandon}.")
    try:
        call = pickle.dumps((function, args))
    except Exception as error:
        raise TypeError(
            f"run_ranks sends the function and its arguments to other processes by pickle, which "
            f"failed: {error}. Define the function at the top level of a module."
        ) from error
    team = Team(n, device)
    try:
        return team.run(call, module_under_pytest(function), grid, group_timeout, timeout, abandon)
    finally:
        team.close()


def check_grid(grid: Grid) -> None:
    """Refuse a grid that cannot exist."""
    if not isinstance(grid.world_size, int) or grid.world_size < 1:
        raise ValueError(f"The number of ranks must be 1 or more, but got {grid.world_size!r}.")
    if grid.device not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', but got {grid.device!r}.")
    grid_shape(grid.world_size, grid.tp, grid.pp)


def module_under_pytest(function: Callable[..., Any]) -> tuple[str, str] | None:
    """The name and file of the module of `function`, if it was pytest that imported it."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module is None or module.__name__.startswith("lockstep."):
        return None
    # pytest's rewriting of asserts leaves this name behind.
    return (module.__name__, str(module.__file__)) if "@pytest_ar" in vars(module) else None


class _Worker:
    """One rank's process."""

    def __init__(self, device: str) -> None:
        context: Any
        if device == "cuda":
            # A fork cannot use CUDA if any import before it has touched the driver.
            context = multiprocessing.get_context("spawn")
        else:
            context = multiprocessing.get_context("forkserver")
            # Optimizers import torch._dynamo on first use, which takes as long as torch itself.
            in_use = [name for name in ("pytest", "hypothesis") if name in sys.modules]
            context.set_forkserver_preload([worker.__name__, "torch._dynamo", *in_use])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # If it has died, the next receive says so.
            self.pipe.send(message)

    def has_news(self) -> bool:
        # The pipe alone would not tell of a death while a child of the rank holds it open.
        return bool(self.pipe.poll() or not self.process.is_alive())

    def receive(self) -> object:
        """Its next message, or None if it has died."""
        with suppress(EOFError, OSError):
            return self.pipe.recv() if self.pipe.poll() else None
        return None

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


class Team:
    """Processes that run one call after another, each in a new process group, until one fails."""

    def __init__(self, size: int, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise LockstepError("device='cuda' needs a GPU, and torch sees none. Use device='cpu'.")
        self._workers = [_Worker(device) for _ in range(size)]

    @property
    def alive(self) -> bool:
        """Whether it can run another call."""
        return bool(self._workers) and all(each.process.is_alive() for each in self._workers)

    def run(
        self,
        call: bytes,
        module: tuple[str, str] | None,
        grid: Grid,
        group_timeout: float,
        timeout: float,
        abandon: Collection[int] = (),
        grace: float = math.inf,
    ) -> list[Outcome]:
        """Run a pickled (function, args). After a failure, wait `grace` seconds at most."""
        store = loopback.serve_store()
        outcomes = [Outcome(rank) for rank in range(grid.world_size)]
        reusable = False
        with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
            jobs = [
                Job(
                    call=call,
                    module=module,
                    grid=grid,
                    rank=rank,
                    port=store.port,
                    group_timeout=group_timeout,
                    environ=dict(os.environ),
                    cwd=os.getcwd(),
                    path=sys.path,
                    hypothesis="hypothesis" in sys.modules,
                    output_file=Path(folder, f"{rank}.output"),
                    stack_file=Path(folder, f"{rank}.stack"),
                )
                for rank in range(grid.world_size)
            ]
            try:
                setup = worker.SETUP_TIMEOUT.total_seconds()
                if self._exchange(jobs, outcomes, setup, grace=min(grace, 5)):
                    go = ["go"] * len(jobs)
                    if self._exchange(go, outcomes, timeout, grace, abandon):
                        reusable = self._release(outcomes)
                else:
                    for outcome in outcomes:
                        outcome.hung |= outcome.ok  # Left waiting for a peer that did not load.
                self._read_stacks([job for job in jobs if outcomes[job.rank].hung], outcomes)
            finally:
                if not reusable:
                    self._kill()
            for job, outcome in zip(jobs, outcomes, strict=True):
                outcome.output = _read(job.output_file)
                if outcome.ok:
                    outcome.exitcode = 0
        return outcomes

    def close(self) -> None:
        """End the processes."""
        for each in self._workers:
            each.pipe.close()
        for each in self._workers:
            each.process.join(_EXIT_SECONDS)
        self._kill()

    def _kill(self) -> None:
        workers, self._workers = self._workers, []
        for each in workers:
            each.kill()
            each.pipe.close()

    def _exchange(
        self,
        messages: Iterable[object],
        outcomes: list[Outcome],
        timeout: float,
        grace: float,
        abandon: Collection[int] = (),
    ) -> bool:
        """Send each rank its message and record its answer. True if all went well."""
        for each, message in zip(self._workers, messages, strict=True):
            each.send(message)
        deadline = time.monotonic() + timeout
        pending = dict(enumerate(self._workers))
        while pending.keys() - set(abandon) and time.monotonic() < deadline:
            wait([each.pipe for each in pending.values()], _POLL_SECONDS)
            for rank in [rank for rank, each in pending.items() if each.has_news()]:
                _record(pending.pop(rank), outcomes[rank])
                if not outcomes[rank].ok:
                    deadline = min(deadline, time.monotonic() + grace)
        for rank in pending:
            outcomes[rank].hung = True
        return all(outcome.ok for outcome in outcomes)

    def _release(self, outcomes: list[Outcome]) -> bool:
        """Have the ranks leave their group. The call has succeeded, whether they can or not."""
        scratch = [Outcome(outcome.rank) for outcome in outcomes]
        return self._exchange(["release"] * len(scratch), scratch, _EXIT_SECONDS, grace=0)

    def _read_stacks(self, jobs: list[Job], outcomes: list[Outcome]) -> None:
        for job in jobs:
            with suppress(ProcessLookupError):
                os.kill(self._workers[job.rank].process.pid, signal.SIGUSR1)
        deadline = time.monotonic() + 1  # A stopped process never answers.
        stacks: list[str] = []
        while jobs and time.monotonic() < deadline:
            time.sleep(0.05)
            earlier, stacks = stacks, [_read(job.stack_file) for job in jobs]
            if all(stacks) and stacks == earlier:
                break
        for job, stack in zip(jobs, stacks, strict=False):
            outcomes[job.rank].traceback = stack or None


def _record(sender: _Worker, outcome: Outcome) -> None:
    message = sender.receive()
    if message is None:
        outcome.failed_at = time.time()
    elif isinstance(message, Report) and message.traceback is not None:
        outcome.error = pickle.loads(message.payload)
        outcome.traceback, outcome.failed_at = message.traceback, message.when
    elif isinstance(message, Report):
        outcome.value = pickle.loads(message.payload)
    if not outcome.ok:
        sender.process.join(_EXIT_SECONDS)
        outcome.exitcode = sender.process.exitcode


def _read(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""
