"""The sharded optimizer, and the replicated one under a wrapper, against torch in one process."""

import contextlib
import copy
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import (
    ADAM,
    TINY,
    Layers,
    Trial,
    data,
    late_verdicts,
    loss,
    mean_gradients,
    seeded,
    simple,
)
from torch import nn

import lockstep
from lockstep import LockstepError
from lockstep.optim import DistributedFusedAdam, FusedAdam
from lockstep.optim.flat_params import FlatParams
from lockstep.testing import on_ranks


def wide():
    return nn.Sequential(nn.Linear(5, 67), nn.Tanh(), nn.Linear(67, 1), nn.Linear(1, 5))


def groups(model):
    params = list(model.parameters())
    return [{"params": params[::2]}, {"params": params[1::2], "lr": 0.03, "weight_decay": 0.0}]


def arrange(order, model, **options):
    if order == "replicated":
        return lockstep.DDP(model), FusedAdam(groups(model), **options)
    if order == "wrapper first":
        return lockstep.DDP(model, bucket_cap_mb=1e-3), DistributedFusedAdam(
            groups(model), **options
        )
    options["shard_grads"] = order != "alone, whole gradients"
    optimizer = DistributedFusedAdam(groups(model), **options)
    return lockstep.DDP(model) if order == "optimizer first" else model, optimizer


ORDERS = ["replicated", "wrapper first", "optimizer first", "alone", "alone, whole gradients"]


@on_ranks([1, 2, 3], device=["cpu", "cuda"])
@pytest.mark.parametrize("decoupled", [True, False])
def test_it_follows_torch(ctx, decoupled):
    for order in ORDERS:
        clip = 3.0 if decoupled else None
        settings = {**ADAM, "betas": (0.8, 0.9)}
        model = seeded(wide, ctx.rank).to(ctx.device)
        model, optimizer = arrange(
            order, model, adam_w_mode=decoupled, max_grad_norm=clip, **settings
        )
        plain = seeded(wide).to(ctx.device)
        theirs = (torch.optim.AdamW if decoupled else torch.optim.Adam)(groups(plain), **settings)
        schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.8) for o in (optimizer, theirs)]
        for step in range(6):
            optimizer.step(lambda: simple(model, ctx.rank, step))  # noqa: B023
            mean_gradients(plain, simple, range(ctx.world_size), step, ctx.world_size)
            if clip:
                norm = nn.utils.clip_grad_norm_(plain.parameters(), clip)
                torch.testing.assert_close(optimizer.last_grad_norm, norm, rtol=1e-5, atol=0)
            theirs.step()
            for each, schedule in zip((optimizer, theirs), schedules, strict=True):
                each.zero_grad()
                schedule.step()
            torch.testing.assert_close(
                list(model.parameters()), list(plain.parameters()), msg=order
            )
        lockstep.assert_synced([model, optimizer])


@on_ranks([2, 3], device=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_are_stepped_through_masters_across_a_new_layout(ctx, dtype):
    """Each update is far below half a step of the weight, so only a master can add them up."""
    weights = nn.ParameterList(torch.ones(n, dtype=dtype, device=ctx.device) for n in (700, 1))
    optimizer = DistributedFusedAdam(weights.parameters(), lr=2e-5)
    masters = [torch.ones(n, device=ctx.device, requires_grad=True) for n in (700, 1)]
    theirs = torch.optim.Adam(masters, lr=2e-5)
    for step in range(8):
        if step == 4:
            wrapper = lockstep.DDP(weights, bucket_cap_mb=TINY)  # noqa: F841
        slopes = [(torch.arange(len(m), device=ctx.device) % 7 - step) * 3.0 for m in masters]
        sum(
            (w * slope.to(dtype)).sum() for w, slope in zip(weights, slopes, strict=True)
        ).backward()
        for master, slope in zip(masters, slopes, strict=True):
            master.grad = slope
        optimizer.step()
        optimizer.zero_grad()
        theirs.step()
    optimizer.consolidate_state_dict()
    state = optimizer.state_dict()["state"]
    for index, master in enumerate(masters):
        torch.testing.assert_close(state[index]["master"], master.cpu(), rtol=0, atol=5e-7)
        assert torch.equal(weights[index].cpu(), state[index]["master"].to(dtype))


@on_ranks(3)
def test_each_rank_holds_a_third_of_the_state(ctx):
    optimizer = DistributedFusedAdam(nn.Linear(300, 300).parameters())
    held = torch.tensor(sum(state["exp_avg"].numel() for state in optimizer.state.values()))
    assert held <= 300 * 301 / 3 + 128
    dist.all_reduce(held)
    assert held == 300 * 301


@on_ranks(2)
@pytest.mark.parametrize("shard_grads", [True, False])
@pytest.mark.parametrize("verdicts", [contextlib.nullcontext, late_verdicts])
def test_alone_it_averages_whatever_step_finds(ctx, shard_grads, verdicts):
    model, plain = seeded(Layers, ctx.rank), seeded(Layers)
    optimizer = DistributedFusedAdam(model.parameters(), **ADAM, shard_grads=shard_grads)
    theirs = torch.optim.AdamW(plain.parameters(), **ADAM)

    def by_hand(m, rank, step):
        m.a.bias.grad = data(m, rank, step)[0]

    def local_last(m, rank, step):
        simple(m, rank, step)
        with optimizer.no_sync():
            for part in range(rank):
                simple(m, rank, step + 10 + part)

    def one_rank_only(m, rank, step):
        if rank:
            simple(m, rank, step)

    for step, work in enumerate([by_hand, local_last, one_rank_only]):
        with verdicts():
            work(model, ctx.rank, step)
            mean_gradients(plain, work, range(2), step, 2)
            for each in (optimizer, theirs):
                each.step()
                each.zero_grad()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


@on_ranks(2)
def test_parameters_outside_the_wrapper_and_outside_the_optimizer(ctx):
    def wrap(wrapper, layers):
        return nn.ModuleDict(
            {"inner": wrapper(nn.Sequential(layers.a, layers.b)), "loose": layers.c}
        )

    def work(m, rank, step):
        with m.inner.no_sync():
            for part in range(rank):
                loss(m.loose(m.inner(data(m, rank, step, part)))).backward()
        y = m.inner(data(m, rank, step))
        loss(m.loose(y) if rank == step else y).backward()

    trial = Trial(ctx, "ddp", wrap=wrap)
    trial.optimizer = DistributedFusedAdam(list(trial.model.parameters())[2:], **ADAM)
    trial.plain_optimizer = torch.optim.AdamW(list(trial.plain.parameters())[2:], **ADAM)
    trial.train(work)


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("wrapped", [True, False])
def test_stock_tools_give_the_right_result_on_sharded_gradients(ctx, wrapped):
    trial = Trial(ctx, "sharded-tiny", wide, wrap=None if wrapped else lambda _, module: module)
    tools = [
        lambda ps: nn.utils.clip_grad_norm_(ps, 0.5),
        lambda ps: nn.utils.clip_grad_norm_(ps, 0.5, foreach=True),
        lambda ps: nn.utils.clip_grad_norm_(ps[1:3], 0.1, norm_type="inf"),
        lambda ps: nn.utils.clip_grad_norm_(ps, 0.5, norm_type=1),
        lambda ps: nn.utils.clip_grad_value_(ps, 0.2) or nn.utils.clip_grad_norm_(ps, 0.5),
        lambda ps: torch.stack([p.grad.data.div_(3).detach().norm(2) for p in ps]),
        lambda ps: ps[0].grad.zero_().norm(),
    ]
    for step, tool in enumerate(tools):
        simple(trial.model, ctx.rank, step)
        mean_gradients(trial.plain, simple, range(2), step, 2)
        if ctx.rank:  # Logging on one rank is not a collective.
            nn.utils.get_total_norm([p.grad for p in trial.model.parameters()])
        ours, theirs = (tool(list(m.parameters())) for m in (trial.model, trial.plain))
        trial.close(f"tool {step}", ours, theirs)
        trial.update()
        trial.optimizer.zero_grad(set_to_none=step % 2)
        trial.plain.zero_grad()


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["sharded", "sharded-state"])
def test_grad_scaler_skips_on_every_rank(ctx, setup):
    trial = Trial(ctx, setup, wide)
    scaler = torch.amp.GradScaler(ctx.device.type, init_scale=1024)
    for step in range(4):
        value = loss(trial.model(data(trial.model, ctx.rank, step)))
        if (step, ctx.rank) == (1, 1):  # One element, in one rank's shard.
            value = value + trial.model.module[0].bias[0] * torch.inf
        scaler.scale(value).backward()
        if step % 2:
            scaler.unscale_(trial.optimizer)
        scaler.step(trial.optimizer)
        scaler.update()
        if step != 1:
            mean_gradients(trial.plain, simple, range(2), step, 2)
            trial.plain_optimizer.step()
        trial.both(nn.Module.zero_grad)
        trial.check_weights()
    assert scaler.get_scale() == 512


@on_ranks(2)
def test_other_uses_of_a_sharded_gradient_are_loud(ctx):
    trial = Trial(ctx, "sharded")
    simple(trial.model, ctx.rank, 0)
    param = trial.model.module.a.weight
    uses = [
        lambda g: g + 1,
        lambda g: g.clone(),
        lambda g: g[0],
        lambda g: g.addcmul_(param.detach(), param.detach()),
        lambda g: g.clamp_(torch.zeros(5)),
        lambda g: g.float().view(-1).mul_(2),
        lambda g: g.view(-1).tolist(),
        lambda g: g.mul_(torch.ones(5)),
        lambda g: g.norm(dim=0),
        lambda g: g.data_ptr(),
        lambda g: g.numpy(),
        lambda g: g.isfinite().all(0),
        lambda g: setattr(g, "data", torch.ones(5, 5)),
        lambda g: torch.ones(5, 5).copy_(g),
        lambda g: torch.cat([param.detach(), g]),
        lambda g: torch.optim.SGD([param]).step(),
        dist.all_reduce,
        copy.deepcopy,
    ]
    for use in uses:
        with pytest.raises(LockstepError, match=r"'a\.weight'.*shard_grads=False"):
            use(param.grad)
    old = param.grad
    trial.model.zero_grad()
    simple(trial.model, ctx.rank, 1)
    with pytest.raises(LockstepError, match="a later backward"):
        old.norm()
    with trial.model.no_sync():
        simple(trial.model, ctx.rank, 2)
    with pytest.raises(LockstepError, match="not averaged yet"):
        param.grad.norm()


@on_ranks(2)
@pytest.mark.parametrize("use", [lambda g: g.mul_(2), lambda g: g.zero_(), lambda g: g.norm()])
def test_a_hook_cannot_use_a_sharded_gradient_that_has_left(ctx, use):
    trial = Trial(ctx, "sharded-tiny")
    model = trial.model
    hidden = model(data(model, ctx.rank), "ab")
    hidden.register_hook(lambda _: [use(model.module.d.bias.grad), None][1])
    with pytest.raises(LockstepError, match=r"'d\.bias' is on its way.*shard_grads=False"):
        model(hidden, "cd").sum().backward()


@on_ranks(2, device=["cpu", "cuda"])
def test_edited_weights_are_the_ones_stepped(ctx):
    trial = Trial(ctx, "sharded", wide)
    edits = [
        lambda m: m.module.load_state_dict(wide().state_dict()),
        lambda m: m.module[0].weight.data.clamp_(-0.1, 0.1),
        lambda m: setattr(m.module[0].weight, "data", torch.zeros(67, 5, device=ctx.device)),
    ]
    for edit in edits:
        trial.train(steps=1)
        trial.both(edit)
    trial.train(steps=2)
    for optimizer in (trial.optimizer, trial.plain_optimizer):
        optimizer.state.clear()
    trial.train(steps=2)


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused(ctx):
    table = nn.Embedding(4, 2, sparse=True)
    optimizer = DistributedFusedAdam(table.parameters())
    with pytest.raises(LockstepError, match=r"sparse gradient.*sparse=False"):
        table(torch.tensor([1])).sum().backward()
    with pytest.raises(LockstepError, match="cannot be copied"):
        copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match="amsgrad=False"):
        DistributedFusedAdam(Layers().parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="0 or more"):
        DistributedFusedAdam(Layers().parameters(), lr=-1)
    layers = Layers()
    layers.b.weight.data = layers.a.weight.data
    with pytest.raises(ValueError, match="same memory"):
        DistributedFusedAdam(layers.parameters())


@on_ranks(2, device="cuda", fresh=True, timeout=300)
def test_a_tensor_beyond_two_to_the_31(ctx):
    weight = nn.Parameter(torch.zeros(2**31 + 1000, dtype=torch.bfloat16, device=ctx.device))
    optimizer = DistributedFusedAdam([weight], lr=0.5, max_grad_norm=100.0)
    (weight[-3:].sum() * (3 if ctx.rank else 1) - weight[0]).backward()
    optimizer.step()
    assert weight[-4:].tolist() == [0, -0.5, -0.5, -0.5]
    assert weight[:2].tolist() == [0.5, 0]
    assert optimizer.last_grad_norm.item() == pytest.approx(13**0.5)


@on_ranks(4)
def test_wrappers_over_different_groups_are_compared_each_in_its_own(ctx):
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][ctx.rank // 2]
    shared, expert = lockstep.DDP(Layers()), lockstep.DDP(Layers(), process_group=pair)
    optimizer = DistributedFusedAdam([*shared.parameters(), *expert.parameters()])
    with late_verdicts():
        for step in range(3):
            simple(shared, ctx.rank, step)
            simple(expert, ctx.rank, step)
            nn.utils.clip_grad_norm_(expert.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    lockstep.assert_synced(shared)
    lockstep.assert_synced(expert, pair)


class Attends(nn.Module):
    """Attention reads its output layer's weights without calling it."""

    def __init__(self):
        super().__init__()
        self.first, self.attention, self.last = wide(), nn.MultiheadAttention(5, 1), Layers()

    def forward(self, x):
        x = self.first(x)
        return self.last(self.attention(x, x, x)[0])


@on_ranks(2)
def test_an_overlapped_gather_learns_nothing_from_validation(ctx):
    class Fused(Layers):
        def forward(self, x):
            x = super().forward(x, "ab")
            return x @ self.d.weight.T if self.training else self.d(x)

    trial, gather = Trial(ctx, (TINY, {"overlap_param_sync": True}), Fused), FlatParams.all_gather

    def late(flat):
        return types.SimpleNamespace(wait=lambda: gather(flat).wait())

    with mock.patch.object(FlatParams, "all_gather", late):
        for step in range(4):
            simple(trial.model, ctx.rank, step)
            mean_gradients(trial.plain, simple, range(2), step, 2)
            for optimizer in (trial.optimizer, trial.plain_optimizer):
                optimizer.step()
                optimizer.zero_grad()
            if step == 0:
                trial.model.eval()(data(trial.model, 0))
                trial.model.train()
        trial.optimizer.param_sync()
    trial.check_weights()


@on_ranks(2, device=["cpu", "cuda"])
def test_an_overlapped_gather_is_waited_for_module_by_module(ctx):
    """Each gather is put off until someone waits for it, so a missing wait shows."""
    trial = Trial(ctx, (TINY, {"overlap_param_sync": True}), Attends)
    gather, events = FlatParams.all_gather, []

    def late(flat):
        return types.SimpleNamespace(wait=lambda: events.append("wait") or gather(flat).wait())

    trial.model.module.last.register_forward_pre_hook(lambda *_: events.append("last"))
    with mock.patch.object(FlatParams, "all_gather", late):
        for step in range(4):
            events.clear()
            simple(trial.model, ctx.rank, step)
            mean_gradients(trial.plain, simple, range(2), step, 2)
            trial.check_gradients()
            for optimizer in (trial.optimizer, trial.plain_optimizer):
                optimizer.step()
                optimizer.zero_grad()
        assert events[events.index("last") :].count("wait") == 8
        lockstep.assert_synced(trial.model)
    trial.check_weights()

    with mock.patch.object(FlatParams, "all_gather", late):
        simple(trial.model, ctx.rank, 4)
        mean_gradients(trial.plain, simple, range(2), 4, 2)
        trial.optimizer.step()
        trial.plain_optimizer.step()
        trial.optimizer.param_sync()
    for ours, plain in zip(trial.model.parameters(), trial.plain.parameters(), strict=True):
        torch.testing.assert_close(ours, plain)
