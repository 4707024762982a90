"""Starting ranks on this host, calling a function on them, and collecting what became of each."""

import math
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lockstep.comm import loopback
from lockstep.comm.grid import grid_shape
from lockstep.errors import LockstepError
from lockstep.launch.pool import WorkerPool
from lockstep.testing import worker
from lockstep.testing.worker import Grid, Job, Report

EXIT_SECONDS = 30  # For a rank to leave its group, or to exit.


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
        function: A module-level function. It, `args` and its result are pickled.
        n: The number of ranks.
        *args: For the function.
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
    pool = start_pool(grid)
    try:
        module = module_under_pytest(function)
        return run_call(pool, call, module, grid, group_timeout, timeout, abandon)
    finally:
        pool.close(EXIT_SECONDS)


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


def start_pool(grid: Grid) -> WorkerPool:
    """Workers that run one call after another, each in a new process group, until one fails."""
    if grid.device == "cuda" and not torch.cuda.is_available():
        raise LockstepError("device='cuda' needs a GPU, and torch sees none. Use device='cpu'.")
    in_use = [name for name in ("pytest", "hypothesis") if name in sys.modules]
    return WorkerPool(worker.serve, range(grid.world_size), grid.device, [worker.__name__, *in_use])


def run_call(
    pool: WorkerPool,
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
    reusable = False
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        job = Job(
            call=call,
            module=module,
            grid=grid,
            port=store.port,
            group_timeout=group_timeout,
            environ=dict(os.environ),
            cwd=os.getcwd(),
            path=sys.path,
            hypothesis="hypothesis" in sys.modules,
            output_folder=Path(folder),
        )
        try:
            outcomes = _ask(pool, job, worker.SETUP_TIMEOUT.total_seconds(), min(grace, 5))
            if _all_ok(outcomes):
                outcomes = _ask(pool, "go", timeout, grace, abandon)
            else:
                for outcome in outcomes:
                    outcome.hung |= outcome.ok  # Left waiting for a peer that did not load.
            # The call has succeeded, whether or not the ranks can leave their group.
            reusable = _all_ok(outcomes) and _all_ok(_ask(pool, "release", EXIT_SECONDS, grace=0))
            for rank, stacks in pool.stacks([each.rank for each in outcomes if each.hung]).items():
                outcomes[rank].traceback = stacks or None
        finally:
            if not reusable:
                pool.close()
        for outcome in outcomes:
            if (file := job.output_folder / str(outcome.rank)).exists():
                outcome.output = file.read_text(errors="replace")
            if outcome.ok:
                outcome.exitcode = 0
    return outcomes


def _all_ok(outcomes: list[Outcome]) -> bool:
    return all(outcome.ok for outcome in outcomes)


def _ask(
    pool: WorkerPool, message: object, timeout: float, grace: float, abandon: Collection[int] = ()
) -> list[Outcome]:
    """Send every rank `message`, and return what became of each."""
    for each in pool.workers.values():
        each.send(message)
    deadline = time.monotonic() + timeout
    outcomes, pending = [Outcome(rank) for rank in pool.workers], set(pool.workers)
    while pending - set(abandon) and time.monotonic() < deadline:
        for rank, reply in pool.poll(pending).items():
            pending.remove(rank)
            _record(reply, outcomes[rank])
            if not outcomes[rank].ok:
                outcomes[rank].exitcode = pool.workers[rank].exit_code(EXIT_SECONDS)
                deadline = min(deadline, time.monotonic() + grace)
    for rank in pending:
        outcomes[rank].hung = True
    return outcomes


def _record(reply: object, outcome: Outcome) -> None:
    if reply is None:
        outcome.failed_at = time.time()
    elif isinstance(reply, Report) and reply.traceback is not None:
        outcome.error = pickle.loads(reply.payload)
        outcome.traceback, outcome.failed_at = reply.traceback, reply.when
    elif isinstance(reply, Report):
        outcome.value = pickle.loads(reply.payload)
