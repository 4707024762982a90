"""apex's DistributedFusedAdam, against torch's Adam in one process on every rank's data."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lockstep
from lockstep.compat.apex import amp
from lockstep.compat.apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from lockstep.testing import on_ranks

# An eps this large makes Adam sensitive to the size of the gradient, which most tests are about.
HYPER = {"lr": 0.05, "eps": 0.5, "weight_decay": 0.1}


def network(seed=0, device="cpu"):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 70), nn.Tanh(), nn.Linear(70, 2)).to(device)


def loss_of(model, step, rank):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + rank))
    return model(x.to(next(model.parameters()))).float().square().sum()


def expected(ctx, factor=1.0, clip=None, kind=torch.optim.AdamW):
    """The weights after three steps on `factor` times the mean gradient, and its norms."""
    model, norms = network(0, ctx.device), []
    optimizer = kind(model.parameters(), **HYPER)
    for step in range(3):
        optimizer.zero_grad()
        for rank in range(ctx.world_size):
            (loss_of(model, step, rank) * factor / ctx.world_size).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")))
        optimizer.step()
    return list(model.parameters()), norms


def train(ctx, model, optimizer, steps=range(3), scale=1.0, before_step=lambda: None):
    seen = []
    for step in steps:
        optimizer.zero_grad()
        (loss_of(model, step, ctx.rank) * scale).backward()
        seen.append(before_step())
        optimizer.step()
    return list(model.parameters()), seen


@on_ranks([1, 2])
def test_both_argument_lists(ctx):
    lr, eps, decay = HYPER.values()
    head = (lr, True, (0.9, 0.999), eps)
    for args, kwargs, reference in [
        ((), HYPER, {}),
        ((), HYPER | {"average_grad_sync": False}, {"factor": ctx.world_size}),
        ((), HYPER | {"predivide": False, "dwu_group_size": 1.0}, {"factor": ctx.world_size}),
        ((), HYPER | {"max_grad_norm": 0.5, "clip_grad_norm": False}, {}),
        ((*head, False, decay, False, torch.float32), {}, {"kind": torch.optim.Adam}),
        ((*head, False, decay, 0.5), {}, {"clip": 0.5}),
        ((*head, False, decay, 0, False), {}, {}),
        ((*head, False, decay), {"process_group_size": ctx.world_size}, {}),
    ]:
        model = network(ctx.rank)
        optimizer = DistributedFusedAdam(model.parameters(), *args, **kwargs)
        assert_close(train(ctx, model, optimizer)[0], expected(ctx, **reference)[0])


@on_ranks(2)
def test_a_sub_group_trains_apart(ctx):
    group, _ = torch.distributed.new_subgroups(1)
    for name in ("process_group", "current_process_group"):
        model, alone = network(ctx.rank), network(ctx.rank)
        optimizer = DistributedFusedAdam(model.parameters(), **HYPER, **{name: group})
        reference = torch.optim.AdamW(alone.parameters(), **HYPER)
        assert_close(train(ctx, model, optimizer), train(ctx, alone, reference))
    with pytest.raises(ValueError, match="distributed_process_group"):
        DistributedFusedAdam(network().parameters(), distributed_process_group=group)


@on_ranks(2, device=["cpu", "cuda"])
def test_a_loop_of_2020(ctx):
    model = network(5, ctx.device)
    optimizer = DistributedFusedAdam(
        model.parameters(), **HYPER, max_grad_norm=0.5, compute_L2_grad_norm=True
    )
    model.load_state_dict(network(ctx.rank).state_dict())
    optimizer._init_everything()
    optimizer.set_global_scale(128.0)

    def reduce():
        optimizer.complete_reductions()
        assert not optimizer.strided_check_finite(model[0].weight.grad)
        return optimizer.L2_grad_norm / 128

    assert_close(train(ctx, model, optimizer, scale=128, before_step=reduce), expected(ctx, 1, 0.5))
    assert optimizer.strided_check_finite(torch.tensor([1, 1, torch.inf]), stride=2)
    assert optimizer.peek_overflow and optimizer.has_overflow and not optimizer.has_overflow


@on_ranks(2, device=["cpu", "cuda"])
def test_clipping_after_local_backwards(ctx):
    model, norms = network(0, ctx.device), []
    optimizer = DistributedFusedAdam(model.parameters(), **HYPER, average_grad_sync=False)
    for step in range(3):
        optimizer.zero_grad()
        with optimizer.no_sync(greedy_grad_copy=True):
            for _ in range(2):
                loss_of(model, step, ctx.rank).backward()
        parts = [optimizer.grad_norm(layer.parameters()) for layer in (model[0], model[2])]
        norms.append(optimizer.clip_grad_norm(0.5))
        assert_close(torch.hypot(*parts), norms[-1])
        assert_close(optimizer.grad_norm().item(), 0.5, atol=1e-5, rtol=0)
        optimizer.step()
    assert_close((list(model.parameters()), norms), expected(ctx, factor=4, clip=0.5))


@on_ranks(2)
def test_grad_scaler_skips_on_every_rank(ctx):
    warnings.filterwarnings("ignore", "GradScaler is going to stop")
    for unscaling in ("step", "scaler", "optimizer"):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=64.0)
        optimizer = DistributedFusedAdam(model.parameters(), **HYPER)
        for step, overflows in [(0, False), (1, True), (1, False), (2, False)]:
            optimizer.zero_grad()
            spoil = torch.inf if overflows and ctx.rank == 1 else 1
            scaler.scale(loss_of(model, step, ctx.rank) * spoil).backward()
            if unscaling == "scaler":
                scaler.unscale_(optimizer)
            elif unscaling == "optimizer":
                optimizer.unscale_grads(grad_scaler=scaler)
            if unscaling != "step":
                optimizer.clip_grad_norm(0.5)
            scaler.step(optimizer)
            scaler.update()
        clip = None if unscaling == "step" else 0.5
        assert_close(list(model.parameters()), expected(ctx, clip=clip)[0])
        assert scaler.get_scale() == 32


@on_ranks(2, fresh=True)
def test_norms_are_true_under_amp(ctx):
    model = network()
    optimizer = DistributedFusedAdam(model.parameters(), **HYPER)
    amp.initialize(model, optimizer, opt_level="O0", loss_scale=128.0)
    norms = []
    for step in range(3):
        optimizer.zero_grad()
        with amp.scale_loss(loss_of(model, step, ctx.rank), optimizer) as scaled:
            scaled.backward()
        norms.append(optimizer.clip_grad_norm(0.5))
        optimizer.step()
    assert_close((list(model.parameters()), norms), expected(ctx, clip=0.5))


@on_ranks(2)
def test_gradients_are_added_in_grad_sync_dtype(ctx):
    def mean(dtype, later=None, **options):
        param = nn.Parameter(torch.zeros(300, dtype=dtype))
        optimizer = DistributedFusedAdam([param], lr=1, eps=1, **options)
        optimizer.init_params(optimizer.parameter(0, 0), grad_sync_dtype=later)
        (param * [1, 2**-10][ctx.rank]).sum().backward()
        found = optimizer.grad_norm().item() / 300**0.5
        optimizer.step()
        assert_close(param.detach(), torch.full_like(param, -found / (found + 1)))
        return found

    assert mean(torch.bfloat16) == pytest.approx(0.5 + 2**-11)
    assert mean(torch.bfloat16, grad_sync_dtype=torch.bfloat16) == pytest.approx(0.5)
    assert mean(torch.bfloat16, later=torch.bfloat16) == pytest.approx(0.5)
    assert mean(torch.float32, grad_sync_dtype=torch.bfloat16) == pytest.approx(0.5)


@on_ranks([1, 2])
def test_the_state_dict_is_whole_and_has_the_weights(ctx, tmp_path):
    for dtype in (torch.float32, torch.bfloat16):
        model = network().to(dtype)
        optimizer = DistributedFusedAdam(model.parameters(), **HYPER)
        train(ctx, model, optimizer, range(2))
        saved = optimizer.state_dict()
        lockstep.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
        assert (saved["format"], saved["state"]["step"]) == (2, 2)
        assert saved["state"][0]["param"].dtype == torch.float32
        assert_close(saved["state"][0]["param"].to(dtype), model[0].weight.detach())
        train(ctx, model, optimizer, range(2, 4))

        from_apex = copy.deepcopy(saved)
        for index in range(4):
            del from_apex["state"][index]["step"]
        for source in (saved, from_apex, None):
            other = network(7).to(dtype)
            resumed = DistributedFusedAdam(other.parameters())
            if source is None:
                lockstep.load(tmp_path / "run", {"model": other, "optimizer": resumed})
            else:
                resumed.load_state_dict(source)
            train(ctx, other, resumed, range(2, 4))
            assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)
            assert_close(
                resumed.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0
            )


@pytest.mark.parametrize(
    "option",
    [
        {"amsgrad": True},
        {"eps_inside_sqrt": True},
        {"e5m2_allgather": True},
        {"model_parallel": True},
        {"with_scaled_states": True},
        {"store_params": False},
        {"dtype": torch.float16},
        {"param_sync_dtype": torch.bfloat16},
        {"grad_sync_dtype": torch.int8},
        {"process_group_size": 4},
        {"num_process_groups": 2},
        {"dwu_typo": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_refusals_name_the_option(option):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=next(iter(option))):
        DistributedFusedAdam(network().half().parameters(), **option)
