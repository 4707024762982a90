"""Causes are planted in real runs, and `lockstep diff` has to name them."""

import contextlib
import math
from collections.abc import Mapping

import pytest
import torch
import torch.distributed as dist
from oracle import TINY, late_verdicts
from recorded import (
    DEVICES,
    NOWHERE,
    OPTIMIZERS,
    STEPS,
    WIDTH,
    Net,
    Run,
    command,
    diff,
    lines,
    record,
    recording,
    sample,
    verdict,
)
from torch import nn

import lockstep
from lockstep.testing import on_ranks


def at(step, action):
    return lambda run: action(run) if run.step == step else None


def change_a_sample(run):
    run.samples[3][2, 5] += 0.5


def change_the_rate(run):
    run.optimizer.param_groups[0]["lr"] = 0.02


@torch.no_grad()
def change_a_weight(run):
    run.module.middle.weight[3, 4] += 1e-3


def change_a_gradient(run):
    """In what flows back from the last layer, on one rank."""

    def spoil(module, args, output):
        output.register_hook(lambda grad: grad * 1.01)

    if run.ctx.rank == 1:
        run.module.middle.register_forward_hook(spoil)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@on_ranks(2, device=DEVICES)
def test_each_planted_cause_is_named(ctx, tmp_path, optimizer):
    def against(name, plant=None, **options):
        return record(ctx, tmp_path / name, plant, optimizer=optimizer, **options)

    a = against("a")
    assert verdict(a, against("same")) == NOWHERE
    assert verdict(a, against("buckets", bucket_cap_mb=TINY)) == NOWHERE

    found = diff(a, b := against("sample", at(4, change_a_sample)))
    assert verdict(a, b) == (4, "inputs", ["args[0]"], [1])
    assert found["microbatches"] == [3]
    assert found["text"].startswith("step 4: the inputs on rank 1 differ; weights were equal until")

    found = diff(a, b := against("rate", at(STEPS, change_the_rate)))
    assert verdict(a, b) == (STEPS, "settings", [], [0, 1])
    assert "lr: 0.01 against 0.02" in found["text"]

    found = diff(a, against("seed", seed=5))
    assert (found["step"], found["kind"], len(found["tensors"])) == (1, "weights", 6)
    assert found["settings"] == {"seed": [0, 5]}

    b = against("weight", at(3, change_a_weight))
    assert verdict(a, b) == (3, "weights", ["middle.weight"], [0, 1])

    step, kind, tensors, ranks = verdict(a, against("gradient", at(5, change_a_gradient)))
    assert (step, kind, ranks) == (5, "gradients", [1])
    assert [name.split(".")[0] for name in tensors] == ["middle", "middle", "first", "first"]


@on_ranks(1, device=DEVICES)
def test_the_earliest_of_several_causes_in_a_step_is_named(ctx, tmp_path):
    plants = [change_the_rate, change_a_weight, change_a_sample]
    a = record(ctx, tmp_path / "a")
    for count, kind in enumerate(["settings", "weights", "inputs"]):
        plant = at(2, lambda run, rest=plants[count:]: [each(run) for each in rest])
        assert verdict(a, record(ctx, tmp_path / kind, plant))[:2] == (2, kind)


@pytest.mark.parametrize("late", [False, True], ids=["at once", "a step late"])
@pytest.mark.parametrize("policy", ["raise", "warn", "off"])
@pytest.mark.filterwarnings("ignore:lockstep")
@on_ranks(3)
def test_a_weight_that_changes_on_one_rank(ctx, tmp_path, policy, late):
    plant = at(3, change_a_weight) if ctx.rank == 2 else None
    raises = pytest.raises(lockstep.DivergenceError) if policy == "raise" else None
    with late_verdicts(late):
        a = record(ctx, tmp_path / "a", on_divergence=policy)
        with raises or contextlib.nullcontext():
            record(ctx, tmp_path / "b", plant, on_divergence=policy)
    assert verdict(a, tmp_path / "b") == (3, "weights", ["middle.weight"], [2])
    assert verdict(tmp_path / "b", a) == (3, "weights", ["middle.weight"], [2])
    assert not lines(a, "replica", rank=2)


@on_ranks(2)
def test_a_rate_that_changes_on_one_rank(ctx, tmp_path):
    a = record(ctx, tmp_path / "a")
    b = record(ctx, tmp_path / "b", at(STEPS, change_the_rate) if ctx.rank else None)
    assert verdict(a, b) == (STEPS, "settings", [], [1])


@on_ranks(2, device=DEVICES)
def test_other_random_numbers_are_pointed_out_only_if_the_model_draws_any(ctx, tmp_path):
    reseed = at(3, lambda run: torch.manual_seed(9))
    a, b = (
        record(ctx, tmp_path / "a", dropout=0.5),
        record(ctx, tmp_path / "b", reseed, dropout=0.5),
    )
    assert verdict(a, b)[:2] == (3, "gradients")
    assert "random generators" in diff(a, b)["text"]
    a = record(ctx, tmp_path / "c")
    b = record(ctx, tmp_path / "d", lambda run: (reseed(run), at(4, change_a_gradient)(run)))
    assert "not deterministic" in diff(a, b)["text"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", ["stock", "sharded", "muon"])
@on_ranks(4, device=DEVICES)
def test_reproducible_runs_compare_across_world_sizes(ctx, tmp_path, optimizer, dtype):
    groups = {size: dist.new_group(range(size)) for size in (1, 2, 4)}

    def on(size, name, plant=None):
        options = {"reproducible": True, "dropout": 0.25, "dtype": dtype}
        with recording(tmp_path / name):
            if ctx.rank < size:
                Run(ctx, optimizer, process_group=groups[size], **options).train(plant=plant)
        return tmp_path / name

    one, two, four = on(1, "one"), on(2, "two"), on(4, "four")
    assert verdict(one, two) == verdict(four, two) == verdict(one, four) == NOWHERE
    assert diff(two, four)["settings"] == {"world size": [2, 4]}
    changed = on(4, "changed", at(2, change_a_sample))
    assert verdict(two, changed) == (2, "inputs", ["args[0]"], [3])
    assert verdict(one, on(2, "weight", at(3, change_a_weight)))[1:3] == (
        "weights",
        ["middle.weight"],
    )


@on_ranks(3, device=DEVICES)
def test_sharded_and_whole_gradients_have_the_same_digests(ctx, tmp_path):
    def run(optimizer):
        return record(ctx, tmp_path / optimizer, steps=1, optimizer=optimizer, reproducible=True)

    found = diff(run("fused"), run("sharded"))
    assert found["step"] is None
    assert found["settings"] == {"optimizer: class": ["FusedAdam", "DistributedFusedAdam"]}


@on_ranks(2)
def test_only_forwards_that_add_to_the_gradient_count_as_inputs(ctx, tmp_path):
    def distractions(run):
        if ctx.rank == 0:
            noise = torch.rand(3, WIDTH, requires_grad=True)
            with torch.no_grad():
                run.model(noise)
            run.model(noise)
            torch.autograd.grad(run.model(noise), noise)
            with run.model.no_sync():
                run.model(noise).backward()
            run.module.zero_grad()

    assert (
        verdict(record(ctx, tmp_path / "a"), record(ctx, tmp_path / "b", distractions)) == NOWHERE
    )


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_inputs_are_found_in_nests_and_under_checkpointing(ctx, tmp_path, reentrant):
    def train(name, change=lambda step, mask: None):
        with recording(tmp_path / name):
            model = Run(ctx).model
            for step in (1, 2):
                mask = {"rows": [torch.ones(3)], "file/name.png": torch.ones(2).numpy(), "n": step}
                change(step, mask)
                x = sample(step, ctx.rank).requires_grad_()
                call = lambda x, mask=mask: model(x, mask=mask)  # noqa: E731
                torch.utils.checkpoint.checkpoint(call, x, use_reentrant=reentrant).backward()
        return tmp_path / name

    a = train("a")
    b = train("b", lambda step, mask: mask["rows"][0].add_(step == 2 and ctx.rank))
    assert verdict(a, b) == (2, "inputs", ["mask.rows[0]"], [1])
    c = train("c", lambda step, mask: mask["file/name.png"].fill(3))
    assert verdict(a, c) == (1, "inputs", ["mask[1]"], [0, 1])


@on_ranks(2)
def test_of_two_models_the_one_that_differs_first_is_named(ctx, tmp_path):
    def train(name, plant=None):
        with recording(tmp_path / name):
            first, second = Run(ctx), Run(ctx, "sharded")
            for step in range(1, 4):
                first.train(step, plant)
                second.train(3 * step, plant and at(5, change_the_rate))
        return tmp_path / name

    a = train("a")
    assert "model-2: no difference in steps 1 to 9" in diff(a, train("same"))["text"]
    found = diff(a, b := train("b", at(3, change_a_sample)))
    assert (found["model"], found["step"], found["kind"]) == ("model-2", 5, "settings")
    assert verdict(a / "model-1", b / "model-1")[:2] == (3, "inputs")
    status, output = command("diff", a, record(ctx, tmp_path / "single"))
    assert status == 2 and "Give the folder of one model" in output


@on_ranks(2)
def test_a_compiled_model_has_the_same_names(ctx, tmp_path):
    def train(name, compiled):
        with recording(tmp_path / name):
            run = Run.__new__(Run)
            torch.manual_seed(0)
            run.ctx, run.step, run.module = ctx, 0, Net()
            run.model = lockstep.DDP(compiled(run.module))
            run.optimizer = OPTIMIZERS["stock"](run.module.parameters())
            run.train(plant=at(4, change_the_rate) if name == "b" else None)
        return tmp_path / name

    b = train("b", lambda module: torch.compile(module, backend="eager"))
    assert verdict(train("a", lambda module: module), b)[:2] == (4, "settings")


@on_ranks(1)
def test_only_compiled_layers_are_ordered_as_they_were_defined(ctx, tmp_path):
    def layers(name, compile_some):
        with recording(tmp_path / name):
            run = Run(ctx)
            compile_some(run.module)
            run.train(1)
        (line,) = lines(tmp_path / name, "tensors")
        return list(dict.fromkeys(name.split(".")[0] for name in line["backward"]))

    assert layers("a", lambda net: net.compile(backend="aot_eager")) == ["middle", "first", "last"]
    one_layer = layers("b", lambda net: net.middle.compile(backend="aot_eager"))
    assert one_layer == layers("c", lambda net: None) == ["last", "middle", "first"]


@on_ranks(1)
def test_values_that_are_not_finite_equal_themselves(ctx, tmp_path):
    def poison(run):
        run.samples[0][0, 0] = math.nan
        run.optimizer.param_groups[0]["note"] = math.nan

    a, b = (record(ctx, tmp_path / name, at(2, poison)) for name in "ab")
    assert verdict(a, b) == NOWHERE
    assert "not finite, yet not skipped  5, at steps 2, 3, 4, 5, 6" in command("report", a)[1]


class Scattering(nn.Module):
    """The backward of `index_select` adds with atomics, in an order that varies."""

    def __init__(self):
        super().__init__()
        self.first, self.table, self.last = (nn.Linear(64, 64, device="cuda") for _ in range(3))

    def forward(self, x, rows):
        picked = self.table(self.first(x)).index_select(0, rows)
        # Equal terms would add up alike in any order.
        return self.last(picked + torch.arange(len(rows), device="cuda").cos()[:, None]).sin().sum()


@on_ranks(2, device="cuda")
def test_a_kernel_that_is_not_deterministic_is_pointed_at(ctx, tmp_path):
    def train(name):
        with recording(tmp_path / name):
            torch.manual_seed(0)
            model = lockstep.DDP(Scattering())
            x, rows = torch.randn(8, 64, device="cuda"), torch.randint(8, (1 << 18,), device="cuda")
            for _ in range(4):
                model.zero_grad()
                model(x, rows).backward()
        return tmp_path / name

    _, kind, tensors, _ = verdict(train("a"), train("b"))
    assert kind == "gradients" and tensors[0].startswith("table.")
    assert not any(name.startswith("last.") for name in tensors)


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, *args, **kwargs):
        return self.weight * 0


class Drawing(Mapping):
    __iter__, __len__ = lambda self: iter("a"), lambda self: 1

    def __getitem__(self, key):
        raise AssertionError("looking would draw random numbers")


A, B = torch.arange(4.0).view(2, 2), torch.ones(2, 2)
# Two lists of calls, and whether they count as the same inputs.
CALLS = {
    "swapped": ([(A, B)], [(B, A)], False),
    "shuffled": ([([A, B],)], [([B, A],)], False),
    "reordered": ([(A,), (B,)], [(B,), (A,)], False),
    "transposed": ([(A,)], [(A.T,)], False),
    "reshaped": ([(A,)], [(A.view(4),)], False),
    "laid out": ([(A,)], [(A.T.contiguous().T,)], True),
    "expanded": ([(A.expand(2**30, 2, 2),)], [(B.expand(2**30, 2, 2),)], False),
    "unreadable": (
        [(A, Drawing(), nn.UninitializedBuffer(), A.to("meta"), A.to_sparse())],
        [(A,)],
        True,
    ),
}


@pytest.mark.parametrize("case", CALLS)
@on_ranks(1)
def test_what_counts_as_other_inputs(ctx, tmp_path, case):
    *both, are_same = CALLS[case]
    for name, calls in zip("ab", both, strict=True):
        with recording(tmp_path / name):
            model = lockstep.DDP(Sum())
            sum(model(*args) for args in calls).backward()
    assert verdict(tmp_path / "a", tmp_path / "b")[1] == (None if are_same else "inputs")


@pytest.mark.parametrize("layout", [torch.channels_last, torch.channels_last_3d])
@on_ranks(1, device=DEVICES)
def test_the_layout_of_images_is_no_difference(ctx, tmp_path, layout):
    shape = (2, 3, 4, 5) if layout is torch.channels_last else (2, 3, 4, 5, 6)
    images = torch.randn(shape, device=ctx.device)
    last, other = (images.clone(memory_format=layout) for _ in range(2))
    other[-1, -1, -1, -1] += 1
    for name, given in {"plain": images, "last": last, "again": last, "other": other}.items():
        with recording(tmp_path / name):
            model = lockstep.DDP(Sum().to(ctx.device))
            model(given).backward()
    assert verdict(tmp_path / "last", tmp_path / "again") == NOWHERE
    assert verdict(tmp_path / "last", tmp_path / "other") == (1, "inputs", ["args[0]"], [0])
    found = diff(tmp_path / "plain", tmp_path / "last")
    assert found["step"] is None
    assert ("images in channels last: args[0]" in found["text"]) == images.is_cuda


@pytest.mark.parametrize("labels_differ", [False, True])
@on_ranks(1)
def test_inputs_beside_images_in_another_layout_are_compared(ctx, tmp_path, labels_differ):
    for name, labels in {"a": A, "b": B if labels_differ else A}.items():
        with recording(tmp_path / name):
            model = lockstep.DDP(Sum())
            (model(A if name == "a" else A.T, labels) + model.module.weight * ord(name)).backward()
    file = tmp_path / "b" / "model-1" / "start-1" / "rank-0.jsonl"  # As a GPU would write it.
    file.write_text(file.read_text().replace('"inputs"', '"channels_last":["args[0]"],"inputs"'))
    found = diff(tmp_path / "a", tmp_path / "b")
    expected = ("inputs", ["args[1]"]) if labels_differ else ("gradients", ["weight"])
    assert (found["kind"], found["tensors"]) == expected
    assert "channels last: args[0]." in found["text"] and "inputs were equal" not in found["text"]


@on_ranks(2)
def test_the_last_update_shows_if_both_runs_have_saved(ctx, tmp_path):
    for name in "abc":
        with recording(tmp_path / name):
            run = Run(ctx).train()
            run.module.last.bias.data += name == "c"
            run.model.state_dict()
    assert verdict(tmp_path / "a", tmp_path / "b") == NOWHERE
    assert verdict(tmp_path / "a", tmp_path / "c")[:2] == (STEPS + 1, "weights")
