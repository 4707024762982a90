"""What runs inside a rank's process. `ranks.py` holds the other end of the conversation.

parent: Job        worker: loads it, says LOADED
parent: go         worker: joins the group, calls the function, sends a Report
parent: release    worker: leaves the group, says IDLE

A worker that fails sends a Report at once, whatever was due, and exits.
"""

import ast
import faulthandler
import gc
import importlib.machinery
import importlib.util
import multiprocessing
import os
import pickle
import random
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType

import numpy as np
import torch
import torch.distributed as dist

from lockstep import _torch, errors
from lockstep.comm import grid, loopback
from lockstep.launch import pool

LOADED = "loaded"
IDLE = "idle"
# Joining has its own limit, so that a short group time-out cannot expire on a busy machine first.
SETUP_TIMEOUT = timedelta(seconds=120)


@dataclass(frozen=True)
class Grid:
    """The ranks that a function runs on."""

    world_size: int
    device: str = "cpu"
    tp: int = 1
    pp: int = 1


@dataclass(frozen=True)
class Job:
    """One call, and the parent's surroundings at the time."""

    call: bytes  # The pickled (function, args).
    module: tuple[str, str] | None  # Name and file of a test module that `call` refers to.
    grid: Grid
    port: int
    group_timeout: float
    environ: dict[str, str]
    cwd: str
    path: list[str]
    hypothesis: bool
    output_folder: Path


@dataclass(frozen=True)
class Report:
    """How a call ended."""

    payload: bytes  # The pickled value, or the exception if there is a traceback.
    traceback: str | None = None
    when: float = 0.0


def serve(rank: int, parent: Connection, stacks: int) -> None:
    """Run jobs until the parent hangs up."""
    os.setsid()  # One signal now ends this rank and whatever it starts.
    multiprocessing.set_start_method(None, force=True)  # For DataLoader workers, as in a script.
    while True:
        try:
            job = parent.recv()
        except EOFError:
            return
        try:
            pool.write_stacks_on_request(stacks)  # An earlier test may have taken the signal.
            _run(job, rank, parent)
            _leave_group()
        except BaseException as error:
            _fail(error, parent)
        parent.send(IDLE)


def _run(job: Job, rank: int, parent: Connection) -> None:
    _enter(job, rank)
    if job.module is not None and job.module[0] not in sys.modules:
        _import_test_module(*job.module)
        # What it has imported stays, so the collections after each test need not walk it.
        gc.collect()
        gc.freeze()
    function, args = pickle.loads(job.call)
    parent.send(LOADED)
    parent.recv()

    store = dist.TCPStore(loopback.ADDRESS, job.port, timeout=SETUP_TIMEOUT)
    grid.connect(store, rank, job.grid.world_size, job.grid.device, SETUP_TIMEOUT)
    grid.init(job.grid.tp, job.grid.pp)
    # No rank may run ahead and die while another is still connecting to it.
    store.set(f"joined/{rank}", "")
    store.wait([f"joined/{peer}" for peer in range(job.grid.world_size)])
    store.set_timeout(timedelta(seconds=job.group_timeout))
    value = function(grid.init(job.grid.tp, job.grid.pp, job.group_timeout), *args)
    _flush()
    parent.send(Report(pickle.dumps(value)))
    parent.recv()


def _enter(job: Job, rank: int) -> None:
    """Make this process look newly started by a launcher."""
    for fd in (1, 2):
        with (job.output_folder / str(rank)).open("ab") as output:
            os.dup2(output.fileno(), fd)
    faulthandler.enable(2)
    os.environ.clear()
    os.environ.update(
        job.environ,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(job.grid.world_size),
        LOCAL_WORLD_SIZE=str(job.grid.world_size),
        MASTER_ADDR=loopback.ADDRESS,
        MASTER_PORT=str(job.port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    if job.grid.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(job.cwd)
    sys.path[:] = job.path
    sys.excepthook = sys.__excepthook__  # Each new process group wraps it once more.
    errors.forget_notices()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    # Repeatable, yet different on each rank: equal seeds would hide a missing broadcast.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    if job.hypothesis:
        _align_hypothesis()


def _align_hypothesis() -> None:
    """Have every rank draw the same examples, however long it waits for its peers."""
    from hypothesis import HealthCheck, Phase, settings

    settings.register_profile(
        "lockstep",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        # A rank that shrank a failure would call collectives that its peers do not.
        phases=[Phase.explicit, Phase.generate],
        report_multiple_bugs=False,
    )
    settings.load_profile("lockstep")


class _TestModuleLoader(importlib.machinery.SourceFileLoader):
    """Loads a test module as pytest does, so that a failed assert shows its values."""

    def get_code(self, fullname: str) -> CodeType:
        from _pytest.assertion.rewrite import rewrite_asserts

        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _import_test_module(name: str, file: str) -> None:
    # By file, because pytest's importlib mode gives modules names that cannot be imported.
    spec = importlib.util.spec_from_file_location(name, file, loader=_TestModuleLoader(name, file))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _leave_group() -> None:
    gc.collect()  # The test's wrappers and optimizers go while their group still works.
    if dist.is_initialized():
        dist.destroy_process_group()
    _torch.forget_meshes()
    grid.current()  # Lets go of the groups that have just ended.
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _fail(error: BaseException, parent: Connection) -> None:
    when = time.time()
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    try:
        payload = pickle.dumps(error)
        pickle.loads(payload)
    except Exception:
        payload = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    _flush()
    with suppress(OSError):
        parent.send(Report(payload, text, when))
    os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)


def _is_ours(file: str) -> bool:
    return os.path.dirname(file) == os.path.dirname(__file__)
