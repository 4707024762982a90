"""Gradients that are assigned to `.grad`, and never pass through a backward."""

import pytest
import torch
from oracle import ADAM, SETUPS, Layers, Trial, data, loss, mean_gradients, seeded, simple

import lockstep
from lockstep import _torch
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
@pytest.mark.parametrize("clear", [lambda m: None, lambda m: m.zero_grad(set_to_none=False)])
def test_in_a_closure_and_over_old_gradients(ctx, clear):
    trial = Trial(ctx, "ddp")
    trial.train(steps=1)
    trial.new_optimizers()
    for step in range(3):
        trial.optimizer.step(lambda step=step: assign_all(trial.model, ctx.rank, step))
        clear(trial.model)
        trial.plain.zero_grad()
        mean_gradients(trial.plain, assign_all, range(2), step, 2)
        trial.plain_optimizer.step()
        trial.check_weights()


@on_ranks(2)
def test_what_one_rank_may_do_alone_starts_no_sync(ctx):
    model = lockstep.DDP(Layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    if ctx.rank == 0:
        model(data(model, 0))
    for param in model.parameters():  # As torch.distributed.checkpoint makes an optimizer's state.
        param.grad = torch.zeros_like(param)
    optimizer.step()
    simple(model, ctx.rank, 0)
    if ctx.rank == 0:
        torch.autograd.grad(loss(model(data(model, 0))), model.module.a.bias)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        with model.no_sync():
            assign_all(model, 0, 1)
            optimizer.step()
    lockstep.assert_synced(model)  # A sync on rank 0 would have paired with this call.


@on_ranks(2)
def test_zeros_for_unused_parameters_do_not_repeat_a_hooks_sum(ctx):
    def add(_, bucket):
        return torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future()

    model = lockstep.DDP(Layers())
    model.register_comm_hook(None, add)
    optimizer = DistributedFusedAdam(model.parameters(), shard_grads=False)
    model.module.a.bias.sum().backward()
    model.module.b.bias.grad = torch.zeros(5)
    optimizer.step()
    assert model.module.a.bias.grad.tolist() == [2] * 5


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


@on_ranks(1, fresh=True)
def test_the_step_hook_does_not_count_as_a_users(ctx):
    """For those, amp goes over all the weights three more times."""
    optimizer = torch.optim.SGD(lockstep.DDP(Layers()).parameters())
    with _torch.inside_step_hooks(optimizer, print, print) as hooked:
        assert not hooked
