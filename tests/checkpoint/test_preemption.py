"""A run that is pre-empted, killed and moved between world sizes ends with the same bits."""

import itertools
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest

import lockstep
from checkpoint import long_run
from lockstep.testing import run_ranks

# Each round takes several seconds, so the default is few. The full soak is LOCKSTEP_SOAK=100.
ROUNDS = int(os.environ.get("LOCKSTEP_SOAK", 3))


def attempt(ctx, folder, steps, blow=None):
    """`blow` is a rank, a signal, a step of this attempt, and the seconds after which it comes."""
    step_of = lockstep.Checkpointer.step
    counted = itertools.count(1)

    def step(self, n):
        if blow and blow[0] == ctx.rank and next(counted) == blow[2]:
            timer = threading.Timer(blow[3], os.kill, [os.getpid(), blow[1]])
            timer.daemon = True
            timer.start()
        step_of(self, n)

    lines = []
    with mock.patch.object(lockstep.Checkpointer, "step", step):
        try:
            long_run.main(folder, steps, lines.append)
        except SystemExit as error:
            return error.code
    return lines[-1]


def newest(folder):
    return max((int(name[5:]) for name in os.listdir(folder) if name[0] == "s"), default=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_preempted_on_two_ranks_and_resumed_on_three(tmp_path, device):
    def run(ranks, name, *blow):
        outcomes = run_ranks(attempt, ranks, tmp_path / name, 20, *blow, device=device, timeout=200)
        assert all(outcome.ok for outcome in outcomes), outcomes[0].traceback
        return {outcome.value for outcome in outcomes}

    assert run(2, "broken", (1, signal.SIGTERM, 9, 0)) == {128 + signal.SIGTERM}
    assert 9 <= newest(tmp_path / "broken") < 20
    assert run(3, "broken") == run(1, "unbroken")


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=pytest.mark.slow)]
)
def test_a_signal_to_the_launcher_gives_one_checkpoint(tmp_path, number):
    command = [sys.executable, "-m", "lockstep", "run", "-n", "2", long_run.__file__]
    with subprocess.Popen(
        [*command, tmp_path, "1000000"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as launcher:
        assert "step 9\n" in launcher.stdout
        everyone = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(number)
        time.sleep(0.15)
        launcher.send_signal(number)
        output = launcher.stdout.read()
    assert launcher.returncode == 128 + number
    last = int(re.findall(r"^step (\d+)$", "step 9\n" + output, re.MULTILINE)[-1])
    assert f"saved {tmp_path}/step-{last:08d} after {number.name}" in output, output
    assert newest(tmp_path) == last and "Traceback" not in output
    assert not psutil.wait_procs(everyone, timeout=10)[1]


@pytest.mark.slow
def test_a_soak_of_kills_and_signals(tmp_path):
    dice, folder = random.Random(0), tmp_path / "broken"
    for _ in range(ROUNDS):
        ranks = dice.randint(1, 4)
        number = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1])
        blow = dice.randrange(ranks), number, dice.randint(1, 9), dice.uniform(0, 0.05)
        outcomes = run_ranks(attempt, ranks, folder, 10**6, blow, timeout=90)
        if number == signal.SIGKILL:
            assert outcomes.pop(blow[0]).exitcode == -number
            assert all(isinstance(each.error, lockstep.OutOfStepError) for each in outcomes)
        else:
            assert [each.value for each in outcomes] == [128 + number] * ranks
        assert not any("damaged" in each.output for each in outcomes)
    steps = newest(folder) + 5
    ends = [
        run_ranks(attempt, 2, where, steps, timeout=300)[0] for where in (folder, tmp_path / "b")
    ]
    assert steps > 2 * ROUNDS and ends[0].value == ends[1].value
    assert ends[0].value.startswith("fingerprint")
