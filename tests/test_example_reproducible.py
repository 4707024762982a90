"""`--reproducible` of examples/train_gpt.py."""

import os
import signal

import pytest
from test_example import train
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep.testing import run_ranks

OPTIONS = ["--reproducible", "--steps", 8, "--microbatches", 5]


def last_line(size, *options, device="cpu"):
    outcomes = run_ranks(train, size, *OPTIONS, *options, device=device)
    assert all(outcome.ok for outcome in outcomes), outcomes[0].traceback
    return outcomes[0].value.splitlines()[-1]


@pytest.mark.parametrize(
    ("device", "sizes"),
    [("cpu", [1, 2, 3, 4]), pytest.param("cuda", [1, 2, 3], marks=pytest.mark.gpu)],
)
def test_the_fingerprint_is_the_same_on_any_number_of_ranks(device, sizes):
    (line,) = {last_line(size, device=device) for size in sizes}
    assert line.startswith("replicas identical")


def train_until_killed(ctx, *options):
    steps = []

    def count(*_):
        steps.append(None)
        if (len(steps), ctx.rank) == (6, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(count)
    train(ctx, *options)


def test_three_ranks_lose_one_and_two_finish_with_the_bits_of_one(tmp_path):
    half = ["--precision", "fp16"]
    saving = [*half, "--checkpoint", tmp_path, "--checkpoint-every", 4]
    first, _, killed = run_ranks(train_until_killed, 3, *OPTIONS, *saving, group_timeout=10)
    assert killed.exitcode == -signal.SIGKILL
    assert first.error.ranks == [2]
    resumed = run_ranks(train, 2, *OPTIONS, *saving)[0].value
    assert "after step 4" in resumed
    assert resumed.splitlines()[-1] == last_line(1, *half)
