"""Backwards in threads, in hooks and under compiled autograd: each gives the mean, or raises."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from oracle import TINY, Layers, Trial, data, loss, notices, seeded, simple
from torch import nn
from torch._dynamo import compiled_autograd

import lockstep
from lockstep import LockstepError
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks


def beside_a_held_backward(held, other):
    """Runs `other` while a backward through `held` is stopped at its input."""
    stopped, resume = threading.Event(), threading.Event()

    def stop(grad):
        stopped.set()
        resume.wait(30)

    x = torch.full((1,), 1.0 + dist.get_rank(), requires_grad=True).clone()
    x.register_hook(stop)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(held(x).backward)
        assert stopped.wait(30)
        try:
            other(x.detach())
        finally:
            resume.set()
    first.result()


@on_ranks(2)
@pytest.mark.parametrize("own_groups", [False, True])
def test_two_wrappers_in_two_threads(ctx, own_groups):
    groups = [dist.new_group() if own_groups else None for _ in range(2)]
    held, free = (lockstep.DDP(nn.Linear(1, 1), process_group=group) for group in groups)

    def other(x):
        held(x)  # A forward elsewhere is no sign that the first backward has failed.
        free(x).backward()
        assert free.module.weight.grad.item() == 1.5

    beside_a_held_backward(held, other)
    assert held.module.weight.grad.item() == 1.5


@on_ranks(2)
def test_one_wrapper_in_two_threads(ctx):
    model = lockstep.DDP(nn.Linear(1, 1))

    def refused(x):
        with pytest.raises(LockstepError, match="two threads"):
            model(x).backward()

    with pytest.raises(LockstepError, match=r"two threads.*no_sync"):
        beside_a_held_backward(model, refused)
    model.zero_grad()
    with model.no_sync():
        beside_a_held_backward(model, lambda x: model(x).backward())
    model(torch.zeros(1)).backward()
    assert model.module.weight.grad.item() == 3


@on_ranks(2, fresh=True)
@pytest.mark.parametrize("holder", [lockstep.DDP, lambda m: DistributedFusedAdam(m.parameters())])
def test_compiled_autograd_is_refused(ctx, holder):
    layers = Layers("a")
    _kept = holder(layers)
    enabled = compiled_autograd._enable(torch.compile(backend="eager"))
    with pytest.raises(LockstepError, match="compiled autograd"), enabled:
        layers(data(layers, ctx.rank), "a").sum().backward()

    torch._dynamo.config.compiled_autograd = True
    step = torch.compile(lambda x: layers(x, "a").sum().backward(), backend="eager")
    with pytest.raises(LockstepError, match="compiled autograd"):
        step(data(layers, ctx.rank))


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded-tiny"])
def test_a_backward_that_a_leafs_node_hook_starts(ctx, setup):
    def work(m, rank, step):
        output = m(data(m, rank, step))
        leaf = output.detach().requires_grad_()
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        node.register_hook(lambda *_: output.backward(leaf.grad))
        loss(leaf).backward()

    Trial(ctx, setup).train(work)


@on_ranks(2, device=["cpu", "cuda"])
def test_a_hook_that_edits_a_finished_gradient_through_data(ctx):
    def work(m, rank, step):
        def edit(grad):
            m.module.d.weight.grad.data.mul_(rank + 2)

        hidden = m(data(m, rank, step), "a")
        hidden.register_hook(edit)
        loss(m(hidden, "bcd")).backward()

    with notices() as given:
        Trial(ctx, "ddp-tiny").train(work, steps=5)
    assert len(given) == 1 and "'d.weight' was edited through `.data`" in given[0]


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("cap", [None, TINY])
def test_gradients_that_share_memory_on_one_rank(ctx, cap):
    weights = nn.ParameterList(torch.ones(size, device=ctx.device) for size in (4, 4, 2, 2))
    _model = lockstep.DDP(weights, bucket_cap_mb=cap)
    a, b, c, d = weights
    x = torch.arange(4.0, device=ctx.device)
    (x * (a[None] + b[None] + torch.cat([c, d])[None] if ctx.rank else a)).sum().backward()
    found = [weight.grad for weight in weights]
    torch.testing.assert_close(found, [x, x / 2, x[:2] / 2, x[2:] / 2])


@on_ranks(2)
@pytest.mark.parametrize("setup", ["ddp", "sharded"])
@pytest.mark.parametrize("done", [0, 1, 2, 3])
def test_leaving_accumulate_early(ctx, setup, done):
    """Earlier gradients stay, and each micro-batch that ran counts as in the whole loop."""
    trial = Trial(ctx, setup)
    trial.train(steps=1, clear=lambda model: None)
    for part in trial.model.accumulate(range(6)):
        if part // 2 == done:
            break
        simple(trial.model, part, 9)
    for part in range(2 * done):
        (loss(trial.plain(data(trial.plain, part, 9))) / 6).backward()
    trial.train(steps=1)


def sam(model, rank, step, context=None):
    params = list(model.parameters())
    slopes = torch.autograd.grad(loss(model(data(model, rank, step))), params)
    kept = [param.detach().clone() for param in params]
    with (context or model.local_weights)():
        for param, slope in zip(params, slopes, strict=True):
            param.data.add_(slope, alpha=0.01)
        simple(model, rank, step)
    for param, value in zip(params, kept, strict=True):
        param.data.copy_(value)


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp", "sharded"])
def test_local_weights(ctx, setup):
    trial = Trial(ctx, setup)
    trial.train(sam, plain_work=lambda m, rank, step: sam(m, rank, step, m.no_sync))
    with pytest.raises(lockstep.DivergenceError, match=r"c\.bias") as caught:
        for step in range(1 + (ctx.device.type == "cuda")):
            sam(trial.model, ctx.rank, step)
            trial.model.module.c.bias.data += ctx.rank  # Never put back.
            trial.optimizer.step()
    assert caught.value.tensors == ["c.bias"]


@on_ranks(2)
def test_the_guard_points_to_local_weights(ctx):
    model = lockstep.DDP(Layers())
    with pytest.raises(lockstep.DivergenceError, match=r"SAM.*model\.local_weights\(\)"):
        sam(model, ctx.rank, 0, model.force_sync)


@on_ranks(2)
def test_local_weights_under_join(ctx):
    model = lockstep.DDP(seeded(Layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for step in range(1 + 2 * ctx.rank):
            sam(model, ctx.rank, step)
            optimizer.step()
    lockstep.assert_synced(model)


@on_ranks(2)
def test_local_weights_made_by_editing_the_masters(ctx):
    model = lockstep.DDP(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    lockstep.amp.initialize(model, optimizer, opt_level="O2", dtype=torch.bfloat16)
    master = optimizer.param_groups[0]["params"][1]
    kept = master.detach().clone()
    master.data += ctx.rank
    with model.local_weights():
        model(torch.ones(4)).sum().backward()
    master.data = kept.clone()
    optimizer.step()
    torch.testing.assert_close(master.detach(), kept - 0.5)
