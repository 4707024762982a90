"""What users of torch's DDP, and the libraries around it, expect of the wrapper."""

import copy
import inspect
import io
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from oracle import (
    TINY,
    WIDTH,
    Layers,
    Plain,
    Trial,
    data,
    loss,
    mean_gradients,
    seeded,
    simple,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import lockstep
from lockstep.testing import on_ranks


def test_it_takes_torchs_arguments_in_torchs_order():
    theirs = list(inspect.signature(TorchDDP).parameters)
    assert list(inspect.signature(lockstep.DDP).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("options", "wording"),
    [
        ({"mixed_precision": object()}, "`mixed_precision`.*amp.initialize"),
        ({"param_to_hook_all_reduce": object()}, "`param_to_hook_all_reduce`"),
        ({"delay_all_reduce_named_params": []}, "`delay_all_reduce_named_params`"),
        ({"device_ids": [0, 1]}, "one rank for each"),
        ({"device_ids": ["cuda:0"]}, "Move the module"),
        ({"bucket_cap_mb": -1}, "bucket_cap_mb"),
        ({"on_divergence": "ignore"}, "'raise', 'warn' or 'off'"),
    ],
)
def test_arguments_that_are_refused(options, wording):
    with pytest.raises(ValueError, match=wording):
        lockstep.DDP(Layers(), **options)


def test_it_works_without_a_process_group():
    model, plain = lockstep.DDP(seeded(Layers)), seeded(Layers)
    for part in model.accumulate(range(3)):
        simple(model, part, 0)
    mean_gradients(plain, simple, range(3), 0, 3)
    torch.testing.assert_close(model.module.a.weight.grad, plain.a.weight.grad)
    assert not dist.is_initialized()


@on_ranks(2, device=["cpu", "cuda"])
def test_attributes_and_arguments_that_change_nothing(ctx):
    options = {
        "find_unused_parameters": True,
        "static_graph": True,
        "gradient_as_bucket_view": True,
    }
    ids = [ctx.device.index] if ctx.device.type == "cuda" else None
    trial = Trial(ctx, "ddp", device_mesh=ctx.mesh["dp"], device_ids=ids, **options)
    trial.train()
    ours, theirs = trial.model, TorchDDP(Layers().to(ctx.device), device_ids=ids, **options)
    assert isinstance(ours, TorchDDP)
    public = {name for name in dir(theirs) if not name.startswith("_")}
    assert {name for name in public if not hasattr(ours, name)} == set()
    for name in [*options, "device", "device_ids", "output_device", "dim", "bucket_bytes_cap"]:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(get_model_state_dict(ours)) == list(Layers().state_dict())
    if ids:
        assert ours(torch.ones(WIDTH)).device == ctx.device


@on_ranks(2)
def test_a_loop_that_finalizes_by_hand_gets_the_mean_or_an_error(ctx):
    model = lockstep.DDP(nn.Linear(1, 1), lazy_bucket_allocation=True)
    model.require_manual_backward_finalization = True
    loss = model(torch.tensor([1.0 + ctx.rank]))
    assert model.should_finalize_after_backward
    loss.backward()
    model.finalize_backward()
    assert model.module.weight.grad.item() == 1.5
    model.module.bias.register_hook(lambda _: model.finalize_backward())
    with pytest.raises(lockstep.LockstepError, match="until backward"):
        model(torch.ones(1)).backward()


@on_ranks(2)
def test_the_inner_module_stays_plain(ctx):
    inner = lockstep.DDP(model := nn.Sequential(nn.Linear(2, 2)))
    x = torch.ones(2)
    assert b"lockstep" not in pickle.dumps(model)
    if hasattr(torch.jit, "script"):  # It is gone in torch 2.16.
        torch.testing.assert_close(torch.jit.script(model)(x), inner(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), inner(x))
    torch.save(inner, io.BytesIO())


@on_ranks(2)
def test_a_dropped_wrapper_stops_syncing(ctx):
    model = lockstep.DDP(Layers()).module
    if ctx.rank:
        simple(model, 1, 0)
    assert (model.a.bias.grad is not None) == bool(ctx.rank)
    Trial(ctx, "ddp", wrap=lambda wrapper, layers: wrapper(wrapper(layers).module)).train()


@on_ranks(2)
def test_prepare_for_backward_forces_one_sync(ctx):
    def work(m, rank, step):
        with m.no_sync():
            *early, last = [loss(m(data(m, rank, step, part))) for part in range(2 + rank)]
        for value in early:
            value.backward()
        if isinstance(m, TorchDDP):
            m.reducer.prepare_for_backward([])
        last.backward()

    Trial(ctx, "ddp-tiny").train(work)


@on_ranks(4)
def test_sub_groups(ctx):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][ctx.rank % 2]
    members = dist.get_process_group_ranks(group)
    model = copy.deepcopy(lockstep.DDP(seeded(Layers, ctx.rank), process_group=group))
    optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), eps=1.0)
    plain = seeded(Layers, members[0])
    plain_optimizer = torch.optim.Adam(plain.parameters(), eps=1.0)
    for step in range(2 + ctx.rank % 2):
        simple(model, ctx.rank, step)
        mean_gradients(plain, simple, members, step, 2)
        optimizer.step()
        plain_optimizer.step()
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict())
    with pytest.raises(lockstep.LockstepError, match="sub-group cannot be pickled"):
        pickle.dumps(model)


@on_ranks(2)
@pytest.mark.parametrize("sharded", [False, True])
def test_ignored_parameters_stay_each_ranks_own(ctx, sharded):
    layers = seeded(Layers, ctx.rank)
    TorchDDP._set_params_and_buffers_to_ignore_for_model(layers, ["d.weight"])
    own = layers.d.weight.detach().clone()
    model = lockstep.DDP(layers)
    kind = lockstep.optim.DistributedFusedAdam if sharded else torch.optim.Adam
    optimizer = kind(model.parameters(), lr=0.1, eps=1.0)
    assert torch.equal(layers.d.weight, own)
    twin = copy.deepcopy(layers)
    for each in (model, twin):
        simple(each, ctx.rank, 0)
    assert torch.equal(layers.d.weight.grad, twin.d.weight.grad)
    optimizer.step()
    torch.optim.Adam(twin.parameters(), lr=0.1, eps=1.0).step()
    torch.testing.assert_close(layers.d.weight, twin.d.weight)
    simple(model, ctx.rank, 1)
    lockstep.assert_synced(model)


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("follow", [True, False])
def test_buffers_follow_the_first_rank(ctx, follow):
    def build():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).to(ctx.device)

    model, plain = lockstep.DDP(seeded(build), broadcast_buffers=follow), seeded(build)
    for step in range(2):
        value = loss(model(data(model, ctx.rank, step)))
        value.backward(retain_graph=True)
        value.backward()
        plain(data(plain, 0 if follow else ctx.rank, step))
    for ours, wanted in zip(model.buffers(), plain.buffers(), strict=True):
        assert torch.equal(ours, wanted)


@on_ranks(2)
def test_an_expanded_buffer_follows_too(ctx):
    layer = nn.Linear(2, 2)
    layer.register_buffer("positions", (torch.arange(3) + ctx.rank).expand(2, 3))
    lockstep.DDP(layer)
    assert layer.positions.tolist() == [[0, 1, 2], [0, 1, 2]]


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded"])
@pytest.mark.parametrize(("name", "unit"), [("fp16", 2**-10), ("bf16", 2**-7)])
def test_compression_hooks(ctx, setup, name, unit):
    trial = Trial(ctx, setup, tolerance=4 * unit)
    trial.model.register_comm_hook(None, getattr(default_hooks, f"{name}_compress_hook"))
    trial.train()
    assert not torch.equal(trial.model.module.a.weight, trial.plain.module.a.weight)


@on_ranks(2)
def test_a_hook_keeps_its_place_among_the_users_own_collectives(ctx):
    def work(m, rank, step):
        def collective(grad):
            time.sleep(0.05 * rank)
            dist.all_reduce(total := torch.ones(WIDTH))
            assert total.tolist() == [2] * WIDTH

        hidden = m(data(m, rank, step), "ab")
        hidden.register_hook(collective)
        loss(m(hidden, "cd")).backward()

    trial = Trial(ctx, "ddp-tiny")
    trial.model.register_comm_hook(None, default_hooks.allreduce_hook)
    trial.train(work, plain_work=simple)


@on_ranks(2, device=["cpu", "cuda"])
def test_powersgd_gives_what_it_gives_under_torch(ctx):
    results = []
    for wrapper in (lockstep.DDP, TorchDDP):
        model = wrapper(seeded(lambda: nn.Linear(40, 40)).to(ctx.device))
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=2, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for step in range(5):
            model.zero_grad()
            loss(model(data(model, ctx.rank, step, shape=(8, 40)))).backward()
        results.append(model.module.weight.grad)
        assert state.iter == 5
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    model = lockstep.DDP(Layers(width=40).to(ctx.device), bucket_cap_mb=TINY)
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, 2, 2), powerSGD_hook.powerSGD_hook)
    for step in range(5):
        loss(model(data(model, ctx.rank, step, shape=(8, 40)))).backward()
        lockstep.assert_synced([p.grad for p in model.parameters()])


@on_ranks(2)
@pytest.mark.parametrize("outside", [True, False])
def test_compile_in_either_order(ctx, outside):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def wrap(wrapper, layers):
        if wrapper is Plain:
            return wrapper(layers)
        if outside:
            return torch.compile(wrapper(layers), backend=backend)
        return wrapper(torch.compile(layers, backend=backend))

    def work(m, rank, step):
        with m.no_sync():
            local = [loss(m(data(m, rank, step, part))) for part in range(rank)]
        for value in local:
            value.backward()
        simple(m, rank, step)

    torch.compiler.reset()
    Trial(ctx, "sharded-tiny", wrap=wrap).train(work)
    assert len(graphs) == 1
    wrap(lambda layers: lockstep.DDP(layers, bucket_cap_mb=1), Layers(width=600))(torch.ones(600))
    assert len(graphs) >= 1 + 4  # Cut at bucket borders: a layer fills one.


@on_ranks(2)
@pytest.mark.parametrize("route", ["abcd", "abd", "abc", "dcba"])
def test_buckets_are_launched_while_backward_runs(ctx, route):
    model = lockstep.DDP(Layers(), bucket_cap_mb=TINY)
    transport, events = model._engine.transports[ctx.device], []
    average = transport.all_reduce_mean
    transport.all_reduce_mean = lambda flat: events.append("bucket") or average(flat)
    getattr(model.module, route[0]).register_full_backward_pre_hook(lambda *_: events.append("end"))
    for step in range(3):
        events.clear()
        loss(model(data(model, step).requires_grad_(), route)).backward()
        if step or route != "dcba":  # An unusual order takes one step to learn.
            assert events.index("end") >= 2 * (len(route) - 1) - 2 * (
                step == 0 and "c" not in route
            )
