"""Checkpoints under `lockstep.amp`."""

import pytest
import torch

import lockstep
from checkpoint.common import OPTIMIZERS, assert_equal, build, snapshot, train
from lockstep import amp
from lockstep.testing import on_ranks


@pytest.fixture(autouse=True)
def amp_off_afterwards():
    yield
    amp.initialize([], enabled=False)


def under_amp(kind, seed, dtype, **options):
    state = build(kind, seed, **options)
    amp.initialize(*state.values(), opt_level="O2", dtype=dtype, verbosity=0)
    return state


def train_scaled(state, steps, device):
    """Step 1 overflows."""
    for step in steps:
        loss = state["model"](torch.randn(4, 3, 5, 5, device=device))
        with amp.scale_loss(loss * (1e9 if step == 1 else 0.01), state["optimizer"]) as scaled:
            scaled.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks(2, device=["cpu", "cuda"])
def test_masters_and_the_loss_scale_come_back_unasked(ctx, tmp_path, kind):
    with torch.backends.cudnn.flags(enabled=False):
        state = under_amp(kind, 0, torch.float16, device=ctx.device)
        torch.manual_seed(ctx.rank)
        train_scaled(state, range(4), ctx.device)
        assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 2.0**15, "unskipped": 2}
        lockstep.save(tmp_path, state)
        train_scaled(state, range(4, 7), ctx.device)
        expected = snapshot(state), amp.state_dict()

        state = lockstep.load(tmp_path, under_amp(kind, 1, torch.float16, device=ctx.device))
        train_scaled(state, range(4, 7), ctx.device)
        assert_equal((snapshot(state), amp.state_dict()), expected)
    amp.initialize([], enabled=False)


@pytest.mark.parametrize("first", OPTIMIZERS)
@on_ranks(2)
def test_the_bits_from_before_the_cast_pass_through_every_optimizer(ctx, tmp_path, first):
    original = build("torch", wrap=False)["model"]
    lockstep.save(tmp_path, under_amp(first, 0, torch.bfloat16))
    for kind in OPTIMIZERS:
        lockstep.save(tmp_path, lockstep.load(tmp_path, under_amp(kind, 1, torch.bfloat16)))
    amp.initialize([], enabled=False)
    loaded = lockstep.load(tmp_path, build("torch", 2, wrap=False))["model"]
    for found, param in zip(loaded.parameters(), original.parameters(), strict=True):
        assert torch.equal(found, param) or not param.requires_grad


@pytest.mark.parametrize("kind", ["fused", "torch"])
def test_fp32_weights_alone_become_the_masters(tmp_path, kind):
    plain = build("torch", wrap=False)
    train(plain, range(1))
    lockstep.save(tmp_path, plain)
    state = under_amp(kind, 1, torch.bfloat16, wrap=False)
    lockstep.load(tmp_path, {"model": state["model"]})
    assert torch.equal(snapshot(state)["state"][2]["master"], plain["model"].conv.weight)


@pytest.mark.parametrize("kind", ["fused", "torch"])
def test_a_weight_that_is_frozen_while_loading_keeps_its_fp32_state(tmp_path, kind):
    state = under_amp(kind, 0, torch.bfloat16, wrap=False)
    train(state, range(2))
    lockstep.save(tmp_path, state)
    resumed = build(kind, 1, wrap=False)
    resumed["model"].conv.requires_grad_(False)
    amp.initialize(*resumed.values(), opt_level="O2", dtype=torch.bfloat16, verbosity=0)
    assert_equal(snapshot(lockstep.load(tmp_path, resumed)), snapshot(state))
