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
