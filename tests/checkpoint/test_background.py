"""`save(background=True)`."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import lockstep
from checkpoint.common import assert_equal, build, snapshot, train
from checkpoint.test_faults import number_in, numbered
from lockstep import CheckpointError
from lockstep.checkpoint import staging
from lockstep.testing import on_ranks, run_ranks


@contextlib.contextmanager
def writer_held(then=lambda: None):
    """The writer stops at its first fsync until the event is set, and calls `then`."""
    go, fsync = threading.Event(), os.fsync

    def held(descriptor):
        assert go.wait(60)
        then()
        fsync(descriptor)

    with mock.patch.object(os, "fsync", held):
        yield go


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("sharded", torch.bfloat16), ("fused", torch.half), ("torch", None)]
)
@on_ranks([1, 2], device=["cpu", "cuda"])
def test_it_holds_the_moment_of_the_call_while_training_goes_on(ctx, tmp_path, kind, dtype):
    state = build(kind, device=ctx.device, dtype=dtype, last=True)
    for turn in range(2):  # The second one uses the first one's pinned memory.
        train(state, range(2))
        log, expected = [turn, torch.full((3,), turn)], snapshot(state)
        with writer_held() as go:
            future = lockstep.save(tmp_path / "run", state | {"log": log}, background=True)
            log[1] += 5
            log.append("later")
            train(state, range(3))
            assert not future.done()
            go.set()
            assert future.result() is None
        other = build(kind, seed=1, device=ctx.device, dtype=dtype)
        loaded = lockstep.load(tmp_path / "run", other | {"log": None})
        assert_equal([snapshot(other), loaded["log"]], [expected, [turn, torch.full((3,), turn)]])


@on_ranks(4)
def test_shards_that_have_replicas(ctx, tmp_path):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    torch.manual_seed(0)
    model = torch.nn.Linear(512, 512)
    expected = model.weight.detach().clone()
    lockstep.save(tmp_path, {"model": fully_shard(model, mesh=mesh)}, background=True).result()
    lockstep.load(tmp_path, {"model": (plain := torch.nn.Linear(512, 512))})
    assert torch.equal(plain.weight, expected)


@on_ranks(2, device=["cpu", "cuda"])
def test_the_ranks_hold_one_host_copy_between_them(ctx, tmp_path):
    model = lockstep.DDP(torch.nn.Linear(2048, 2048).to(ctx.device))
    state = {"model": model, "optimizer": lockstep.optim.DistributedFusedAdam(model.parameters())}
    with mock.patch.object(staging, "Staged", side_effect=staging.Staged) as staged:
        lockstep.save(tmp_path, state, background=True).result()
    storages = (call.args[2].untyped_storage() for call in staged.call_args_list)
    held = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert 1 <= sum(held.values()) / (3 * model.module.weight.nbytes / 2) < 1.15


@on_ranks(2, device=["cpu", "cuda"])
def test_replicas_that_differ_are_not_written(ctx, tmp_path):
    train(state := build("fused", device=ctx.device), range(1))
    state["model"].module.conv.bias.data[0] += ctx.rank
    with pytest.raises(lockstep.DivergenceError):
        lockstep.save(tmp_path / "run", state, background=True)
    assert not os.listdir(tmp_path)


@on_ranks(2)
def test_a_second_save_and_a_load_wait_for_the_first(ctx, tmp_path):
    with writer_held() as go:
        threading.Timer(0.3, go.set).start()
        first = lockstep.save(tmp_path, numbered(1), background=True)
        lockstep.save(tmp_path, numbered(2), background=True)
        assert first.done() and not first.cancel()
        assert number_in(tmp_path) == 2


@pytest.mark.parametrize("asked", [True, False])
@on_ranks(2)
def test_a_full_disk_on_one_rank_surfaces_on_all_once(ctx, tmp_path, asked):
    lockstep.save(tmp_path, numbered(1))
    with writer_held(disk_full if ctx.rank else lambda: None) as go:
        go.set()
        future = lockstep.save(tmp_path, numbered(2), background=True)
        with pytest.raises(CheckpointError, match=r"on rank 1.*No space left"):
            future.result() if asked else lockstep.save(tmp_path, numbered(3))
    assert number_in(tmp_path) == 1 and len(os.listdir(tmp_path)) == 3


def die_while_writing(ctx, path):
    lockstep.save(path, numbered(1))
    with writer_held(lambda: ctx.rank == 1 and os.kill(os.getpid(), signal.SIGKILL)) as go:
        future = lockstep.save(path, numbered(2) | {"own": torch.tensor(ctx.rank)}, background=True)
        dist.barrier()
        go.set()
        with pytest.raises(CheckpointError) as caught:
            future.result()
    return caught.value.ranks


def test_a_rank_that_dies_is_named_by_the_others_futures(tmp_path):
    outcomes = run_ranks(die_while_writing, 3, tmp_path, group_timeout=8)
    assert [outcome.value for outcome in outcomes] == [[1], None, [1]]
    assert number_in(tmp_path) == 1


ENDS_AT_ONCE = """
import os, sys, time, torch, lockstep
ctx, fsync = lockstep.init(), os.fsync
def slow(descriptor):
    time.sleep(0.2)
    if sys.argv[2] == "full" and ctx.rank == 1:
        raise OSError(28, "No space left")
    fsync(descriptor)
os.fsync = slow
state = {"number": 2, "weights": torch.full((40_000,), 2)}
lockstep.save(sys.argv[1], state, background=True)
ctx.destroy()
"""


@pytest.mark.parametrize(("disk", "status", "number"), [("fine", 0, 2), ("full", 1, 1)])
def test_a_program_that_just_ends_finishes_the_save_or_fails(tmp_path, disk, status, number):
    lockstep.save(tmp_path / "run", numbered(1))
    (script := tmp_path / "train.py").write_text(ENDS_AT_ONCE)
    command = [sys.executable, "-m", "lockstep", "run", "-n", "2", script, tmp_path / "run", disk]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert done.stderr.count("No space left") == 2 * status
    assert number_in(tmp_path / "run") == number


@on_ranks([1, 2], device="cuda")
def test_a_graph_can_be_captured_while_it_writes(ctx, tmp_path):
    state = build("sharded", device=ctx.device, dtype=torch.bfloat16)
    step = lockstep.capture(lambda x: state["model"](x).backward())
    with writer_held(lambda: time.sleep(0.02)) as go:
        go.set()
        for _ in range(6):
            lockstep.save(tmp_path, state, background=True)
            expected = snapshot(state)
            step(torch.randn(4, 3, 5, 5, device=ctx.device))
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        lockstep.load(tmp_path, state)
    assert step.replays
    assert_equal(snapshot(state), expected)
