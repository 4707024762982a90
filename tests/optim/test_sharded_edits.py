"""What training loops do to sharded gradients and state, against torch's AdamW."""

import copy
import math
import pickle

import pytest
import torch
from oracle import Layers, Trial, data, loss, mean_gradients
from torch import nn

import lockstep
from lockstep import DivergenceError, LockstepError
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks


def wide_trial(ctx):
    return Trial(ctx, "sharded", lambda: Layers(width=24))


def work(m, rank, step):
    loss(m(data(m, rank, step, shape=(3, 24)))).backward()


def backward(trial):
    size = trial.ctx.world_size
    work(trial.model, trial.ctx.rank, trial.step)
    mean_gradients(trial.plain, work, range(size), trial.step, size)


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.grad.add_(p, alpha=0.3),
        lambda p: p.grad.data.sub_(p.data.sign(), alpha=0.1),
        lambda p: p.grad.add_(0.25),
        lambda p: torch._foreach_add_([p.grad], [p], alpha=0.3),
        lambda p: p.grad.mul_(math.inf).nan_to_num_(0.0, 2.0, -1.0),
    ],
)
def test_edits_of_gradients(ctx, edit):
    trial = wide_trial(ctx)
    for _ in range(2):
        backward(trial)
        with torch.no_grad():
            trial.both(lambda model: list(map(edit, model.parameters())))
        trial.check_gradients()
        trial.update()
        trial.both(nn.Module.zero_grad)


@on_ranks(2)
def test_adding_what_differs_by_rank_is_caught(ctx):
    trial = wide_trial(ctx)
    backward(trial)
    trial.model.module.a.bias.grad.add_(torch.full((24,), float(ctx.rank)))
    with pytest.raises(DivergenceError, match="changed the averaged gradients"):
        trial.optimizer.step()


FINITENESS = [
    lambda g: g.isfinite().all(),
    lambda g: torch.isfinite(g.data).all(),
    lambda g: (~torch.isfinite(g)).any(),
    lambda g: torch.any(torch.isnan(g)),
    lambda g: g.isinf().any(),
    lambda g: (g.isnan() | g.isinf()).sum(),
    lambda g: g.float().isfinite().any(),
    lambda g: (g != g).any(),
]


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_questions_about_finiteness(ctx, dtype):
    layer = nn.Linear(512, 1, bias=False, device=ctx.device, dtype=dtype)
    optimizer = DistributedFusedAdam(layer.parameters())
    huge = torch.finfo(dtype).max / 2
    for first, last in [(1, 1), (math.nan, 1), (1, -math.inf), (math.inf, math.nan), (1, huge)]:
        x = torch.ones(512, device=ctx.device, dtype=dtype)
        x[0], x[-1] = first, last
        optimizer.zero_grad()
        layer(x).backward()
        for ask in FINITENESS:
            assert ask(layer.weight.grad).item() == ask(x).item()


@on_ranks(2, device=["cpu", "cuda"])
def test_statistics_of_a_gradient(ctx):
    trial = wide_trial(ctx)
    backward(trial)
    ours, theirs = (model.module.b.weight.grad for model in (trial.model, trial.plain))
    alone = [lambda g: g.double().norm(), lambda g: g.flatten().norm(), lambda g: (g**2).sum()]
    for ask in [*alone, *FINITENESS] * (ctx.rank == 0):
        torch.testing.assert_close(ask(ours), ask(theirs))
    for ask in (lambda g: g.abs().max(), lambda g: g.abs().mean(), lambda g: g.abs().sum()):
        torch.testing.assert_close(ask(ours), ask(theirs))
    mask = ours.isnan()
    ours.mul_(2)
    with pytest.raises(LockstepError, match="has changed since"):
        mask.any()


def assign(key, make):
    return lambda state, param: state.update({key: make(state[key], param)})


@on_ranks(3, device=["cpu", "cuda"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda state, _: state["exp_avg"].zero_(),
        lambda state, _: state["exp_avg_sq"].data.mul_(0.25),
        lambda state, _: torch._foreach_zero_(list(state.values())),
        assign("exp_avg", lambda old, _: old / 2),
        assign("exp_avg_sq", lambda _, param: param.detach().abs()),
        assign("step", lambda *_: torch.tensor(7.0)),
    ],
)
def test_state_that_all_ranks_edit_alike(ctx, edit, tmp_path):
    trial = wide_trial(ctx)
    for saves in (False, True):
        trial.train(work, steps=2)
        for optimizer in (trial.optimizer, trial.plain_optimizer):
            for param in optimizer.param_groups[0]["params"][::2]:
                edit(optimizer.state[param], param)
        if saves:
            lockstep.save(tmp_path, {"optimizer": trial.optimizer})
    trial.train(work, steps=2)


@on_ranks(2)
def test_damage_beside_an_edit_is_still_caught(ctx):
    trial = wide_trial(ctx)
    trial.train(work, steps=1)
    layers, state = trial.model.module, trial.optimizer.state
    state[layers.b.weight]["exp_avg"].zero_()
    if ctx.rank == 1:
        state[layers.a.weight]["exp_avg"].numpy().view("u1")[5] ^= 1
    with pytest.raises(DivergenceError) as caught:
        trial.train(work, steps=1)
    assert (caught.value.tensors, caught.value.ranks) == (["a.weight"], [1])


@on_ranks(2)
def test_state_can_be_copied_and_a_misfit_is_refused(ctx):
    trial = wide_trial(ctx)
    trial.train(work, steps=1)
    entry = trial.optimizer.state[trial.model.module.a.weight]
    for twin in (copy.deepcopy(entry), pickle.loads(pickle.dumps(entry))):
        assert all(torch.equal(twin[key], entry[key]) for key in entry)
    entry["exp_avg"] = torch.zeros(7, 7)
    with pytest.raises(LockstepError, match=r"'exp_avg' of 'a\.weight'.*load_state_dict"):
        trial.train(work, steps=1)


@on_ranks(2)
def test_one_rank_may_ask_whether_a_large_fp16_gradient_is_finite(ctx):
    layer = nn.Linear(512, 1, bias=False, dtype=torch.float16)
    optimizer = DistributedFusedAdam(layer.parameters())
    layer(torch.full((512,), 8192.0, dtype=torch.float16)).backward()
    assert ctx.rank or layer.weight.grad.isfinite().all()
    optimizer.step()
