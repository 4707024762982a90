"""Starting under srun and mpirun, and on a store that an earlier attempt has used."""

import concurrent.futures
import os
import pty
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep.comm import environment, rendezvous
from lockstep.testing import on_ranks

LAUNCHER = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}


def srun(rank, size):
    step = {"SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_TASKS_PER_NODE": size}
    return ALLOCATION | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}


def open_mpi(rank, size):
    names = {"SIZE": size, "RANK": rank, "LOCAL_SIZE": size, "LOCAL_RANK": rank}
    return srun(0, 5) | {f"OMPI_COMM_WORLD_{name}": value for name, value in names.items()}


def hydra(rank, size):
    return {"PMI_SIZE": size, "PMI_RANK": rank, "MPI_LOCALNRANKS": size, "MPI_LOCALRANKID": rank}


def srun_with_pmi(rank, size):
    return srun(rank, size) | {"PMI_SIZE": size, "PMI_RANK": rank, "WORLD_SIZE": size}


def become(ctx, variables):
    dist.barrier()
    ctx.destroy()
    for name in (*LAUNCHER, "TORCHELASTIC_USE_AGENT_STORE", "GLOO_SOCKET_IFNAME"):
        os.environ.pop(name, None)
    os.environ.update({name: str(value) for name, value in variables.items()})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("scheduler", [srun, open_mpi, hydra, srun_with_pmi])
@on_ranks(2, fresh=True)
def test_tasks_form_one_job_which_on_one_host_listens_on_loopback(ctx, scheduler):
    dist.broadcast(port := torch.tensor(free_port()), 0)
    become(ctx, scheduler(ctx.rank, 2) | {"MASTER_ADDR": "localhost", "MASTER_PORT": int(port)})
    model = lockstep.DDP(torch.nn.Linear(1, 1))  # With no call of init().
    model(torch.tensor([1.0 + ctx.rank])).backward()
    assert model.module.weight.grad.item() == 1.5
    assert (dist.get_rank(), os.environ["LOCAL_RANK"]) == (ctx.rank, str(ctx.rank))
    listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    dist.barrier()
    lockstep.init().destroy()
    dist.init_process_group("gloo")  # On the same port.
    dist.barrier()


@pytest.mark.parametrize("scheduler", [srun, open_mpi, hydra])
@on_ranks(1)
def test_tasks_without_an_address_are_told_what_to_set(ctx, scheduler):
    become(ctx, scheduler(1, 2))
    for start in (lockstep.init, lambda: lockstep.DDP(torch.nn.Linear(1, 1))):
        with pytest.raises(lockstep.LockstepError, match=r"2 tasks.*MASTER_ADDR.*WORLD_SIZE=1"):
            start()


@pytest.mark.parametrize(
    "variables", [ALLOCATION, srun(0, 1), open_mpi(0, 1), srun(1, 4) | {"WORLD_SIZE": 1}]
)
@on_ranks(1)
def test_a_plain_python_in_an_allocation_is_one_rank(ctx, variables):
    become(ctx, variables)
    assert lockstep.init().world_size == 1


@on_ranks(1)
def test_the_shell_of_srun_is_no_job_but_an_srun_typed_into_it_is(ctx):
    become(ctx, srun(0, 4) | {"SLURM_PTY_PORT": 1})
    shell, terminal = pty.fork()
    if shell == 0:
        os.execlp("cat", "cat")
    os.write(terminal, b"ready\n")
    os.read(terminal, 1)
    while psutil.Process(shell).name() != "cat":
        time.sleep(0.01)
    with subprocess.Popen("cat", stdin=subprocess.PIPE, start_new_session=True) as script:
        for task, size in ((shell, 1), (script.pid, 4), (os.getpid(), 4)):
            os.environ["SLURM_TASK_PID"] = str(task)
            assert environment.world_size() == size
    os.close(terminal)
    os.waitpid(shell, 0)


@on_ranks(1)
def test_a_launcher_under_srun_has_the_last_word(ctx):
    launcher = dict(zip(LAUNCHER, (5, 1, 8, 4, "first", 1), strict=True))
    become(ctx, srun(0, 8) | launcher | {"TORCHELASTIC_RUN_ID": "job"})
    assert (environment.place(), environment.local_rank(5, 8)) == ((5, 8), 1)
    assert not environment.tasks_share_one_host()


@on_ranks(1)
def test_ranks_that_one_task_spawns_are_numbered_by_their_own_ranks(ctx):
    become(ctx, srun(0, 1))
    assert [environment.local_rank(rank, 3) for rank in range(3)] == [0, 1, 2]


@on_ranks(1)
def test_a_job_that_a_rank_submits_does_not_inherit_its_place(ctx, tmp_path):
    become(ctx, srun(0, 4) | {"MASTER_ADDR": "first", "MASTER_PORT": 1})
    assert environment.place() == (0, 4)
    os.environ["SLURM_JOB_ID"] = "8"
    (script := tmp_path / "slurm_script").write_text("echo ready; read line")
    with subprocess.Popen(["sh", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as batch:
        batch.stdout.readline()
        os.environ["SLURM_TASK_PID"] = str(batch.pid)
        assert environment.place() == (0, 1)
    os.environ.update({name: str(value) for name, value in srun(5, 6).items()})
    os.environ["SLURM_TASK_PID"] = str(os.getpid())
    assert environment.place() == (5, 6)


JOB = """
import torch, lockstep
ctx = lockstep.init()
model = lockstep.DDP(torch.nn.Linear(1, 1))
model(torch.tensor([1.0 + ctx.rank])).backward()
assert model.module.weight.grad.item() == 1.5
"""


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's Open MPI")
def test_a_real_mpirun():
    options = "-n 2 --oversubscribe --allow-run-as-root --mca oob_tcp_if_include lo"
    job = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
    command = ["mpirun.openmpi", *options.split(), sys.executable, "-c", JOB]
    subprocess.run(command, env=os.environ | job, check=True, timeout=120)


def attempt(store, name, delays, patience=20):
    """What each rank that has a delay gathers, or its error."""

    def rank(number):
        time.sleep(delays[number])
        own, values = rendezvous.all_gather(store, number, range(3), "X", patience, [name, number])
        return values, own.add(f"visits/{number}", 1)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(rank, number) for number in delays]
    return [future.exception() or future.result() for future in futures]


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("came_before", [(0, 1, 2), (0, 1), (1, 2), (0,)])
def test_an_earlier_attempts_keys_are_never_taken_for_a_late_ranks(came_before, late):
    store = dist.HashStore()
    earlier = attempt(store, "old", dict.fromkeys(came_before, 0), patience=0.4)
    if absent := sorted({0, 1, 2} - set(came_before)):
        assert [error.ranks for error in earlier] == [absent] * len(came_before)
    found = attempt(store, "new", {0: 0, 1: 0, 2: 0} | {late: 0.2})
    assert found == [([["new", 0], ["new", 1], ["new", 2]], 1)] * 3


RESTARTED = """
import os, sys, time, torch.distributed as dist
rank, folder = int(os.environ["RANK"]), sys.argv[1]
if restarted := os.path.exists(f"{folder}/failed"):
    time.sleep(2 * rank)
if sys.argv[2] == "lockstep":
    import lockstep
    lockstep.init(timeout=30)
else:
    dist.init_process_group("gloo")
assert dist.group.WORLD.get_group_store().add(f"visits/{rank}", 1) == 1
dist.barrier()
if restarted:
    os.mkdir(f"{folder}/done-{rank}")
else:
    time.sleep(0.5 if rank else 60)
    os.mkdir(f"{folder}/failed"), os._exit(1)
"""


@pytest.mark.parametrize(
    ("launcher", "init"),
    [
        ("lockstep run", "torch"),
        pytest.param("torch.distributed.run", "lockstep", marks=pytest.mark.slow),
    ],
)
def test_a_restart_with_a_late_rank_needs_only_one_of_our_launcher_and_init(
    tmp_path, launcher, init
):
    (script := tmp_path / "train.py").write_text(RESTARTED)
    options = f"{launcher} --nnodes 2 --max-restarts 1 --local-addr 127.0.0.1 --rdzv-backend c10d"
    options += f" --rdzv-id job --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-conf is_host="
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    commands = [[sys.executable, "-m", *f"{options}{first}".split(), script] for first in (1, 0)]
    launchers = [subprocess.Popen([*command, tmp_path, init], env=env) for command in commands]
    try:
        assert [each.wait(120) for each in launchers] == [0, 0]
    finally:
        for each in launchers:
            each.kill()
    assert len(list(tmp_path.glob("done-*"))) == 2
