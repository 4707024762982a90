"""How a process ends."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

SET_UP = """
import os, sys, time, torch, lockstep
ctx = lockstep.init(timeout=6 if sys.argv[1] == "cpu" else 15)
model = lockstep.DDP(torch.nn.Linear(2, 1).to(ctx.device))
def step():
    model(torch.ones(2, device=ctx.device)).backward()
step()
step()
"""


def first_of_two_ranks(script, device="cpu"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    env |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-c", SET_UP + textwrap.dedent(script), device]
    with subprocess.Popen(command, env=env | {"RANK": "1"}) as second:
        try:
            return subprocess.run(
                command, env=env | {"RANK": "0"}, capture_output=True, text=True, timeout=100
            )
        finally:
            second.kill()


def test_a_run_that_swallows_the_loss_of_a_rank_does_not_exit_with_0(tmp_path):
    script = f"""
        if ctx.rank:
            os._exit(1)
        try:
            step()
        except RuntimeError as error:
            log = open({str(tmp_path / "log")!r}, "w")
            log.write(str(error))  # Never closed.
    """
    assert first_of_two_ranks(script).returncode == 1
    assert "rank 1 did not arrive" in (tmp_path / "log").read_text()


@pytest.mark.gpu
def test_a_run_that_ends_ahead_of_a_stuck_collective_does_not_exit_with_0():
    script = """
        torch.cuda._sleep(200_000_000_000 * ctx.rank)
        step()
        time.sleep(100 * ctx.rank)
        print("done")
    """
    ended = first_of_two_ranks(script, "cuda")
    assert (ended.returncode, ended.stdout) == (1, "done\n"), ended.stderr


@pytest.mark.slow
def test_a_quiet_end_when_something_keeps_every_module_alive():
    """As dill does. Python then clears their globals while wrappers and optimizers still live."""
    script = """
        optimizer = lockstep.optim.DistributedFusedAdam(model.parameters())
        sys.kept = dict(sys.modules), model, optimizer
        step()
        optimizer.step()
    """
    ended = first_of_two_ranks(script)
    assert (ended.returncode, ended.stderr) == (0, "")
