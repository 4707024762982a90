"""The comparison that every synced backward makes."""

import copy
import random
import socket
import warnings

import pytest
import torch
from oracle import Layers, Trial, data, late_verdicts, loss, simple
from torch import nn

import lockstep
from lockstep import DivergenceError
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.int8]


def flip(tensor, bit):
    tensor.data.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8


def caught_within_a_step(ctx, work):
    """Run `work` until the verdict is due: at once on a CPU, and a step later on a GPU."""
    if ctx.device.type == "cuda":
        work()
    with pytest.raises(DivergenceError) as caught:
        work()
    return caught.value


@on_ranks(3, device=["cpu", "cuda"], timeout=400)
def test_seeded_bit_flips_are_all_caught_and_named(ctx):
    holder = nn.Module()
    holder.used = nn.Parameter(torch.ones(1))
    for index, dtype in enumerate(DTYPES * 2):
        values = (torch.randn(1 + 97 * index**2) * 50).to(dtype)
        holder.register_parameter(f"p{index}", nn.Parameter(values, requires_grad=False))
    model = lockstep.DDP(holder.to(ctx.device))
    generator = random.Random(7)
    for _ in range(1000 if ctx.device.type == "cpu" else 60):
        name, param = generator.choice(list(holder.named_parameters()))
        rank, bit = generator.randrange(3), generator.randrange(8 * param.nbytes)
        if ctx.rank == rank:
            flip(param, bit)
        step = model._engine.step + 1
        error = caught_within_a_step(ctx, lambda: holder.used.sum().backward())
        assert (error.tensors, error.ranks, error.step) == ([name], [rank], step)
        assert f"1 of {param.numel()} elements" in str(error)
        if ctx.rank == rank:
            flip(param, bit)
        model._engine.guard.forget()


@on_ranks(3, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp", "sharded"])
def test_the_report_on_two_swapped_elements_of_rank_zero(ctx, setup):
    trial = Trial(ctx, setup)
    trial.train(steps=3)
    bias = trial.model.module.c.bias.data
    gap = (bias[0] - bias[1]).abs().item()
    if ctx.rank == 0:
        bias[:2] = bias[:2].flip(0)
    error = caught_within_a_step(ctx, lambda: simple(trial.model, ctx.rank, 0))
    assert (error.step, error.tensors, error.ranks) == (4, ["c.bias"], [0])
    for phrase in (
        "differ at step 4; they were last equal at step 3",
        f"rank 0 on {socket.gethostname()}",
        f"2 of 5 elements, by up to {gap:.3g}",
        "Likely causes",
    ):
        assert phrase in str(error)


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize(("policy", "reports"), [("warn", 2), ("off", 0)])
def test_warn_reports_each_tensor_once_and_off_never(ctx, policy, reports):
    model = lockstep.DDP(Layers().to(ctx.device), on_divergence=policy)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for step, layer in enumerate("aaaccc"):
            getattr(model.module, layer).bias.data += ctx.rank
            simple(model, ctx.rank, step)
    assert len([w for w in seen if "replicas' weights differ" in str(w.message)]) == reports


@on_ranks(2, device=["cpu", "cuda"])
def test_healthy_runs_do_not_trip_it(ctx):
    layers = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 5))
    layers.register_parameter("nan", nn.Parameter(torch.tensor(torch.nan)))
    model = lockstep.DDP(layers.to(ctx.device), broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(ctx.device.type)
    for step in range(6):
        spike = torch.inf if (step, ctx.rank) == (2, 1) else 1
        scaler.scale(loss(model(data(model, ctx.rank, step))) * spike).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2**15
    lockstep.assert_synced([model, optimizer])


def sharded(ctx, **options):
    model = nn.Linear(5, 300, device=ctx.device)
    optimizer = DistributedFusedAdam(model.parameters(), **options)

    def step(before_step=lambda: None):
        simple(model, ctx.rank, 0)
        before_step()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, optimizer, step


@on_ranks(3, device=["cpu", "cuda"])
@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_sharded_state_that_changes_between_steps(ctx, key):
    model, optimizer, step = sharded(ctx)
    if ctx.rank == 1:
        flip(optimizer.state[model.weight][key], 32)
    error = caught_within_a_step(ctx, step)
    assert (error.step, error.ranks) == (2, [1])
    assert "shape (300, 5) changed between steps 1 and 2" in str(error)


@on_ranks(3)
def test_hyperparameters_that_differ(ctx):
    _, optimizer, step = sharded(ctx)
    optimizer.param_groups[0]["lr"] *= 1 + (ctx.rank == 2)
    error = caught_within_a_step(ctx, step)
    assert error.ranks == [2]
    assert "'param_groups[0].lr' is 0.001 on ranks 0, 1, but 0.002 on rank 2" in str(error)


@on_ranks(3)
def test_parameters_in_other_groups(ctx):
    model = lockstep.DDP(Layers())
    params, cut = list(model.parameters()), 2 + (ctx.rank == 1)
    optimizer = DistributedFusedAdam([{"params": params[:cut]}, {"params": params[cut:], "lr": 0}])
    simple(model, ctx.rank, 0)
    with pytest.raises(DivergenceError, match=r"group of b\.weight' is 1 on ranks 0, 2, but 0 on"):
        optimizer.step()


@on_ranks(3)
@pytest.mark.parametrize("how", ["cleared", "loaded"])
def test_sharded_state_that_one_rank_replaces(ctx, how):
    _, optimizer, step = sharded(ctx)
    optimizer.consolidate_state_dict()
    old = optimizer.state_dict()
    replace = optimizer.state.clear if how == "cleared" else lambda: optimizer.load_state_dict(old)
    step(replace)
    with pytest.raises(DivergenceError, match="loaded or cleared on rank 1") as caught:
        step(replace if ctx.rank == 1 else lambda: None)
    assert caught.value.ranks == [1]


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_reads_sharded_state_that_no_step_has(ctx, dtype, tmp_path):
    model = nn.Linear(5, 300, device=ctx.device, dtype=dtype)
    optimizer = DistributedFusedAdam(model.parameters())
    for _ in range(2):
        model(data(model, ctx.rank).to(dtype)).sum().backward()
        optimizer.step()
        lockstep.save(tmp_path / "good", {"optimizer": optimizer})
    if ctx.rank == 1:
        flip(optimizer.state[model.weight]["exp_avg"], 32)
    with pytest.raises(DivergenceError, match="between steps 2 and 3, on rank 1"):
        lockstep.save(tmp_path / "bad", {"optimizer": optimizer})
    assert not (tmp_path / "bad").exists()


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("policy", ["warn", "off"])
def test_save_refuses_diverged_replicas_under_any_policy(ctx, policy, tmp_path):
    model = lockstep.DDP(Layers().to(ctx.device), on_divergence=policy)
    model.module.a.bias.data += ctx.rank
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        simple(model, ctx.rank, 0)
    with pytest.raises(DivergenceError, match=r"a\.bias"):
        lockstep.save(tmp_path / "run", {"model": model})
    assert not (tmp_path / "run").exists()
    lockstep.save(
        tmp_path / "run",
        {
            "own": copy.deepcopy(model.state_dict()),
            "optimizer": torch.optim.SGD(model.parameters()),
        },
    )
    own = lockstep.load(tmp_path / "run", {"own": None})["own"]
    torch.testing.assert_close(own, model.state_dict(), check_device=False)


@on_ranks(3, device=["cpu", "cuda"])
def test_sharded_gradients_scaled_by_a_factor_of_one_ranks_own(ctx):
    model, _, step = sharded(ctx)
    error = caught_within_a_step(ctx, lambda: step(lambda: model.bias.grad.div_(1 + ctx.rank % 2)))
    assert error.ranks == [1]


@on_ranks(3)
def test_a_late_verdict_on_gradients_comes_with_the_next_step(ctx):
    model, _, step = sharded(ctx)
    with late_verdicts():
        step(lambda: model.bias.grad.div_(1 + ctx.rank % 2))
        with pytest.raises(DivergenceError) as caught:
            step()
    assert (caught.value.tensors, caught.value.ranks) == (["gradients"], [1])


@on_ranks(3)
def test_what_one_rank_does_between_backward_and_the_sharded_step(ctx):
    def odd_one_out(edit, **options):
        model, _, step = sharded(ctx, **options)
        with pytest.raises(DivergenceError) as caught:
            step(torch.no_grad()(lambda: edit(model) if ctx.rank == 1 else None))
        return caught.value.tensors, caught.value.ranks

    assert odd_one_out(lambda m: m.bias.grad.clamp_(max=0.1)) == (["gradients"], [1])
    assert odd_one_out(lambda m: m.bias.grad.data.add_(1), shard_grads=False)[1] == [1]
    assert odd_one_out(lambda m: m.bias.zero_())[1] == [1]


@on_ranks(2)
def test_the_optimizer_alone_has_its_own_policy(ctx):
    model, _, step = sharded(ctx)
    model.bias.data += ctx.rank
    assert caught_within_a_step(ctx, step).ranks == [0, 1]
    model, optimizer, step = sharded(ctx, on_divergence="off")
    model.bias.data += ctx.rank
    optimizer.param_groups[0]["lr"] += ctx.rank
    step()
