"""One rank: every level and optimizer against plain torch, and the life of the loss scale."""

import gc
import logging
import warnings
import weakref

import pytest
import torch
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
    same,
    scale,
    setup,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep import LockstepError, amp
from lockstep.amp.overflow import PATIENCE

INF = float("inf")
every_kind = pytest.mark.parametrize("kind", KINDS)
some_kinds = pytest.mark.parametrize("kind", ["sgd", "fused", "fused-clip"])
levels = pytest.mark.parametrize("level", ["O1", "O2"])


@every_kind
@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_training_matches_plain_torch(kind, level, dtype):
    model, opt = setup(kind, level, dtype)
    reference = Reference(kind, level, dtype)
    for step in range(3):
        backward(loss_of(model, batch(step)), opt)
        opt.step()
        model.zero_grad() if step else opt.zero_grad()
        reference.add(batch(step))
        reference.step()
    reference.check(model, opt)
    assert scale() == (1024 if dtype == FP16 and level != "O0" else 1)


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("loss_scale", [None, "128", "dynamic"])
def test_o3_steps_the_half_weights(dtype, loss_scale):
    model, opt = setup("sgd", "O3", dtype, loss_scale=loss_scale)
    twin = net().to(dtype)
    twin_opt = OPTIMIZERS["sgd"](twin.parameters())
    backward(loss_of(model, batch(0)), opt)
    (loss_of(twin, batch(0).to(dtype)) * scale()).backward()
    for param in twin.parameters():
        param.grad /= scale()
    opt.step()
    twin_opt.step()
    assert same(model, weights(twin))


@every_kind
@levels
@pytest.mark.parametrize("set_to_none", [True, False])
def test_losses_scales_and_plain_backwards_add_up(kind, level, set_to_none):
    model, opt = setup(kind, level, num_losses=2)
    amp.load_state_dict(amp.state_dict() | {"loss_scaler1": {"loss_scale": 64, "unskipped": 0}})
    reference = Reference(kind, level)
    for _ in range(2):
        loss_of(model, batch(0)).backward()
        backward(loss_of(model, batch(1)), opt, delay_unscale=True)
        backward(loss_of(model, batch(2)), opt, loss_id=1)
        torch.autograd.grad(loss_of(model, batch(9)), list(model.parameters()))
        loss_of(model, batch(3)).backward()
        backward(loss_of(model, batch(4)), opt, delay_unscale=True)
        opt.step()
        opt.zero_grad(set_to_none=set_to_none)
        for index, by in enumerate([1, 1024, 64, 1, 1024]):
            reference.add(batch(index), by=by)
        reference.step()
    reference.check(model, opt, roundings=2)


@every_kind
@pytest.mark.parametrize(("level", "dtype"), [("O1", FP16), ("O2", FP16), ("O2", BF16)])
@pytest.mark.parametrize("kept", [False, True])
def test_clipping_master_params(kind, level, dtype, kept):
    model, opt = setup(kind, level, dtype)
    reference = Reference(kind, level, dtype)
    params = list(amp.master_params(opt)) if kept else None
    for step in range(3):
        backward(loss_of(model, batch(step)), opt)
        reference.add(batch(step))
        if step or kept:
            norm = nn.utils.clip_grad_norm_(params or amp.master_params(opt), 0.3)
            rounding = torch.finfo(norm.dtype).eps
            assert norm.item() == pytest.approx(reference.clip(0.3).item(), rel=1e-5 + rounding)
        opt.step()
        opt.zero_grad()
        reference.step()
    reference.check(model, opt, roundings=dtype == BF16)


@levels
@pytest.mark.parametrize("kind", ["sgd", "fused", "sharded"])
def test_the_models_own_gradients_can_be_clipped_and_edited(kind, level):
    model, opt = setup(kind, level)
    reference = Reference(kind, level)
    backward(loss_of(model, batch(0)), opt)
    reference.add(batch(0))
    for each in (model, reference.model):
        nn.utils.clip_grad_norm_(each.parameters(), 0.3)
        each[0].weight.grad.data.neg_()
        each[0].bias.grad = None
        each[2].bias.grad /= 2
        each[2].weight.grad = each[2].weight.grad * 3
    opt.step()
    reference.step()
    reference.check(model, opt)


def test_editing_gradients_that_stay_scaled_is_pointed_out(caplog):
    model, opt = setup("fused-clip")
    backward(loss_of(model, batch(0)), opt)
    opt.step()
    assert not caplog.text
    backward(loss_of(model, batch(0)), opt)
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    opt.step()
    assert "amp.master_params" in caplog.text


@every_kind
def test_gradients_set_by_hand_are_true_ones(kind):
    model, opt = setup(kind)
    reference = Reference(kind)
    backward(loss_of(model, batch(0)), opt)
    reference.add(batch(0))
    for _ in range(2):
        opt.step()
        reference.step()
        for param in [*model.parameters(), *reference.model.parameters()]:
            param.grad = torch.full_like(param, 0.25)
    reference.check(model, opt)


@some_kinds
def test_other_ways_of_zeroing(kind):
    model, opt = setup(kind)
    reference = Reference(kind)
    for step in range(4):
        with amp.scale_loss(loss_of(model, batch(step)), opt) as scaled:
            if step == 1:
                opt.zero_grad()
            scaled.backward()
        opt.step()
        if step == 1:
            for param in opt.param_groups[0]["params"]:
                param.grad = None
        if step == 2:
            model.zero_grad(set_to_none=False)
        reference.add(batch(step))
        reference.step()
    reference.check(model, opt)


@every_kind
@levels
def test_an_overflow_skips_the_step_and_halves_the_scale(kind, level, caplog):
    model, opt = setup(kind, level, verbosity=1)
    reference = Reference(kind, level)
    before = weights(model)
    backward(loss_of(model, batch(0)) * 1e6, opt)
    opt.step()
    opt.zero_grad()
    assert same(model, before)
    assert scale() == 512
    assert "is now 512" in caplog.text
    backward(loss_of(model, batch(1)), opt)
    opt.step()
    reference.add(batch(1), by=512)
    reference.step()
    reference.check(model, opt)


@some_kinds
def test_clamping_does_not_hide_an_overflow(kind):
    model, opt = setup(kind)
    before = weights(model)
    with amp.scale_loss(loss_of(model, batch(0)), opt) as scaled:
        scaled.backward()
        model[0].bias.grad[0] = INF
    nn.utils.clip_grad_value_(amp.master_params(opt), 1.0)
    opt.step()
    assert same(model, before)


@some_kinds
def test_the_scale_follows_torchs_grad_scaler(kind, monkeypatch):
    monkeypatch.setattr("lockstep.amp.scaler.WINDOW", 3)
    model, opt = setup(kind, max_loss_scale=2**24)
    assert scale() == 2**16
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    dummy = nn.Parameter(torch.ones(()))
    dummy_opt = torch.optim.SGD([dummy], lr=0)
    for factor in [1, 1, 1, INF, 1, INF, INF, 1, 1, 1, 1, 1, 1, 1]:
        for _ in range(2):
            backward(loss_of(model, batch(0)) * 1e-3 * factor, opt)
        opt.step()
        opt.zero_grad()
        scaler.scale(dummy * factor).backward()
        scaler.step(dummy_opt)
        scaler.update()
        dummy.grad = None
        assert scale() == scaler.get_scale()


def test_the_scale_stops_at_its_ceiling():
    model, opt = setup("sgd")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 1999}})
    backward(loss_of(model, batch(0)), opt)
    opt.step()
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 0}}


@every_kind
@pytest.mark.parametrize("clipped", [False, True])
def test_gradients_that_stay_non_finite_at_the_floor_raise(kind, clipped):
    model, opt = setup(kind, min_loss_scale=256)
    before = weights(model)

    def step():
        backward(loss_of(model, batch(0)) + model[2].weight.sum() * float("nan"), opt)
        if clipped:
            nn.utils.clip_grad_norm_(amp.master_params(opt), 1.0)
        opt.step()
        opt.zero_grad()

    for _ in range(2 + PATIENCE - 1):
        step()
    with pytest.raises(LockstepError, match=r"floor of 256, first in '2\.weight'"):
        step()
    assert scale() == 256
    assert same(model, before)


def test_bad_batches_now_and_then_do_not_raise_at_the_floor():
    model, opt = setup("fused", min_loss_scale=1024)
    for step in range(4 * PATIENCE):
        backward(loss_of(model, batch(0)) * (INF if step % PATIENCE else 1), opt)
        opt.step()
        opt.zero_grad()
    assert opt.state_dict()["state"][0]["step"] == 4


@some_kinds
def test_a_static_scale_never_skips(kind):
    model, opt = setup(kind, loss_scale=128)
    backward(loss_of(model, batch(0)) * INF, opt)
    opt.step()
    assert scale() == 128
    assert not model[0].weight.isfinite().any()


def two_models(kind, **options):
    models = [net(0), net(1)]
    opts = [OPTIMIZERS[kind](model.parameters()) for model in models]
    return amp.initialize(models, opts, opt_level="O2", max_loss_scale=1024, verbosity=0, **options)


@some_kinds
def test_one_loss_for_two_optimizers_skips_both_and_halves_once(kind):
    models, opts = two_models(kind)
    before = list(map(weights, models))
    backward(loss_of(models[0], batch(0)) + loss_of(models[1], batch(0)) * INF, opts)
    for opt in opts:
        opt.step()
    assert all(map(same, models, before))
    assert scale() == 512


@some_kinds
@pytest.mark.parametrize("guilty", [0, 1])
def test_only_the_loss_that_overflowed_is_blamed(kind, guilty):
    model, opt = setup(kind, num_losses=2)
    for loss_id in range(2):
        backward(loss_of(model, batch(0)) * (INF if loss_id == guilty else 1), opt, loss_id=loss_id)
    opt.step()
    assert (scale(guilty), scale(1 - guilty)) == (512, 1024)


@some_kinds
def test_a_loss_that_reaches_an_optimizer_it_does_not_list(kind):
    (model, other), (opt, other_opt) = two_models(kind, num_losses=2)
    amp.load_state_dict(amp.state_dict() | {"loss_scaler1": {"loss_scale": 64, "unskipped": 0}})
    backward(loss_of(model, batch(0)), opt)
    backward(loss_of(model, batch(1)) + loss_of(other, batch(1)), other_opt, loss_id=1)
    opt.step()
    reference = Reference(kind)
    reference.add(batch(0))
    reference.add(batch(1), by=64)
    reference.step()
    reference.check(model, opt, roundings=1)


@levels
def test_two_optimizers_may_share_parameters(level):
    model, reference = net(), Reference("sgd", level)
    opts = [OPTIMIZERS["sgd"](model.parameters()) for _ in range(2)]
    amp.initialize(model, opts, opt_level=level, loss_scale=1024)
    backward(loss_of(model, batch(0)), opts)
    opts[0].step()
    reference.add(batch(0))
    reference.step()
    reference.check(model, opts[1])


@every_kind
@levels
def test_closures(kind, level):
    model, opt = setup(kind, level)
    reference = Reference(kind, level)

    def closure():
        assert torch.is_autocast_enabled("cpu") == (level == "O1")
        opt.zero_grad()
        loss = loss_of(model, batch(0)) * factor
        backward(loss, opt)
        return loss

    factor = INF
    assert opt.step(closure) == INF
    factor = 1
    assert opt.step(closure=closure).isfinite()
    reference.add(batch(0), by=512)
    reference.step()
    reference.check(model, opt)


def test_lbfgs_evaluates_its_latest_weights_and_retries_an_overflow():
    losses = []
    for mixed in (False, True):
        model = net()
        opt = torch.optim.LBFGS(model.parameters(), max_iter=4)
        amp.initialize(model, opt, enabled=mixed, opt_level="O2", max_loss_scale=1024, verbosity=0)
        factors = iter([1, INF] if mixed else [])

        def closure(model=model, opt=opt, factors=factors):
            opt.zero_grad()
            loss = loss_of(model, batch(0))
            backward(loss * next(factors, 1), opt)
            return loss

        opt.step(closure)
        losses.append(loss_of(model, batch(0)).item())
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert scale() == 512


@some_kinds
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_in_any_order_do_not_warn_of_a_skipped_step(kind, scheduler_first):
    model, reference = net(), Reference(kind)
    opt = OPTIMIZERS[kind](model.parameters())
    theirs = torch.optim.lr_scheduler.ExponentialLR(reference.optimizer, 0.5)
    reference.optimizer.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if not scheduler_first:
            amp.initialize(model, opt, opt_level="O2", max_loss_scale=1024)
        ours = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        if scheduler_first:
            amp.initialize(model, opt, opt_level="O2", max_loss_scale=1024)
        for factor in (INF, 1):
            backward(loss_of(model, batch(0)) * factor, opt)
            opt.step()
            opt.zero_grad()
            ours.step()
    theirs.step()
    reference.add(batch(0), by=512)
    reference.step()
    reference.check(model, opt)


@pytest.mark.parametrize("kind", ["sgd", "fused"])
def test_parameters_that_are_added_or_unfrozen_later(kind):
    model, reference = net(), Reference(kind)
    model[0].bias.requires_grad_(False)
    opt = OPTIMIZERS[kind](model[0].parameters())
    amp.initialize(model, opt, opt_level="O2", max_loss_scale=1024)
    opt.add_param_group({"params": model[2].parameters()})
    with pytest.raises(ValueError, match="more than one"):
        opt.add_param_group({"params": model[2].parameters()})
    model[0].bias.requires_grad_(True)
    backward(loss_of(model, batch(0)), opt)
    opt.step()
    reference.add(batch(0))
    reference.step()
    reference.check(model, opt)


@pytest.mark.parametrize("second", ["adamw", "fused-clip"])
def test_a_new_optimizer_takes_over_the_masters(second):
    model, old = setup("sgd")
    opt = OPTIMIZERS[second](model.parameters())
    amp.initialize(model, opt, opt_level="O2", max_loss_scale=1024)
    reference = Reference(second)
    backward(loss_of(model, batch(0)), opt)
    opt.step()
    reference.add(batch(0))
    reference.step()
    reference.check(model, opt)
    assert not old.state


@levels
def test_sparse_gradients(level):
    table = nn.Embedding(5, 2, sparse=True)
    opt = torch.optim.SGD(table.parameters(), lr=0.5)
    expected = table.weight.detach() - torch.tensor([0, 2, 0, 0, 1.0])[:, None]
    amp.initialize(table, opt, opt_level=level, max_loss_scale=1024)
    for _ in range(2):
        backward(table(torch.tensor([1, 4, 1])).sum(), opt)
    opt.step()
    torch.testing.assert_close(next(amp.master_params(opt)).detach(), expected)


@pytest.mark.parametrize("scaled", [False, True])
def test_reentrant_checkpoints(scaled):
    model, opt = setup("sgd")
    reference = Reference("sgd")
    masters = list(amp.master_params(opt))
    hidden = checkpoint(model[:2], batch(0).half().requires_grad_(), use_reentrant=True)
    loss = (checkpoint(model[2], hidden, use_reentrant=True).float() - 1).square().mean()
    backward(loss, opt) if scaled else loss.backward()
    reference.add(batch(0), by=1024 if scaled else 1)
    for master, param in zip(masters, reference.model.parameters(), strict=True):
        assert torch.equal(master.grad, param.grad)


@some_kinds
def test_a_backward_that_fails_leaves_nothing_behind(kind):
    model, opt = setup(kind)
    with model[0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        backward(loss_of(model, batch(1)), opt)
    opt.zero_grad()
    loss_of(model, batch(0)).backward()
    opt.step()
    reference = Reference(kind)
    reference.add(batch(0), by=1)
    reference.step()
    reference.check(model, opt)


@some_kinds
def test_a_dropped_optimizer_is_freed_at_once(kind):
    model, opt = setup(kind)
    backward(loss_of(model, batch(0)), opt)
    opt.step()
    gc.collect()
    alive = [weakref.ref(opt), weakref.ref(opt._amp_handler.tracker)]
    del opt
    assert [ref() for ref in alive] == [None, None]
    loss_of(model, batch(0)).backward()


def test_verbosity_0_is_quiet(caplog):
    model, opt = setup("sgd", verbosity=0)
    backward(loss_of(model, batch(0)) * INF, opt)
    with caplog.at_level(logging.INFO):
        opt.step()
    assert scale() == 512
    assert not caplog.text
