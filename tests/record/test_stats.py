"""`stats()`, slow ranks, and the profiler. Delays are planted, and dwarf a step's own time."""

import json
import socket
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from oracle import notices
from recorded import DEVICES, WIDTH, Run, command, recording

from lockstep.comm.clock import HostClock
from lockstep.record import stragglers
from lockstep.testing import on_ranks

PARAMETER_BYTES = 3 * (WIDTH + 1) * WIDTH * 4


@pytest.mark.parametrize("optimizer", ["stock", "sharded"])
@on_ranks([1, 2], device=DEVICES)
def test_stats_are_plain_numbers(ctx, optimizer):
    run = Run(ctx, optimizer)
    assert list(run.model.stats().values()) == [0, 0, 0, 0, None]
    run.train(5, lambda run: time.sleep(0.02))
    float(run.module.first.weight.detach().sum())  # The GPU has caught up.
    stats = json.loads(json.dumps(run.model.stats()))
    assert stats["steps"] == 5 and run.model.stats(steps=2)["steps"] == 2
    assert stats["step_ms"] > 19 and 0 <= stats["wait_ms"] <= stats["step_ms"]
    # An all-reduce on two ranks sends each byte once. Shards are padded.
    least = PARAMETER_BYTES * (ctx.world_size - 1)
    assert least <= stats["bytes_sent"] <= least * (1.4 if optimizer == "sharded" else 1.05)
    with pytest.raises(ValueError, match="from 1 to 100"):
        run.model.stats(0)


@on_ranks(3, device=DEVICES)
def test_a_slow_rank_is_named_once_and_all_ranks_agree(ctx, tmp_path):
    with notices() as said, mock.patch.object(stragglers, "_named", set()), recording(tmp_path):
        run = Run(ctx, "sharded").train(45, lambda run: time.sleep(0.1 * (ctx.rank == 2)))
        stats = run.model.stats(20)
    assert stats["slowest_rank"] == 2
    assert (stats["wait_ms"] > stats["step_ms"] / 2) == (ctx.rank != 2)
    assert [f"rank 2 on {socket.gethostname()} by" in text for text in said] == [True] * (
        not ctx.rank
    )
    assert f"slow rank      rank 2 on {socket.gethostname()}, by" in command("report", tmp_path)[1]


def verdicts(busy):
    """For each window of a table of each rank's busy milliseconds in each step."""
    steps = busy.max(axis=0)
    for first in range(0, busy.shape[1], stragglers.WINDOW):
        window = slice(first, first + stragglers.WINDOW)
        profiles = [
            stragglers.profile(np.c_[steps, steps - own, steps > 0][window]) for own in busy
        ]
        yield stragglers.lateness(np.array(profiles))


def persistent(busy):
    found = list(verdicts(busy))
    runs = zip(*(found[i:] for i in range(stragglers.PERSISTENT)), strict=False)
    return {rank for run in runs for rank in set.intersection(*map(set, run))}


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_what_is_no_straggler(ranks):
    random = np.random.default_rng(0)
    jitter = random.lognormal(np.log(100), 0.3, (ranks, 2000))
    assert not persistent(jitter)
    steady = random.normal(100, 1, (ranks, 300))
    warm_up, logging, small, slow = (steady.copy() for _ in range(4))
    warm_up[1, :15] += 5000
    logging[0, ::2] += 300
    small[1] += 4
    slow[1, 100:] += 25
    assert persistent(warm_up) == persistent(logging) == persistent(small) == set()
    assert persistent(slow) == {1}
    assert list(verdicts(slow))[-1][1] == pytest.approx(25, abs=3)


@on_ranks(4)
def test_a_rank_with_more_micro_batches_is_no_straggler(ctx):
    run = Run(ctx)
    run.module.register_forward_hook(lambda *_: time.sleep(0.03))
    with mock.patch("recorded.MICROBATCHES", 5):
        assert run.train(20).model.stats()["slowest_rank"] is None


@on_ranks(2, device="cuda")
def test_on_a_gpu_the_times_are_the_devices(ctx):
    run = Run(ctx).train(3)
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    begin.record()
    run.train(8, lambda run: torch.cuda._sleep(100_000_000 * (1 + ctx.rank)))
    end.record()
    end.synchronize()
    stats = run.model.stats(5)
    assert stats["step_ms"] == pytest.approx(begin.elapsed_time(end) / 5, rel=0.3)


@on_ranks(2, device=DEVICES)
def test_the_profiler_shows_our_work(ctx, tmp_path):
    with recording(tmp_path):
        run = Run(ctx, "sharded").train(2)
        with mock.patch("torch.profiler.record_function", side_effect=AssertionError):
            run.train(3)
        with torch.profiler.profile() as profile:
            run.train(4)
    names = """sync_gradients pack_bucket unpack_bucket reduce_scatter all_gather control_all_reduce
        wait hash_weights gradient_norm update_weights record"""
    assert {f"lockstep::{name}" for name in names.split()} <= {e.name for e in profile.events()}


@on_ranks(4)
def test_waits_in_another_group_and_in_a_comm_hook_are_no_work(ctx):
    def slow_hook(state, bucket):
        future = torch.futures.Future()
        threading.Timer(0.03, future.set_result, [bucket.buffer()]).start()
        return future

    pair, run = Run(ctx, process_group=dist.new_subgroups(2)[0]), Run(ctx)
    pair.model.register_comm_hook(None, slow_hook)

    def before(_):
        time.sleep(0.06 * (ctx.rank == 3))
        pair.model(torch.ones(1, WIDTH)).backward()

    run.train(20, before)  # Rank 3 has fewer micro-batches than the first two.
    assert list(run.model._monitor.timeline.stragglers.late) == [3]
    assert run.model.stats()["wait_ms"] > 25


@on_ranks(2, fresh=True)
def test_an_error_of_the_device_is_not_blamed_on_a_peer(ctx):
    run = Run(ctx).train(1)
    failing = mock.patch.object(HostClock, "waited_since", side_effect=RuntimeError("CUDA error"))
    with failing, pytest.raises(RuntimeError, match=r"^CUDA error"):
        run.train(2)
