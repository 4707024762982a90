"""`Checkpointer`: what it keeps, what it resumes from, and what it does on a signal."""

import itertools
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from checkpoint.common import data_files
from checkpoint.test_background import disk_full, writer_held
from checkpoint.test_faults import before_disk_calls, flip
from lockstep import Checkpointer, CheckpointError
from lockstep.errors import forget_notices
from lockstep.testing import on_ranks


def names(*steps):
    return [f"step-{step:08d}" for step in steps]


def run_to(folder, last, weight=float, **options):
    """Each step sets the weight to `weight(step)`. Returns the step and weight that it resumed."""
    model = nn.Linear(1, 1, bias=False)
    with Checkpointer(folder, {"model": model}, **options) as run:
        resumed = run.resume(), model.weight.item()
        for step in range(resumed[0] + 1, last + 1):
            model.weight.data.fill_(weight(step))
            run.step(step)
    return resumed


@on_ranks([1, 2])
def test_it_keeps_the_newest_and_touches_nothing_else(ctx, tmp_path):
    assert run_to(tmp_path / "new", 0)[0] == 0
    theirs = [tmp_path / name / "notes" for name in ("step-2", "step-00000002.bak", *names(2))]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert run_to(tmp_path, 9, every=2, keep=2)[0] == 0
    assert sorted(os.listdir(tmp_path)) == sorted([*names(2, 6, 8), "step-2", "step-00000002.bak"])
    assert all(os.listdir(file.parent) == ["notes"] for file in theirs)
    assert run_to(tmp_path, 0) == (8, 8.0)


def test_the_last_finite_one_stays_through_restarts(tmp_path, caplog):
    forget_notices()
    for last in (4, 6, 7):
        run_to(tmp_path, last, lambda step: step if step < 3 else torch.nan, every=1, keep=2)
        assert sorted(os.listdir(tmp_path)) == names(2, last - 1, last)
    assert "NaN or infinity in model/weight" in caplog.text
    run_to(tmp_path, 8, every=1, keep=2)
    assert sorted(os.listdir(tmp_path)) == names(7, 8)


def test_a_damaged_one_is_named_and_does_not_push_out_good_ones(tmp_path, caplog):
    run_to(tmp_path, 20, every=10)
    flip(data_files(tmp_path / names(20)[0])[0], 0)
    assert run_to(tmp_path, 12, every=4, keep=1) == (10, 10.0)
    assert "damaged checkpoint" in caplog.text and names(20)[0] in caplog.text
    assert sorted(os.listdir(tmp_path)) == names(12, 20)
    run_to(tmp_path, 21, every=21, keep=2)
    assert sorted(os.listdir(tmp_path)) == names(12, 21)
    for name in names(12, 21):
        (tmp_path / name / "lockstep.json").unlink()
    with pytest.raises(CheckpointError, match=r"every checkpoint .* is damaged"):
        run_to(tmp_path, 0)


def test_another_model_or_a_newer_format_is_an_error_and_no_reason_to_go_back(tmp_path):
    run_to(tmp_path, 2, every=1)
    with pytest.raises(CheckpointError, match=r"step-00000002.*has no 'bias'"):
        Checkpointer(tmp_path, {"model": nn.Linear(1, 1)}).resume()
    file = tmp_path / names(2)[0] / "lockstep.json"
    file.write_text(file.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(CheckpointError, match="Upgrade"):
        run_to(tmp_path, 0)
    Checkpointer(tmp_path, {}, keep=1).save(3)
    assert sorted(os.listdir(tmp_path)) == names(2, 3)


def test_a_kill_at_any_moment_leaves_a_run_that_resumes(tmp_path, caplog):
    live, moments = tmp_path / "live", []
    run_to(live, 1, every=1, keep=1)

    def look():
        moments.append(
            {f.relative_to(live): f.is_file() and f.read_bytes() for f in live.rglob("*")}
        )

    with before_disk_calls(look):
        run_to(live, 2, every=1, keep=1)
    found = []
    for index, files in enumerate(moments):
        root = tmp_path / str(index)
        for name, data in sorted(files.items()):
            (root / name).mkdir(parents=True) if data is False else (root / name).write_bytes(data)
        found.append(run_to(root, 3, every=3, keep=1))
        assert os.listdir(root) == names(3)
    assert list(dict.fromkeys(found)) == [(1, 1.0), (2, 2.0)]
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("steps", [1, 10_000])
@on_ranks(2)
def test_a_failed_save_stops_the_loop_or_is_raised_on_leaving(ctx, tmp_path, steps):
    with writer_held(disk_full if ctx.rank == 0 else lambda: None) as go:
        go.set()
        with (
            pytest.raises(CheckpointError, match="No space"),
            Checkpointer(tmp_path, {}, 20_000) as run,
        ):
            for step in range(steps):
                run.step(step)
                time.sleep(0.001)
    assert step < 5000


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("every", [None, 3])
@on_ranks(3)
def test_a_signal_to_one_rank_saves_all_at_one_step(ctx, tmp_path, number, every):
    state, theirs = {"steps": []}, mock.Mock()
    before = signal.signal(number, theirs)
    with pytest.raises(SystemExit) as caught, Checkpointer(tmp_path, state, every) as run:
        for step in range(1, 9):
            state["steps"].append(step)
            if (ctx.rank, step) == (2, 4):
                os.kill(os.getpid(), number)
            run.step(step)
    assert caught.value.code == 128 + number
    assert theirs.call_count == (ctx.rank == 2) and signal.signal(number, before) is theirs
    assert sorted(os.listdir(tmp_path)) == names(*([3, 4] if every else [4]))
    state = {"steps": None}
    assert Checkpointer(tmp_path, state).resume() == 4
    assert state == {"steps": [1, 2, 3, 4]}


@on_ranks(2)
def test_a_signal_after_the_last_step_is_not_lost(ctx, tmp_path):
    with pytest.raises(SystemExit, match="143"), Checkpointer(tmp_path, {}):
        if ctx.rank:
            os.kill(os.getpid(), signal.SIGTERM)


@on_ranks(2)
def test_ranks_at_different_steps_are_named(ctx, tmp_path):
    with pytest.raises(lockstep.OutOfStepError, match=r"rank 1: Checkpointer.step\(2\)"):
        Checkpointer(tmp_path, {}).step(1 + ctx.rank)


@on_ranks(1, fresh=True)
def test_a_signal_spares_loader_workers_until_the_end_and_no_other_child(ctx, tmp_path):
    fork = multiprocessing.get_context("fork")
    with Checkpointer(tmp_path, {}):
        batches = iter(DataLoader(range(9), num_workers=1, multiprocessing_context=fork))
        next(batches)
        (worker,) = multiprocessing.active_children()
        assert os.system(f"kill -TERM {worker.pid}; kill -USR1 {worker.pid}; sleep 0.2") == 0
        assert len(list(itertools.islice(batches, 6))) == 6
        (child := fork.Process(target=time.sleep, args=[60])).start()
        time.sleep(0.2)
        child.terminate()
        child.join(10)
        assert child.exitcode == -signal.SIGTERM and worker.is_alive()
    worker.join(10)
    assert worker.exitcode == 0


class Everything:
    def __init__(self):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.model = lockstep.DDP(layers, reproducible=True)
        self.optimizer = lockstep.optim.DistributedFusedAdam(self.model.parameters())
        self.data = [{}] * 1000

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def step(self):
        for x in self.model.accumulate(torch.ones(2, 4)):
            self.model(x).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return lockstep.fingerprint(self.model)


@on_ranks(2)
def test_a_model_inside_an_object_is_guarded_and_resumed_like_any(ctx, tmp_path):
    first, second = Everything(), Everything()
    first.step()
    (run := Checkpointer(tmp_path, {"all": first}, keep=1)).save(1)
    Checkpointer(tmp_path, {"all": second}).resume()
    assert first.step() == second.step()
    first.model.module[0].bias.data[0] = torch.nan
    run.save(2)
    assert sorted(os.listdir(tmp_path)) == names(1, 2)
    with pytest.raises(CheckpointError, match="a checkpoint itself"):
        Checkpointer(tmp_path / names(1)[0], {}).resume()
    second.optimizer = torch.optim.SGD(second.model.parameters())
    second.model.module[0].bias.data += ctx.rank
    with pytest.raises(lockstep.DivergenceError):
        lockstep.save(tmp_path / "more", {"all": second})


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"keep": 0}])
def test_bad_numbers_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be a whole number"):
        Checkpointer(tmp_path, {}, **options)
