"""Triton's first compilation in a process sets signal handlers, one of which swallows SIGUSR1."""

import os
import signal
import subprocess
import sys
import time

import pytest

from lockstep.testing import run_ranks

pytest.importorskip("triton")

# As `torch.compile` does in a first step. It takes no GPU.
COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from lockstep.kernels.triton_hash import probe

source = triton.compiler.ASTSource(probe, {"out": "*i64"})
triton.compile(source, target=GPUTarget("cuda", 90, 32))
"""
CHECKPOINTER = f"""
with lockstep.Checkpointer("run", {{"model": torch.nn.Linear(1, 1)}}) as run:
    exec({COMPILE!r})
    signal.raise_signal(signal.SIGUSR1)
    run.step(1)
"""
OWN_HANDLER = """
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
param = torch.ones(3, device="cuda", requires_grad=True)
param.sum().backward()
lockstep.optim.FusedAdam([param]).step()
signal.raise_signal(signal.SIGUSR1)
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


def exit_code(script, folder):
    command = [sys.executable, "-c", "import signal, sys, torch, lockstep" + script]
    return subprocess.run(command, cwd=folder).returncode


def test_a_checkpointer_still_saves(tmp_path):
    assert exit_code(CHECKPOINTER, tmp_path) == 128 + signal.SIGUSR1
    assert os.listdir(tmp_path / "run") == ["step-00000001"]


@pytest.mark.gpu
def test_our_kernels_leave_the_users_handler(tmp_path):
    assert exit_code(OWN_HANDLER, tmp_path) == 7


def compiles_and_stalls(ctx):
    exec(COMPILE)
    time.sleep(60)


def test_a_rank_that_hangs_still_shows_where():
    (outcome,) = run_ranks(compiles_and_stalls, 1, timeout=4)
    assert outcome.hung and "in compiles_and_stalls" in outcome.traceback
