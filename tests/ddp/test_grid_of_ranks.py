"""Tensor and pipeline parallelism of torch's own, and by hand, under the wrapper and optimizers."""

import pytest
import torch
import torch.distributed as dist
from oracle import ADAM, data, loss, mean_gradients, seeded, simple
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleavedZeroBubble
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lockstep
from lockstep.optim import DistributedFusedAdam, FusedAdam
from lockstep.testing import on_ranks

optimizers = pytest.mark.parametrize("kind", [FusedAdam, DistributedFusedAdam])


def block():
    return nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 5))


def plain_step(plain, optimizer, work, step):
    mean_gradients(plain, work, range(2), step, 2)
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 2.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm


@on_ranks(dp=2, tp=2)
@optimizers
def test_torchs_tensor_parallelism(ctx, kind):
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    model = lockstep.DDP(parallelize_module(seeded(block), ctx.mesh["tp"], plan))
    optimizer = kind(model.parameters(), **ADAM, max_grad_norm=2.0)
    plain = seeded(block)
    theirs = torch.optim.AdamW(plain.parameters(), **ADAM)
    for step in range(3):
        simple(model, ctx.dp_pg.rank(), step)
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(
            optimizer.last_grad_norm, plain_step(plain, theirs, simple, step)
        )
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(plain.parameters()))


@on_ranks(dp=2, pp=2)
@pytest.mark.parametrize("kind", [FusedAdam, DistributedFusedAdam, torch.optim.AdamW])
def test_torchs_pipelining_with_a_tied_weight(ctx, kind):
    def build():
        stages = nn.Sequential(block(), block())
        stages[1][3].weight = stages[0][3].weight
        return stages

    index, plain = ctx.pp_pg.rank(), seeded(build)
    part = seeded(build)[index]
    part[3].weight.data += index  # The tie must take the first stage's value.
    lockstep.mark_tied({"head": part[3].weight})
    model = lockstep.DDP(part)
    clipping = kind is not torch.optim.AdamW
    optimizer = kind(model.parameters(), **ADAM, **({"max_grad_norm": 2.0} if clipping else {}))
    theirs = torch.optim.AdamW(plain.parameters(), **ADAM)
    stage = PipelineStage(model, index, 2, ctx.device, group=ctx.pp_pg)
    schedule = ScheduleGPipe(stage, 3, lambda y, _: loss(y), scale_grads=False)
    for step in range(3):
        x = data(plain, ctx.dp_pg.rank(), step)
        schedule.step(target=x) if index else schedule.step(x)
        optimizer.step()
        if clipping:
            optimizer.zero_grad()
            norm = plain_step(plain, theirs, simple, step)
            torch.testing.assert_close(optimizer.last_grad_norm, norm)
        else:  # Gradients that are never cleared must not be summed over the stages twice.
            mean_gradients(plain, simple, range(2), step, 2)
            theirs.step()
    torch.testing.assert_close(part.state_dict(), plain[index].state_dict())

    part[3].weight.data[0, 0] += index
    with pytest.raises(lockstep.DivergenceError, match="stages' copies of a tied weight") as caught:
        optimizer.step()
    assert caught.value.tensors == ["head"]


@on_ranks(dp=2, pp=2)
@optimizers
def test_torchs_zero_bubble_schedule(ctx, kind):
    def build():
        return nn.Sequential(*(block() for _ in range(4)))

    plain, mine = seeded(build), [ctx.pp_pg.rank(), 2 + ctx.pp_pg.rank()]
    parts = nn.ModuleDict({str(index): lockstep.DDP(seeded(build)[index]) for index in mine})
    optimizer = kind(parts.parameters(), **ADAM, max_grad_norm=2.0)
    theirs = torch.optim.AdamW(plain.parameters(), **ADAM)
    stages = [PipelineStage(m, int(i), 4, ctx.device, group=ctx.pp_pg) for i, m in parts.items()]
    schedule = ScheduleInterleavedZeroBubble(stages, 3, lambda y, _: loss(y), scale_grads=False)
    for step in range(3):
        x = data(plain, ctx.dp_pg.rank(), step)
        schedule.step(target=x) if ctx.pp_pg.rank() else schedule.step(x)
        optimizer.step()
        optimizer.zero_grad()
        plain_step(plain, theirs, simple, step)
    for index, part in parts.items():
        torch.testing.assert_close(part.module.state_dict(), plain[int(index)].state_dict())


class ByHand(nn.Module):
    """A norm that each tensor-parallel rank copies, and a layer whose rows they split."""

    def __init__(self, rows=slice(None), group=None):
        super().__init__()
        self.norm, self.group = nn.LayerNorm(5), group
        self.weight = nn.Parameter(torch.randn(8, 5)[rows].clone())

    def forward(self, x):
        hidden = self.norm(x)
        if self.group is not None:
            hidden.register_hook(self.add_up)
        return hidden @ self.weight.T

    def add_up(self, grad):
        dist.all_reduce(total := grad.clone(), group=self.group)
        return total


def split_by_hand(ctx, mark=True):
    rows = slice(4 * ctx.tp_pg.rank(), 4 * ctx.tp_pg.rank() + 4)
    model = lockstep.DDP(seeded(lambda: ByHand(rows, ctx.tp_pg)))
    if mark:
        lockstep.mark_sharded(model.module.weight)
    return model, rows


@on_ranks(dp=2, tp=2)
@optimizers
def test_marked_shards_count_in_the_norm_and_copies_count_once(ctx, kind):
    (model, rows), plain = split_by_hand(ctx), seeded(ByHand)
    optimizer = kind(model.parameters(), **ADAM, max_grad_norm=2.0)
    theirs = torch.optim.AdamW(plain.parameters(), **ADAM)
    for step in range(3):
        simple(model, ctx.dp_pg.rank(), step)
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(
            optimizer.last_grad_norm, plain_step(plain, theirs, simple, step)
        )
    torch.testing.assert_close(model.module.weight, plain.weight[rows])


@on_ranks(dp=2, tp=2)
def test_the_fault_that_bloom_had(ctx):
    """Only the first tensor-parallel rank clips the norm's gradient. Replicas still agree."""
    model, _ = split_by_hand(ctx)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with pytest.raises(lockstep.DivergenceError, match="tensor-parallel ranks' copies") as caught:
        for step in range(3):
            simple(model, ctx.dp_pg.rank(), step)
            if ctx.tp_pg.rank() == 0:
                nn.utils.clip_grad_norm_(model.module.norm.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert (caught.value.step, caught.value.tensors) == (2, ["norm.weight", "norm.bias"])
    assert caught.value.ranks == dist.get_process_group_ranks(ctx.tp_pg)
    lockstep.assert_synced(model)

    with pytest.raises(lockstep.DivergenceError, match="mark_sharded"):
        simple(split_by_hand(ctx, mark=False)[0], 0, 0)


@on_ranks(pp=2)
def test_a_tie_that_does_not_match(ctx):
    weight = nn.Parameter(torch.ones(1 + ctx.rank))
    with pytest.raises(ValueError, match=r"\(1,\) on rank 0 and .*\(2,\) on rank 1"):
        lockstep.mark_tied({"head": weight})
    with pytest.raises(ValueError, match="at least two stages"):
        lockstep.mark_tied({"head": weight} if ctx.rank else {})


@on_ranks(pp=2)
def test_a_frozen_stage_adds_nothing_to_the_norm(ctx):
    weight = nn.Parameter(torch.ones(4), requires_grad=ctx.rank == 1)
    optimizer = FusedAdam([weight], max_grad_norm=1.0)
    if ctx.rank:
        weight.sum().backward()
    optimizer.step()
    assert ctx.rank == 0 or optimizer.last_grad_norm == 2
