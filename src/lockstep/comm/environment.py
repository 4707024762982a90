"""This process's place in its job, from the variables that a launcher or a scheduler has set."""

import os
from typing import NamedTuple

import psutil

from lockstep.errors import LockstepError, listed


class _Scheduler(NamedTuple):
    """The names of the variables that one way of starting tasks sets."""

    command: str
    size: str
    rank: str
    local_rank: str
    local_size: str


# MPI comes first: inside an allocation, its tasks inherit the Slurm variables of their daemon.
_SCHEDULERS = (
    _Scheduler(
        "mpirun",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Scheduler("mpiexec", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # Not SLURM_NTASKS, which a plain `python` in a batch script has too.
    _Scheduler(
        "srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
    ),
)


_EXPORTED = "LOCKSTEP_EXPORTED"  # The step for which `place` set variables, and their names.


def world_size() -> int:
    """How many ranks this process was started among."""
    scheduler = _scheduler()
    return max(_number("WORLD_SIZE", _number(scheduler.size, 1) if scheduler else 1), 1)


def local_rank(rank: int, size: int) -> int:
    """The number that `rank` of `size` has among the ranks of its host, as far as anything says."""
    # A task may have spawned the ranks itself.
    if (scheduler := _scheduler()) is not None and _number(scheduler.size, 1) == size:
        rank = _number(scheduler.local_rank, rank)
    return _number("LOCAL_RANK", rank)


def tasks_share_one_host() -> bool:
    """Whether a scheduler started the ranks, and says that they are all here."""
    scheduler = _scheduler()
    return scheduler is not None and os.environ.get(scheduler.local_size) == str(world_size())


def master_port() -> int:
    """The port of the job's store."""
    if not 0 < (port := _number("MASTER_PORT", 0)) < 2**16:
        raise LockstepError(f"MASTER_PORT is {port}, but must be a port from 1 to 65535.")
    return port


def place() -> tuple[int, int]:
    """This process's rank and the world size. A scheduler's task gains torchrun's variables."""
    size, scheduler = world_size(), _scheduler()
    if size == 1:
        return 0, 1
    if scheduler is not None:
        if missing := _unset("MASTER_ADDR", "MASTER_PORT"):
            raise LockstepError(
                f"{scheduler.command} started {size} tasks ({scheduler.size}), but {missing} not "
                "set. To train together, export MASTER_ADDR with the first task's host and "
                "MASTER_PORT with a free port. To have each train alone, export WORLD_SIZE=1."
            )
        names = "WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        for name, theirs in zip(names, scheduler[1:], strict=True):
            if os.environ.get(theirs, "").isdigit() and _unset(name):
                os.environ[name] = os.environ[theirs]
                os.environ[_EXPORTED] = f"{os.environ.get(_EXPORTED) or _step()} {name}"
    if missing := _unset("RANK", "MASTER_ADDR", "MASTER_PORT"):
        raise LockstepError(
            f"WORLD_SIZE is {size} but {missing} not set. Start the script with `lockstep run` or "
            "`torchrun`, or unset WORLD_SIZE to run on one rank."
        )
    if not 0 <= (rank := _number("RANK", 0)) < size:
        raise LockstepError(f"RANK is {rank} but WORLD_SIZE is {size}. Ranks are numbered from 0.")
    return rank, size


def _scheduler() -> _Scheduler | None:
    """What started this process as one of the job's ranks, unless a launcher stands between."""
    step, *names = os.environ.get(_EXPORTED, _step()).split(" ")
    if step != _step():  # A rank of an earlier job has submitted this one, with its environment.
        for name in (*names, _EXPORTED):
            os.environ.pop(name, None)
    found = [scheduler for scheduler in _SCHEDULERS if os.environ.get(scheduler.size)]
    if not found or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    # srun can set PMI's variables too, but without the local rank.
    scheduler = next((each for each in found if each.local_rank in os.environ), found[0])
    size = _number(scheduler.size, 1)
    if _number("WORLD_SIZE", size) != size or (scheduler.command == "srun" and _is_no_task()):
        return None
    return scheduler


def _step() -> str:
    return ".".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))


def _is_no_task() -> bool:
    """Whether this process alone was started, by the shell of `srun --pty` or by a batch script.

    The variables do not tell, as an srun or an sbatch inherits those of wherever it was typed.
    """
    try:
        task = psutil.Process(_number("SLURM_TASK_PID", os.getpid()))
        is_shell = task.pid != os.getpid() and task.terminal() is not None
        is_batch = any(word.endswith("/slurm_script") for word in task.cmdline())
    except psutil.Error:  # It is outside this container.
        is_shell, is_batch = os.isatty(0), False
    return is_batch or (is_shell and "SLURM_PTY_PORT" in os.environ)


def _number(name: str, default: int) -> int:
    try:
        return int(text) if (text := os.environ.get(name)) else default
    except ValueError:
        message = f"{name} is {text!r}, but must be a whole number. Correct or unset it."
        raise LockstepError(message) from None


def _unset(*names: str) -> str:
    return listed(name for name in names if not os.environ.get(name))
