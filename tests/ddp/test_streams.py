"""Races between CUDA streams, provoked by holding one stream up."""

import pytest
import torch
from torch import nn

import lockstep
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks

DELAY = 100_000_000  # GPU cycles: tens of milliseconds.
SIZE = 1 << 18


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(DELAY)
        return grad.clone()


class Branches(nn.Module):
    """The gradient of weight `i` is `value + i` everywhere. Each branch may have its own stream."""

    def __init__(self, count, size=SIZE):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, device="cuda") for _ in range(count))

    def forward(self, value, streams=None, slow=()):
        main, parts = torch.cuda.current_stream(), []
        for index, weight in enumerate(self.weights):
            stream = streams[index] if streams else main
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                part = (weight * float(value + index)).sum()
                parts.append(SlowBackward.apply(part) if index in slow else part)
        for stream in streams or ():
            main.wait_stream(stream)
        return sum(parts)


def check_steps(ctx, model, sharded, after_backward=lambda: None, **options):
    """Read each gradient, or each update, with nothing in between to wait for."""
    if sharded:
        # With these settings a step subtracts g / (|g| + 8), which tells every g apart.
        optimizer = DistributedFusedAdam(model.parameters(), lr=1, betas=(0, 0), eps=8)
    for step in range(4):
        before = [p.detach().clone() for p in model.parameters()]
        model(10 * step + 2 * ctx.rank, **options).backward()
        after_backward()
        if sharded:
            optimizer.step()
            seen = [old - p.detach() for old, p in zip(before, model.parameters(), strict=True)]
        else:
            seen = [p.grad.clone() for p in model.parameters()]
        for index, values in enumerate(seen):
            mean = 10 * step + 1 + index
            wanted = torch.full_like(values, mean / (mean + 8) if sharded else mean)
            torch.testing.assert_close(values, wanted, rtol=0, atol=1e-5 if sharded else 0)
        model.zero_grad()


both = pytest.mark.parametrize("sharded", [False, True])


@on_ranks(2, device="cuda")
@both
def test_built_on_one_stream_and_run_on_another(ctx, sharded):
    with torch.cuda.stream(torch.cuda.Stream()):
        model = lockstep.DDP(Branches(2))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check_steps(ctx, model, sharded, slow=[0, 1] if ctx.rank else [])


@on_ranks(2, device="cuda")
@both
def test_a_bucket_waits_for_every_producer(ctx, sharded):
    # Backward reaches the slow branch first, and the bucket is launched on the other's stream.
    model = lockstep.DDP(Branches(2), bucket_cap_mb=25)
    check_steps(ctx, model, sharded, streams=[torch.cuda.Stream(), torch.cuda.Stream()], slow=[1])


@on_ranks(2, device="cuda")
def test_a_gradient_is_not_reused_while_another_stream_reads_it(ctx):
    # The bucket of branches 2 and 1 is packed late, on 1's stream. Meanwhile branch 0 allocates
    # its gradient on 2's stream, where 2's gradient has just been freed.
    shared = torch.cuda.Stream()
    model = lockstep.DDP(Branches(3), bucket_cap_mb=2 * 4 * SIZE / 2**20)
    check_steps(ctx, model, True, streams=[shared, torch.cuda.Stream(), shared], slow=[1])


@on_ranks(2, device="cuda")
@both
def test_a_bucket_is_not_reused_while_in_flight(ctx, sharded):
    # The buffer comes from the side stream's pool, and is freed while rank 1 is still late.
    side, size = torch.cuda.Stream(), 16 << 20

    def litter():
        with torch.cuda.stream(side):
            return [torch.full((size,), torch.nan, device="cuda") for _ in range(8)]

    model = lockstep.DDP(Branches(1, size))
    check_steps(ctx, model, sharded, litter, streams=[side], slow=[0] if ctx.rank else [])


@on_ranks(2, device="cuda")
@both
def test_large_gradients_are_read_at_once(ctx, sharded):
    model = lockstep.DDP(Branches(4, size=16 << 20), bucket_cap_mb=1e-5)
    check_steps(ctx, model, sharded, slow=[0] if ctx.rank else [])


@on_ranks(2, device="cuda", group_timeout=20)
def test_a_rank_may_wait_for_its_gpu_while_the_other_launches_nothing(ctx):
    model = lockstep.DDP(Branches(4), bucket_cap_mb=1e-5)
    model.module.weights[0].register_hook(lambda grad: torch.cuda.synchronize())
    for step in range(3):
        model.zero_grad()
        # Only rank 1's first bucket is complete before its backward ends.
        idle = (ctx.rank, step) == (1, 2)
        (model.module.weights[3].sum() * 0 if idle else model(1)).backward()
    assert model.module.weights[0].grad[0].item() == 0.5


@on_ranks(2, device="cuda")
@both
def test_a_step_never_waits_for_the_gpu(ctx, sharded):
    model = lockstep.DDP(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).cuda().bfloat16())
    kind = DistributedFusedAdam if sharded else lockstep.optim.FusedAdam
    optimizer = kind(model.parameters(), max_grad_norm=0.1)
    x = torch.randn(4, 8, device="cuda", dtype=torch.bfloat16)
    try:
        for step in range(5):
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    lockstep.assert_synced(model)
