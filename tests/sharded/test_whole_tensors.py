"""The whole gradients and weights that FSDP2 keeps to itself, where other code cannot see them."""

import contextlib

import pytest
import torch
from oracle import notices
from shards import DEVICES, Net, batch, gradients, mesh_of, optimizer_for, shard, whole, wrapped
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lockstep
from lockstep import amp
from lockstep.testing import on_ranks


def linear(ctx, shape=None):
    """Its weights start at 0, and each has the gradient that `loss` is given."""
    net = nn.Linear(2, 2, bias=False).to(ctx.device)
    nn.init.zeros_(net.weight)
    model = lockstep.DDP(fully_shard(net, mesh=mesh_of(ctx, shape)))
    return model, lambda value: model(torch.full((1, 2), value, device=ctx.device)).sum()


def moved(model):
    return -whole(next(model.parameters()).detach())[0, 0].item()


@pytest.mark.parametrize("synced", [1, 0])
@pytest.mark.parametrize(
    ("level", "dtype"),
    [("O1", torch.float16), ("O2", torch.float16), ("O2", torch.bfloat16)],
    ids=str,
)
@on_ranks(2, device=DEVICES)
def test_no_sync_under_amp(ctx, level, dtype, synced):
    model, loss = linear(ctx)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    amp.initialize(model, optimizer, opt_level=level, dtype=dtype, loss_scale=128.0)
    try:
        for index, value in enumerate([1.0, 10.0, 100.0]):
            local = model.no_sync() if index < 3 - synced else contextlib.nullcontext()
            with local, amp.scale_loss(loss(value), optimizer) as scaled:
                scaled.backward()
        optimizer.step()
        assert moved(model) == 111
        optimizer.zero_grad()
        model.set_requires_gradient_sync(False)
        with amp.scale_loss(loss(1.0), optimizer) as scaled:
            scaled.backward()
        with pytest.raises(lockstep.LockstepError, match="amp has not seen"):
            optimizer.step()
    finally:
        amp.initialize([], enabled=False)


@pytest.mark.parametrize("edit", ["clip", "unscale", "zero"])
@on_ranks(2, device=DEVICES)
def test_foreach_edits_after_no_sync_are_refused(ctx, edit):
    model, loss = linear(ctx)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=True)
    scaler = torch.amp.GradScaler(ctx.device.type, enabled=edit == "unscale")
    with model.no_sync():
        scaler.scale(loss(100.0)).backward()
    if edit == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    elif edit == "zero":
        optimizer.zero_grad(set_to_none=False)
    with pytest.raises(lockstep.LockstepError, match="FSDP2 still holds the rest"):
        scaler.step(optimizer)
    assert moved(model) == 0


@on_ranks(4, device=DEVICES)
def test_a_step_before_the_all_reduce_is_refused(ctx):
    model, loss = linear(ctx, (2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model.set_requires_all_reduce(False)
    loss(1.0).backward()
    with pytest.raises(lockstep.LockstepError, match="set_requires_all_reduce"):
        optimizer.step()
    model.set_requires_all_reduce(True)
    loss(10.0).backward()
    optimizer.step()
    assert moved(model) == 11


@pytest.mark.parametrize(
    ("shards", "policy", "syncs"),
    [
        (torch.bfloat16, {}, False),
        (torch.bfloat16, {}, True),
        (torch.bfloat16, {"reduce_dtype": torch.float32}, False),
        (torch.float32, {"param_dtype": torch.bfloat16}, False),
    ],
    ids=str,
)
@pytest.mark.slow
@on_ranks(2, device=DEVICES)
def test_a_long_loop_by_hand_keeps_its_precision(ctx, shards, policy, syncs):
    net = Net().to(ctx.device, shards)
    model = lockstep.DDP(shard(net, mesh_of(ctx), mp_policy=MixedPrecisionPolicy(**policy)))
    optimizer, found = optimizer_for(model, "fused"), []
    for count in (1, 64):
        for index in range(count):
            with contextlib.nullcontext() if syncs or index == count - 1 else model.no_sync():
                (model(batch(ctx, 0, 0)).mean() / count).backward()
        found.append(torch.cat([grad.flatten().float() for grad in gradients(model).values()]))
        optimizer.zero_grad()
    assert (found[0] - found[1]).norm() < 0.005 * found[0].norm()


@pytest.mark.parametrize("reduce_dtype", [torch.bfloat16, torch.float32])
@on_ranks(2)
def test_a_long_half_loop_under_its_own_switch_draws_a_notice(ctx, reduce_dtype):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    model = lockstep.DDP(fully_shard(nn.Linear(2, 2), mesh=mesh_of(ctx), mp_policy=policy))
    with notices() as given:
        for count in (2, 2, 2, 8):
            assert not given
            for index in range(count):
                model.set_requires_gradient_sync(index == count - 1)
                model(torch.ones(2)).sum().backward()
    warned = any("many gradients in half precision" in text for text in given)
    assert warned == (reduce_dtype == torch.bfloat16)


@pytest.mark.parametrize("reshard", [None, False])
@on_ranks(2, device=DEVICES)
def test_weights_that_are_swapped_around_an_evaluation_are_used(ctx, reshard):
    def build(seed):
        return shard(Net(seed).to(ctx.device), mesh_of(ctx), reshard_after_forward=reshard)

    model, tokens = lockstep.DDP(build(0)), batch(ctx, 0, 0)
    for seed, grad_enabled in [(0, False), (1, False), (0, True)]:
        for param, other in zip(model.parameters(), build(seed).parameters(), strict=True):
            param.data.copy_(other)
        with torch.set_grad_enabled(grad_enabled):
            torch.testing.assert_close(model(tokens), Net(seed).to(ctx.device)(tokens))


@pytest.mark.parametrize("then", ["wrapper", "inner module", "evaluation"])
@pytest.mark.parametrize("reshard", [None, False])
@on_ranks(2, device=DEVICES)
def test_weights_that_are_swapped_back_after_generating_are_used(ctx, reshard, then):
    def build(seed):
        return shard(Net(seed).to(ctx.device), mesh_of(ctx), reshard_after_forward=reshard)

    model, tokens = lockstep.DDP(build(1)), batch(ctx, 0, 0)
    with torch.no_grad():
        model.module(tokens)
        # With whole weights in place, ranks may generate different numbers of tokens.
        for _ in range(ctx.rank if reshard is False else 0):
            model.module(tokens)
    for param, other in zip(model.parameters(), build(0).parameters(), strict=True):
        param.data.copy_(other)
    with torch.set_grad_enabled(then != "evaluation"):
        output = (model.module if then == "inner module" else model)(tokens)
    torch.testing.assert_close(output, Net(0).to(ctx.device)(tokens))


@on_ranks(2)
def test_weights_that_were_gathered_for_training_are_not_gathered_again(ctx):
    net = shard(Net(), mesh_of(ctx), reshard_after_forward=False)
    model, tokens = lockstep.DDP(net), batch(ctx, 0, 0)
    with torch.no_grad():
        net(tokens)
    loss = model(tokens).mean()
    with torch.no_grad():
        net(tokens)
    with torch.profiler.profile() as profile:
        loss = loss + model(tokens).mean()
    assert not [event.name for event in profile.events() if "allgather" in event.name]
    with torch.profiler.profile() as profile:
        loss.backward()
        model(tokens)
    assert [event.name for event in profile.events() if "allgather" in event.name]


@on_ranks(2)
def test_a_cast_after_the_first_forward_is_refused(ctx):
    model = wrapped(ctx)
    with torch.no_grad():
        model(batch(ctx, 0, 0))
    with pytest.raises(ValueError, match="initialize before that"):
        amp.initialize(model, opt_level="O2")
    assert {param.dtype for param in model.parameters()} == {torch.float32}
