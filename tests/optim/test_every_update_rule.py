"""What Muon and a sharded torch class have in common with `DistributedFusedAdam`."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import TINY, late_verdicts
from torch import nn
from zoo import Pair, Weights, sharded, unsharded

import lockstep
from lockstep import DivergenceError, amp
from lockstep.amp import frontend
from lockstep.testing import on_ranks

DEVICES = ["cpu", "cuda"]
each_rule = pytest.mark.parametrize("kind", ["muon", "lamb"])
each_optimizer = pytest.mark.parametrize("kind", ["fused", "adam", "muon", "lamb"])


@pytest.fixture(autouse=True)
def _forget_amp():
    yield
    frontend._reset()


def assert_equal(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, check_device=False)


@each_rule
@on_ranks([1, 3], device=DEVICES)
def test_clipping_schedules_and_missing_gradients_in_every_arrangement(ctx, kind):
    arrangements = [
        {"wrap": None},
        {"wrap": 25, "dtype": torch.bfloat16},
        {"wrap": TINY, "shard_grads": False, "dtype": torch.float16},
        {"overlap_param_sync": True},
    ]
    for options in arrangements:
        pair = Pair(ctx, kind, max_grad_norm=2.0, **options)
        optimizers = pair.optimizer, *pair.theirs
        schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.7) for o in optimizers]
        for unused in ({0, 6}, (), {0, 1, 2, 3, 4}, ()):
            pair.backward(unused)
            pair.plain_backward(unused)
            grads = [p.grad for p in pair.plain.parameters() if p.grad is not None]
            norm = nn.utils.get_total_norm(grads)
            pair.update()
            torch.testing.assert_close(pair.optimizer.last_grad_norm, norm, check_device=False)
            assert norm > 2
            for schedule in schedules:
                schedule.step()
        pair.check()


@each_rule
@on_ranks(3)
def test_each_gradient_and_each_weight_crosses_the_wire_once(ctx, kind):
    pair = Pair(ctx, kind, shapes=[[(512, 64), (16, 8), (8, 16), (64, 64)], [(384,)]], wrap=25)
    pair.train(2)
    transport = type(pair.optimizer._partition.flats[0].transport)
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(
                mock.patch.object(
                    transport, name, autospec=True, side_effect=getattr(transport, name)
                )
            )
            for name in ("reduce_scatter", "all_gather", "all_reduce_mean", "broadcast")
        }
        pair.backward()
        pair.optimizer.step()
    # The last tensor of each call is the whole buffer. Norms travel in fp64.
    buffers = {
        n: [list(filter(torch.is_tensor, c.args))[-1] for c in s.mock_calls]
        for n, s in spies.items()
    }
    sent = [sum(b.numel() for b in each if b.dtype == torch.float32) for each in buffers.values()]
    count = sum(param.numel() for param in pair.weights.parameters())
    assert sent == [count, count, 0, 0]


@each_rule
@on_ranks(2, device=DEVICES)
def test_accumulation_and_stock_clipping(ctx, kind):
    pair = Pair(ctx, kind)
    for count, norm_type in [(4, 2), (1, math.inf), (2, 1)]:
        for part in pair.model.accumulate(range(count)):
            pair.model(part, pair.steps).backward()
        for part in range(count):
            (pair.plain(part, pair.steps) / count).backward()
        models = pair.model, pair.plain
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.2, norm_type) for m in models]
        torch.testing.assert_close(*norms, check_device=False)
        pair.update()
    pair.check()


@each_rule
@on_ranks(3)
def test_a_new_layout_or_a_new_group_keeps_the_state(ctx, kind):
    pair = Pair(ctx, kind, torch.bfloat16, wrap=None)
    pair.train(2)
    pair.model = lockstep.DDP(pair.weights, bucket_cap_mb=TINY)
    pair.train(2)
    for weights in (pair.weights, pair.plain, pair.start):
        weights.others.append(Weights().matrices[3].data.to(weights.others[0]))
    pair.optimizer.add_param_group({"params": [pair.weights.others[-1]]})
    pair.theirs[0].add_param_group({"params": [pair.plain.others[-1]]})
    pair.train(2)


@each_rule
@pytest.mark.parametrize("scaling", ["amp", "GradScaler"])
@on_ranks(2, device=DEVICES)
def test_an_overflow_on_one_rank_leaves_no_trace(ctx, kind, scaling):
    pair = Pair(ctx, kind, max_grad_norm=2.0)
    model, optimizer = pair.model, pair.optimizer
    scaler = torch.amp.GradScaler(ctx.device.type, 1024, enabled=scaling != "amp")
    options = {"opt_level": "O2", "dtype": torch.float16, "max_loss_scale": 1024}
    amp.initialize(model, optimizer, verbosity=0, enabled=scaling == "amp", **options)
    for step in range(4):
        loss = model(ctx.rank, step)
        if (step, ctx.rank) in [(0, 1), (2, 0)]:
            loss = loss + pair.weights.matrices[step][0, 0] * torch.inf
        with amp.scale_loss(scaler.scale(loss), optimizer) as scaled:
            scaled.backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % 2:
            pair.steps = step
            pair.plain_backward()
            pair.plain_update()
    pair.check()
    frontend._reset()


@pytest.mark.parametrize("kind", ["muon", "lamb", "schedule-free", "counting"])
@on_ranks(3, device=DEVICES)
def test_join(ctx, kind):
    pair = Pair(ctx, kind, max_grad_norm=2.0)
    for batches in ([0, 3, 1], [2, 1, 2]):
        with pair.model.join():
            for step in range(batches[ctx.rank]):
                pair.model(ctx.rank, step).backward()
                pair.optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
                pair.optimizer.step()
                pair.optimizer.zero_grad()
        for pair.steps in range(max(batches)):
            pair.plain_backward(ranks=[r for r, n in enumerate(batches) if pair.steps < n])
            pair.theirs[0].param_groups[0]["lr"] = 0.01 * (pair.steps + 1)
            pair.plain_update()
        pair.check()


@pytest.mark.parametrize("kind", ["adam", "muon", "lamb"])
@on_ranks(2)
def test_a_joined_rank_takes_the_others_limits(ctx, kind):
    pair = Pair(ctx, kind, skip_grad_norm=math.inf)
    with pair.model.join():
        if ctx.rank:
            pair.optimizer.skip_grad_norm = 1e-3
            pair.backward()
            pair.optimizer.step()
    assert pair.optimizer.skipped_steps == 1
    assert pair.optimizer.skip_grad_norm == (1e-3 if ctx.rank else math.inf)
    assert_equal(pair.weights.state_dict(), pair.start.state_dict())


@each_rule
@pytest.mark.parametrize("late", [False, True])
@on_ranks(2, device=DEVICES)
def test_the_guard_names_damaged_state(ctx, kind, late):
    pair = Pair(ctx, kind, torch.bfloat16)
    with late_verdicts(late):
        pair.train(2)
        slot = pair.optimizer._slot_of[pair.weights.matrices[3]]
        if slot.span:
            state = slot.piece.moments or slot.piece.extra
            state.get("momentum_buffer", state.get("v")).data.view(torch.int32).view(-1)[5] ^= 1
        with pytest.raises(DivergenceError, match=r"matrices\.3"):
            pair.train(2)


@pytest.mark.parametrize(("kind", "option"), [("muon", "ns_steps"), ("sgd", "momentum")])
@on_ranks(2)
def test_the_guard_names_an_option_that_differs(ctx, kind, option):
    pair = Pair(ctx, kind)
    pair.optimizer.param_groups[0][option] -= ctx.rank
    with pytest.raises(DivergenceError, match=option):
        pair.train(1)


@pytest.mark.parametrize("kind", ["muon", "adafactor", "adagrad", "shampoo", "schedule-free"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
# Its many small collectives crawl on a shared GPU, and a rank waits through each smaller run.
@on_ranks(3, device=DEVICES, timeout=300, group_timeout=300)
def test_a_run_that_moves_between_world_sizes_keeps_its_bits(ctx, tmp_path, kind, dtype):
    """By checkpoints and by state dicts, under `reproducible=True`."""

    def build(seed, size):
        weights = Weights(seed).to(ctx.device, dtype)
        options = {"process_group": groups[size], "bucket_cap_mb": 1e-3 * size}
        model = lockstep.DDP(weights, reproducible=True, **options)
        return {"model": model, "optimizer": sharded(kind, weights, max_grad_norm=2.0)}

    def train(state, step):
        for part in state["model"].accumulate(range(5)):
            (state["model"](part, step, unused={2} if step < 2 else ()) * 1.1).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    def contents(state):
        state["optimizer"].consolidate_state_dict()
        return copy.deepcopy({key: value.state_dict() for key, value in state.items()})

    groups = {size: dist.new_group(list(range(size))) for size in (1, 2)} | {3: None}
    whole, saved = build(0, 3), None
    for step, size in enumerate([3, 3, 2, 1]):
        train(whole, step)
        wanted = contents(whole)
        if ctx.rank >= size:
            continue
        state = build(step, size)
        if step == 1:
            lockstep.load(tmp_path, state)
        for key in state if step > 1 else ():
            state[key].load_state_dict(saved[key])
        train(state, step)
        if step == 0:
            lockstep.save(tmp_path, state)
        saved = contents(state)
        assert_equal(saved["model"], wanted["model"])
        assert_equal(saved["optimizer"]["state"], wanted["optimizer"]["state"])


@each_optimizer
@on_ranks([1, 2], device=DEVICES)
def test_a_skipped_step_leaves_everything_as_it_was(ctx, kind):
    for limit, spikes, dtype in [
        (50, [64, math.nan], torch.bfloat16),
        (math.inf, [math.inf], None),
    ]:
        pair = Pair(ctx, kind, dtype, skip_grad_norm=limit, max_grad_norm=1.0)
        for count, spike in enumerate(spikes, 1):
            pair.train(count - 1)
            before = copy.deepcopy([pair.weights.state_dict(), pair.state()])
            (pair.model(ctx.rank, 0) * (spike if ctx.rank == 0 else 1)).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            assert pair.optimizer.skipped_steps == count
            assert_equal(pair.weights.state_dict(), before[0])
            if count > 1:
                assert_equal(pair.state(), before[1])
        pair.train(2)
        assert pair.optimizer.skipped_steps == len(spikes)


@each_optimizer
def test_the_limit_is_on_the_norm_before_clipping_and_is_checked(kind):
    for limit, skipped in [(5.0, 1), (5.001, 0)]:
        weights = Weights()
        optimizer = sharded(kind, weights, skip_grad_norm=limit, max_grad_norm=1.0)
        (3 * weights.matrices[0][0, 0] + 4 * weights.others[1]).backward()
        optimizer.step()
        assert optimizer.skipped_steps == skipped
        assert torch.equal(weights.others[1], Weights().others[1]) == skipped
    for limit in (0, -1, math.nan):
        with pytest.raises(ValueError, match=r"skip_grad_norm must be above 0.*math\.inf"):
            sharded(kind, Weights(), skip_grad_norm=limit)


@pytest.mark.parametrize("kind", ["fused", "adam", "muon", "sgd"])
@on_ranks(2, device="cuda")
def test_a_step_does_not_wait_for_the_gpu(ctx, kind):
    options = {} if kind == "sgd" else {"skip_grad_norm": 50}
    pair = Pair(ctx, kind, torch.bfloat16, max_grad_norm=1.0, **options)
    pair.train(2)
    pair.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        pair.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


SAVED = ["muon", "adafactor", "shampoo", "schedule-free"]


def resumable(kind, seed, dtype=None):
    weights = Weights(seed).to(dtype)
    return {"model": weights, "optimizer": sharded(kind, weights)}


def go_on(state, steps):
    for step in steps:
        state["model"](0, step, unused={2} if step < 2 else ()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


@on_ranks(2)
def save_halfway(ctx, folder):
    for kind in SAVED:
        for dtype in (torch.float32, torch.bfloat16):
            go_on(state := resumable(kind, 0, dtype), range(2))
            lockstep.save(folder / f"{kind}-{dtype}", state)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_halfway(
        ctx=lockstep.testing.ranks.Grid(2), folder=(folder := tmp_path_factory.mktemp("saved"))
    )
    return folder


@on_ranks([1, 3])
def test_a_checkpoint_of_two_ranks_loads_on_any_number(ctx, saved):
    for kind in SAVED:
        for dtype in (torch.float32, torch.bfloat16):
            go_on(whole := resumable(kind, 0, dtype), range(4))
            go_on(state := resumable(kind, 1, dtype), [9])
            lockstep.load(saved / f"{kind}-{dtype}", state)
            go_on(state, [2, 3])
            assert_equal(state["model"].state_dict(), whole["model"].state_dict())


@pytest.mark.parametrize("kind", SAVED[1:])
@on_ranks(3)
def test_a_checkpoint_loads_into_the_class_itself_and_back(ctx, saved, tmp_path, kind):
    go_on(whole := resumable(kind, 0), range(4))
    plain = {"model": (weights := Weights(1)), "optimizer": unsharded(kind, weights)[0]}
    lockstep.load(saved / f"{kind}-torch.float32", plain)
    go_on(plain, [2])
    lockstep.save(tmp_path, plain)
    go_on(state := lockstep.load(tmp_path, resumable(kind, 1)), [3])
    assert_equal(state["model"].state_dict(), whole["model"].state_dict())
    with pytest.raises(lockstep.CheckpointError, match="not of Lamb"):
        lockstep.load(tmp_path, resumable("lamb", 0))
