"""Kills, full disks, slow disks, damage and the wrong checkpoint."""

import contextlib
import errno
import itertools
import os
import pickle
import resource
import shutil
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lockstep
from checkpoint.common import OPTIMIZERS, Net, assert_equal, build, data_files, snapshot, train
from lockstep import CheckpointError
from lockstep.checkpoint import manifest, writing
from lockstep.testing import on_ranks, run_ranks

DISK_CALLS = ("fsync", "replace", "unlink", "mkdir", "rmdir")


def numbered(number):
    return {"number": number, "weights": torch.full((40_000,), number)}


def number_in(path):
    """Which of the `numbered` states is at `path`, or None."""
    try:
        loaded = lockstep.load(path, numbered(-1))
    except FileNotFoundError:
        return None
    assert_equal(loaded, numbered(loaded["number"]))
    return loaded["number"]


@contextlib.contextmanager
def before_disk_calls(action):
    def preceded(function):
        def call(*args, **kwargs):
            action()
            return function(*args, **kwargs)

        return call

    with (
        mock.patch.multiple(os, **{name: preceded(getattr(os, name)) for name in DISK_CALLS}),
        mock.patch.object(writing, "Chunk", preceded(manifest.Chunk)),  # In mid-file.
    ):
        yield


@pytest.mark.parametrize("before", ["nothing", "a directory", "a checkpoint"])
def test_at_every_moment_the_disk_has_the_old_or_the_new(tmp_path, before):
    live, moments = tmp_path / "live", []
    live.mkdir()
    if before == "a checkpoint":
        lockstep.save(live / "run", numbered(1))
    elif before == "a directory":
        (live / "run").mkdir()

    def look():
        files = (file for file in live.rglob("*") if file.is_file())
        moments.append({file.relative_to(live): file.read_bytes() for file in files})

    with before_disk_calls(look):
        lockstep.save(live / "run", numbered(2))
    found = []
    for index, files in enumerate(moments):
        root = tmp_path / str(index)
        for name, data in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        found.append(number_in(root / "run"))
        if before == "nothing":
            assert (root / "run").exists() == (found[-1] == 2)
        lockstep.save(root / "run", numbered(3))
        assert os.listdir(root) == ["run"] and len(os.listdir(root / "run")) == 2
    old = 1 if before == "a checkpoint" else None
    assert [number for number, _ in itertools.groupby(found)] == [old, 2]


def test_everything_is_on_the_disk_before_the_commit(tmp_path):
    events, fsync, replace = [], os.fsync, os.replace
    with mock.patch.multiple(
        os,
        fsync=lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)),
        replace=lambda *paths: (events.append("commit"), replace(*paths)),
    ):
        lockstep.save(tmp_path, numbered(1))
    commit = events.index("commit")
    assert {file.stat().st_ino for file in (tmp_path, *tmp_path.iterdir())} <= {*events[:commit]}
    assert tmp_path.stat().st_ino in events[commit:]


@pytest.mark.parametrize("victim", [0, 1])
@on_ranks(2)
def test_a_disk_that_fills_at_any_moment_on_any_rank(ctx, tmp_path, victim):
    def fill():
        if ctx.rank == victim and next(calls) == moment:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    failures = 0
    for moment in range(22):  # noqa: B007
        lockstep.save(tmp_path, numbered(1))
        calls, outcome = itertools.count(), "saved"
        try:
            with before_disk_calls(fill):
                lockstep.save(tmp_path, numbered(2))
        except CheckpointError as error:
            assert f"on rank {victim}" in str(error) and "No space left" in str(error)
            assert len(os.listdir(tmp_path)) == 3
            outcome, failures = str(error), failures + 1
        allowed = [2] if outcome == "saved" else [1] if "unchanged" in outcome else [1, 2]
        assert number_in(tmp_path) in allowed
        if outcome == "saved" and failures:
            break
    assert failures >= 3 and outcome == "saved"


@on_ranks(2)
def test_a_write_that_the_system_cuts_short(ctx, tmp_path):
    lockstep.save(tmp_path, numbered(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        if ctx.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        with pytest.raises(CheckpointError, match=r"on rank 1: writing .*-1\.data failed"):
            lockstep.save(tmp_path, numbered(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert number_in(tmp_path) == 1


def die_while_saving(ctx, path):
    lockstep.save(path, numbered(1))
    with before_disk_calls(lambda: ctx.rank == 1 and os.kill(os.getpid(), signal.SIGKILL)):
        lockstep.save(path, numbered(2))


def test_a_rank_that_is_killed_is_named_and_the_old_checkpoint_stays(tmp_path):
    survivor, victim = run_ranks(die_while_saving, 2, tmp_path, group_timeout=4)
    assert victim.exitcode == -signal.SIGKILL
    assert isinstance(survivor.error, lockstep.OutOfStepError) and survivor.error.ranks == [1]
    assert number_in(tmp_path) == 1


@on_ranks(2, group_timeout=2)
def test_a_slow_disk_is_waited_for_and_a_stuck_one_is_named(ctx, tmp_path):
    start = time.monotonic()
    with before_disk_calls(lambda: time.sleep(0.6 * ctx.rank)):
        lockstep.save(tmp_path, numbered(1))
    assert time.monotonic() - start > 2 and number_in(tmp_path) == 1
    with (
        before_disk_calls(lambda: time.sleep(3 * ctx.rank)),
        pytest.raises(lockstep.OutOfStepError, match="rank 1 made no progress for 2 s"),
    ):
        lockstep.save(tmp_path, numbered(2))


@on_ranks(2)
def test_ranks_that_disagree_on_the_call(ctx, tmp_path):
    with pytest.raises(CheckpointError, match="different paths"):
        lockstep.save(tmp_path / str(ctx.rank), numbered(1))
    with pytest.raises(CheckpointError, match=r"on rank 1: cannot save 'config/hook'"):
        lockstep.save(tmp_path / "run", {"config": {"hook": print if ctx.rank else None}})
    state = build("sharded")
    with pytest.raises(CheckpointError, match="do not add up"):
        lockstep.save(tmp_path / "run", {f"optimizer {ctx.rank}": state["optimizer"]})
    assert not os.listdir(tmp_path)
    with pytest.raises(lockstep.OutOfStepError, match=r"lockstep\.save\(\)"):
        (lockstep.save if ctx.rank else lockstep.load)(tmp_path, numbered(1))


@pytest.mark.parametrize("passed", ["model", "module", "optimizer", "weights"])
@on_ranks(3, device=["cpu", "cuda"])
def test_a_diverged_run_is_not_written(ctx, tmp_path, passed):
    state = build("fused", device=ctx.device)
    train(state, range(2))
    state["module"] = state["model"].module
    state["weights"] = state["module"].state_dict()
    if ctx.rank == 2:
        state["module"].conv.bias.data[3] += 1
    with pytest.raises(lockstep.DivergenceError) as caught:
        lockstep.save(tmp_path / "run", {passed: state[passed]})
    assert (caught.value.tensors, caught.value.ranks) == (["conv.bias"], [2])
    assert not os.listdir(tmp_path)


def test_files_that_are_not_ours_are_left_alone(tmp_path):
    theirs = ["notes.txt", "lockstep-notes.data", "manifest.json"]
    for name in theirs:
        (tmp_path / name).write_text(name)
    assert number_in(tmp_path) is None
    lockstep.save(tmp_path, numbered(1))
    lockstep.save(tmp_path, numbered(2))
    with pytest.raises(CheckpointError, match="is a file"):
        lockstep.save(tmp_path / "notes.txt", numbered(1))
    assert [(tmp_path / name).read_text() for name in theirs] == theirs


def test_a_link_is_followed_and_a_checkpoint_can_be_moved(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    lockstep.save(tmp_path / "link", numbered(1))
    (tmp_path / "real").rename(tmp_path / "moved")
    assert number_in(tmp_path / "moved") == 1


# Loading


def flip(file, where):
    data = bytearray(file.read_bytes())
    data[int(where * (len(data) - 1))] ^= 1
    file.write_bytes(data)


DAMAGE = [
    *(lambda file, where=where: flip(file, where) for where in (0, 0.31, 0.77, 1)),
    lambda file: file.write_bytes(file.read_bytes()[:-1]),
    lambda file: file.write_bytes(file.read_bytes() + b"\n"),
    lambda file: file.write_bytes(b""),
    lambda file: file.unlink(),
]


@on_ranks(2, device=["cpu", "cuda"])
def test_damage_is_named_on_every_rank_before_anything_changes(ctx, tmp_path):
    state = build("sharded", device=ctx.device, dtype=torch.bfloat16)
    train(state, range(1))
    lockstep.save(tmp_path / "good", state)
    train(state, range(1))
    before = snapshot(state), torch.get_rng_state()
    for name, damage in itertools.product(sorted(os.listdir(tmp_path / "good")), DAMAGE):
        if ctx.rank == 0:
            shutil.copytree(tmp_path / "good", tmp_path / "bad", dirs_exist_ok=True)
            damage(tmp_path / "bad" / name)
        with pytest.raises(CheckpointError, match=name) as caught:
            lockstep.load(tmp_path / "bad", state)
        assert not isinstance(caught.value, FileNotFoundError)
    assert_equal((snapshot(state), torch.get_rng_state()), before)


@on_ranks(2)
def test_no_checkpoint_is_told_apart(ctx, tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint at") as caught:
        lockstep.load(tmp_path / "run", {})
    assert isinstance(caught.value, FileNotFoundError)


def test_a_newer_format_is_refused(tmp_path):
    lockstep.save(tmp_path, numbered(1))
    file = tmp_path / "lockstep.json"
    file.write_text(file.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(CheckpointError, match=r"lockstep.json has format version 2.*Upgrade"):
        number_in(tmp_path)


def untied_then_tied(model):
    model.twin.bias = model.module.bias


def two_groups(model):
    first, *rest = model.parameters()
    return torch.optim.AdamW([{"params": rest}, {"params": [first]}])


class Picky:
    def state_dict(self):
        return {"mine": True}

    def load_state_dict(self, state):
        state["mine"]


@pytest.mark.parametrize(
    ("edit", "entries", "message"),
    [
        (lambda m: setattr(m, "conv", nn.Conv2d(3, 17, 1)), None, r"conv.weight.*\(17, 3, 1, 1\)"),
        (lambda m: setattr(m, "more", nn.Linear(1, 1)), None, "has no 'more.weight'"),
        (lambda m: delattr(m, "mask"), None, "'model/mask', which no rank has"),
        (lambda m: setattr(m, "mask", m.mask.float()), None, "torch.bool of shape"),
        (untied_then_tied, None, "twin.bias' is tied"),
        (None, lambda m: {"optimizer": torch.optim.SGD(m.parameters())}, "of Adam, not of SGD"),
        (None, lambda m: {"optimizer": two_groups(m)}, "'gain' was in parameter group 0"),
        (None, lambda m: {"optimizer": OPTIMIZERS["fused"]([m.gain])}, "params/frozen"),
        (None, lambda m: {"optimizer": None}, "is a value here, but was an optimizer"),
        (None, lambda m: {"epoch": 0}, "has no 'epoch', only 'model', "),
        (None, lambda m: {"other": Picky()}, "'other' refused its saved state"),
    ],
)
@on_ranks(2)
def test_a_checkpoint_that_does_not_fit_changes_nothing(ctx, tmp_path, edit, entries, message):
    state = build("torch", wrap=False)
    train(state, range(1))
    lockstep.save(tmp_path, state | {"scaler": torch.amp.GradScaler("cpu", 8.0), "other": {}})
    model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0)
    if edit and (ctx.rank == 1 or "no rank" in message):
        edit(model)
    before = lockstep.fingerprint(model), scaler.state_dict()
    with pytest.raises(CheckpointError, match=message):
        lockstep.load(
            tmp_path, {"model": model, "scaler": scaler} | (entries(model) if entries else {})
        )
    assert (lockstep.fingerprint(model), scaler.state_dict()) == before
    dist.barrier()


def test_loading_never_unpickles(tmp_path):
    state = build("torch", wrap=False)
    train(state, range(1))
    lockstep.save(tmp_path, state | {"tags": {1, 2}})
    assert len(data_files(tmp_path)) == 1
    with (
        mock.patch.multiple(pickle, load=None, loads=None, Unpickler=None),
        mock.patch.object(torch, "load", None),
    ):
        assert lockstep.load(tmp_path, state | {"tags": None})["tags"] == {1, 2}
