"""Several ranks, against one process of plain torch that sees all their batches."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from amp_support import (
    BF16,
    FP16,
    KINDS,
    OPTIMIZERS,
    Reference,
    backward,
    batch,
    loss_of,
    net,
    resetting,
    same,
    scale,
    setup,
    stepped_values,
    weights,
)
from oracle import Layers, seeded
from torch import nn
from torch.distributed.algorithms.join import Join

import lockstep
from lockstep import LockstepError, amp
from lockstep.amp.overflow import PATIENCE
from lockstep.testing import on_ranks

INF = float("inf")
MODES = [("O1", FP16), ("O2", FP16), ("O2", BF16)]
DEVICES = ["cpu", "cuda"]


@on_ranks(2, device=DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@resetting
def test_accumulating_and_clipping(ctx, kind):
    for level, dtype in MODES:
        model, opt = setup(kind, level, dtype, ctx.device, lockstep.DDP)
        reference = Reference(kind, level, dtype, ctx.device)
        for step in range(3):
            data = [batch(10 * step + index, ctx.device) for index in range(6)]
            with model.no_sync():
                backward(loss_of(model, data[ctx.rank]), opt)
            loss_of(model, data[2 + ctx.rank]).backward()
            backward(loss_of(model, data[4 + ctx.rank]), opt)
            for x in data:
                reference.add(x, 0.5)
            if step:
                norm = nn.utils.clip_grad_norm_(amp.master_params(opt), 0.4).item()
                rel = 2 * torch.finfo(dtype).eps
                assert norm == pytest.approx(reference.clip(0.4).item(), rel=rel)
            opt.step()
            model.zero_grad(set_to_none=step != 1)
            reference.step()
        reference.check(model, opt, roundings=2)
        lockstep.assert_synced(model)


@on_ranks(2, device=DEVICES)
@pytest.mark.parametrize("kind", ["sgd", "fused-clip", "sharded"])
@resetting
def test_an_overflow_on_one_rank_skips_on_all(ctx, kind):
    for level in ("O1", "O2"):
        model, opt = setup(kind, level, FP16, ctx.device, lockstep.DDP)
        reference = Reference(kind, level, FP16, ctx.device)
        before, x = weights(model), batch(0, ctx.device)
        with model.no_sync():
            backward(loss_of(model, x) * (1e6 if ctx.rank else 1), opt)
        backward(loss_of(model, x), opt)
        nn.utils.clip_grad_value_(amp.master_params(opt), 1.0)
        opt.step()
        opt.zero_grad()
        assert same(model, before)
        assert scale() == 512
        backward(loss_of(model, x), opt)
        opt.step()
        reference.add(x, by=512)
        reference.step()
        reference.check(model, opt, roundings=1)
        lockstep.assert_synced(model)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["sgd", "fused-clip", "whole-clip"])
@resetting
def test_an_overflow_after_the_averaging_skips_on_all(ctx, kind):
    model, opt = setup(kind, wrap=lockstep.DDP)
    before = weights(model)
    backward(loss_of(model, batch(0)), opt)
    if ctx.rank:
        model.module[0].bias.grad[0] = INF
    opt.step()
    assert same(model, before)
    assert scale() == 512


@on_ranks(2)
@pytest.mark.parametrize("kind", ["sgd", "fused", "sharded"])
@resetting
def test_all_ranks_blame_the_same_loss_and_raise_together(ctx, kind):
    model, opt = setup(kind, wrap=lockstep.DDP, num_losses=2, min_loss_scale=512)

    def step():
        backward(loss_of(model, batch(0)), opt, loss_id=0)
        bad = model.module[2].bias.sum() * (INF if ctx.rank else 1)
        backward(loss_of(model, batch(0)) + bad, opt, loss_id=1)
        opt.step()
        opt.zero_grad()

    for _ in range(PATIENCE):
        step()
    assert (scale(0), scale(1)) == (1024, 512)
    with pytest.raises(LockstepError, match=r"'2\.bias'"):
        step()


def skips_with_the_other_part(ctx):
    for kind in ("sgd", "fused", "sharded"):
        model, opt = setup(kind, device=ctx.device)
        before = weights(model)
        backward(loss_of(model, batch(0, ctx.device)) * (INF if ctx.rank else 1), opt)
        opt.step()
        assert same(model, before)
        assert scale() == 512


@on_ranks(tp=2, device=DEVICES)
@resetting
def test_tensor_parallel_ranks_skip_together(ctx):
    skips_with_the_other_part(ctx)


@on_ranks(pp=2)
@resetting
def test_pipeline_stages_skip_together(ctx):
    skips_with_the_other_part(ctx)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["adamw", "fused", "sharded"])
@resetting
def test_any_order_and_any_seeds(ctx, kind):
    for order in itertools.permutations(["wrap", "optimizer", "amp", "scheduler"]):
        if order.index("optimizer") > min(order.index("amp"), order.index("scheduler")):
            continue
        model, reference = net(ctx.rank), Reference(kind)
        for action in order:
            if action == "wrap":
                model = lockstep.DDP(model)
            elif action == "optimizer":
                opt = OPTIMIZERS[kind](model.parameters())
            elif action == "amp":
                model, opt = amp.initialize(model, opt, opt_level="O2", max_loss_scale=1024)
            else:
                scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        assert same(net(0), stepped_values(model, opt)), order
        for step in range(2):
            backward(loss_of(model, batch(step)), opt)
            opt.step()
            opt.zero_grad()
            scheduler.step()
            reference.add(batch(step))
            reference.step()
            reference.optimizer.param_groups[0]["lr"] *= 0.5
        reference.check(model, opt, roundings=1)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["sharded", "sharded-clip", "whole-clip"])
@resetting
def test_the_sharded_optimizer_alone_settles_local_gradients_in_its_step(ctx, kind):
    model, opt = setup(kind)
    reference = Reference(kind)
    for step in range(2):
        with opt.no_sync() if step else contextlib.nullcontext():
            backward(loss_of(model, batch(ctx.rank)), opt)
        opt.step()
        opt.zero_grad()
        for rank in range(2):
            reference.add(batch(rank), 0.5)
        reference.step()
    reference.check(model, opt, roundings=1)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["sgd", "fused-clip", "sharded"])
@resetting
def test_a_rank_with_no_micro_batch_follows_the_scale(ctx, kind):
    for level in ("O1", "O2"):
        model, opt = setup(kind, level, wrap=lockstep.DDP)
        reference = Reference(kind, level)
        for count, factor in [(1, 1), (1, INF), (3, 1), (1, 1)]:
            for x in model.accumulate([batch(index) for index in range(count)]):
                backward(loss_of(model, x) * factor, opt)
            opt.step()
            opt.zero_grad()
            if factor == 1:
                for index in range(count):
                    reference.add(batch(index), 1 / count)
                reference.step()
        assert scale() == 512
        reference.check(model, opt, roundings=2)
        lockstep.assert_synced(model)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["sgd", "fused-clip", "sharded", "whole-clip"])
@resetting
def test_join(ctx, kind):
    for level in ("O1", "O2"):
        model, opt = setup(kind, level, wrap=lockstep.DDP)
        reference = Reference(kind, level)

        def step(factor, model=model, opt=opt):
            backward(loss_of(model, batch(0)) * factor, opt)
            opt.step()
            opt.zero_grad()

        with Join([model, opt] if kind[:5] in ("shard", "whole") else [model]):
            for factor in [1, INF, 1, INF] if ctx.rank else [1]:
                step(factor)
        assert scale() == 256
        step(1)
        for weight in (1, 0.5, 1):
            reference.add(batch(0), weight)
            reference.step()
        reference.check(model, opt, roundings=2)
        lockstep.assert_synced(model)


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "level"),
    [("adamw", "O2"), ("fused", "O2"), ("exposed", "O2"), ("sharded", "O2"), ("sharded", "O1")],
)
@resetting
def test_a_checkpoint_resumes_bit_for_bit(ctx, kind, level, tmp_path):
    def train(model, opt, factors):
        for factor in factors:
            backward(loss_of(model, batch(ctx.rank)) * factor, opt)
            if kind == "exposed":
                nn.utils.clip_grad_norm_(amp.master_params(opt), 0.3)
            opt.step()
            opt.zero_grad()

    ends = []
    for resumed in (False, True, True):
        model, opt = setup(kind.replace("exposed", "fused"), level, wrap=lockstep.DDP)
        state = {"model": model, "optimizer": opt, "amp": amp}
        if resumed:
            train(model, opt, [1] * (len(ends) - 1))  # The second time, it is a rollback.
            lockstep.load(tmp_path, state)
        else:
            train(model, opt, [1, INF, 1])
            lockstep.save(tmp_path, state)
        train(model, opt, [1, 1])
        ends.append(lockstep.fingerprint([stepped_values(model, opt), amp.state_dict()]))
    assert ends[0] == ends[1] == ends[2]


@on_ranks(2, device=DEVICES)
@resetting
def test_torchs_own_ddp(ctx):
    wrapped = nn.parallel.DistributedDataParallel(net(device=ctx.device))
    with pytest.raises(LockstepError, match="before wrapping"):
        amp.initialize(wrapped, opt_level="O2")
    for as_view in (False, True):
        model, opt = setup("sgd", device=ctx.device)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_view)
        reference = Reference("sgd", device=ctx.device)
        for step in range(2):
            data = [batch(10 * step + index, ctx.device) for index in range(4)]
            with model.no_sync():
                backward(loss_of(model, data[ctx.rank]), opt)
            loss = loss_of(model, data[2 + ctx.rank])
            loss.backward() if step else backward(loss, opt)
            opt.step()
            opt.zero_grad()
            for x in data:
                reference.add(x, 0.5)
            reference.step()
        reference.check(model, opt, roundings=2)


@on_ranks(2)
@resetting
def test_gradients_averaged_by_hand(ctx):
    model, opt = setup("sgd")
    reference = Reference("sgd")
    backward(loss_of(model, batch(ctx.rank)), opt)
    for param in model.parameters():
        dist.all_reduce(param.grad.data)
        param.grad /= 2
    opt.step()
    for rank in range(2):
        reference.add(batch(rank), 0.5)
    reference.step()
    reference.check(model, opt)


@on_ranks(tp=2)
@pytest.mark.parametrize("kind", ["sgd", "fused"])
@resetting
def test_dtensor_parameters(ctx, kind):
    from torch.distributed.tensor import parallel

    model, reference = net(), Reference(kind)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, ctx.mesh["tp"], plan)
    opt = OPTIMIZERS[kind](model.parameters())
    amp.initialize(model, opt, opt_level="O2", max_loss_scale=1024)
    backward(loss_of(model, batch(0)), opt)
    opt.step()
    reference.add(batch(0))
    reference.step()
    for ours, theirs in zip(model.parameters(), reference.model.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs.half())


@on_ranks(pp=2)
@pytest.mark.parametrize("kind", ["adamw", "fused-clip", "sharded-clip"])
@pytest.mark.parametrize("exposed", [False, True])
@resetting
def test_tied_weights_train_resume_and_are_not_saved_apart(ctx, kind, exposed, tmp_path):
    reference = Reference(kind)
    for step in range(2):
        model, opt = setup(kind)
        if exposed:
            amp.master_params(opt)
        lockstep.mark_tied(dict(model.named_parameters()))
        state = {"model": model, "optimizer": opt}
        if step:
            lockstep.load(tmp_path / "run", state)
        backward(loss_of(model, batch(2 * step + ctx.rank)), opt)
        opt.step()
        lockstep.save(tmp_path / "run", state)
        reference.add(batch(2 * step))
        reference.add(batch(2 * step + 1))
        reference.step()
    reference.check(model, opt, roundings=1)
    model[0].bias.data += ctx.rank
    with pytest.raises(lockstep.DivergenceError, match=r"0\.bias"):
        lockstep.save(tmp_path / "run", state)


@on_ranks(pp=2)
@pytest.mark.parametrize("kind", ["fused-clip", "sharded-clip"])
@resetting
def test_stages_add_up_norms_at_one_scale(ctx, kind):
    model, opt = setup(kind, wrap=lockstep.DDP)
    reference = Reference(kind)
    for step in range(2):
        backward(loss_of(model, batch(step)), opt)
        if ctx.rank:  # To log something, say.
            amp.master_params(opt)
        opt.step()
        opt.zero_grad()
        reference.add(batch(step))
        norm = reference.clip(INF) * 2**0.5
        assert opt.last_grad_norm.item() == pytest.approx(norm.item(), rel=2e-3)
        reference.max_norm = 0.5 / 2**0.5
        reference.step()


@on_ranks(3)
@pytest.mark.parametrize("kind", ["sgd", "fused-clip", "sharded-clip", "whole-clip"])
@pytest.mark.parametrize("ways", ["delay delay", "delay close", "close delay", "plain close"])
@resetting
def test_reproducible_loops_add_up_at_any_scale(ctx, kind, ways):
    wrap = functools.partial(lockstep.DDP, reproducible=True)
    (model, optimizer), reference = setup(kind, wrap=wrap), Reference(kind)
    for step in range(2):
        for way, count in zip(ways.split(), (4, 2), strict=True):
            batches = [batch(10 * step + count + i) for i in range(count)]
            for x in model.accumulate(batches):
                if way == "plain":
                    loss_of(model, x).backward()
                else:
                    backward(loss_of(model, x), optimizer, delay_unscale=way == "delay")
            for x in batches:
                reference.add(x, 1 / count, by=1.0 if way == "plain" else 1024.0)
        optimizer.step()
        optimizer.zero_grad()
        reference.step()
    lockstep.assert_synced(model)
    reference.check(model, optimizer, roundings=2)


@on_ranks(2)
@resetting
def test_losses_with_different_scales_are_not_averaged(ctx):
    model, optimizer = setup("sgd", wrap=lockstep.DDP, num_losses=2)
    with pytest.raises(LockstepError, match="scaled differently, with loss_id=0 and loss_id=1"):
        backward(loss_of(model, batch(0)), optimizer, loss_id=ctx.rank)
    with pytest.raises(LockstepError, match="with no loss scale and loss_id=0"):
        loss = loss_of(model, batch(0))
        backward(loss, optimizer) if ctx.rank else loss.backward()
    optimizer.zero_grad()
    for loss_id in (1, 0):
        backward(loss_of(model, batch(ctx.rank)), optimizer, loss_id=loss_id)
    lockstep.assert_synced([param.grad for param in model.parameters()])

    wrap = functools.partial(lockstep.DDP, reproducible=True)
    model, optimizer = setup("sgd", wrap=wrap, num_losses=2)
    with pytest.raises(LockstepError, match="scaled differently"):
        for loss_id in model.accumulate([0, 0, 1, 1]):
            backward(loss_of(model, batch(0)), optimizer, loss_id=loss_id)


@on_ranks(2)
@resetting
def test_a_layer_that_was_frozen_before_the_cast_needs_no_state(ctx):
    layers = nn.Sequential(nn.Linear(6, 6), *net())
    layers[0].requires_grad_(False)
    model = lockstep.DDP(layers)
    optimizer = OPTIMIZERS["sharded"](model.parameters())
    layers[1].requires_grad_(False)
    amp.initialize(model, optimizer, opt_level="O2", dtype=BF16, verbosity=0)
    before = weights(model)
    for step in range(2):
        layers[0].requires_grad_(step == 1)
        loss_of(model, batch(ctx.rank)).backward()
        optimizer.step()
        optimizer.zero_grad()
    unchanged = list(map(torch.equal, model.parameters(), before))
    assert unchanged == [False, False, True, True, False, False]


@on_ranks(2)
@resetting
def test_an_idle_rank_follows_a_layer_that_was_just_unfrozen(ctx):
    def frozen(layers):
        layers[0].requires_grad_(False)
        return lockstep.DDP(layers)

    model, optimizer = setup("sgd", wrap=frozen)
    model.requires_grad_(True)
    for x in model.accumulate([batch(0)]):
        backward(1e-4 * loss_of(model, x), optimizer)  # Too small for fp16, once unscaled.
    lockstep.assert_synced([param.grad for param in amp.master_params(optimizer)])


@on_ranks(2)
@resetting
def test_a_kept_gradient_keeps_its_scale_when_a_group_is_added(ctx):
    model = lockstep.DDP(nn.Linear(1, 1))
    weight, bias = model.parameters()
    optimizer = OPTIMIZERS["sharded"]([weight])
    amp.initialize(model, optimizer, opt_level="O1", max_loss_scale=256, verbosity=0)
    backward(model(torch.ones(1)).sum(), optimizer)
    optimizer.step()
    optimizer.add_param_group({"params": [bias]})
    backward(model(torch.ones(1)).sum(), optimizer)
    assert weight.grad.norm() == 2


@on_ranks(2)
@resetting
def test_an_idle_rank_with_a_parameter_outside_the_wrapper(ctx):
    model, outside = lockstep.DDP(net()), nn.Parameter(torch.ones(()))
    optimizer = OPTIMIZERS["sharded"]([*model.parameters(), outside])
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=256, verbosity=0)
    for x in model.accumulate([batch(0)]):
        backward(loss_of(model, x) * outside, optimizer)
    optimizer.step()
    assert outside < 1


@on_ranks(2)
@resetting
def test_a_plain_backward_after_a_scaled_one_leaves_a_layer_unused(ctx):
    ours, plain = seeded(Layers), seeded(Layers)
    parts = [[*ours.b.parameters()], [*ours.a.parameters(), *ours.d.parameters()]]
    optimizers = [lockstep.optim.DistributedFusedAdam(part) for part in parts]
    amp.initialize([], optimizers, opt_level="O0", loss_scale=128.0, verbosity=0)
    model, x = lockstep.DDP(ours, bucket_cap_mb=1e-5), torch.ones(5)
    with amp.scale_loss(model(x, "abd").sum(), optimizers) as scaled:
        scaled.backward()
    model(x, "ab").sum().backward()
    (plain(x, "abd").sum() + plain(x, "ab").sum()).backward()
    for letter in "abd":
        got, wanted = (getattr(m, letter).weight.grad.norm() for m in (ours, plain))
        torch.testing.assert_close(got, wanted)
