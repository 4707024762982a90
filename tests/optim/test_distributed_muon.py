"""What is particular to Muon, against torch's Muon and AdamW in one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from zoo import ADAMW, MATRICES, MUON, Pair, Weights

import lockstep
from lockstep.optim import DistributedMuon
from lockstep.testing import on_ranks

ARGUMENTS = [
    {},
    {"nesterov": False, "momentum": 0.4},
    {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 1.0},
    {
        "adjust_lr_fn": "match_rms_adamw",
    },
    {"lr": torch.tensor(0.01)},
    {"adjust_lr_fn": "original", "momentum": 0.0},
]


@on_ranks([1, 2, 3], device=["cpu", "cuda"])
def test_every_argument_means_what_it_does_in_torch(ctx):
    for arguments in ARGUMENTS:
        pair = Pair(ctx, "muon", arguments=arguments)
        pair.train(3)
        if ctx.device.type == "cpu" and "lr" not in arguments:  # torch rounds with a tensor.
            assert all(map(torch.equal, pair.weights.matrices, pair.plain.matrices)), arguments


def test_the_defaults_are_torchs():
    ours, theirs = (kind(Weights().matrices) for kind in (DistributedMuon, torch.optim.Muon))
    assert ours.defaults == theirs.defaults
    ours.add_param_group({"params": Weights().others, "algorithm": "adamw"})
    group = ours.param_groups[1]
    settings = [group[key] for key in ("lr", "weight_decay", "betas", "eps")]
    assert settings == [1e-3, 0.1, (0.9, 0.999), 1e-8]


@on_ranks(3, device=["cpu", "cuda"])
def test_fewer_matrices_than_ranks(ctx):
    for count in (1, 2):
        Pair(ctx, "muon", shapes=[MATRICES[:count]], max_grad_norm=1.0).train(3)


@on_ranks(2, device=["cpu", "cuda"])
def test_a_matrix_that_lies_by_columns(ctx):
    weight, plain = (nn.Parameter(Weights().matrices[0].data.T.to(d)) for d in (ctx.device, "cpu"))
    optimizers = DistributedMuon([weight], **MUON), torch.optim.Muon([plain], **MUON)
    slope = Weights(1).matrices[1].data
    for param, optimizer in zip((weight, plain), optimizers, strict=True):
        (param * slope.to(param)).sum().backward()
        optimizer.step()
    assert not weight.is_contiguous()
    torch.testing.assert_close(weight.cpu(), plain, rtol=0, atol=2e-4)


@on_ranks(3)
def test_each_matrix_has_one_owner_and_the_work_is_shared(ctx):
    weights = Weights(matrices=[(64, 16)] * 3 + [(16, 16)] * 6, others=())
    optimizer = DistributedMuon(weights.matrices)
    held = [optimizer.state[p]["momentum_buffer"].numel() for p in weights.matrices]
    assert sorted(filter(None, held)) == [256, 256, 1024]
    dist.all_reduce(total := torch.tensor(held))
    assert total.tolist() == [p.numel() for p in weights.matrices]


@on_ranks(2)
def test_torchs_state_goes_in_and_comes_out(ctx, tmp_path):
    def build(kind):
        weights = Weights(others=())
        return {"model": weights, "optimizer": kind(weights.matrices, **MUON)}

    def train(state, step):
        state["model"](0, step).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    whole, state = build(torch.optim.Muon), build(torch.optim.Muon)
    for step, kind in enumerate([DistributedMuon, torch.optim.Muon] * 2):
        train(whole, step)
        train(state, step)
        new = build(kind)
        if step < 2:
            getattr(state["optimizer"], "consolidate_state_dict", int)()
            for key, value in new.items():
                value.load_state_dict(state[key].state_dict())
        else:
            lockstep.save(tmp_path, state)
            lockstep.load(tmp_path, new)
        state = new
    torch.testing.assert_close(*(s["optimizer"].state_dict()["state"] for s in (state, whole)))
    torch.testing.assert_close(*(s["model"].state_dict() for s in (state, whole)), rtol=0, atol=0)


@on_ranks(2)
def test_what_is_no_matrix_is_refused_by_name(ctx):
    model = lockstep.DDP(Weights())
    for params in (model.parameters(), model.module.named_parameters()):
        with pytest.raises(ValueError, match=r"'others\.0' has shape \(7,\).*algorithm=\"adamw\""):
            DistributedMuon(params)
    with pytest.raises(ValueError, match=r"'bias' has .*algorithm=\"adamw\""):
        DistributedMuon(nn.Linear(2, 2).named_parameters())
    pair = Pair(ctx, "muon")
    with pytest.raises(ValueError, match="matrices only, but parameter 0 of group 2"):
        pair.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2, 2, 2))]})
    pair.train(1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"algorithm": "lion"}, "'muon' or 'adamw'"),
        ({"lr": -1}, "lr must be"),
        ({"ns_steps": 100}, "ns_steps"),
        ({"ns_coefficients": (1, 2)}, "three numbers"),
        ({"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ({"algorithm": "adamw", "betas": (0.9, 1)}, "betas"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        DistributedMuon([{"params": Weights().matrices, **options}])


def test_the_state_of_the_other_algorithm_is_refused():
    weights = Weights()
    optimizer = DistributedMuon(weights.matrices)
    with pytest.raises(ValueError, match="not for Muon"):
        optimizer.load_state_dict(torch.optim.AdamW(weights.matrices).state_dict())
    optimizer.param_groups[0].update(torch.optim.AdamW(weights.matrices, **ADAMW).defaults)
    optimizer.param_groups[0]["algorithm"] = "adamw"
    weights(0, 0).backward()
    with pytest.raises(lockstep.LockstepError, match="build a new optimizer"):
        optimizer.step()


@on_ranks(2)
def test_a_schedule_cycles_the_momentum_of_both_kinds_of_group(ctx):
    pair = Pair(ctx, "muon")
    optimizers = pair.optimizer, *pair.theirs
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=8) for o in optimizers]
    for _ in range(5):
        pair.train(1)
        for schedule in schedules:
            schedule.step()
