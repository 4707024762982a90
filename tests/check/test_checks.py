"""Each check passes a right class and fails a wrong one."""

import itertools
import types
from unittest import mock

import planted
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import lockstep
from lockstep.check import buckets, optimizer, probe
from lockstep.check.report import summarize
from lockstep.check.suite import CHECKS
from lockstep.check.trial import Trial
from lockstep.check.worker import attempt
from lockstep.engine.buckets import SumInOrder
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks

ON_CPU = [name for name in CHECKS if name not in ("streams", "reproducible", "capture")]


def verdict(ctx, name, implementation):
    answers = [None] * ctx.world_size
    answer = attempt(CHECKS[name], Trial(implementation, ctx.device))
    assert answer.kind != "broken", answer.traceback
    dist.all_gather_object(answers, answer)
    return summarize(name, answers, 0)


def expect(result, status, words=""):
    assert (result.status, words in result.detail) == (status, True), result


@on_ranks(3)
@pytest.mark.parametrize("implementation", [lockstep.DDP, TorchDDP])
def test_right_classes_pass_where_division_is_not_a_shift(ctx, implementation):
    for name in ON_CPU:
        expect(verdict(ctx, name, implementation), "passed")


@on_ranks(2)
def test_the_class_that_faults_are_planted_in_passes(ctx):
    for name in ON_CPU:
        expect(verdict(ctx, name, planted.Plain), "passed")


@on_ranks(2)
@pytest.mark.parametrize("name", ON_CPU)
@pytest.mark.parametrize("fault", ["LastBit", "OnePercent", "Sum", "Local", "NotANumber"])
def test_every_check_catches_a_wrong_mean(ctx, name, fault):
    with mock.patch.object(buckets, "STEPS", 1):  # These faults show at once.
        result = verdict(ctx, name, getattr(planted, fault))
    expect(result, "failed")
    if fault == "LastBit":
        assert [failure["rank"] for failure in result.failures] == [1]


@on_ranks(2)
@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("buckets", "Stale", "step 2, gradient 1 is wrong in 1 of"),
        ("buckets", "Compressed", "is wrong"),
        ("accumulation", "SyncsAnyway", "under no_sync"),
        ("accumulation", "DropsHook", "hook was not called"),
        ("accumulation", "DropsHookResult", "with a comm hook, after the synced backward"),
        ("training", "NoBroadcast", "final weights differ"),
        ("training", "OnePercent", "from one process"),
    ],
)
def test_a_fault_is_named(ctx, name, fault, words):
    expect(verdict(ctx, name, getattr(planted, fault)), "failed", words)


def long_steps(params, lr, *rest):
    return DistributedFusedAdam(params, lr * 1.01, *rest)


def small_gradients(params, lr, betas, eps, decay):
    return DistributedFusedAdam(params, lr, betas, eps * 1.01, decay)  # Adam sees only their ratio.


def no_masters(params, *settings):
    return torch.optim.AdamW(params, *settings)


@on_ranks(2)
@pytest.mark.parametrize("fault", [long_steps, small_gradients, no_masters])
def test_a_wrong_update_is_caught(ctx, fault):
    with mock.patch.object(optimizer, "DistributedFusedAdam", fault):
        expect(verdict(ctx, "optimizer", lockstep.DDP), "failed", "the model is wrong")


@on_ranks(2)
def test_the_optimizer_and_its_tolerance_are_stated(ctx):
    for implementation, name in [(lockstep.DDP, "DistributedFusedAdam"), (TorchDDP, "ZeroRed")]:
        result = verdict(ctx, "optimizer", implementation)
        expect(result, "passed", name)
        assert "1.3e-05" in result.detail


@on_ranks(2)
def test_what_cannot_run_is_skipped(ctx):
    expect(verdict(ctx, "streams", lockstep.DDP), "skipped", "needs a GPU")
    expect(verdict(ctx, "accumulation", planted.Bare), "skipped", "no no_sync()")


@on_ranks(2)
def test_replicas_are_compared_where_the_mean_may_round(ctx):
    with mock.patch.object(probe, "slack", return_value=probe.slack(7)):
        expect(verdict(ctx, "accumulation", planted.Plain), "passed", "bit-equal across ranks")
        expect(verdict(ctx, "accumulation", planted.LastBit), "failed", "differ from rank 0's")


@pytest.mark.parametrize("n", [*range(2, 17), 24, 41, 64, 1000])
def test_any_right_way_to_average_stays_within_the_slack(n):
    ranks = [types.SimpleNamespace(rank=rank, world_size=n, device="cpu") for rank in range(n)]
    draws = [[probe.draw(rank, [500], seed) for seed in range(4)] for rank in ranks]
    local = [sum(each.local[0] for each in mine) for mine in draws]
    mean = sum(each.mean[0] for each in draws[0]).double()
    assert torch.equal(torch.stack(local).double().sum(0) / n, mean)
    reciprocal = torch.tensor(1 / n)
    scalings = [lambda x: x / n, lambda x: x * reciprocal]
    for scale, order in itertools.product(scalings, [local, local[::-1]]):
        for result in (scale(sum(order)), sum(map(scale, order))):
            assert ((result - mean).abs() <= probe.slack(n) * mean.abs()).all()


@on_ranks(2, device="cuda")
@pytest.mark.parametrize("implementation", [lockstep.DDP, TorchDDP])
@pytest.mark.parametrize("name", CHECKS)
def test_every_check_passes_on_a_gpu(ctx, name, implementation):
    promised = name not in ("reproducible", "capture") or implementation is lockstep.DDP
    expect(verdict(ctx, name, implementation), "passed" if promised else "skipped")


@on_ranks(3)
def test_sums_in_another_order_are_caught(ctx):
    expect(verdict(ctx, "reproducible", lockstep.DDP), "passed", "3 ranks equal one")
    expect(verdict(ctx, "reproducible", TorchDDP), "skipped")
    in_order = SumInOrder._add

    def backwards(self, bucket, parts, how):
        in_order(self, bucket, parts[::-1], how)

    with mock.patch.object(SumInOrder, "_add", backwards):
        expect(verdict(ctx, "reproducible", lockstep.DDP), "failed", "vector of weights")


@on_ranks(2, device="cuda")
@pytest.mark.parametrize(
    ("fault", "status"),
    [("Plain", "passed"), ("SendsEarly", "failed"), ("ReturnsEarly", "failed")],
)
def test_a_missing_wait_between_streams_is_caught(ctx, fault, status):
    expect(verdict(ctx, "streams", getattr(planted, fault)), status)
