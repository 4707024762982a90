"""`--precision` and `--checkpoint` of examples/train_gpt.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_example import SCRIPT, TINY, example, losses, train

import lockstep
from lockstep import amp
from lockstep.record import report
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


@pytest.mark.slow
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


def test_it_resumes_a_checkpoint_of_the_first_release(tmp_path):
    """The sample is step 40 of that release's example, on 2 ranks, with these flags."""
    shutil.copytree(Path(__file__).parent / "version-1" / "train_gpt", tmp_path / "run")
    flags = "--data", SCRIPT.parents[1] / "LICENSE", "--precision", "fp16", "--reproducible"

    def go_on(ranks, steps):
        first, *_ = run_ranks(
            train, ranks, *flags, "--checkpoint", tmp_path / "run", "--steps", steps
        )
        assert first.ok, first.traceback
        return first.value

    assert "fingerprint 726e58e2672b93972f6edfa4122f0db3" in go_on(1, 40)  # As it printed.
    output = go_on(3, 44)
    assert "after step 40" in output and max(losses(output)) < 3  # A new model starts at 6.
    assert "after step 44" in go_on(1, 45)


@on_ranks(2)
def test_a_finished_run_leaves_its_model_in_the_directory_itself(ctx, tmp_path):
    output = train(ctx, "--steps", 5, "--checkpoint", tmp_path, "--checkpoint-every", 2)
    model = example().GPT(context=16, width=32, layers=1)
    assert lockstep.load(tmp_path, {"model": model, "step": 0})["step"] == 5
    assert ctx.rank or output.endswith(f"{lockstep.fingerprint(model)}\n")
    assert sorted(path.name[-2:] for path in tmp_path.glob("step-*")) == ["02", "04", "05"]


def test_the_result_alone_goes_on_like_the_checkpoint_of_its_step(tmp_path):
    def last_line(folder, steps):
        return run_ranks(train, 1, "--checkpoint", folder, "--steps", steps)[0].value.splitlines()[
            -1
        ]

    last_line(tmp_path / "all", 3)
    shutil.copytree(tmp_path / "all", tmp_path / "result", ignore=shutil.ignore_patterns("step-*"))
    assert last_line(tmp_path / "result", 5) == last_line(tmp_path / "all", 5)
    assert "steps 1 to 5" in report.as_text(report.read(tmp_path / "all" / "record"))


@on_ranks(1)
def test_a_run_that_was_stopped_after_its_last_step_writes_its_result(ctx, tmp_path):
    for steps in (2, 3):
        train(ctx, "--steps", steps, "--checkpoint", tmp_path / str(steps))
    shutil.copytree(tmp_path / "3" / "step-00000003", tmp_path / "2" / "step-00000003")
    train(ctx, "--steps", 3, "--checkpoint", tmp_path / "2")
    assert lockstep.load(tmp_path / "2", {"step": 0})["step"] == 3


@on_ranks(1)
def test_a_new_seed_on_resuming_draws_other_samples(ctx, tmp_path):
    train(ctx, "--steps", 2, "--checkpoint", tmp_path / "0")
    shutil.copytree(tmp_path / "0", tmp_path / "7")
    runs = (train(ctx, "--steps", 3, "--seed", s, "--checkpoint", tmp_path / s) for s in "07")
    assert len({losses(output)[-1] for output in runs}) == 2
