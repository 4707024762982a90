"""The same bits on any number of ranks."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import TINY, Layers, data, loss, seeded, simple
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep import LockstepError
from lockstep.errors import logger
from lockstep.optim import DistributedFusedAdam, FusedAdam
from lockstep.testing import on_ranks


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(5, 90), nn.Linear(90, 90)
        self.rare, self.never, self.last = nn.Linear(90, 90), nn.Linear(1, 1), nn.Linear(90, 5)

    def forward(self, x):
        x = nn.functional.dropout(self.first(x), 0.3)
        for _ in range(random.randint(1, 3)):
            x = checkpoint(self.shared, x.tanh(), use_reentrant=True)
        return self.last(self.rare(x) if torch.rand(()) < 0.3 else x)


OPTIMIZERS = {
    "sharded": lambda params: DistributedFusedAdam(params, lr=0.01, max_grad_norm=1.0),
    "sharded-state": lambda params: DistributedFusedAdam(params, lr=0.01, shard_grads=False),
    "fused": lambda params: FusedAdam(params, lr=0.01, max_grad_norm=1.0),
    "stock": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
}


def train(ctx, group, cap, name, dtype):
    net = seeded(Net, 7 + group.rank()).to(ctx.device)
    model = lockstep.DDP(net, process_group=group, bucket_cap_mb=cap, reproducible=True)
    optimizer = OPTIMIZERS[name](model.parameters())
    options = {"opt_level": "O2", "dtype": dtype} if dtype else {"enabled": False}
    lockstep.amp.initialize(model, optimizer, verbosity=0, max_loss_scale=2**14, **options)
    first = lockstep.fingerprint(model)
    for step, count in enumerate([5, 1, 7, 4, 2, 3]):
        for x in model.accumulate([data(model, step, part) for part in range(count)]):
            with lockstep.amp.scale_loss(loss(model(x)), optimizer) as scaled:
                scaled.backward()
        if step == 3:
            continue  # The next step's gradients are added to these.
        if step % 2 == 0 and name in ("sharded", "stock"):
            nn.utils.clip_grad_norm_(lockstep.amp.master_params(optimizer), 0.7)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)
    assert first != lockstep.fingerprint(model)
    assert all(p.isfinite().all() for p in model.parameters())
    return lockstep.fingerprint(model)


@on_ranks(4)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_any_world_size_and_bucket_size(ctx, name, dtype):
    found = []
    for size, cap in [(1, None), (2, TINY), (3, 0.03), (4, None)]:
        group = dist.new_group(list(range(size)))
        if ctx.rank < size:
            found.append(train(ctx, group, cap, name, dtype))
    assert len(set(found)) == 1


@on_ranks(3, device="cuda")
def test_any_world_size_on_nccl(ctx):
    groups = [dist.new_group(list(range(size))) for size in (1, 2, 3)][ctx.rank :]
    for name, dtype in [
        ("sharded", torch.bfloat16),
        ("sharded", torch.float16),
        ("fused", None),
        ("stock", torch.float16),
    ]:
        assert len({train(ctx, group, 0.03, name, dtype) for group in groups}) == 1, (name, dtype)


@on_ranks([1, 3], device=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_is_the_fp32_sum_in_order(ctx, dtype):
    plain = seeded(Layers).to(ctx.device, dtype)
    model = lockstep.DDP(seeded(Layers).to(ctx.device, dtype), reproducible=True)
    batches = [data(plain, part).to(dtype) for part in range(8)]
    for x in model.accumulate(batches):
        loss(model(x)).backward()
    each = [torch.autograd.grad(loss(plain(x)), plain.parameters()) for x in batches]
    for param, grads in zip(model.parameters(), zip(*each, strict=True), strict=True):
        assert torch.equal(param.grad, (sum(grad.float() for grad in grads) / 8).to(dtype))


@on_ranks(2, device=["cpu", "cuda"])
def test_local_gradients_from_before_the_loop_are_averaged(ctx):
    model = lockstep.DDP(nn.Linear(1, 1).to(ctx.device), reproducible=True)
    model.module.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool, device=ctx.device))
    one = torch.ones(1, device=ctx.device)
    with model.no_sync():
        model(one * (10 + 20 * ctx.rank)).backward()
    for x in model.accumulate([one, 2 * one, 3 * one]):
        model(x).backward()
    assert model.module.weight.grad.item() == 20 + 2


def test_a_loop_that_is_left_early_leaves_nothing_behind():
    model = lockstep.DDP(nn.Linear(1, 1), reproducible=True)
    for x in model.accumulate(torch.full((3, 1), 100.0)):
        model(x).backward()
        break
    model(torch.ones(1)).backward()
    assert model.module.weight.grad.item() == 1


class Deep(nn.Sequential):
    def forward(self, x):  # torch.compile skips the frames of torch's own modules.
        return super().forward(x)


def test_compiled_graphs_are_cut_alike_for_any_bucket_size():
    def graphs(cap):
        found = []
        model = lockstep.DDP(
            Deep(*(nn.Linear(512, 512) for _ in range(4))), bucket_cap_mb=cap, reproducible=True
        )
        torch.compiler.reset()
        torch.compile(model, backend=lambda graph, _: found.append(graph) or graph)(torch.ones(512))
        return len(found)

    assert graphs(1) == graphs(100) > 0


@on_ranks(1)
def test_what_cannot_be_checked_draws_a_notice(ctx, tmp_path):
    model = lockstep.DDP(Layers(), reproducible=True)
    with mock.patch.object(logger, "warning") as warning:
        for _ in model.accumulate([0]):
            model.module.register_buffer("first_seen", torch.ones(1), persistent=False)
            simple(model, 0, 0)
        assert "made the buffer 'first_seen'" in warning.call_args.args[1]
        lockstep.save(tmp_path / "saved", {"model": model})
        lockstep.load(tmp_path / "saved", {"model": Layers()})
        assert "wrap it before loading" in warning.call_args.args[1]


def test_each_microbatch_has_its_own_rng_state():
    model, draws = lockstep.DDP(seeded(Layers), reproducible=True), []
    outside = torch.get_rng_state()
    for _ in range(2):
        for _ in model.accumulate(range(3)):
            draws.append(torch.rand(()).item())
            simple(model, 0, 0)
    assert len(set(draws)) == 6
    assert torch.equal(outside, torch.get_rng_state())
    other = lockstep.DDP(seeded(Layers, 1), reproducible=True)
    for _ in other.accumulate([0]):
        assert torch.rand(()).item() not in draws
        simple(other, 0, 0)


@on_ranks(1)
def test_what_would_break_the_promise_is_refused_by_name(ctx):
    with pytest.raises(ValueError, match="BatchNorm1d '1': its running statistics"):
        lockstep.DDP(nn.Sequential(Layers(), nn.BatchNorm1d(5)), reproducible=True)
    torch.set_num_threads(2)
    model = lockstep.DDP(Layers(), reproducible=True)
    assert torch.get_num_threads() == 1
    with pytest.raises(ValueError, match="comm hook cannot be used with reproducible"):
        model.register_comm_hook(None, mock.Mock())
    with pytest.raises(LockstepError, match="Join cannot"):
        model.join()
    with pytest.raises(RuntimeError, match="put_ does not have a deterministic"):
        for _ in model.accumulate([0]):
            torch.ones(1).put_(torch.tensor([0]), torch.ones(1))
    assert not torch.are_deterministic_algorithms_enabled()
    model.module.register_buffer("seen", torch.zeros(1))
    for seen in (model.module.seen, model.module.seen.data):
        with pytest.raises(LockstepError, match="changed the buffer 'seen'"):
            for _ in model.accumulate([0]):
                seen += 1
                simple(model, 0, 0)
    torch.set_num_threads(2)
    with pytest.raises(LockstepError, match="number of CPU threads is now 2"):
        next(model.accumulate([0]))
