"""The process in which a rank runs the class under test, at the other end of a supervisor's pipe.

It answers once when it has joined its peers, then once for each task that it is sent. In between
it sends a heartbeat at each step. It never exits by itself, so that one rank's error does not
show up as lost connections on the others.
"""

import faulthandler
import functools
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, Literal

import torch
import torch.distributed as dist

from lockstep.check import machine
from lockstep.check.suite import CHECKS
from lockstep.check.trial import Skip, Trial
from lockstep.comm import grid
from lockstep.errors import LockstepError

BANDWIDTH = "bandwidth"  # The one task that is not a check.
HEARTBEAT = "heartbeat"
_ALIASES = {"lockstep": "lockstep:DDP", "torch": "torch.nn.parallel:DistributedDataParallel"}


@dataclass(frozen=True)
class Job:
    """What all ranks are told."""

    implementation: str
    world_size: int
    device_type: str
    store_address: tuple[str, int]
    group_timeout: timedelta


@dataclass(frozen=True)
class Answer:
    """How a task ended on one rank.

    Attributes:
        kind: "wrong" if it ran to its end and found a fault; "broken" if it raised;
            "stopped" if it was still running when another had broken, died or hung.
        value: The task's result if "done", and otherwise the reason in words.
        traceback: That of its error, or the stacks of a rank that crashed or did not answer.
    """

    kind: Literal["done", "skipped", "wrong", "broken", "died", "hung", "stopped"]
    value: Any
    traceback: str = ""


def serve(job: Job, prefix: str, rank: int, supervisor: Connection, stacks: int) -> None:
    """Join the other ranks, under keys that start with `prefix`, and run tasks until killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # Whatever the class prints stays out of the table.
    faulthandler.enable(stacks)
    try:
        implementation, device = _join(job, rank, prefix)
        supervisor.send(Answer("done", machine.describe(device)))
        while True:
            task = supervisor.recv()
            trial = Trial(implementation, device, lambda: supervisor.send(HEARTBEAT))
            answer = attempt(machine.bandwidth if task == BANDWIDTH else CHECKS[task], trial)
            if answer.kind != "broken":
                gc.collect()  # Wrappers go now, not in the middle of the next check.
            supervisor.send(answer)
    except EOFError:
        os._exit(1)
    except BaseException as error:
        reason = str(error) if isinstance(error, LockstepError) else _headline(error)
        supervisor.send(Answer("broken", reason, traceback.format_exc()))
        threading.Event().wait()


def attempt(task: Callable[[Trial], Any], trial: Trial) -> Answer:
    """Run `task` on this rank."""
    try:
        answer = Answer("done", task(trial))
        if trial.device.type == "cuda":
            torch.cuda.synchronize()  # A stuck or failed kernel belongs to this task.
    except Skip as reason:
        answer = Answer("skipped", str(reason))
    except BaseException as error:
        earlier = f"{trial.finding}; then " if trial.finding else ""
        return Answer("broken", earlier + _headline(error), traceback.format_exc())
    return Answer("wrong", trial.finding) if trial.finding else answer


def split_name(implementation: str) -> tuple[str, str]:
    """The module and the class that `--impl` names."""
    module, _, name = _ALIASES.get(implementation, implementation).partition(":")
    if not module or not name or "/" in module or module.endswith(".py"):
        raise LockstepError(
            f"--impl takes lockstep, torch or MODULE:CLASS, not {implementation!r}. For the class "
            "MyDDP in ./my_ddp.py, write my_ddp:MyDDP."
        )
    return module, name


def _join(job: Job, rank: int, prefix: str) -> tuple[Callable[..., Any], torch.device]:
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE") != str(job.world_size):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR=job.store_address[0])
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(job.world_size)))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    implementation = _load(job.implementation)
    torch.set_float32_matmul_precision("highest")  # TF32 would use up the training tolerance.
    store = dist.PrefixStore(prefix, dist.TCPStore(*job.store_address, timeout=job.group_timeout))
    grid.connect(store, rank, job.world_size, job.device_type, job.group_timeout)
    device = grid.init().device
    # NCCL connects at the first collective. A failure there is not the class's fault.
    count = torch.ones(1, device=device)
    dist.all_reduce(count)
    count.item()
    return implementation, device


def _load(implementation: str) -> Callable[..., Any]:
    module, name = split_name(implementation)
    if implementation not in _ALIASES:
        sys.path.insert(0, os.getcwd())
    try:
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise LockstepError(
            f"cannot import {implementation}: {type(error).__name__}: {error}. The module must be "
            "in the working directory, on PYTHONPATH or installed, and must define the class."
        ) from error
    if not callable(found):
        raise LockstepError(f"{implementation} is a {type(found).__name__}, not a class.")
    return found


def _headline(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"raised {type(error).__name__}: {first_line}".removesuffix(": ")
