"""Weights tied across pipeline stages, under loss scaling."""

import pytest
import torch
from amp_support import OPTIMIZERS, Reference, backward, batch, loss_of, net, resetting

import lockstep
from lockstep import amp
from lockstep.testing import on_ranks


@on_ranks(pp=2)
@pytest.mark.parametrize("kind", ["adamw", "fused-clip"])
@resetting
def test_stages_may_differ_in_how_they_hold_the_gradient(ctx, kind):
    model, reference = net(ctx.rank), Reference(kind)
    optimizer = OPTIMIZERS[kind](model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=1024)
    lockstep.mark_tied(dict(model.named_parameters()))
    for step in range(3):
        if (step, ctx.rank) == (1, 1):  # This stage has no gradient.
            backward(torch.ones(1, requires_grad=True).sum(), optimizer)
        else:
            backward(loss_of(model, batch(step + 9 * ctx.rank)), optimizer)
        if (step, ctx.rank) == (2, 1):  # This stage's are fp32, and unscaled.
            list(amp.master_params(optimizer))
        optimizer.step()
        optimizer.zero_grad()
        for offset in (0,) if step == 1 else (0, 9):
            reference.add(batch(step + offset))
        reference.step()
    reference.check(model, optimizer, roundings=2)
