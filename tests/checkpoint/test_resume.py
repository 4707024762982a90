"""Saving and loading: the same bits, at any world size and in any optimizer."""

import copy
import os
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import lockstep
from checkpoint.common import OPTIMIZERS, Net, assert_equal, build, data_files, snapshot, train
from lockstep.testing import on_ranks


def scheduled(state):
    return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2, 4])}


def draws(device):
    return [random.random(), np.random.rand(), torch.rand(()), torch.rand((), device=device)]


@pytest.mark.parametrize(
    ("kind", "dtype", "wrap"),
    [
        ("sharded", torch.bfloat16, True),
        ("sharded", torch.float16, False),
        ("fused", torch.bfloat16, True),
        ("torch", torch.float32, True),
    ],
)
@on_ranks(2, device=["cpu", "cuda"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(ctx, tmp_path, kind, dtype, wrap):
    options = {"device": ctx.device, "dtype": dtype, "wrap": wrap, "dropout": 0.3}
    with torch.backends.cudnn.flags(enabled=False):
        state = scheduled(build(kind, **options))
        torch.manual_seed(ctx.rank)
        train(state, range(3), same_data=False)
        lockstep.save(tmp_path / "run" / "latest", state | {"step": 3})
        train(state, range(3, 6), same_data=False)
        expected = snapshot(state), draws(ctx.device)

        for target in (scheduled(build(kind, seed=1, **options)), state):  # Fresh, and rolled back.
            loaded = lockstep.load(tmp_path / "run" / "latest", target | {"step": 0})
            assert loaded["step"] == 3 and loaded["model"] is target["model"]
            train(target, range(3, 6), same_data=False)
            assert_equal((snapshot(target), draws(ctx.device)), expected)


def on_first(ranks, ctx, tmp_path):
    """Make a job of its own of the first `ranks` ranks. Returns whether this one is in it."""
    dist.barrier()
    dist.destroy_process_group()
    if ctx.rank >= ranks:
        return False
    if ranks > 1:
        store = dist.FileStore(str(tmp_path / f"store-{ranks}"), ranks)
        dist.init_process_group("gloo", store=store, rank=ctx.rank, world_size=ranks)
    os.environ["WORLD_SIZE"] = str(ranks)
    return True


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(3)
def test_state_follows_names_across_sizes_layouts_and_optimizers(ctx, tmp_path, dtype):
    state = build("sharded", dtype=dtype, last=True, bucket_cap_mb=0.001)
    train(state, range(3))
    expected = snapshot(state)
    lockstep.save(tmp_path / "run", state)
    stock = ["torch"] if dtype == torch.float32 else []
    for ranks in (2, 1):
        if not on_first(ranks, ctx, tmp_path):
            return
        for index, kind in enumerate(["sharded", "fused", *stock, "sharded"]):
            state = build(kind, seed=index + 1, dtype=dtype, wrap=index > 0, last=index % 2 == 1)
            lockstep.load(tmp_path / "run", state)
            assert_equal(snapshot(state), expected)
            lockstep.save(tmp_path / "run", state)


@on_ranks(3)
def test_one_process_of_plain_torch_hands_over_to_three_ranks(ctx, tmp_path):
    plain = build("torch", wrap=False)
    train(plain, range(3))
    lockstep.save(tmp_path, plain)
    state = build("sharded", seed=1)
    lockstep.load(tmp_path, state)
    moments = sum(entry["exp_avg"].numel() for entry in state["optimizer"].state.values())
    assert moments < sum(p.numel() for p in state["model"].parameters()) * 0.6
    train(plain, range(3, 6))
    train(state, range(3, 6))
    torch.testing.assert_close(snapshot(state), snapshot(plain))


@pytest.mark.parametrize("first", ["optimizer", "load"])
@on_ranks(2)
def test_the_wrapper_may_come_after_the_optimizer_and_after_the_load(ctx, tmp_path, first):
    state = build("sharded", dtype=torch.bfloat16)
    train(state, range(2))
    lockstep.save(tmp_path, state)
    train(state, range(2, 4))
    other = build("sharded", seed=1, dtype=torch.bfloat16, wrap=False)
    if first == "load":
        lockstep.load(tmp_path, other)
    other["model"] = lockstep.DDP(other["model"], bucket_cap_mb=0.001)
    if first == "load":
        lockstep.save(tmp_path, other)
    lockstep.load(tmp_path, other)
    train(other, range(2, 4))
    assert_equal(snapshot(other), snapshot(state))


@on_ranks(2)
def test_a_parameter_that_is_frozen_at_the_load_keeps_its_state(ctx, tmp_path):
    state = build("sharded")
    train(state, range(2))
    lockstep.save(tmp_path, state)
    train(state, range(2, 4))
    model = Net()
    model.conv.requires_grad_(False)
    other = {"model": lockstep.DDP(model), "optimizer": OPTIMIZERS["sharded"](model.parameters())}
    lockstep.load(tmp_path, other)
    model.conv.requires_grad_(True)
    train(other, range(2, 4))
    assert_equal(snapshot(other), snapshot(state))


@on_ranks(2)
def test_a_change_of_precision_keeps_all_32_bits(ctx, tmp_path):
    state = build("torch")
    train(state, range(2))
    expected = snapshot(state)
    for kind, dtype in [("sharded", torch.bfloat16), ("fused", torch.float16), ("torch", None)]:
        lockstep.save(tmp_path, state)
        state = build(kind, seed=1, dtype=dtype)
        lockstep.load(tmp_path, state)
    found = snapshot(state)
    del found["model"]["frozen"], expected["model"]["frozen"]  # It has no master.
    assert_equal(found, expected)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_checkpoint_from_before_the_first_step_resets_the_optimizer(tmp_path, kind):
    fresh = build("torch", wrap=False)
    lockstep.save(tmp_path, fresh)
    state = build(kind, seed=1, wrap=False)
    train(state, range(2))
    lockstep.load(tmp_path, state)
    train(state, range(2))
    train(fresh, range(2))
    torch.testing.assert_close(snapshot(state), snapshot(fresh))


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "NAdam", "Adafactor", "LBFGS", "Adagrad"])
def test_any_torch_optimizer(tmp_path, name):
    def make():
        model = nn.Linear(3, 2)
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        return {"model": model, "optimizer": optimizer}

    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(torch.eye(3)).pow(4).sum()).backward()
            return loss

        optimizer.step(closure)

    state, other = make(), make()
    step(**state)
    lockstep.save(tmp_path, state)
    lockstep.load(tmp_path, other)
    step(**state)
    step(**other)
    assert_equal(other["model"].state_dict(), state["model"].state_dict())


def test_parameters_are_matched_by_name_or_else_by_position(tmp_path):
    state = build("torch", wrap=False)
    train(state, range(2))
    lockstep.save(tmp_path, state)
    model = Net()
    backwards = torch.optim.AdamW(list(model.parameters())[::-1])
    lockstep.load(tmp_path, {"model": model, "optimizer": backwards})
    nameless = torch.optim.AdamW(Net().parameters())
    lockstep.load(tmp_path, {"optimizer": nameless})
    found = zip(model.parameters(), nameless.param_groups[0]["params"], strict=True)
    for old, (first, second) in zip(state["model"].parameters(), found, strict=True):
        assert_equal(backwards.state[first], state["optimizer"].state[old])
        assert_equal(nameless.state[second], state["optimizer"].state[old])


def test_objects_in_containers_and_models_with_equal_names(tmp_path):
    def make():
        models = [nn.Linear(2, 2, dtype=torch.complex64), nn.Linear(2, 2, dtype=torch.complex64)]
        scale = nn.Parameter(torch.rand(2))
        params = [scale, *nn.ModuleList(models).parameters()]
        optimizer = lockstep.optim.FusedAdam(params)
        return {"gan": {"models": models, "epoch": 0}, "scale": scale, "opt": optimizer}, params

    (state, params), (other, others) = make(), make()
    for param in params:
        param.grad = torch.randn_like(param)
    state["opt"].step()
    state["gan"]["epoch"] = 7
    lockstep.save(tmp_path, state)
    assert lockstep.load(tmp_path, other)["gan"]["epoch"] == 7
    assert_equal(others, params)
    assert_equal(other["opt"].state_dict()["state"], state["opt"].state_dict()["state"])


@on_ranks(1)
def test_wrappers_leave_no_trace_in_the_names(ctx, tmp_path):
    import torch.distributed.checkpoint as dcp

    from lockstep.checkpoint.storage import Reader

    model = Net()
    expected = {f"model.0.{key}": value.clone() for key, value in model.state_dict().items()}
    model.conv = torch.compile(model.conv, backend="eager")
    wrapped = nn.Sequential(torch.compile(lockstep.DDP(model), backend="eager"))
    lockstep.save(tmp_path, {"model": nn.parallel.DistributedDataParallel(wrapped)})
    assert Reader(tmp_path).read_metadata().state_dict_metadata.keys() == expected.keys()
    found = {key: torch.zeros_like(value) for key, value in expected.items()}
    dcp.load(found, storage_reader=Reader(tmp_path))
    assert_equal(found, expected)


def test_loading_only_the_weights_leaves_the_generators_alone(tmp_path):
    lockstep.save(tmp_path, build("torch", wrap=False))
    model = Net()
    before = torch.get_rng_state()
    lockstep.load(tmp_path, {"model": model})
    assert torch.equal(torch.get_rng_state(), before)


def test_what_is_loaded_under_inference_mode_can_be_trained(tmp_path):
    state, other = build("torch", wrap=False), build("torch", seed=1, wrap=False)
    train(state, range(1))
    with torch.inference_mode():
        lockstep.save(tmp_path, state)
        lockstep.load(tmp_path, other)
    train(state, range(1))
    train(other, range(1))
    assert_equal(snapshot(other), snapshot(state))


def test_lazy_modules_and_extra_state(tmp_path):
    class Noted(nn.Sequential):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    model, other = Noted(nn.LazyBatchNorm1d()), Noted(nn.LazyBatchNorm1d())
    model(torch.randn(4, 3))
    model.note = {"seen": torch.arange(3)}
    lockstep.save(tmp_path, {"model": model})
    lockstep.load(tmp_path, {"model": other})
    assert_equal(other.state_dict(), model.state_dict())


@on_ranks(2)
def test_a_reducers_rng_state_goes_with_its_module(ctx, tmp_path):
    def run(state):
        for x in state["model"].accumulate(torch.ones(3, 4, 3, 5, 5)):
            state["model"](x).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return snapshot(state)

    first, second = (build("sharded", seed, dropout=0.5, reproducible=True) for seed in (0, 1))
    run(first)
    lockstep.save(tmp_path, first)
    lockstep.load(tmp_path, second)
    assert_equal(run(second), run(first))


# What each rank has to itself


@on_ranks(3)
def test_what_differs_by_rank_returns_to_its_rank_or_raises(ctx, tmp_path):
    def make():
        model = nn.ModuleDict({"norm": nn.BatchNorm1d(2), "expert": nn.Linear(2, 2, bias=False)})
        model._ddp_params_and_buffers_to_ignore = ["expert.weight"]
        wrapper = lockstep.DDP(model, broadcast_buffers=False)
        return {"model": wrapper, "optimizer": OPTIMIZERS["sharded"](model.parameters())}

    def step(model, optimizer):
        model.module["expert"](model.module["norm"](torch.randn(4, 2))).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    state, other = make(), make()
    step(**state)
    norm = state["model"].module["norm"]
    lockstep.save(tmp_path / "run", state | {"cursor": ctx.rank, "norm": norm})
    assert lockstep.load(tmp_path / "run", other | {"cursor": None})["cursor"] == ctx.rank
    assert_equal(snapshot(other), snapshot(state))

    first = norm.running_mean.clone()
    dist.broadcast(first, 0)
    if on_first(2, ctx, tmp_path):
        with pytest.raises(lockstep.CheckpointError, match="'cursor' differed between the ranks"):
            lockstep.load(tmp_path / "run", {"cursor": None})
        with pytest.raises(lockstep.CheckpointError, match=r"'model/expert.weight' differed"):
            lockstep.load(tmp_path / "run", {"model": make()["model"]})
        with pytest.MonkeyPatch.context() as patch:
            said = []
            patch.setattr("lockstep.checkpoint.contents.notice", said.append)
            norm = lockstep.load(tmp_path / "run", {"norm": nn.BatchNorm1d(2)})["norm"]
        assert torch.equal(norm.running_mean, first) and "those of the first" in said[0]


@on_ranks(2)
def test_state_that_only_one_rank_has_stays_with_it(ctx, tmp_path):
    state = build("torch", wrap=False)
    train(state, range(ctx.rank))
    lockstep.save(tmp_path, state)
    loaded = lockstep.load(tmp_path, build("torch", seed=1, wrap=False))
    assert_equal(snapshot(loaded), snapshot(state))


@pytest.mark.parametrize("equal_names", [True, False])
@on_ranks(dp=2, pp=2)
def test_pipeline_stages(ctx, tmp_path, equal_names):
    def make(stage, seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({"0" if equal_names else str(stage): nn.Linear(20, 20 + stage)})
        return {"model": model, "optimizer": OPTIMIZERS["sharded"](model.parameters())}

    state = make(ctx.pp_pg.rank(), ctx.rank)
    sum(param.square().sum() for param in state["model"].parameters()).backward()
    state["optimizer"].step()
    expected = snapshot(state)
    lockstep.save(tmp_path / "run", state)
    assert_equal(snapshot(lockstep.load(tmp_path / "run", make(ctx.pp_pg.rank(), 9))), expected)

    stages = [None] * 4
    dist.all_gather_object(stages, expected)
    if on_first(2, ctx, tmp_path):
        with pytest.raises(lockstep.CheckpointError, match=r"differed|which no rank has"):
            lockstep.load(tmp_path / "run", make(0, 9))
        lockstep.init(pp=2)
        loaded = lockstep.load(tmp_path / "run", make(ctx.rank, 9))
        assert_equal(snapshot(loaded), stages[2 * ctx.rank])


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks(dp=2, tp=2)
def test_dtensors_load_into_other_placements_and_into_plain_tensors(ctx, tmp_path, kind):
    def make(kind, place):
        torch.manual_seed(0)
        model = nn.ParameterDict({"weight": nn.Parameter(place(torch.randn(31, 27)))})
        return {"model": model, "optimizer": OPTIMIZERS[kind](model.parameters())}

    def step(model, optimizer):
        model["weight"].pow(3).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain = make("torch", lambda tensor: tensor)
    state = make(kind, lambda tensor: distribute_tensor(tensor, ctx.mesh["tp"], [Shard(1)]))
    step(**plain)
    step(**state)
    lockstep.save(tmp_path, state)
    mesh = init_device_mesh("cpu", (4,))
    state = make("torch", lambda tensor: distribute_tensor(tensor + 1, mesh, [Shard(0)]))
    lockstep.save(tmp_path, lockstep.load(tmp_path, state))
    loaded = lockstep.load(tmp_path, make("torch", torch.zeros_like))
    torch.testing.assert_close(snapshot(loaded), snapshot(plain))


# Shares


def large(kind, device, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 8)).to(device, dtype)
    state = {"model": lockstep.DDP(model), "optimizer": OPTIMIZERS[kind](model.parameters())}
    model(torch.randn(2, 2048, device=device, dtype=dtype)).sum().backward()
    state["optimizer"].step()
    return state, sum(param.numel() for param in model.parameters())


@pytest.mark.parametrize("kind", ["sharded", "fused"])
@on_ranks(2, device=["cpu", "cuda"])
def test_each_rank_writes_half_with_a_tenth_more_memory_at_most(ctx, tmp_path, kind):
    state, count = large(kind, ctx.device)
    held = count * (2 + (8 if kind == "fused" else 4))  # Less than it is: no masters, no gradients.
    if ctx.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        lockstep.save(tmp_path, state)
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with torch.profiler.profile(profile_memory=True) as profile:
            lockstep.save(tmp_path, state)
        events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        peak = max(np.cumsum(changes))
    assert 0 < peak < held / 10
    sizes = [file.stat().st_size for file in data_files(tmp_path)]
    assert sizes == pytest.approx([count * 14 / 2] * 2, rel=0.01)
    dist.barrier()
    if ctx.rank == 0:
        shutil.rmtree(tmp_path)


# Without lockstep.save


@on_ranks(3, device=["cpu", "cuda"])
def test_sharded_state_moves_to_and_from_adamw_through_state_dicts(ctx):
    with torch.backends.cudnn.flags(enabled=False):
        plain = build("torch", wrap=False, device=ctx.device)
        state = build("sharded", device=ctx.device)
        train(plain, range(2))
        state["model"].module.load_state_dict(plain["model"].state_dict())
        state["optimizer"].load_state_dict(copy.deepcopy(plain["optimizer"].state_dict()))
        train(plain, range(2, 4))
        train(state, range(2, 4))
        state["optimizer"].consolidate_state_dict()
        back = build("torch", seed=1, wrap=False, device=ctx.device)
        back["model"].load_state_dict(state["model"].module.state_dict())
        back["optimizer"].load_state_dict(state["optimizer"].state_dict())
        train(plain, range(4, 6))
        train(back, range(4, 6))
    torch.testing.assert_close(snapshot(back), snapshot(plain))


@on_ranks(2)
def test_apex_state_goes_into_the_sharded_optimizer(ctx):
    plain, state = build("torch", wrap=False), build("sharded")
    train(plain, range(2))
    apex = copy.deepcopy(plain["optimizer"].state_dict())
    for entry in apex["state"].values():
        del entry["step"]
    kept = ("lr", "betas", "eps", "weight_decay", "params")
    group = {key: apex["param_groups"][0][key] for key in kept}
    state["optimizer"].load_state_dict(apex | {"param_groups": [group | {"step": 2}]})
    assert_equal(snapshot(state)["state"], snapshot(plain)["state"])


@on_ranks(2)
def test_a_sharded_state_dict_is_whole_or_loud(ctx, tmp_path):
    state = build("sharded")
    optimizer = state["optimizer"]
    train(state, range(1))
    lockstep.save(tmp_path, state)
    for spoil in (lambda: train(state, range(1)), lambda: lockstep.load(tmp_path, state)):
        optimizer.consolidate_state_dict(to=0)
        if ctx.rank == 0:
            assert optimizer.state_dict()["state"][2]["exp_avg"].shape == (17, 3, 3, 3)
        spoil()
        with pytest.raises(lockstep.LockstepError, match="consolidate_state_dict"):
            optimizer.state_dict()
