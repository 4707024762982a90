"""`--precision` and `--checkpoint` of examples/train_gpt.py."""

import os
import subprocess
import sys

import pytest
from test_example import SCRIPT, TINY, losses, train

from lockstep import amp
from lockstep.testing import on_ranks, run_ranks

# Runs the example, but kills rank 1 in step 7 of the first attempt.
SABOTEUR = """
import os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = []

def count(*_):
    steps.append(None)
    if (len(steps), os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (7, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_pre_hook(count)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_killed_run_resumes_by_itself_and_ends_like_an_unbroken_one(tmp_path, device):
    options = ["--steps", "12", "--precision", "fp16"]
    unbroken, _ = run_ranks(train, 2, *options, device=device)
    assert unbroken.ok, unbroken.traceback
    (tmp_path / "saboteur.py").write_text(SABOTEUR)
    launch = [sys.executable, "-m", "lockstep", "run", "-n", "2", "--max-restarts", "1"]
    options += ["--checkpoint", tmp_path / "run", "--checkpoint-every", "5"]
    result = subprocess.run(
        [*launch, tmp_path / "saboteur.py", SCRIPT, *TINY, *options],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "after step 5" in result.stdout
    assert result.stdout.splitlines()[-1] == unbroken.value.splitlines()[-1]


@on_ranks(2, device=["cpu", "cuda"])
def test_half_precision_follows_fp32(ctx):
    text = SCRIPT.parents[1] / "LICENSE"  # The default text differs from one Python to the next.
    found = {
        name: losses(train(ctx, "--data", text, "--steps", 8, "--precision", name))
        for name in ("bf16", "fp16", "fp32")
    }
    amp.initialize([], enabled=False)
    if ctx.rank == 0:
        assert found["fp32"] != found["bf16"] == pytest.approx(found["fp32"], abs=0.02)
        # fp16 skips steps until its loss scale has come down, so it lags.
        assert found["fp32"] != found["fp16"] and found["fp16"][-1] < found["fp32"][1]


@on_ranks(2)
def test_a_finished_run_is_not_trained_again(ctx, tmp_path):
    first, second = (train(ctx, "--steps", 3, "--checkpoint", tmp_path) for _ in range(2))
    assert first.splitlines()[-1:] == second.splitlines()[-1:] and not losses(second)
