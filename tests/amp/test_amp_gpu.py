"""What only a GPU can show. The tests on ranks run there too."""

import pytest
import torch
from amp_support import (
    BF16,
    FP16,
    KINDS,
    Reference,
    backward,
    batch,
    loss_of,
    resetting,
    same,
    scale,
    setup,
    weights,
)
from oracle import notices
from torch import nn

import lockstep
from lockstep import LockstepError, amp
from lockstep.amp.overflow import PATIENCE
from lockstep.testing import on_ranks

INF = float("inf")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_matches_plain_torch(kind, level, dtype):
    model, opt = setup(kind, level, dtype, "cuda")
    reference = Reference(kind, level, dtype, "cuda")
    for step in range(3):
        backward(loss_of(model, batch(step, "cuda")), opt)
        opt.step()
        opt.zero_grad()
        reference.add(batch(step, "cuda"))
        reference.step()
    reference.check(model, opt, roundings=1)


@on_ranks([1, 2], device="cuda")
@pytest.mark.parametrize("kind", ["fused-clip", "sharded"])
@resetting
def test_a_scale_beyond_fp16_after_a_plain_backward(ctx, kind):
    model, opt = setup(kind, device=ctx.device, wrap=lockstep.DDP, max_loss_scale=2**16)
    reference, x = Reference(kind, device=ctx.device), batch(0, ctx.device)
    (loss_of(model, x) / 8).backward()
    backward(loss_of(model, x) / 8, opt)
    opt.step()
    reference.add(x, 1 / 4)
    reference.step()
    assert scale() == 2**16
    reference.check(model, opt, roundings=2)


@on_ranks([1, 2], device="cuda")
@pytest.mark.parametrize("kind", ["fused", "fused-clip", "sharded-clip"])
@resetting
def test_a_step_never_waits_for_the_gpu(ctx, kind):
    x = batch(0, ctx.device)
    for level, clipped in [("O1", False), ("O2", False), ("O2", True)]:
        model, opt = setup(kind, level, FP16, ctx.device, lockstep.DDP)
        try:
            for step, factor in enumerate([1, 1, 1, 1, INF, 1]):
                torch.cuda.set_sync_debug_mode("error" if step >= 3 else "default")
                backward(loss_of(model, x) * factor, opt)
                if clipped:
                    nn.utils.clip_grad_norm_(amp.master_params(opt), 0.3)
                opt.step()
                opt.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert scale() == 512


@pytest.mark.gpu
@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_a_foreach_edit_through_data_is_reported(options, edited):
    model, x = nn.Linear(8, 8, device="cuda"), torch.ones(8, device="cuda")
    opt = torch.optim.AdamW(model.parameters(), **options)
    model, opt = amp.initialize(model, opt, opt_level="O2", dtype=BF16)
    with notices() as given:
        for step in range(4):
            if edited and step == 1:
                torch._foreach_add_([p.data for p in opt.param_groups[0]["params"]], 1.0)
            model(x).sum().backward()
            opt.step()
            opt.zero_grad()
            torch.cuda.synchronize()
    assert any("leaves no trace" in text for text in given) == edited
    assert model.bias.min().item() > 0.5 if edited else model.bias.max().item() < 0.5


@pytest.mark.gpu
def test_the_floor_raises_one_step_late():
    model, opt = setup("fused-clip", device="cuda", min_loss_scale=1024)
    before = weights(model)

    def step():
        backward(loss_of(model, batch(0, "cuda")) + model[2].bias.sum() * INF, opt)
        opt.step()
        opt.zero_grad()

    for _ in range(PATIENCE):
        step()
    with pytest.raises(LockstepError, match=r"'2\.bias'"):
        step()
    assert same(model, before)
