"""Programs that cannot be right. Each rank that arrives must say who, when, what, and the cure."""

import itertools
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import TINY, WIDTH, Layers, Trial, data, fail_below, loss, simple
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import lockstep
from lockstep import LockstepError, OutOfStepError
from lockstep.comm.sockets import Sockets
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks, run_ranks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def says(error, *phrases):
    for phrase in phrases:
        assert phrase in str(error)


def wider():
    layers = Layers()
    layers.c = nn.Linear(WIDTH, 9)
    return layers


def with_buffer():
    layers = Layers()
    layers.register_buffer("mask", torch.ones(2))
    return layers


@on_ranks(3)
@pytest.mark.parametrize(
    ("odd", "wording"),
    [
        (
            wider,
            "of shape (5, 5) on cpu on ranks 0, 1, but float32 of shape (9, 5)",
        ),
        (lambda: Layers().double(), "but float64 of shape (5, 5) on cpu on rank 2"),
        (
            lambda: Layers("abcx"),
            "'d.weight' is float32 of shape (5, 5) on cpu on ranks 0, 1, but missing",
        ),
        (lambda: Layers("abdc"), "number 4 is 'c.weight' on ranks 0, 1, but 'd.weight' on rank 2"),
        (lambda: Layers().requires_grad_(False), "(frozen) on rank 2"),
        (with_buffer, "'mask' is missing on ranks 0, 1"),
    ],
)
def test_models_that_differ(ctx, odd, wording):
    with pytest.raises(OutOfStepError) as caught:
        lockstep.DDP(odd() if ctx.rank == 2 else Layers())
    says(caught.value, wording, "Build the same model on every rank")
    assert caught.value.ranks == [2]
    Trial(ctx, "ddp").train(steps=1)  # The group is still good.


@on_ranks(3)
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded-tiny"])
def test_a_model_that_changes_on_one_rank(ctx, setup):
    trial = Trial(ctx, setup)
    trial.train(steps=2)
    if ctx.rank == 1:
        trial.model.module.extra = nn.Linear(1, 1)
    with pytest.raises(OutOfStepError) as caught:
        simple(trial.model, ctx.rank, 2)
    says(caught.value, "after step 2", "'extra.weight' is missing on ranks 0, 2")
    assert caught.value.ranks == [1]


@on_ranks(3, device=["cpu", "cuda"], fresh=True)
def test_wrappers_in_another_order(ctx):
    models = [lockstep.DDP(Layers(width=w).to(ctx.device), bucket_cap_mb=TINY) for w in (5, 6)]
    inputs = [torch.ones(w, device=ctx.device) for w in (5, 6)]
    for _ in range(2):
        for model, x in zip(models, inputs, strict=True):
            loss(model(x)).backward()
    with pytest.raises(OutOfStepError) as caught:
        loss(models[ctx.rank == 1](inputs[ctx.rank == 1])).backward()
    says(
        caught.value,
        "ranks 0, 2: backward 3 of DDP(Layers) #1",
        "rank 1: backward 3 of DDP(Layers) #2",
        os.path.basename(__file__),
        "in the same order",
    )
    assert caught.value.ranks == [1]


@on_ranks(2)
def test_a_rank_that_skips_the_sharded_step(ctx):
    trial = Trial(ctx, "sharded")
    trial.train(steps=1)
    simple(trial.model, ctx.rank, 1)
    with pytest.raises(OutOfStepError) as caught:
        simple(trial.model, 1, 2) if ctx.rank else trial.optimizer.step()
    says(caught.value, "rank 0: step 2 of DistributedFusedAdam", "rank 1: backward 3")


@on_ranks(2)
def test_a_rank_that_skips_zero_grad_on_sharded_gradients(ctx):
    trial = Trial(ctx, "sharded")
    trial.train(steps=1, clear=lambda model: ctx.rank or model.zero_grad())
    with pytest.raises(OutOfStepError, match=r"rank 1 still held .* 'd\.bias'.*zero_grad"):
        simple(trial.model, ctx.rank, 1)


@on_ranks(2)
def test_sharded_gradients_after_a_failed_backward_must_be_zeroed(ctx):
    trial = Trial(ctx, "sharded-tiny")
    fail_below(trial.model, "b", ctx.rank, 0)
    with pytest.raises(LockstepError, match=r"backward that failed\. Zero the gradients"):
        simple(trial.model, ctx.rank, 0)
    trial.model.zero_grad()
    trial.train()


@on_ranks(2)
def test_sharded_gradients_cannot_be_retried_by_one_rank(ctx):
    trial = Trial(ctx, "sharded-tiny")
    if ctx.rank:
        fail_below(trial.model, "b", 1, 0)
        trial.model.zero_grad()
    with pytest.raises(OutOfStepError, match=r"rank 1 had abandoned.*shard_grads=False"):
        simple(trial.model, ctx.rank, 0)


@on_ranks(2)
def test_buffers_that_grow_apart(ctx):
    model = lockstep.DDP(with_buffer())
    model.module.mask = torch.ones(2 + ctx.rank)
    with pytest.raises(OutOfStepError, match=r"'mask' is .*\(3,\) on rank 1.*broadcast_buffers"):
        simple(model, ctx.rank, 0)


@on_ranks(2)
def test_accumulate_is_loud_when_misused(ctx):
    model = lockstep.DDP(Layers())
    with pytest.raises(ValueError, match="no micro-batches"):
        model.accumulate([])
    with pytest.raises(LockstepError, match="had no backward"):
        list(model.accumulate(range(4)))
    with pytest.raises(LockstepError, match="second backward"):
        for part in model.accumulate(range(2)):
            simple(model, part, 0)
            simple(model, part, 1)
    assert model.require_backward_grad_sync
    with pytest.raises(OutOfStepError, match="over 2 micro-batches"):
        for part in model.accumulate(range(2 + 2 * ctx.rank)):
            simple(model, part, 0)


@on_ranks(2)
def test_accumulate_does_not_reach_beyond_its_loop_or_its_wrapper(ctx):
    model, other = lockstep.DDP(Layers()), lockstep.DDP(Layers())
    kept = model.accumulate(range(6))
    simple(model, next(kept), 0)
    with pytest.raises(LockstepError, match="close or drop its iterator"):
        simple(model, ctx.rank, 0)
    with pytest.raises(LockstepError, match=r"#2 got gradients inside.*Wrap both as one"):
        for part in model.accumulate(range(4)):
            loss(other(model(data(model, part)))).backward()


@on_ranks(2)
def test_two_accumulates_may_follow_each_other_but_not_overlap(ctx):
    model = lockstep.DDP(Layers())
    seen = []
    for part in itertools.chain(model.accumulate([0, 1]), model.accumulate([2, 3])):
        simple(model, part, 0)
        seen.append(part)
    assert seen == [ctx.rank, 2 + ctx.rank]
    with pytest.raises(LockstepError, match=r"another accumulate\(\).*zip\(inputs, targets\)"):
        for part, _ in zip(model.accumulate(range(4)), model.accumulate(range(4)), strict=True):
            simple(model, part, 0)


@on_ranks(2)
def test_what_cannot_be_wrapped_is_named(ctx):
    sparse_buffer, sparse_weight, stepping = Layers(), Layers(), Layers()
    sparse_buffer.register_buffer("graph", torch.eye(3).to_sparse())
    sparse_weight.graph = torch.nn.Parameter(torch.eye(3).to_sparse(), requires_grad=False)
    _apply_optimizer_in_backward(torch.optim.SGD, stepping.b.parameters(), {"lr": 0.1})
    for model, wording in [
        (sparse_buffer, "buffer 'graph' is sparse.*broadcast_buffers=False"),
        (sparse_weight, "parameter 'graph' is sparse.*to_ignore"),
        (stepping, r"'b\.weight' has an optimizer that steps inside backward"),
    ]:
        with pytest.raises(ValueError, match=wording):
            lockstep.DDP(model)


@on_ranks(2)
def test_a_backward_after_the_group_is_destroyed(ctx):
    model = lockstep.DDP(Layers())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    with pytest.raises(LockstepError, match="has been destroyed"):
        simple(model, ctx.rank, 0)


def wait_for_data():
    time.sleep(100)


def lose(ctx, fate, sharded):
    model = lockstep.DDP(Layers().to(ctx.device), bucket_cap_mb=TINY)
    optimizer = (DistributedFusedAdam if sharded else torch.optim.Adam)(model.parameters())
    hosts = dist.new_group(backend="gloo")
    for step in range(5):
        began = time.monotonic()
        if step == 2:
            dist.barrier(hosts)  # Until then, NCCL may still be sending the last step's weights.
        if (step, ctx.rank) == (2, 1):
            if fate == "stalls":
                wait_for_data()
            os.kill(os.getpid(), signal.SIGKILL if fate == "dies" else signal.SIGSTOP)
        try:
            value = loss(model(data(model, step)))
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            value.item()
        except OutOfStepError as error:
            error.seconds = time.monotonic() - began
            if ctx.device.type == "cuda":
                torch.cuda.synchronize()  # Nothing is left spinning on the GPU.
            raise


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("fate", "sharded", "wording"),
    [
        ("dies", False, ["does not answer", "last seen at backward 2 of"]),
        ("freezes", True, ["does not answer", "last seen at"]),
        ("stalls", True, ["alive but did not come", "time.sleep(100)", "model.join()"]),
    ],
)
def test_a_missing_rank_is_named(device, fate, sharded, wording):
    limit = 8 if device == "cpu" else 15
    first, _, last = run_ranks(
        lose, 3, fate, sharded, device=device, group_timeout=limit, abandon=[1]
    )
    for outcome in (first, last):
        assert isinstance(outcome.error, OutOfStepError), outcome.traceback or outcome.output
        assert outcome.error.ranks == [1]
        says(outcome.error, "rank 1 did not arrive at backward 3 of DDP(Layers)", *wording)
        assert outcome.error.seconds < limit


def break_one_gpu(ctx, kind, text):
    model = lockstep.DDP(Layers())
    simple(model, ctx.rank, 0)
    if ctx.rank == 0:
        mock.patch.object(Sockets, "send", side_effect=kind(text)).start()
    simple(model, ctx.rank, 1)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (dist.DistBackendError, "ncclUnhandledCudaError: Call to CUDA function failed."),
        (torch.AcceleratorError, "CUDA error: device-side assert triggered"),
        (torch.OutOfMemoryError, "CUDA out of memory."),
    ],
)
def test_a_rank_whose_gpu_fails_blames_no_other(monkeypatch, kind, text):
    monkeypatch.setenv("LOCKSTEP_TRANSPORT", "gloo")
    broken, healthy = run_ranks(break_one_gpu, 2, kind, text, group_timeout=8)
    assert type(broken.error) is LockstepError, broken.traceback
    says(broken.error, "a CUDA call failed on rank 0", "backward", text)
    assert healthy.error.ranks == [0]


def never_wrap(ctx):
    if ctx.rank == 0:
        lockstep.DDP(Layers())


def test_a_rank_that_never_builds_its_wrapper_is_named():
    first, _ = run_ranks(never_wrap, 2, group_timeout=3)
    assert first.error.ranks == [1]
    says(first.error, "rank 1 did not arrive at the set-up of DDP(Layers)")


def be_slow(ctx):
    model = lockstep.DDP(Layers())
    time.sleep(3 * ctx.rank)
    simple(model, ctx.rank, 0)


def test_a_slow_rank_is_waited_for():
    assert all(outcome.ok for outcome in run_ranks(be_slow, 2, group_timeout=8))
