"""`accumulate(count=...)`, against one process that takes the mean over all tokens at once."""

import copy

import pytest
import torch
from oracle import SETUPS
from torch import nn

import lockstep
from lockstep.optim import DistributedFusedAdam, FusedAdam
from lockstep.testing import on_ranks


def batches(lengths, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(lengths))
    return [(torch.randn(n, 6, generator=generator) + 1).to(device, dtype) for n in lengths]


def summed_loss(model, tokens):
    return model(tokens).float().square().sum()


@pytest.mark.parametrize("reproducible", [False, True])
@on_ranks([1, 3], device=["cpu", "cuda"])
def test_loops_add_their_means_over_tokens(ctx, reproducible):
    for cap, sharding in SETUPS.values():
        torch.manual_seed(0)
        plain = nn.Linear(6, 5).to(ctx.device)
        model = lockstep.DDP(copy.deepcopy(plain), bucket_cap_mb=cap, reproducible=reproducible)
        # With so large an eps the step is proportional to the gradient.
        adam = {"lr": 100.0, "eps": 1000.0, "weight_decay": 0.0}
        if sharding is None:
            optimizer = torch.optim.AdamW(model.parameters(), **adam)
        else:
            optimizer = DistributedFusedAdam(model.parameters(), **adam, **sharding)
        counted, lengths = [], [[3, 40, 0, 7, 1], [9], [0, 0], [1, 1, 1]]
        for own in (batches(each, ctx.device) for each in lengths):
            for tokens in model.accumulate(
                own, count=lambda t, c=counted: c.append(len(t)) or len(t)
            ):
                summed_loss(model, tokens).backward()
            everything = torch.cat(own)
            (summed_loss(plain, everything) / max(len(everything), 1)).backward()
        assert counted == [n for each in lengths for n in each[ctx.rank :: ctx.world_size]]
        optimizer.step()
        torch.optim.AdamW(plain.parameters(), **adam).step()
        torch.testing.assert_close(model.module.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_ranks(2, device=["cpu", "cuda"])
def test_half_precision_stays_within_half_a_percent(ctx, dtype):
    model = lockstep.DDP(nn.Linear(6, 64, bias=False).to(ctx.device, dtype))
    for lengths in ([900, 700], [37 + n for n in range(60)]):
        own = batches(lengths, ctx.device, dtype)
        for tokens in model.accumulate(own, count=lambda t: t[:, 0].isfinite().sum()):
            model(tokens).float().sum().backward()
        exact = torch.cat(own).double().mean(0).expand(64, 6)
        assert (model.module.weight.grad - exact).norm() < 0.005 * exact.norm()
        model.zero_grad()


@on_ranks(2, device="cuda")
def test_a_total_that_changes_costs_no_new_graph(ctx):
    model = lockstep.DDP(nn.Linear(6, 1, bias=False).to(ctx.device))
    step = lockstep.capture(lambda tokens: model(tokens).sum().backward())
    for total in range(1, 11):
        for tokens in model.accumulate(
            torch.ones(2, 1, 6, device=ctx.device), lambda _, n=total: n
        ):
            step(tokens)
        torch.testing.assert_close(model.module.weight.grad[0, 0].item(), 1 / total)
        model.zero_grad()
    assert step.replays > 5


@on_ranks(2)
def test_bad_counts_are_refused_on_every_rank(ctx):
    model = lockstep.DDP(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"gave \[-1.0\] on rank 1"):
        list(model.accumulate([1, -1], count=int))
    with pytest.raises(TypeError, match="function of a micro-batch"):
        model.accumulate([1], count=5)
    with model.join(), pytest.raises(lockstep.LockstepError, match="inside a Join"):
        model.accumulate([1], count=int)


@pytest.mark.parametrize("reproducible", [False, True])
@on_ranks([1, 2], device=["cpu", "cuda"])
def test_fp16_keeps_small_gradients_of_many_tokens(ctx, reproducible):
    means, tokens = torch.tensor([[0.5, 1e-4, 1e-6, 1e-8]], device=ctx.device), 2**15
    for kind in (torch.optim.AdamW, FusedAdam, DistributedFusedAdam):
        model = lockstep.DDP(nn.Linear(4, 1, bias=False).to(ctx.device), reproducible=reproducible)
        optimizer = kind(model.parameters(), lr=0.0, betas=(0.0, 0.9))
        model, optimizer = lockstep.amp.initialize(model, optimizer, opt_level="O2", loss_scale=2.0)
        for _ in model.accumulate([tokens] * 3, count=int):
            loss = (model(torch.eye(4, device=ctx.device)).T * means).sum() * tokens
            with lockstep.amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        optimizer.step()
        getattr(optimizer, "consolidate_state_dict", int)()
        found = optimizer.state_dict()["state"][0]["exp_avg"].to(ctx.device)
        torch.testing.assert_close(found, means, rtol=0.005, atol=0)
