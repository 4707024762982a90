"""Uneven inputs."""

import gc

import pytest
import torch
from oracle import Layers, Trial, data, late_verdicts, loss, mean_gradients, seeded, simple
from torch import nn
from torch.distributed.algorithms.join import Join

import lockstep
from lockstep.compat.apex import optimizers as apex_optimizers
from lockstep.optim import DistributedFusedAdam, FusedAdam
from lockstep.testing import on_ranks, run_ranks


@on_ranks(3, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded-tiny", "sharded-state"])
@pytest.mark.parametrize("count_joined", [True, False])
def test_join(ctx, setup, count_joined):
    uneven_epochs(ctx, setup, count_joined)


@on_ranks(3)
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded-tiny", "sharded-state"])
@pytest.mark.parametrize("count_joined", [True, False])
def test_late_verdicts_do_not_compare_the_steps_at_which_ranks_joined(ctx, setup, count_joined):
    with late_verdicts():
        uneven_epochs(ctx, setup, count_joined)


def uneven_epochs(ctx, setup, count_joined):
    """Two uneven epochs, with momentum, clipping, and a rate and edits that joined ranks miss."""
    trial = Trial(ctx, setup)
    if setup.startswith("ddp"):
        trial.optimizer = torch.optim.Adam(trial.model.parameters(), eps=1.0)
        trial.plain_optimizer = torch.optim.Adam(trial.plain.parameters(), eps=1.0)

    def update(model, optimizer, step):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 0.1 * (step + 1)
        optimizer.step()
        optimizer.zero_grad()
        next(model.parameters()).data.mul_(0.9)

    for batches in ([0, 4, 2], [3, 1, 2]):
        with trial.model.join(divide_by_initial_world_size=count_joined):
            for step in range(batches[ctx.rank]):
                simple(trial.model, ctx.rank, step)
                update(trial.model, trial.optimizer, step)
        for step in range(max(batches)):
            active = [rank for rank, count in enumerate(batches) if step < count]
            mean_gradients(trial.plain, simple, active, step, 3 if count_joined else len(active))
            update(trial.plain, trial.plain_optimizer, step)
        trial.check_weights()


@on_ranks(2)
def test_join_with_two_wrappers_and_with_throwing(ctx):
    first, second = (lockstep.DDP(Layers()) for _ in range(2))
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1, momentum=0.9)
    with Join([second, first]):
        for step in range(1 + 2 * ctx.rank):
            loss(second(first(data(first, ctx.rank, step)))).backward()
            optimizer.step()
            optimizer.zero_grad()
    lockstep.assert_synced([first, second, optimizer])
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        first.join(throw_on_early_termination=True),
    ):
        for step in range(1 + ctx.rank):
            simple(first, ctx.rank, step)


def train_unevenly(ctx, model, optimizer):
    """Rank 0 has no inputs at all."""
    with model.join():
        for step in range(2 * ctx.rank):
            simple(model, ctx.rank, step)
            optimizer.step()
            optimizer.zero_grad()


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("shard_grads", [True, False])
def test_an_optimizer_from_before_the_wrapper_averages_once(ctx, shard_grads):
    first, second = (seeded(Layers).to(ctx.device) for _ in range(2))
    early = DistributedFusedAdam(first.parameters(), eps=1.0, shard_grads=shard_grads)
    train_unevenly(ctx, lockstep.DDP(first), early)
    train_unevenly(ctx, lockstep.DDP(second), torch.optim.Adam(second.parameters(), eps=1.0))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@on_ranks(2)
def test_the_state_of_ignored_parameters_stays_with_its_rank(ctx):
    layers = Layers()
    layers._ddp_params_and_buffers_to_ignore = ["a.bias"]
    model = lockstep.DDP(layers)
    optimizer = torch.optim.Adam(model.parameters())
    train_unevenly(ctx, model, optimizer)
    assert optimizer.state[layers.a.weight]["step"] == 2
    assert bool(optimizer.state[layers.a.bias]) == (ctx.rank == 1)


@on_ranks(2, fresh=True)
def test_an_optimizer_that_the_collector_has_frozen_gets_its_state(ctx):
    model = lockstep.DDP(Layers())
    optimizer = torch.optim.Adam(model.parameters())
    gc.freeze()
    train_unevenly(ctx, model, optimizer)
    assert optimizer.state[model.module.a.weight]["step"] == 2


def join_and_save(ctx, path):
    model = lockstep.DDP(Layers())
    optimizer = FusedAdam(model.parameters())
    lockstep.amp.initialize(model, optimizer, opt_level="O2", dtype=torch.bfloat16, verbosity=0)
    train_unevenly(ctx, model, optimizer)
    lockstep.assert_synced([model, optimizer])
    lockstep.save(path, {"model": model, "optimizer": optimizer})


def test_masters_are_copied_and_the_run_loads_on_one_rank(tmp_path):
    for outcome in run_ranks(join_and_save, 2, tmp_path, group_timeout=20):
        assert outcome.ok, outcome.traceback
    model = Layers()
    optimizer = FusedAdam(model.parameters())
    lockstep.load(tmp_path, {"model": model, "optimizer": optimizer})
    assert optimizer.state[model.a.weight]["step"] == 2


@on_ranks(2)
def test_a_rank_that_joins_at_once_follows_cleared_state(ctx):
    trial = Trial(ctx, "sharded", lambda: Layers(width=64))

    def work(m, rank, step):
        loss(m(data(m, rank, step, shape=(3, 64)))).backward()

    trial.train(work, steps=1)
    trial.optimizer.state.clear()
    trial.plain_optimizer.state.clear()
    with trial.model.join():
        if ctx.rank:
            work(trial.model, 1, 1)
            trial.optimizer.step()
    mean_gradients(trial.plain, work, [1], 1, 2)
    trial.plain_optimizer.step()
    trial.check_weights()


@on_ranks(3, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded-tiny", "sharded-state"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_several_synced_backwards_for_each_step(ctx, setup, set_to_none):
    trial, batches = Trial(ctx, setup), [1, 6, 4]
    routes = ["abcd", "ab", "bc"]

    def work(m, rank, part):
        output = m(data(m, rank, part), routes[part % 3])
        if part == 3 and m is trial.model:
            trial.optimizer.zero_grad(set_to_none)  # Between forward and backward.
        loss(output).backward()

    with trial.model.join():
        for part in range(batches[ctx.rank]):
            work(trial.model, ctx.rank, part)
            if part % 3 == 2:
                trial.optimizer.step()
    for part in range(6):
        active = [rank for rank, count in enumerate(batches) if part < count]
        mean_gradients(trial.plain, work, active, part, 3)
        if part % 3 == 2:
            trial.plain_optimizer.step()
            trial.plain_optimizer.zero_grad(set_to_none)
    trial.check_weights()


class Pooled(nn.Linear):
    """Has a collective in its forward, as SyncBatchNorm does."""

    def forward(self, x):
        torch.distributed.all_reduce(total := x.clone())
        assert total.tolist() == [2] * 5
        return super().forward(x)


@on_ranks(2, device=["cpu", "cuda"], group_timeout=15)
@pytest.mark.parametrize("fewest", [0, 2, 3])
def test_throwing_comes_before_a_collective_in_forward(ctx, fewest):
    model = lockstep.DDP(Pooled(5, 1, device=ctx.device))
    optimizer = DistributedFusedAdam(model.parameters())
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        for part in range(fewest + 3 * ctx.rank):
            model.require_backward_grad_sync = part % 2 == 1
            model(torch.ones(5, device=ctx.device)).backward()
            if part % 2:
                optimizer.step()
                optimizer.zero_grad()
    torch.distributed.all_reduce(ranks := torch.ones(1, device=ctx.device))
    assert ranks.item() == 2


@on_ranks(2)
def test_throwing_lets_ranks_run_different_numbers_of_forwards(ctx):
    model = lockstep.DDP(Layers())
    with model.join(throw_on_early_termination=True):
        for step in range(3):
            sum(loss(model(data(model, step, part))) for part in range(1 + ctx.rank)).backward()
    lockstep.assert_synced([param.grad for param in model.parameters()])


@on_ranks(2)
def test_a_step_count_in_the_groups_is_copied(ctx):
    model = lockstep.DDP(nn.Linear(4, 4))
    optimizer = apex_optimizers.FusedAdam(model.parameters(), lr=0.01)
    for _ in range(2):
        with model.join():
            for _ in range(1 + 2 * ctx.rank):
                model(torch.randn(3, 4)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert optimizer.param_groups[0]["step"] == 6
