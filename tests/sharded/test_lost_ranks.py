"""A rank that dies or hangs while the others are inside FSDP2's collectives."""

import os
import signal
import time

import pytest
import torch
from shards import optimizer_for, train, wrapped

import lockstep
from lockstep.testing import run_ranks

TIMEOUTS = {
    "cpu": {"group_timeout": 6, "timeout": 90},
    "cuda": {"group_timeout": 20, "timeout": 120},  # A GPU's first steps compile kernels.
}


def lose_the_last_rank(ctx, shape, phase, fate):
    model = wrapped(ctx, shape)
    optimizer = optimizer_for(model, "muon")
    train(ctx, model, optimizer, range(2))

    def vanish(*_):
        if ctx.rank == ctx.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL) if fate == "dead" else time.sleep(1000)

    if phase == "forward":
        model.module.blocks[0].register_forward_hook(vanish)
    elif phase == "backward":
        model.module.blocks[1].up.register_full_backward_hook(vanish)
    else:
        optimizer.register_step_pre_hook(vanish)
    with pytest.raises(lockstep.OutOfStepError) as caught:
        train(ctx, model, optimizer, range(2, 5))
    return caught.value.ranks, str(caught.value)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("shape", "phase", "fate"),
    [
        ((2,), "forward", "dead"),
        ((2,), "backward", "stuck"),
        ((2, 2), "forward", "stuck"),
        ((2, 2), "backward", "dead"),
        ((2, 2), "step", "stuck"),
    ],
    ids=str,
)
def test_the_rank_is_named_on_all_others(shape, phase, fate, device):
    last = torch.Size(shape).numel() - 1
    options = {"device": device, "abandon": [last], **TIMEOUTS[device]}
    for outcome in run_ranks(lose_the_last_rank, last + 1, shape, phase, fate, **options)[:-1]:
        assert outcome.value, outcome.traceback or outcome.output
        ranks, message = outcome.value
        assert ranks == [last], message
        assert ("vanish" in message or "time.sleep" in message) == (fate == "stuck")
