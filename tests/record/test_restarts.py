"""A record goes on across resumes and restarts, and never takes another run's place."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import notices
from recorded import DEVICES, NOWHERE, Run, command, diff, lines, record, recording, verdict

import lockstep
from lockstep.testing import on_ranks, run_ranks


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*.jsonl")}


def resume(
    ctx, folder, checkpoint, step, until, names=("model", "optimizer"), plant=None, **options
):
    with recording(folder):
        run = Run(ctx, seed=7, **options)
        lockstep.load(checkpoint, {name: run.state[name] for name in names})
        run.step = step
        return run.train(until, plant)


@pytest.mark.parametrize("stop", [3, 5], ids=["at the checkpoint", "after it"])
@pytest.mark.parametrize("optimizer", ["stock", "sharded"])
@on_ranks(2, device=DEVICES)
def test_an_interrupted_run_compares_with_an_unbroken_one(ctx, tmp_path, optimizer, stop):
    options, saved = {"optimizer": optimizer, "dropout": 0.25}, tmp_path / "saved"
    whole = record(ctx, tmp_path / "whole", steps=8, **options)
    with recording(tmp_path / "broken") as broken:
        lockstep.save(saved, (run := Run(ctx, **options).train(3)).state)
        run.train(stop)
    resume(ctx, broken, saved, 3, 8, **options)
    assert diff(whole, broken)["equal_steps"] == {"model-1": [[1, 8]]}
    assert [line["step"] for line in lines(broken, "step", start=2)] == [4, 5, 6, 7, 8]
    text = command("report", broken)[1]
    assert "steps 4 to 8 on 2 ranks" in text
    assert ("goes back to step 4" in text) == (stop == 5)
    if stop == 5:
        starts = [broken / "model-1" / name for name in ("start-1", "start-2")]
        assert "no difference in steps 4 to 5" in diff(*starts)["text"]


@on_ranks(2)
def test_a_resume_that_forgets_the_optimizer_is_found(ctx, tmp_path):
    whole = record(ctx, tmp_path / "whole")
    with recording(tmp_path / "broken") as broken:
        lockstep.save(tmp_path / "saved", Run(ctx).train(3).state)
    resume(ctx, broken, tmp_path / "saved", 3, 6, names=["model"])
    assert verdict(whole, broken)[:2] == (5, "weights")
    assert "optimizer's state restored" in diff(whole, broken)["text"]
    resume(ctx, broken, tmp_path / "saved", 3, 6)  # The last start counts.
    assert verdict(whole, broken) == NOWHERE


@pytest.mark.parametrize("saved_at", [1, 2, 3, 4])
@on_ranks(2)
def test_steps_that_leave_the_weights_alone_are_told_apart(ctx, tmp_path, saved_at):
    def rest(run):
        run.optimizer.param_groups[0]["lr"] = 0.01 * (run.step not in (1, 3, 4))

    whole = record(ctx, tmp_path / "whole", rest)
    with recording(tmp_path / "broken") as broken:
        lockstep.save(tmp_path / "saved", (run := Run(ctx).train(saved_at, rest)).state)
        run.train(4, rest)
    resume(ctx, broken, tmp_path / "saved", saved_at, 6, plant=rest)
    assert diff(whole, broken)["equal_steps"] == {"model-1": [[1, 6]]}


@on_ranks(3)
def test_a_resume_on_more_ranks(ctx, tmp_path):
    options, two = {"optimizer": "sharded", "reproducible": True}, dist.new_group([0, 1])
    whole = record(ctx, tmp_path / "whole", **options)
    with recording(tmp_path / "broken") as broken:
        if ctx.rank < 2:
            run = Run(ctx, process_group=two, **options).train(3)
            run.optimizer.consolidate_state_dict()
            if ctx.rank == 0:
                torch.save([part.state_dict() for part in run.state.values()], tmp_path / "saved")
    with recording(broken):
        run = Run(ctx, **options)
        for part, state in zip(run.state.values(), torch.load(tmp_path / "saved"), strict=True):
            part.load_state_dict(state)
        run.step = 3
        run.train()
    assert diff(whole, broken)["equal_steps"] == {"model-1": [[1, 6]]}
    assert command("report", broken, "--html", tmp_path / f"{ctx.rank}.html")[0] == 0


@pytest.mark.parametrize("seed", [0, 1], ids=["the same run again", "another"])
@on_ranks(2)
def test_the_record_of_another_run_is_left_alone(ctx, tmp_path, seed):
    before = contents(folder := record(ctx, tmp_path / "record"))
    with notices() as said, recording(folder):
        lockstep.save(tmp_path / "saved", Run(ctx, seed=seed).train(8).state)
    assert [str(folder / "run-2") in text for text in said] == [True] * (ctx.rank == 0)
    resume(ctx, folder, tmp_path / "saved", 8, 9)
    assert before.items() <= contents(folder).items()
    assert "steps 1 to 9" in command("report", folder / "run-2")[1]
    assert "steps 1 to 6" in (text := command("report", folder)[1]) and "run-2" in text
    assert verdict(folder, folder / "run-2")[0] == (1 if seed else None)


def be_killed(ctx, folder, seed, restarts):
    os.environ.update(LOCKSTEP_RECORD=str(folder), TORCHELASTIC_RESTART_COUNT=str(restarts))
    run = Run(ctx, seed=seed)
    run.train(4)
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_loses_nothing_older_than_two_seconds_and_a_restart_begins_again(tmp_path):
    for seed, restarts in [(0, 0), (0, 0), (1, 1), (2, 0)]:
        run_ranks(be_killed, 1, tmp_path, seed, restarts)
    assert [len(lines(tmp_path, "update", start=start)) for start in (1, 2, 3)] == [4, 4, 4]
    assert "restarts       2" in command("report", tmp_path)[1]
    assert len(lines(tmp_path / "run-2", "step")) == 4


def run_beside_another(ctx, folder):
    dist.destroy_process_group()
    for name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]
    while ctx.rank and not list(folder.rglob("started")):
        time.sleep(0.01)
    with recording(folder):
        run = Run(ctx).train(2)
        time.sleep(0.3)
        (folder / ("ended" if ctx.rank else "started")).touch()
        while not (folder / "ended").exists():
            time.sleep(0.01)
        run.train(3)


def test_two_jobs_at_once_do_not_share_a_record(tmp_path):
    for outcome in run_ranks(run_beside_another, 2, tmp_path):
        assert outcome.ok, outcome.traceback
    assert diff(tmp_path, tmp_path / "run-2")["equal_steps"] == {"model-1": [[1, 3]]}


SCRIPT = """
import os, sys
import lockstep
from recorded import Run

run = Run(lockstep.init(), "sharded")
with lockstep.Checkpointer("saved", run.state) as checkpoints:
    run.step = checkpoints.resume()
    if not run.step:
        run.train(3)
        checkpoints.save(3)
        run.train(5)
        if run.ctx.rank == 1:
            raise RuntimeError("planted")
    run.train()
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["lockstep", "torchrun"])
def test_a_launcher_restarts_into_the_same_record(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    if launcher == "lockstep":
        arguments = ["lockstep", "run", "--record", "broken"]
    else:
        arguments = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        environment |= {"LOCKSTEP_RECORD": "broken", "GLOO_SOCKET_IFNAME": "lo"}
        arguments += ["--local-addr=127.0.0.1"]
    arguments += ["--nproc-per-node=2", "--max-restarts=1", "train.py"]
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-m", *arguments], **options)
    assert result.returncode == 0, result.stderr
    run_ranks(record_unbroken, 2, tmp_path / "whole")
    assert diff(tmp_path / "whole", tmp_path / "broken")["equal_steps"] == {"model-1": [[1, 6]]}
    assert [line["raised"] for line in lines(tmp_path / "broken", "end", rank=1)] == [True]


def record_unbroken(ctx, folder):
    record(ctx, folder, optimizer="sharded")


@pytest.mark.parametrize("folder", ["file", "s3://bucket/run", ""])
def test_a_bad_folder_is_refused_before_any_rank_starts(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    status, output = command("run", "--record", folder, "file")
    assert status == 2 and output.count("\n") == 1 and "no local folder" in output
    assert os.listdir() == ["file"]


@on_ranks(1)
def test_a_first_step_that_changes_no_weight_makes_no_run_a_resume(ctx, tmp_path):
    def warm_up(run):
        run.optimizer.param_groups[0]["lr"] = 0.01 * (run.step - 1)
        run.samples[0] += offset

    for offset in (0, 1):  # noqa: B007
        record(ctx, tmp_path, warm_up)
    assert verdict(tmp_path, tmp_path / "run-2")[:2] == (1, "inputs")


@on_ranks(1)
def test_a_run_that_was_interrupted_after_saving_is_only_continued_from_its_weights(ctx, tmp_path):
    with (
        recording(tmp_path),
        mock.patch.object(sys, "last_value", KeyboardInterrupt(), create=True),
    ):
        run = Run(ctx).train(3)
        for shift in (1.0, -1.0):  # As for saving an average of the weights first.
            run.module.last.bias.data += shift
            lockstep.save(tmp_path / "saved", run.state)
        run.model._engine.feed.record._writer.close()
    assert lines(tmp_path, "end")[0]["raised"]
    record(ctx, tmp_path, steps=2)
    resume(ctx, tmp_path, tmp_path / "saved", 3, 5)
    assert "steps 1 to 5" in command("report", tmp_path)[1]
    assert "steps 1 to 2" in command("report", tmp_path / "run-2")[1]
