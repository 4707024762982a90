"""What is particular to sharding a given class, against that class in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from zoo import CLASSES, EachTensor, Lamb, Pair, Weights

import lockstep
from lockstep.optim import ShardedOptimizer
from lockstep.testing import on_ranks


@pytest.mark.parametrize("kind", CLASSES)
@on_ranks([1, 3])
def test_it_follows_the_class_and_has_its_state_dict(ctx, kind):
    pair = Pair(ctx, kind, max_grad_norm=2.0)
    pair.train(2, unused={0, 5})
    pair.train(1, unused={1, 2, 3, 4})  # Some ranks then have no gradient in the first group.
    pair.train(1, unused={0, 1, 2, 3, 4})
    pair.train(2)
    ours, theirs = pair.optimizer.state_dict(), pair.theirs[0].state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    assert pair.optimizer.defaults == pair.theirs[0].defaults
    torch.testing.assert_close(ours["state"], {k: v for k, v in theirs["state"].items() if v})


@on_ranks(2, device="cuda")
def test_every_class_on_gpus(ctx):
    for kind in CLASSES:
        pair = Pair(ctx, kind, torch.bfloat16, max_grad_norm=2.0)
        pair.train(2, unused={0, 5})
        pair.optimizer.load_state_dict(pair.optimizer.state_dict())
        pair.train(2)


@on_ranks(3)
def test_one_rank_holds_a_tensors_state(ctx):
    pair = Pair(ctx, "lamb", shapes=[[(8, 8)] * 4, [(64,)] * 2])
    pair.train(1)
    held = torch.tensor([bool(pair.optimizer.state.get(p)) for p in pair.weights.parameters()])
    assert held.sum() == len(pair.optimizer.state) == 2
    dist.all_reduce(owners := held.long())
    assert owners.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2, device=["cpu", "cuda"])
def test_schedule_free_modes_reach_every_replica(ctx, dtype):
    pair = Pair(ctx, "schedule-free", dtype)
    for _ in range(2):
        pair.train(3)
        for mode in ("eval", "eval", "train"):
            before = pair.plain.others[0].clone()
            for optimizer in (pair.optimizer, *pair.theirs):
                getattr(optimizer, mode)()
            pair.check()
        assert not torch.equal(before, pair.plain.others[0])


class ClipsGlobally(EachTensor):
    def step(self):
        nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], 100.0)
        super().step()

    def update(self, p, state, group):
        p -= group["lr"] * p.grad


class LearnsOneRate(ClipsGlobally):
    """As Prodigy does, it lets a step size grow while the gradients agree with the steps."""

    def step(self):
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            starts = [self.state[p].setdefault("start", p.detach().clone()) for p in params]
            progress = sum(
                (p.grad * (s - p.detach())).sum() for p, s in zip(params, starts, strict=True)
            )
            group["d"] = max(group.get("d", 1e-6), float(progress) * 1e-3)
        EachTensor.step(self)

    def update(self, p, state, group):
        p -= group["lr"] * group["d"] * p.grad.sign()


class NormalizesGroups(ClipsGlobally):
    """Each tensor's step depends on the other groups alone."""

    def step(self):
        groups = [[p.grad for p in g["params"] if p.grad is not None] for g in self.param_groups]
        norms = [nn.utils.get_total_norm(grads) for grads in groups]
        for grads, norm in zip(groups, norms, strict=True):
            for grad in grads:
                grad /= 1 + (sum(norms) - norm)
        EachTensor.step(self)


class OnlyMatricesShareANorm(ClipsGlobally):
    def step(self):
        params = [p for g in self.param_groups for p in g["params"] if p.dim() == 2]
        nn.utils.clip_grad_norm_(params, 1.0)
        EachTensor.step(self)


@pytest.mark.parametrize(
    "kind",
    [torch.optim.LBFGS, ClipsGlobally, LearnsOneRate, NormalizesGroups, OnlyMatricesShareANorm],
)
@on_ranks([1, 2])
def test_a_class_that_couples_tensors_is_refused_by_name(ctx, kind):
    weights = Weights(ctx.rank)
    groups = [{"params": [*weights.others, weights.matrices[0]]}, {"params": weights.matrices[1:]}]
    with pytest.raises(ValueError, match=rf"{kind.__name__} cannot be sharded.*lockstep\.DDP"):
        ShardedOptimizer(groups[:1] if kind is not NormalizesGroups else groups, kind, lr=0.0)
    assert all(map(torch.equal, weights.parameters(), Weights(ctx.rank).parameters()))


def test_bad_arguments_get_the_classs_own_errors_and_the_probe_draws_nothing():
    weights = Weights()
    with pytest.raises(ValueError, match="Invalid learning rate"):
        ShardedOptimizer(weights.parameters(), torch.optim.SGD, lr=-1)
    with pytest.raises(TypeError, match="must be a class"):
        ShardedOptimizer(weights.parameters(), torch.optim.SGD(weights.parameters()))
    with pytest.raises(ValueError, match="Use DistributedFusedAdam"):
        ShardedOptimizer(weights.parameters(), lockstep.optim.FusedAdam)
    before = torch.get_rng_state()
    ShardedOptimizer(weights.parameters(), torch.optim.SGD)
    assert torch.equal(before, torch.get_rng_state())


@on_ranks(2)
def test_state_that_all_ranks_edit_or_clear_is_followed(ctx):
    pair = Pair(ctx, "sgd")
    pair.train(2)
    for optimizer in (pair.optimizer, *pair.theirs):
        for state in optimizer.state.values():
            state["momentum_buffer"].mul_(0.5)
    pair.train(2)
    for optimizer in (pair.optimizer, *pair.theirs):
        for state in optimizer.state.values():
            state["momentum_buffer"].data.neg_()
    pair.train(2)
    with pytest.raises(KeyError, match="One rank has it"):
        [pair.optimizer.state[param]["momentum_buffer"] for param in pair.weights.parameters()]
    for optimizer in (pair.optimizer, *pair.theirs):
        optimizer.state.clear()
    pair.train(2)
    lockstep.assert_synced([pair.model, pair.optimizer])


@on_ranks(2, device=["cpu", "cuda"])
def test_eight_bit_state_and_its_exceptions(ctx):
    bnb = pytest.importorskip("bitsandbytes")
    kinds = [bnb.optim.AdamW8bit, bnb.optim.PagedAdamW8bit][: 1 + (ctx.device.type == "cuda")]
    for kind in kinds:
        with mock.patch.dict(CLASSES, bnb=(kind, {"lr": 0.05})):
            pair = Pair(ctx, "bnb", shapes=[[(512, 256), (64, 64), (80, 64)]])
        manager = bnb.optim.GlobalOptimManager.get_instance()
        manager.initialize()  # It keeps the overrides of earlier optimizers.
        for weights in (pair.weights, pair.plain):
            manager.register_module_override(weights.matrices, "2", {"optim_bits": 32})
        pair.train(2)
        pair.optimizer.load_state_dict(pair.optimizer.state_dict())
        pair.train(2)
        dtypes = [pair.state()[index]["state1"].dtype for index in range(3)]
        assert dtypes == [torch.uint8, torch.uint8, torch.float32]


@pytest.mark.parametrize("wrap", [None, 25])
@on_ranks(2, device=["cpu", "cuda"])
def test_a_mode_follows_a_cast_and_reaches_a_new_group(ctx, wrap):
    pair = Pair(ctx, "schedule-free", wrap=wrap)
    pair.optimizer.eval()
    pair.weights.bfloat16()
    pair.optimizer.train()
    assert {param.dtype for param in pair.weights.parameters()} == {torch.bfloat16}
    pair.train(2)
    pair.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, device=ctx.device))]})
    pair.optimizer.train()
    assert all(group["train_mode"] for group in pair.optimizer.param_groups)
    pair.optimizer.param_groups.pop()
    pair.train(2)


class ClipsLater(ClipsGlobally):
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps > 20:
            nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], 1.0)
        EachTensor.step(self)


@on_ranks([1, 2], device=["cpu", "cuda"])
def test_coupling_that_begins_later_is_right_on_one_rank_and_raises_on_more(ctx):
    with mock.patch.dict(CLASSES, late=(ClipsLater, {})):
        pair = Pair(ctx, "late")
    pair.train(20)
    if ctx.world_size == 1:
        pair.train(3)
        return
    with pytest.raises(lockstep.LockstepError, match="ClipsLater cannot be sharded"):
        for _ in range(2):  # A GPU's verdict is a step late.
            pair.backward()
            pair.optimizer.step()


class SavesMore(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"steps": 0}


class KeepsItsOwnTable(EachTensor):
    def update(self, p, state, group):
        p -= vars(self).setdefault("sums", {}).setdefault(p, torch.zeros_like(p)).add_(p.grad)


def test_state_or_arguments_that_cannot_follow_a_tensor_are_refused():
    params = list(Weights().parameters())
    for kind, arguments, words in [
        (SavesMore, {}, "keeps state outside"),
        (KeepsItsOwnTable, {}, "cannot be sharded"),
        (Lamb, {"no_decay": params[:1]}, "arguments name parameters"),
        (Lamb, {"scales": {id(params[1]): 2.0}}, "arguments name parameters"),
    ]:
        with pytest.raises(ValueError, match=words):
            ShardedOptimizer(params, kind, **arguments)


class ReadsLabels(EachTensor):
    """It goes by names and attributes, and decays tensors that have no gradient too."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for name, p in zip(group["param_names"], group["params"], strict=True):
                p *= 0.9 if "matrices" in name else 1
                p -= 0 if p.grad is None else getattr(p, "scale", 1) * p.grad


class NeedsEveryGradient(EachTensor):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= p.grad


@pytest.mark.parametrize("kind", [ReadsLabels, NeedsEveryGradient])
@on_ranks(2)
def test_a_class_sees_names_attributes_and_missing_gradients_as_it_would_alone(ctx, kind):
    ours, plain = lockstep.DDP(Weights(), bucket_cap_mb=1e-5), Weights()
    optimizers = ShardedOptimizer(ours.named_parameters(), kind), kind(plain.named_parameters())
    for step in range(3):
        for model, optimizer in zip((ours, plain), optimizers, strict=True):
            next(model.parameters()).scale = step
            model(0, step, unused={3} if kind is ReadsLabels else ()).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(list(ours.parameters()), list(plain.parameters()))


@on_ranks(2)
def test_the_class_itself_can_go_on_from_a_state_dict_with_masters(ctx):
    pair = Pair(ctx, "rmsprop", torch.bfloat16)
    pair.train(1, unused={0})
    pair.theirs[0].load_state_dict(pair.optimizer.state_dict())
    pair.plain_backward()
    pair.plain_update()
    assert [state["step"] for state in pair.theirs[0].state.values()].count(1) == 1
