"""What only NCCL shows: deadlocks beside the model's own collectives, and errors in its kernels."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from oracle import Layers, Trial, data, loss, simple

import lockstep
from lockstep.testing import on_ranks, run_ranks


def pool_in_backward(x, host_waits):
    def hook(grad):
        dist.all_reduce(count := torch.ones(1, device=grad.device))
        return grad * (count.item() if host_waits else count) / dist.get_world_size()

    x.register_hook(hook)
    return x


@on_ranks(2, device=["cpu", "cuda"], group_timeout=20)
@pytest.mark.parametrize("first_skip", [0, 3])
@pytest.mark.parametrize("host_waits", [False, True])
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded-tiny"])
def test_a_rank_skips_a_branch_of_a_model_with_collectives(ctx, setup, host_waits, first_skip):
    def work(m, rank, step):
        hidden = m(data(m, rank, step), "a")
        if m is trial.model:
            hidden = pool_in_backward(hidden, host_waits)
        loss(m(hidden, "f" if rank and step >= first_skip else "bcdef")).backward()

    trial = Trial(ctx, setup, lambda: Layers("abcdef"))
    trial.train(work, steps=6)


def die_with_a_collective_queued(ctx):
    model = lockstep.DDP(torch.nn.Linear(1024, 1024, device=ctx.device))
    for step in range(8):
        if step == 3:
            began = time.monotonic()
            torch.cuda._sleep(6_000_000_000 * ctx.rank)
        try:
            model(torch.ones(1024, device=ctx.device)).sum().backward()
        except lockstep.OutOfStepError as error:
            return error.ranks, time.monotonic() - began
        if (step, ctx.rank) == (3, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_peer_that_dies_in_a_collective_is_named_in_time():
    survivor, _ = run_ranks(die_with_a_collective_queued, 2, device="cuda", group_timeout=15)
    assert survivor.ok, survivor.traceback
    assert survivor.value[0] == [1] and survivor.value[1] < 15


@on_ranks(2, device="cuda", group_timeout=40, fresh=True)
def test_the_watchdog_leaves_a_capture_alone(ctx):
    model = lockstep.DDP(Layers().to(ctx.device))
    simple(model, ctx.rank, 0)
    count, graph = torch.zeros(1, device=ctx.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        time.sleep(7)  # The watchdog looks every 2 s, a twentieth of the time-out.
        count += 1
    graph.replay()
    assert count.item() == 1
