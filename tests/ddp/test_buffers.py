"""Buffers follow the first rank, as under torch's DDP, and nothing that is in use is lost."""

import pytest
import torch
import torch.distributed as dist
from oracle import late_verdicts, notices
from torch import nn

import lockstep
from lockstep.testing import on_ranks


class Counting(nn.Linear):
    def __init__(self, persistent):
        super().__init__(2, 1)
        self.register_buffer("counts", torch.zeros(2), persistent=persistent)
        self.register_buffer("mask", torch.ones(2), persistent=not persistent)

    def forward(self, x, expert):
        self.counts[expert] += 8
        return super().forward(x * self.mask).sum() * self.counts.sum()


def add_up(counts):
    dist.all_reduce(counts)


def log_something_else(counts):
    dist.all_reduce(counts.new_ones(1))


def add_up_and_clear(counts):
    dist.all_reduce(counts)
    seen = counts.clone()
    counts.data.zero_()
    return seen


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("use", [add_up, add_up_and_clear, log_something_else, torch.clone])
def test_scratch_buffers_are_as_under_torchs_ddp(ctx, use):
    def history(wrap):
        model, found = wrap(Counting(persistent=False).to(ctx.device)), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for _ in range(4):
            model(torch.ones(2, device=ctx.device), ctx.rank).backward()
            optimizer.step()
            found += [use(model.module.counts), model.module.counts.clone()]
            if wrap is lockstep.DDP:
                lockstep.assert_synced(model)
        return found

    torch.testing.assert_close(history(lockstep.DDP), history(nn.parallel.DistributedDataParallel))


@on_ranks(2)
@pytest.mark.parametrize("late", [False, True])
def test_a_persistent_counter_is_named_and_nothing_else(ctx, late):
    model = lockstep.DDP(nn.ModuleList([Counting(persistent=True), nn.BatchNorm1d(2)]))
    router, norm = model.module
    with notices() as given, late_verdicts(late):
        for step in range(4):
            router(norm(torch.randn(3, 2)), ctx.rank * (step > 0)).backward()
            lockstep.assert_synced(model)
    assert len(given) == 1
    assert "'0.counts'" in given[0] and "persistent=False" in given[0]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("scale", torch.zeros(()))

    def forward(self):
        return self.weight * self.scale


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("retained", [False, True])
def test_a_pending_graph_keeps_the_buffer_that_it_saved(ctx, retained):
    model = lockstep.DDP(Scaled().to(ctx.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(3):
        optimizer.zero_grad()
        model.module.scale.fill_(step + 2 * ctx.rank)
        first = model()
        for output in (first, first if retained else model()):
            output.backward(retain_graph=retained)
        assert model.module.weight.grad.item() == 2 * (step + 1)
        optimizer.step()
        assert model.module.scale.item() == step


@on_ranks(2, device=["cpu", "cuda"])
def test_an_all_reduce_that_leaves_a_ranks_value_as_it_was_is_kept(ctx):
    model = lockstep.DDP(Counting(persistent=False).to(ctx.device))
    counts, x = model.module.counts, torch.ones(2, device=ctx.device)
    for step in range(1, 4):
        counts[1] += ctx.rank
        model(x, 0).backward()
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        with torch.no_grad():
            model(x, 0)
        assert counts.tolist() == [16 * step, step]
