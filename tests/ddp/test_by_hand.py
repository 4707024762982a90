"""Gradients that are assigned to `.grad`, and never pass through a backward."""

import pytest
import torch
from oracle import ADAM, SETUPS, Layers, Trial, data, loss, mean_gradients, seeded, simple

import lockstep
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks


def assign(model, params, rank, step):
    grads = torch.autograd.grad(loss(model(data(model, rank, step))), params)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def assign_all(model, rank, step):
    assign(model, list(model.parameters()), rank, step)


def assign_functional(model, rank, step):
    weights = dict(model.requires_grad_(False).module.named_parameters())
    x = data(model, rank, step)
    grads = torch.func.grad(lambda w: loss(torch.func.functional_call(model.module, w, x)))(weights)
    for name, weight in weights.items():
        weight.grad = grads[name]


def frozen():
    return Layers().requires_grad_(False)


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize(("build", "work"), [(Layers, assign_all), (frozen, assign_functional)])
def test_any_optimizer_steps_on_their_mean(ctx, build, work):
    for setup in SETUPS:
        trial = Trial(ctx, setup, build)
        for step in range(3):
            work(trial.model, ctx.rank, step)
            mean_gradients(trial.plain, work, range(2), step, 2)
            trial.update()
            trial.both(torch.nn.Module.zero_grad)


@on_ranks(2)
def test_a_step_is_local_when_nothing_was_assigned(ctx):
    model = lockstep.DDP(Layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    simple(model, ctx.rank, 0)
    if ctx.rank == 0:
        model(data(model, 0))
        optimizer.step()
        with model.no_sync():
            simple(model, 0, 1)
        optimizer.step()
    lockstep.assert_synced(model)  # A sync on rank 0 would have met this call instead.


@on_ranks(2)
@pytest.mark.parametrize("shard_grads", [True, False])
def test_two_sharded_optimizers_in_turn(ctx, shard_grads):
    model, plain = lockstep.DDP(seeded(Layers)), seeded(Layers)
    ours = {
        letter: DistributedFusedAdam(layer.parameters(), **ADAM, shard_grads=shard_grads)
        for letter, layer in model.module.named_children()
    }
    theirs = torch.optim.AdamW(plain.parameters(), **ADAM)
    for step, letter in enumerate("abab"):

        def work(m, rank, step, letter=letter):
            assign(m, list(m.get_submodule(letter).parameters()), rank, step)

        work(model.module, ctx.rank, step)
        mean_gradients(plain, work, range(2), step, 2)
        for optimizer in (ours[letter], theirs):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(model.module.state_dict(), plain.state_dict())


@on_ranks(2)
@pytest.mark.parametrize("shard_grads", [True, False])
def test_a_sharded_optimizer_steps_plain_tensors(ctx, shard_grads):
    ours, theirs = torch.zeros(300), torch.zeros(300)
    sharded = DistributedFusedAdam([ours], **ADAM, shard_grads=shard_grads)
    plain = torch.optim.AdamW([theirs], **ADAM)
    for _ in range(3):
        ours.grad, theirs.grad = torch.arange(300.0) * (1 + ctx.rank), torch.arange(300.0) * 1.5
        sharded.step()
        plain.step()
        torch.testing.assert_close(ours, theirs)
