"""apex.parallel's wrappers and SyncBatchNorm, against one process that sees every rank's data."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import lockstep
from lockstep.compat.apex import parallel
from lockstep.compat.apex.parallel import DistributedDataParallel, Reducer, SyncBatchNorm
from lockstep.testing import on_ranks

DEVICES = ["cpu", "cuda"]


def drawn(seed, *shape, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator, dtype=torch.float64).to(device)


def network(seed, device="cpu"):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device, torch.float64)


def summed_gradients(seeds, device="cpu"):
    model = network(0, device)
    for seed in seeds:
        model(drawn(seed, 3, 4, device=device)).square().sum().backward()
    return [param.grad for param in model.parameters()]


def gradients(model):
    return [param.grad for param in model.parameters()]


@on_ranks(2, device=DEVICES)
def test_the_wrapper_reduces_as_its_options_say(ctx):
    total = summed_gradients([0, 1], ctx.device)
    for options, divisor in [
        ({"message_size": 1}, 2),
        ({"delay_allreduce": True, "retain_allreduce_buffers": True}, 2),
        ({"gradient_predivide_factor": 8.0, "allreduce_always_fp32": True}, 2),
        ({"gradient_average": False, "message_size": 9}, 1),
        ({"gradient_average": False, "gradient_predivide_factor": 8.0}, 8),
    ]:
        wrapped = DistributedDataParallel(network(ctx.rank, ctx.device), **options)
        for model in (wrapped, wrapped, copy.deepcopy(wrapped)):
            model.zero_grad()
            model(drawn(ctx.rank, 3, 4, device=ctx.device)).square().sum().backward()
            assert_close(gradients(model), [grad / divisor for grad in total])


@on_ranks(2, device=DEVICES)
def test_fp32_and_predivision_keep_a_half_sum_finite(ctx):
    for options in ({"allreduce_always_fp32": True}, {"gradient_predivide_factor": 2.0}):
        layer = nn.Linear(1, 1, bias=False).to(ctx.device, torch.float16)
        model = DistributedDataParallel(layer, **options)
        x = torch.full((1, 1), [40_000.0, 48_000.0][ctx.rank], device=ctx.device)
        model(x.half()).backward()
        assert layer.weight.grad.dtype == torch.float16
        assert layer.weight.grad.item() == 44_000


@on_ranks(2)
def test_message_size_counts_elements(ctx):
    def buckets(dtype, **options):
        layers = nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(6))).to(dtype)
        sizes = DistributedDataParallel(layers, **options)._get_ddp_logging_data()["bucket_sizes"]
        return [int(size) // dtype.itemsize for size in sizes.split(",")]

    assert buckets(torch.float16, message_size=200) == [200] * 3
    assert buckets(torch.float64, message_size=200) == [200] * 3
    assert buckets(torch.float32, message_size=200, delay_allreduce=True) == [600]


@on_ranks(2)
def test_buffers_stay_local(ctx):
    layer = network(ctx.rank)
    layer.register_buffer("mine", torch.tensor(ctx.rank))
    DistributedDataParallel(layer)(drawn(0, 3, 4)).sum().backward()
    assert layer.mine == ctx.rank
    assert_close(list(layer.parameters()), list(network(0).parameters()))


@on_ranks(2)
def test_allreduce_can_be_disabled_and_enabled(ctx):
    model = DistributedDataParallel(network(0))
    model.disable_allreduce()
    model(drawn(ctx.rank, 3, 4)).square().sum().backward()
    assert_close(gradients(model), summed_gradients([ctx.rank]))
    loss = model(drawn(2 + ctx.rank, 3, 4)).square().sum()
    model.enable_allreduce()
    loss.backward()
    assert_close(gradients(model), [grad / 2 for grad in summed_gradients(range(4))])


@pytest.mark.parametrize(
    "options",
    [
        {"shared_param": True},
        {"num_allreduce_streams": 2, "delay_allreduce": True},
        {"allreduce_trigger_params": [], "delay_allreduce": True},
        {"gradient_predivide_factor": 0},
        {"message_size": -1},
        {"gradient_average": False},
    ],
)
def test_the_wrapper_refuses_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DistributedDataParallel(nn.Embedding(3, 2, sparse=True), **options)


@on_ranks(2)
def test_reducer_averages_when_asked(ctx):
    model = network(ctx.rank)
    reducer = Reducer(model)
    if ctx.rank == 1:
        model(drawn(1, 3, 4)).square().sum().backward()
    reducer.reduce()
    assert_close(gradients(model), [grad / 2 for grad in summed_gradients([1])])

    first, second = torch.full((2, 3), float(ctx.rank)).T, torch.tensor(4.0 * ctx.rank).half()
    Reducer([[first], second]).reduce()
    assert first.eq(0.5).all() and second == 2


def check_batch_norm(ctx, sizes, shape, ours, plain, last=False, residual=False):
    """Two training steps and an evaluation. `sizes` are the batches of the ranks."""
    mine = slice(sum(sizes[: ctx.rank]), sum(sizes[: ctx.rank + 1]))
    with torch.no_grad():
        for seed, pair in enumerate(zip(ours.parameters(), plain.parameters(), strict=True)):
            for param in pair:
                param.copy_(drawn(seed, 3))
    for seed, training in enumerate([True, True, False]):
        whole, z, dy = (
            drawn(3 * seed + i, sum(sizes), *shape, device=ctx.device) for i in range(3)
        )
        whole = (3 * whole + 5).requires_grad_()
        expected = plain.train(training)(whole)
        expected = (expected + z).relu() if residual else expected
        expected.backward(dy)

        x = whole.detach()[mine].requires_grad_()
        inputs = [t.movedim(1, -1) if last else t for t in [x, z[mine]][: 1 + residual]]
        y = ours.train(training)(*inputs)
        y = y.movedim(-1, 1) if last else y
        y.backward(dy[mine])
        assert_close(y, expected[mine])
        assert_close(x.grad, whole.grad[mine])
        assert_close(ours.state_dict(), plain.state_dict())
    for param, reference in zip(ours.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(param.grad)
        assert_close(param.grad, reference.grad)


@on_ranks([1, 3], device=DEVICES)
def test_sync_batch_norm_is_batch_norm_of_the_joined_batch(ctx):
    def place(layer):
        return layer.to(ctx.device, torch.float64)

    variants = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
    shapes = [((3,), nn.BatchNorm1d), ((3, 2, 5), nn.BatchNorm2d)]
    sizes = [4, 1, 2][: ctx.world_size]
    for options, (shape, kind) in itertools.product(variants, shapes):
        layers = place(SyncBatchNorm(3, **options)), place(kind(3, **options))
        check_batch_norm(ctx, sizes, shape, *layers)
    ours = place(SyncBatchNorm(3, 1e-3, 0.3, True, True, None, True, True))
    plain = place(nn.BatchNorm2d(3, 1e-3, 0.3))
    check_batch_norm(ctx, sizes, (3, 2, 5), ours, plain, last=True, residual=True)


@on_ranks(2)
def test_sync_batch_norm_with_an_empty_batch(ctx):
    check_batch_norm(ctx, [0, 3], (3, 2), SyncBatchNorm(3).double(), nn.BatchNorm1d(3).double())


@on_ranks(2, device=DEVICES)
def test_sync_batch_norm_of_halves_keeps_a_small_variance_under_a_large_mean(ctx):
    whole = (drawn(0, 2, 64, 3, device=ctx.device) + 1000).half()
    x = whole[ctx.rank].clone().requires_grad_()
    layer = SyncBatchNorm(3).to(ctx.device)
    y = layer(x)
    y.float().square().sum().backward()
    expected = nn.BatchNorm1d(3).to(ctx.device, torch.float64)(whole.flatten(0, 1).double())
    assert_close(y, expected.view(2, 64, 3)[ctx.rank].half(), atol=1e-3, rtol=1e-3)
    assert (x.grad.dtype, layer.weight.grad.dtype) == (torch.float16, torch.float32)


@on_ranks(2)
def test_a_converted_model_trains_like_one_process(ctx):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)).double()
    model = DistributedDataParallel(parallel.convert_syncbn_model(copy.deepcopy(plain)), 1)
    for seed in range(2):
        batch = drawn(seed, 6, 4)
        plain(batch).square().mean().backward()
        model(batch.chunk(2)[ctx.rank]).square().mean().backward()
    assert_close(gradients(model), gradients(plain))
    lockstep.assert_synced(model)


@on_ranks(2)
def test_groups_limit_whose_batches_are_joined(ctx):
    assert parallel.create_syncbn_process_group(0) is None
    with pytest.raises(ValueError, match="group_size=3"):
        parallel.create_syncbn_process_group(3)
    group = parallel.create_syncbn_process_group(1)
    plain, x = nn.BatchNorm1d(3).double(), drawn(ctx.rank, 4, 3)
    assert_close(parallel.convert_syncbn_model(plain, group)(x), plain(x))


def test_conversion_keeps_tensors_and_modes():
    norm = nn.BatchNorm2d(3).eval().requires_grad_(False)
    model = nn.Sequential(norm, nn.InstanceNorm2d(3), nn.Sequential(nn.BatchNorm1d(3)), norm)
    model = parallel.convert_syncbn_model(model)
    assert [isinstance(layer, SyncBatchNorm) for layer in model] == [True, False, False, True]
    assert isinstance(model[2][0], SyncBatchNorm) and model[2][0].training
    assert model[0].weight is norm.weight and model[0].running_var is norm.running_var
    assert not model[0].training
    with pytest.raises(ValueError, match="channel_last"):
        model[0](torch.ones(2, 5, 5, 3))
