"""Experts with real all-to-all routing, against the same model in one process."""

import copy
import gc
import math
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from record.recorded import lines, recording, verdict
from shards import ADAM, DEVICES, MAX_NORM, Oracle, mesh_of, optimizer_for, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import lockstep
from lockstep import amp
from lockstep.optim import ShardedOptimizer
from lockstep.testing import on_ranks, run_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_moe.py"
example = runpy.run_path(str(EXAMPLE))
WIDTH, EXPERTS = 8, 4
assert_close = torch.testing.assert_close


class Routed(nn.Module):
    """The first four features choose the expert, so a test decides who gets tokens."""

    def __init__(self, group, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.mixture, self.head = example["Mixture"](WIDTH, EXPERTS, group), nn.Linear(WIDTH, 3)
        self.mixture.router.weight.data += 2 * torch.eye(EXPERTS, WIDTH)

    def forward(self, x):
        x = x.to(self.shift.dtype) + self.shift
        return self.head(self.mixture(x)).float().square().mean()


def tokens(ctx, step, index):
    """In step 1 the last expert gets none, and in step 2 only those of the first batch."""
    x = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(100 * step + index))
    choices = torch.arange(8) % (3 if step == 1 or (step == 2 and index) else 4)
    x[:, :EXPERTS] = 0.1 * x[:, :EXPERTS] + 2 * nn.functional.one_hot(choices, EXPERTS)
    return x.to(ctx.device)


def marked(ctx, size, seed=0, **options):
    group, _ = dist.new_subgroups(size)
    net = Routed(group, seed).to(ctx.device)
    lockstep.mark_sharded(*net.mixture.experts.parameters(), group=group)
    return lockstep.DDP(net, **options)


class Stacked(nn.Module):
    """All experts in one tensor, whose first dimension may be sharded over `mesh["ep"]`."""

    def __init__(self, mesh=None, says_partial=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(WIDTH, WIDTH)
        weight = torch.randn(EXPERTS, WIDTH, WIDTH) / 3
        self.group, self.sums = mesh and mesh["ep"].get_group(), None
        if mesh is not None:
            copies = [Replicate()] * (mesh.ndim - 1)
            weight = distribute_tensor(weight, mesh, [*copies, Shard(0)])
            self.sums = [Partial()] * len(copies) + [Shard(0)] if says_partial else None
        self.experts = Experts(weight, self.sums)

    def forward(self, x):
        x = self.first(x)  # Row `i` goes to expert `i // 2`.
        if not self.group:
            return self.experts(x[None]).square().mean()
        size = self.group.size()
        route = lambda rows: example["AllToAll"].apply(rows, *[[8 // size] * size] * 2, self.group)  # noqa: E731
        return route(self.experts(route(x).view(size, -1, WIDTH)).flatten(0, 1)).square().mean()


class Experts(nn.Module):
    def __init__(self, weight, sums):
        super().__init__()
        self.weight, self.sums = nn.Parameter(weight), sums

    def forward(self, x):
        weight = self.weight
        weight = (
            weight.to_local(grad_placements=self.sums) if hasattr(weight, "to_local") else weight
        )
        return (x.view(len(x), len(weight), 2, WIDTH) @ weight).tanh().flatten(1, 2)


def any_optimizer(model, kind, **options):
    if kind != "any":
        return optimizer_for(model, kind, **options)
    return ShardedOptimizer(model.parameters(), torch.optim.AdamW, max_grad_norm=MAX_NORM, **ADAM)


def check(ctx, model, kind, oracle, steps=range(4), optimizer=None, count=None):
    optimizer, count = optimizer or any_optimizer(model, kind), count or 2 * ctx.world_size
    tolerance = 5e-4 if kind == "muon" else 1e-5
    for step in steps:
        batches = [tokens(ctx, step, index) for index in range(count)]
        for x in model.accumulate(batches):
            model(x).backward()
        (sum(map(oracle.net, batches)) / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        norm = oracle.step()
        if kind != "stock":
            assert norm > MAX_NORM
            assert_close(optimizer.last_grad_norm, norm, rtol=10 * tolerance, atol=0)
        theirs = oracle.net.state_dict()
        for name, value in model.module.state_dict().items():
            assert_close(whole(value), theirs[name], rtol=tolerance, atol=tolerance)
    lockstep.assert_synced([model, optimizer])
    return optimizer


@pytest.mark.parametrize("kind", ["stock", "fused", "sharded", "muon", "any"])
@pytest.mark.parametrize("copies", [1, 2])
@on_ranks([2, 4], device=DEVICES)
def test_marked_experts_train_like_one_process(ctx, copies, kind):
    model = marked(
        ctx, size := ctx.world_size // copies, seed=0 if ctx.rank < ctx.world_size // copies else 5
    )
    optimizer = check(ctx, model, kind, Oracle(Routed(None).to(ctx.device), kind))
    if kind == "sharded" and size > 1:
        experts = list(model.module.mixture.experts.parameters())
        held = torch.tensor(sum(optimizer.state[p]["exp_avg"].numel() for p in experts))
        dist.all_reduce(held := held.to(ctx.device))
        assert held == size * sum(p.numel() for p in experts)


@on_ranks(4, device=DEVICES)
def test_gradients_over_several_backwards_with_no_sync_and_counts(ctx):
    model, net = marked(ctx, 2), Routed(None).to(ctx.device)
    with model.no_sync():
        model(tokens(ctx, 0, ctx.rank)).backward()
    for step in (1, 2):
        model(tokens(ctx, step, ctx.rank)).backward()
    batches = [tokens(ctx, 3, index)[: 2 + index % 5] for index in range(8)]
    for x in model.accumulate(batches, count=len):
        (model(x) * len(x)).backward()
    (sum(net(tokens(ctx, step, rank)) for step in range(3) for rank in range(4)) / 4).backward()
    (sum(net(x) * len(x) for x in batches) / sum(map(len, batches))).backward()
    for name, param in model.module.named_parameters():
        assert_close(param.grad, net.get_parameter(name).grad)
    with pytest.raises(lockstep.LockstepError, match=r"do not divide .* has experts"):
        model.accumulate(batches[:3])


def stacked(ctx, shape, variant="plain", seed=0):
    mesh = mesh_of(ctx, shape, ("copies", "ep"))
    net = Stacked(
        mesh["ep"] if variant in ("submesh", "fsdp") else mesh, variant == "partial", seed
    )
    net.to(ctx.device)
    if variant == "marked":
        lockstep.mark_sharded(net.experts.weight, group=mesh.get_group("ep"))
    if variant == "fsdp":
        fully_shard(net.experts, mesh=mesh["copies"])
    if variant in ("fsdp", "dense in fsdp"):
        ignored = set() if variant == "fsdp" else {net.experts.weight}
        fully_shard(net, mesh=mesh_of(ctx), ignored_params=ignored)
    return lockstep.DDP(net)


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("kind", ["stock", "sharded"])
@pytest.mark.parametrize("variant", ["plain", "submesh", "partial", "fsdp", "dense in fsdp"])
@on_ranks(4, device=DEVICES)
def test_experts_in_a_dtensor(ctx, variant, kind):
    check(ctx, stacked(ctx, (2, 2), variant), kind, Oracle(Stacked().to(ctx.device), kind))


@pytest.mark.parametrize("kind", ["stock", "sharded"])
@pytest.mark.parametrize("as_dtensor", [True, False])
@on_ranks(4, device=DEVICES)
def test_checkpoints_load_on_another_layout(ctx, tmp_path, as_dtensor, kind):
    oracle = Oracle((Stacked() if as_dtensor else Routed(None)).to(ctx.device), kind)
    for step, size in enumerate([2, 4, 1, 2]):
        model = (
            stacked(ctx, (4 // size, size), "marked", step)
            if as_dtensor
            else marked(ctx, size, step)
        )
        state = {"model": model, "optimizer": optimizer_for(model, kind)}
        if step:
            lockstep.load(tmp_path, state)
        check(ctx, model, kind, oracle, [3 * step], state["optimizer"])
        lockstep.save(tmp_path, state)


@on_ranks(4, device=DEVICES)
def test_the_guard_compares_copies_and_raises_on_every_rank(ctx):
    model = marked(ctx, 2)
    check(ctx, model, "stock", Oracle(Routed(None).to(ctx.device), "stock"), [0])
    if ctx.rank == 3:
        model.module.mixture.experts["2"][0].bias.data[1] += 1
    for find in (
        lambda: lockstep.assert_synced(model),
        lambda: model(tokens(ctx, 0, 0)).backward(),
    ):
        with pytest.raises(lockstep.DivergenceError) as caught:
            for _ in range(2):
                find()
        assert (caught.value.tensors, caught.value.ranks) == (["mixture.experts.2.0.bias"], [1, 3])


@pytest.mark.parametrize("kind", ["stock", "fused", "sharded"])
@on_ranks(4, fresh=True)
def test_an_overflow_in_one_expert_skips_the_step_on_all_ranks(ctx, kind):
    model = marked(ctx, 2)
    optimizer = optimizer_for(model, kind)
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=64.0, verbosity=0)
    if ctx.rank == 1:
        weight = model.module.mixture.experts["3"][0].weight
        hook = weight.register_hook(lambda grad: (hook.remove(), grad * math.inf)[1])
    moved = []
    for _ in range(2):
        before = lockstep.fingerprint(model)
        with amp.scale_loss(model(tokens(ctx, 0, ctx.rank)), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
        moved.append(lockstep.fingerprint(model) != before)
    assert moved == [False, True]
    lockstep.assert_synced(model)


@on_ranks(4)
def test_a_record_names_an_expert(ctx, tmp_path):
    for name in "ab":
        with recording(tmp_path / name):
            model = marked(ctx, 2)
            optimizer, norms = optimizer_for(model, "sharded"), []
            for step in (0, 3, 4):
                if name == "b" and step == 4 and ctx.rank % 2:
                    model.module.mixture.experts["3"][2].bias.data += 1
                model(tokens(ctx, step, ctx.rank)).backward()
                optimizer.step()
                optimizer.zero_grad()
                norms.append(optimizer.last_grad_norm.item())
    found = verdict(tmp_path / "a", tmp_path / "b")
    assert found == (3, "weights", ["mixture.experts.3.2.bias"], [1, 3])
    squares = [
        [line["grad_squares"] for line in lines(tmp_path / "b", "step", r)] for r in range(4)
    ]
    assert torch.tensor(squares).sum(0).sqrt().tolist() == pytest.approx(norms, rel=1e-5)


@on_ranks(2)
def test_mistakes_are_refused(ctx):
    model = lockstep.DDP(nn.Linear(2, 2))
    with pytest.raises(lockstep.LockstepError, match="before wrapping"):
        lockstep.mark_sharded(*model.parameters(), group=ctx.dp_pg)
    with pytest.raises(TypeError, match="must be a process group"):
        lockstep.mark_sharded(*model.parameters(), group=mesh_of(ctx))
    with pytest.raises(ValueError, match=r"reproducible=True cannot be used.*experts"):
        marked(ctx, 2, reproducible=True)
    with pytest.raises(lockstep.LockstepError, match=r"Join cannot be used.*experts"):
        marked(ctx, 2).join().__enter__()
    split = parallelize_module(
        nn.Sequential(nn.Linear(4, 4)), mesh_of(ctx), {"0": ColwiseParallel()}
    )
    with pytest.raises(ValueError, match="by tensor parallelism"):
        lockstep.DDP(split)


@on_ranks(2)
def test_a_copy_of_the_wrapper_keeps_the_marks(ctx):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    nn.init.constant_(net[0].weight, ctx.rank)
    lockstep.mark_sharded(*net[0].parameters(), group=ctx.dp_pg)
    other = copy.deepcopy(lockstep.DDP(net, on_divergence="off"))
    with pytest.raises(ValueError, match=r"'0.weight' is sharded over .* then wrap it"):
        other(torch.ones(2)).sum().backward()
    assert lockstep.DDP(other.module).module[0].weight.eq(ctx.rank).all()


def run_example(ctx, *arguments):
    with mock.patch.object(sys, "argv", ["train_moe.py", "--steps", "40", *arguments]):
        example["main"]()


def test_the_example_learns_alike_on_any_layout():
    losses = []
    for ranks, arguments in [(1, []), (4, ["--expert-ranks", "2"])]:
        first = run_ranks(run_example, ranks, *arguments)[0]
        assert first.ok, first.traceback
        losses.append(
            [float(line.split()[-1]) for line in first.output.splitlines() if "loss" in line]
        )
    assert losses[0][:2] == pytest.approx(losses[1][:2], rel=0.02)
    assert losses[1][-1] < 0.5 * losses[1][0]


@on_ranks(4)
def test_experts_under_one_name_keep_their_buffers_and_load_on_the_same_layout(ctx, tmp_path):
    def build(size, seed):
        torch.manual_seed(seed + ctx.rank % size)
        net = nn.Sequential(nn.Linear(WIDTH, 200), nn.BatchNorm1d(200), nn.Linear(200, 1))
        lockstep.mark_sharded(*net[:2].parameters(), group=dist.new_subgroups(size)[0])
        model = lockstep.DDP(net)
        return {"model": model, "optimizer": optimizer_for(model, "sharded")}

    def step(model, optimizer):
        model(tokens(ctx, 0, ctx.rank)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return lockstep.fingerprint(model)

    first, second = build(2, 0), build(2, 7)
    step(**first)
    means = [None] * 4
    dist.all_gather_object(means, first["model"].module[1].running_mean[0].item())
    assert means[0] != means[1]
    lockstep.assert_synced(first)
    lockstep.save(tmp_path, first)
    lockstep.load(tmp_path, second)
    assert step(**first) == step(**second)
    step(**(spread := build(4, 0)))
    lockstep.save(tmp_path, spread)
    lockstep.load(tmp_path, second)
    with pytest.raises(lockstep.DivergenceError):
        step(**second)


@pytest.mark.parametrize("replace", ["to_empty", "assign", "deepcopy"])
@on_ranks(2)
def test_a_mark_outlives_the_tensor_that_it_was_given(ctx, replace):
    with torch.device("meta" if replace == "to_empty" else "cpu"):
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for param in net[1].parameters():
        lockstep.mark_sharded(param, group=ctx.dp_pg)
    if replace == "assign":
        net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True)
    elif replace == "deepcopy":
        net = copy.deepcopy(net)
    else:
        net.to_empty(device="cpu")
    for param in net.parameters():
        nn.init.constant_(param, ctx.rank)
    lockstep.DDP(net)
    assert [param.max().item() for param in net.parameters()] == [0, 0, ctx.rank, ctx.rank]


@on_ranks(2, fresh=True)
def test_a_mark_outlives_its_tensor_in_a_module_that_the_collector_has_frozen(ctx):
    net = nn.Linear(2, 2, device="meta")
    gc.freeze()
    lockstep.mark_sharded(net.weight, group=ctx.dp_pg)
    assert not any(each is net for each in gc.get_objects())
    for param in net.to_empty(device="cpu").parameters():
        nn.init.constant_(param, ctx.rank)
    lockstep.DDP(net)
    assert [param.max().item() for param in net.parameters()] == [ctx.rank, 0]


@pytest.mark.parametrize("marked_first", [True, False])
@on_ranks(2)
def test_a_marked_expert_that_fsdp_has_split_is_refused(ctx, marked_first):
    net = nn.Linear(2, 2)
    actions = [
        lambda: lockstep.mark_sharded(net.weight, group=ctx.dp_pg),
        lambda: fully_shard(net, mesh=mesh_of(ctx)),
    ]
    for action in actions if marked_first else reversed(actions):
        action()
    with pytest.raises(ValueError, match=r"'weight' is marked as an expert.*ignored_params"):
        lockstep.DDP(net)
