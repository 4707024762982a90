"""Half-precision mean gradients, against the fp64 mean of the micro-batches' own gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import lockstep
from lockstep.optim import DistributedFusedAdam, FusedAdam
from lockstep.testing import on_ranks

WIDTH = 2048
OPTIMIZERS = {
    "fused": FusedAdam,
    "sharded": DistributedFusedAdam,
    "sharded-state": lambda params: DistributedFusedAdam(params, shard_grads=False),
    "amp": torch.optim.Adam,
}


def build(ctx, kind, dtype=torch.bfloat16, **options):
    """A model whose gradient is its input."""
    model = lockstep.DDP(nn.Linear(WIDTH, 1, bias=False, device=ctx.device), **options)
    optimizer = OPTIMIZERS[kind](
        model.parameters() if kind == "amp" else model.to(dtype).parameters()
    )
    if kind == "amp":
        lockstep.amp.initialize(model, optimizer, opt_level="O2", dtype=dtype, loss_scale=1.0)
    return model, optimizer


def microbatches(ctx, count, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(count)
    signal = torch.randn(WIDTH, generator=generator)
    return (signal + torch.randn(count, WIDTH, generator=generator)).to(ctx.device, dtype)


def stepped_gradient(optimizer):
    """What Adam's first moment shows of the gradient. It is cleared for the next use."""
    optimizer.step()
    optimizer.zero_grad()
    getattr(optimizer, "consolidate_state_dict", lambda: None)()
    gradient = optimizer.state_dict()["state"][0]["exp_avg"].flatten().double().cpu() / 0.1
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
    return gradient


def error(found, exact):
    return ((found.flatten().cpu() - exact.cpu()).norm() / exact.norm()).item()


def with_accumulate(ctx, model, xs):
    for x in model.accumulate(xs):
        model(x).sum().backward()
    return xs.double().mean(0)


def with_no_sync(ctx, model, xs):
    *early, last = xs[ctx.rank :: ctx.world_size]
    for x in early:
        with model.no_sync():
            model(x).sum().backward()
    model(last).sum().backward()
    return xs.double().sum(0) / ctx.world_size


def always_syncing(ctx, model, xs):
    for x in xs[ctx.rank :: ctx.world_size]:
        model(x).sum().backward()
    return xs.double().sum(0) / ctx.world_size


def many_accumulates(ctx, model, xs):
    return sum(with_accumulate(ctx, model, part) for part in xs.split(2 * ctx.world_size))


@on_ranks([1, 3], device=["cpu", "cuda"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("loop", [with_accumulate, with_no_sync, always_syncing, many_accumulates])
def test_the_mean_is_within_half_a_percent(ctx, kind, loop):
    model, optimizer = build(ctx, kind)
    for each in (120, 2, 4, 6):
        exact = loop(ctx, model, microbatches(ctx, each * ctx.world_size))
        assert error(stepped_gradient(optimizer), exact) < 0.005, each


@on_ranks(2)
@pytest.mark.parametrize("kind", ["fused", "sharded"])
def test_many_reproducible_sums(ctx, kind):
    model, optimizer = build(ctx, kind, reproducible=True)
    exact = many_accumulates(ctx, model, microbatches(ctx, 400))
    assert error(stepped_gradient(optimizer), exact) < 0.005


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_stock_optimizer_gets_gradients_of_its_weights_dtype(ctx, dtype):
    model = lockstep.DDP(nn.Linear(WIDTH, 1, bias=False, dtype=dtype))
    weight, optimizer = model.module.weight, torch.optim.Adam(model.parameters(), eps=1e-3)
    exact = with_no_sync(ctx, model, microbatches(ctx, 600, dtype))
    assert (weight.grad.dtype, weight.grad_dtype) == (dtype, dtype)
    assert error(weight.grad, exact) < 0.005
    with model.no_sync():  # As in local SGD.
        always_syncing(ctx, model, microbatches(ctx, 20, dtype))
        optimizer.step()
    assert (weight.grad.dtype, weight.grad_dtype) == (dtype, dtype)


@on_ranks(2)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_short_loop_stays_in_half_precision(ctx, set_to_none):
    model, optimizer = build(ctx, "fused")
    seen = set()
    model.module.weight.register_post_accumulate_grad_hook(lambda p: seen.add(p.grad.dtype))
    for loop in (with_no_sync, with_accumulate) * 2:
        loop(ctx, model, microbatches(ctx, 8))
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    assert seen == {torch.bfloat16}
    assert model._get_ddp_logging_data()["bucket_sizes"] == str(2 * WIDTH)


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_reduce_dtype_fp32(ctx, kind):
    model, optimizer = build(ctx, kind, reduce_dtype=torch.float32)
    for count in (2, 6):
        exact = with_accumulate(ctx, model, microbatches(ctx, count))
        assert error(stepped_gradient(optimizer), exact) < 1e-6


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["fused", "sharded"])
def test_reduce_dtype_bf16_halves_the_bytes_of_an_fp32_model(ctx, kind):
    model, optimizer = build(ctx, kind, torch.float32, reduce_dtype=torch.bfloat16)
    exact = with_accumulate(ctx, model, microbatches(ctx, 2, torch.float32))
    assert model.module.weight.grad.dtype == torch.float32
    assert 1e-4 < error(stepped_gradient(optimizer), exact) < 0.005
    assert model._get_ddp_logging_data()["bucket_sizes"] == str(2 * WIDTH)


@on_ranks(2)
def test_reduce_dtype_is_checked_and_copied(ctx):
    with pytest.raises(ValueError, match="reduce_dtype must be None or a floating-point dtype"):
        lockstep.DDP(nn.Linear(1, 1), reduce_dtype=torch.int32)
    with pytest.raises(lockstep.OutOfStepError, match="reduce_dtype"):
        lockstep.DDP(nn.Linear(1, 1), reduce_dtype=torch.float32 if ctx.rank else None)
    twin = copy.deepcopy(build(ctx, "fused", reduce_dtype=torch.float32)[0])
    always_syncing(ctx, twin, microbatches(ctx, 2))
    assert twin._get_ddp_logging_data()["bucket_sizes"] == str(4 * WIDTH)


@on_ranks(1, fresh=True)
def test_many_ranks_reduce_in_fp32(ctx):
    for ranks, width in [(8, 2), (9, 4), (1024, 4)]:
        torch.distributed.destroy_process_group()
        torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        model = lockstep.DDP(nn.Linear(WIDTH, 1, bias=False).bfloat16())
        model(microbatches(ctx, 1)).sum().backward()
        assert model._get_ddp_logging_data()["bucket_sizes"] == str(width * WIDTH)
        assert model.module.weight.grad.dtype == torch.bfloat16


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["fused", "sharded", "amp"])
def test_an_fp16_mean_that_fits_does_not_overflow_as_a_sum(ctx, kind):
    model, optimizer = build(ctx, kind, torch.float16)
    xs = 200 * microbatches(ctx, 513, torch.float16)
    exact = with_accumulate(ctx, model, xs[:2] * 10) + with_accumulate(ctx, model, xs)
    assert error(stepped_gradient(optimizer), exact) < 0.005


@on_ranks(2)
@pytest.mark.parametrize("kind", ["fused", "sharded"])
@pytest.mark.parametrize("loop", [with_accumulate, always_syncing])
def test_gradients_follow_a_cast_after_a_long_loop(ctx, kind, loop):
    model, optimizer = build(ctx, kind)
    loop(ctx, model, microbatches(ctx, 20))
    stepped_gradient(optimizer)
    model.float()
    exact = with_accumulate(ctx, model, xs := microbatches(ctx, 2, torch.float32))
    assert model.module.weight.grad.dtype == xs.dtype
    assert abs(model.module.weight.grad.norm() / exact.norm() - 1) < 1e-6


@on_ranks(2)
@pytest.mark.parametrize("wrap_again", [False, True])
def test_wide_gradients_do_not_outlive_their_wrapper(ctx, wrap_again):
    layer, xs = nn.Linear(WIDTH, 1, bias=False, dtype=torch.bfloat16), microbatches(ctx, 12)
    model = lockstep.DDP(layer)
    with model.no_sync():
        always_syncing(ctx, model, xs)
    if wrap_again:
        (newer := lockstep.DDP(layer))(xs[0]).sum().backward()
        del newer
    else:
        del model
    assert layer.weight.grad.dtype == torch.bfloat16
    layer.float().zero_grad()
    layer(xs[0].float()).sum().backward()
    assert layer.weight.grad.dtype == layer.weight.grad_dtype == torch.float32


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ignored_and_sparse_gradients_are_as_precise(ctx, dtype):
    class Both(nn.Module):
        _ddp_params_and_buffers_to_ignore = ("expert",)

        def __init__(self):
            super().__init__()
            self.expert = nn.Parameter(torch.zeros(WIDTH))
            self.table = nn.Embedding(2, WIDTH, sparse=True)

        def forward(self, x):
            return ((self.expert + self.table(x.new_ones(1, dtype=torch.int64))) * x).float()

    both = Both().to(ctx.device, dtype)
    exact = with_accumulate(ctx, lockstep.DDP(both), xs := 200 * microbatches(ctx, 512, dtype))
    assert both.expert.grad.dtype == both.table.weight.grad.dtype == dtype
    assert error(both.table.weight.grad.to_dense()[1], exact) < 0.005
    assert error(both.expert.grad, xs[ctx.rank :: 2].double().mean(0)) < 0.005


@on_ranks(2)
@pytest.mark.parametrize("kind", ["fused", "sharded"])
def test_an_optimizer_that_steps_less_often_than_another(ctx, kind):
    model = lockstep.DDP(nn.Linear(WIDTH, 1, dtype=torch.bfloat16))
    fast, slow = FusedAdam([model.module.bias]), OPTIMIZERS[kind]([model.module.weight])
    exact = 0
    for xs in microbatches(ctx, 256).split(2):
        exact += always_syncing(ctx, model, xs)
        fast.step()
        fast.zero_grad()
    assert error(stepped_gradient(slow), exact) < 0.005
