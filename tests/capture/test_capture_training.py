"""Training through `capture` gives the bits of the same program without it."""

import contextlib
import shutil
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import TINY, notices
from stand_in import graphs_on
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep import amp
from lockstep.amp import frontend
from lockstep.capturing import function as policy
from lockstep.optim import DistributedFusedAdam, DistributedMuon, FusedAdam, ShardedOptimizer
from lockstep.testing import on_ranks

DEVICES = ["cpu", "cuda"]
WIDTH = 16
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
    "adamw": lambda params: torch.optim.AdamW(params, 0.01),
    "fused": lambda params: FusedAdam(params, 0.01, max_grad_norm=1.0),
    "sharded": lambda params: DistributedFusedAdam(params, 0.01, max_grad_norm=1.0),
    "whole": lambda params: DistributedFusedAdam(params, 0.01, shard_grads=False),
    "overlap": lambda params: DistributedFusedAdam(params, 0.01, overlap_param_sync=True),
    "muon": lambda params: DistributedMuon(muon_groups(list(params)), 0.01, max_grad_norm=1.0),
    "any": lambda params: ShardedOptimizer(params, torch.optim.RMSprop, max_grad_norm=1.0),
}


def muon_groups(params):
    rest = {"params": [param for param in params if param.dim() != 2], "algorithm": "adamw"}
    return [{"params": [param for param in params if param.dim() == 2]}, rest]


class Net(nn.Module):
    """With dropout, a norm, a tied weight, and a layer that only some calls use."""

    def __init__(self, norm=nn.BatchNorm1d, reentrant=None):
        super().__init__()
        self.first, self.middle, self.extra, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.last.weight = self.first.weight
        self.norm, self.drop, self.reentrant = norm(WIDTH), nn.Dropout(0.25), reentrant

    def block(self, x):
        return self.drop(F.gelu(self.middle(x)))

    def forward(self, x, extra=False):
        x = self.norm(self.first(x.to(self.first.weight.dtype)))
        for _ in range(2):
            plain = self.reentrant is None
            x = self.block(x) if plain else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return (self.last(self.extra(x) if extra else x).float() - 1).square().mean()


class Run:
    def __init__(self, ctx, decorate, optimizer="sharded", build=Net, wrap=True, **options):
        torch.manual_seed(0)
        self.ctx, self.decorate, self.results = ctx, decorate, []
        self.module = build().to(ctx.device)
        self.model = (
            lockstep.DDP(self.module, bucket_cap_mb=TINY, **options) if wrap else self.module
        )
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.data = torch.Generator().manual_seed(ctx.rank)
        model = self.model

        def forward_backward(x, extra=False):
            loss = model(x, extra)
            loss.backward()
            return loss

        self.use(forward_backward)

    def use(self, function):
        self.function = self.decorate(function)

    def batch(self, rows=8):
        return torch.randn(rows, WIDTH, generator=self.data).to(self.ctx.device)

    def call(self, *args, **kwargs):
        self.results.append(self.function(*args or [self.batch()], **kwargs).detach())

    def update(self, set_to_none=True):
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad(set_to_none)

    def outcome(self):
        getattr(self.optimizer, "param_sync", int)()
        weights = [tensor.clone() for tensor in self.module.state_dict().values()]
        return [*self.results, *weights, torch.rand(3, device=self.ctx.device)]


def compare(ctx, program, replays, **options):
    """Run `program` without `capture` and with it."""
    outcomes = []
    for decorate in (lambda function: function, lockstep.capture):
        # With comparisons between graph and function all along, none of which may raise an alarm.
        checking = mock.patch.object(policy, "FIRST_CHECK", 2)
        with graphs_on(ctx.device), notices() as said, checking:
            try:
                run = Run(ctx, decorate, **options)
                program(run)
                outcomes.append(run.outcome())
            finally:
                frontend._reset()
    assert not [text for text in said if "eagerly" in text]
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert run.function.replays >= replays
    return run


def plain(run, steps=8):
    for _ in range(steps):
        run.call()
        run.update()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@on_ranks([1, 2, 3], device=DEVICES)
def test_optimizers(ctx, optimizer):
    compare(ctx, plain, 6, optimizer=optimizer)


@pytest.mark.parametrize("optimizer", ["adamw", "sharded"])
@on_ranks([1, 2], device=DEVICES)
def test_without_the_wrapper(ctx, optimizer):
    compare(ctx, plain, 6, optimizer=optimizer, wrap=False)


@pytest.mark.parametrize("optimizer", ["sgd", "sharded"])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, device=DEVICES)
def test_activation_checkpointing(ctx, reentrant, optimizer):
    def build():
        net = Net(reentrant=reentrant)
        net.drop.p *= ctx.device.type == "cuda"  # The stand-in cannot rewind the generator.
        return net

    compare(ctx, plain, 6, optimizer=optimizer, build=build)


@pytest.mark.parametrize("optimizer", ["sgd", "sharded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks([1, 2, 3], device=DEVICES)
def test_accumulate(ctx, dtype, optimizer):
    def program(run):
        for count in (7, 7, 2, 16, 7):  # The long loops widen bf16 gradients; 2 idles a rank.
            for _ in run.model.accumulate(range(count)):
                run.call()
            run.update()

    compare(ctx, program, 8, optimizer=optimizer, build=lambda: Net().to(dtype))


@pytest.mark.parametrize("optimizer", ["sgd", "sharded"])
@pytest.mark.parametrize("set_to_none", [False, True])
@on_ranks(2, device=DEVICES)
def test_no_sync_and_several_synced_calls(ctx, set_to_none, optimizer):
    def program(run):
        for _ in range(4):
            for context in (run.model.no_sync, contextlib.nullcontext) * 2:
                with context():
                    run.call()
            run.update(set_to_none)

    compare(ctx, program, 14, optimizer=optimizer)


@pytest.mark.parametrize("optimizer", ["sgd", "sharded"])
@on_ranks(2, device=DEVICES)
def test_no_sync_and_zero_grad_inside_the_function(ctx, optimizer):
    def program(run):
        model, opt = run.model, run.optimizer

        def forward_backward(x, first):
            if first:
                opt.zero_grad()
            with model.no_sync() if first else contextlib.nullcontext():
                loss = model(x)
                loss.backward()
            return loss

        run.use(forward_backward)
        for _ in range(6):
            run.call(run.batch(), first=True)
            run.call(run.batch(), first=False)
            opt.step()

    compare(ctx, program, 8, optimizer=optimizer)


@pytest.mark.parametrize("optimizer", ["adamw", "sharded"])
@on_ranks([1, 2, 3], device=DEVICES)
def test_reproducible(ctx, optimizer):
    def program(run):
        for _ in range(4):
            for _ in run.model.accumulate(range(5)):
                run.call()
            run.update()

    options = {"build": lambda: Net(nn.LayerNorm), "reproducible": True}
    compare(ctx, program, 2, optimizer=optimizer, **options)


@pytest.mark.parametrize("optimizer", ["adamw", "fused", "sharded"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@on_ranks([1, 2, 3], device=DEVICES)
def test_amp_with_a_changing_scale(ctx, level, optimizer):
    def program(run):
        model, opt = amp.initialize(run.model, run.optimizer, opt_level=level, verbosity=0)

        def forward_backward(x, weight):
            loss = model(x) * weight
            with amp.scale_loss(loss, opt) as scaled:
                scaled.backward()
            return loss

        run.use(forward_backward)
        scales = set()
        for step in range(8):
            weight = torch.tensor(1e9 if step in (4, 5) else 0.01, device=ctx.device)
            for _ in model.accumulate(range(2 * ctx.world_size)):
                run.call(run.batch(), weight)
            run.update()
            scales.add(amp.state_dict()["loss_scaler0"]["loss_scale"])
        assert len(scales) >= 3

    compare(ctx, program, 11, optimizer=optimizer)


@on_ranks(2, device=DEVICES)
def test_masters_with_a_plain_backward(ctx):
    def program(run):
        amp.initialize(run.model, run.optimizer, opt_level="O2", dtype=torch.bfloat16, verbosity=0)
        for _ in range(6):
            run.call()
            run.call()
            run.update()

    compare(ctx, program, 8, optimizer="adamw")


@on_ranks(2, device=DEVICES)
def test_autocast_and_a_grad_scaler(ctx):
    def program(run):
        model, kind = run.model, ctx.device.type
        scaler = torch.amp.GradScaler(kind, growth_interval=2)

        def forward_backward(x):
            with torch.autocast(kind, torch.float16):
                loss = model(x)
            scaler.scale(loss).backward()
            return loss

        run.use(forward_backward)
        for _ in range(10):
            run.call()
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()

    compare(ctx, program, 7, optimizer="adamw")


@pytest.mark.parametrize("optimizer", ["adamw", "sharded"])
@on_ranks([1, 2, 3], device=DEVICES)
def test_evaluation_and_a_load_between_steps(ctx, optimizer):
    folder = [tempfile.mkdtemp() if ctx.rank == 0 else None]
    dist.broadcast_object_list(folder)

    def program(run):
        state = {"model": run.model, "optimizer": run.optimizer}
        plain(run, 3)
        lockstep.save(f"{folder[0]}/saved", state)
        for _ in range(3):
            with torch.no_grad():
                run.results.append(run.model.eval()(run.batch(5)))
            run.model.train()
            plain(run, 1)
        lockstep.load(f"{folder[0]}/saved", state)
        plain(run, 3)

    compare(ctx, program, 7, optimizer=optimizer)
    dist.barrier()
    if ctx.rank == 0:
        shutil.rmtree(folder[0])


@pytest.mark.parametrize("optimizer", ["sgd", "sharded"])
@on_ranks([2, 3], device=DEVICES)
def test_shapes_and_layers_that_differ_between_ranks(ctx, optimizer):
    def program(run):
        for step in range(16):
            rows = 3 if step == 11 else 4 + (step // (ctx.rank + 1)) % 2
            run.call(run.batch(rows), extra=(step + ctx.rank) % 2 == 0 and ctx.rank < 2)
            run.update()

    compare(ctx, program, 6, optimizer=optimizer)


@pytest.mark.parametrize("optimizer", ["sgd", "sharded"])
@on_ranks(2, device=DEVICES)
def test_a_gradient_penalty(ctx, optimizer):
    def program(run):
        model = run.model

        def forward_backward(x):
            x = x.detach().requires_grad_()
            loss = model(x)
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            (loss + slope.square().sum()).backward()
            return loss

        run.use(forward_backward)
        plain(run)

    compare(ctx, program, 6, optimizer=optimizer)


@on_ranks(2, device=DEVICES)
def test_a_flipped_bit_is_caught_while_replaying(ctx):
    with graphs_on(ctx.device):
        run = Run(ctx, lockstep.capture, "sgd")
        plain(run, 4)
        if ctx.rank == 1:
            run.module.middle.weight.data.view(torch.int32)[0, 0] ^= 1 << 10
        with pytest.raises(lockstep.DivergenceError) as caught:
            plain(run, 2)
    assert run.function.replays >= 2
    assert caught.value.tensors == ["middle.weight"]
