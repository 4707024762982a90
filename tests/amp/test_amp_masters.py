"""Edits of masters and of weights outside a step, against plain torch in fp32."""

import copy

import pytest
import torch
import torch.distributed as dist
from amp_support import BF16, OPTIMIZERS, batch, loss_of, net, resetting, setup, stepped_values
from torch import nn

import lockstep
from lockstep import amp
from lockstep.comm import connect
from lockstep.comm.channel import channel_of
from lockstep.optim import DistributedFusedAdam, FusedAdam
from lockstep.params import masters
from lockstep.testing import on_ranks

DEVICES = ["cpu", "cuda"]
WRITES = {
    "in place": lambda param, value: param.detach().copy_(value),
    "foreach": lambda param, value: torch._foreach_copy_([param.detach()], [value]),
    "through data": lambda param, value: param.data.copy_(value),
    "new data": lambda param, value: setattr(param, "data", value),
}


class Swapping(torch.optim.SGD):
    """Like a schedule-free optimizer, it steps one set of weights and shows another."""

    def eval(self):
        for param in self.param_groups[0]["params"]:
            param.data.mul_(2)

    def train(self):
        for param in self.param_groups[0]["params"]:
            param.data.div_(2)


class Lookahead:
    def __init__(self, base):
        self.base, self.param_groups, self.state, self.steps = base, base.param_groups, {}, 0
        self.slow = [param.detach().clone() for param in base.param_groups[0]["params"]]

    def step(self):
        self.base.step()
        self.steps += 1
        for slow, param in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.steps % 2 == 0:
                param.data.copy_(slow.lerp_(param.data, 0.5))

    def state_dict(self):
        return {"fast": self.base.state_dict(), "slow": self.slow, "steps": self.steps}

    def load_state_dict(self, saved):
        self.base.load_state_dict(saved["fast"])
        self.param_groups = self.base.param_groups
        self.slow, self.steps = saved["slow"], saved["steps"]


def o2(model, opt=None):
    return amp.initialize(model, opt, opt_level="O2", dtype=BF16)


def step_with_ones(model, opt):
    """Gradients that no rounding changes, so that fp32 torch is an exact oracle."""
    model.zero_grad()
    sum(param.sum() for param in model.parameters()).backward()
    opt.step()


def shows(model, plain, x):
    return torch.equal(model(x), copy.deepcopy(plain).bfloat16()(x.bfloat16()).float())


@on_ranks(1, device=DEVICES)
@pytest.mark.parametrize("write", WRITES)
@resetting
def test_an_edited_master_reaches_every_reader(ctx, write, tmp_path):
    model, opt = setup("sgd", dtype=BF16, device=ctx.device)
    compiled, x = torch.compile(model, backend="eager", fullgraph=True), batch(0, ctx.device)

    def through_a_checkpoint():
        lockstep.save(tmp_path / "run", {"model": model})
        lockstep.load(tmp_path / "run", {"model": (twin := net(device=ctx.device))})
        return o2(twin)

    def through_a_state_dict():
        (twin := net(device=ctx.device)).load_state_dict(model.state_dict())
        return o2(twin)

    readers = [lambda: model, lambda: model.forward, lambda: compiled, lambda: compiled]
    for seed, reader in enumerate([*readers, through_a_checkpoint, through_a_state_dict], 1):
        step_with_ones(model, opt)
        opt.zero_grad()
        plain = net(seed, ctx.device)
        for master, value in zip(opt.param_groups[0]["params"], plain.parameters(), strict=True):
            WRITES[write](master, value.detach().clone())
        read = reader()
        with torch.inference_mode():
            assert shows(read, plain, x)
        assert all(map(torch.equal, stepped_values(model, opt), net(seed).parameters()))


def test_master_memory_that_is_swapped_out_and_back():
    model, opt = setup("sgd", dtype=BF16)
    master = opt.param_groups[0]["params"][0]
    model(batch(0))
    kept, master.data = master.data, torch.zeros_like(master)
    model(batch(0))
    assert not model[0].weight.any()
    master.data = kept
    assert shows(model, net(), batch(0))


def test_eval_and_train_show_at_once_and_start_from_loaded_weights():
    model, plain = net(), net()
    opts = [o2(model, Swapping(model.parameters(), 0.01))[1], Swapping(plain.parameters(), 0.01)]
    for each, opt in zip((model, plain), opts, strict=True):
        step_with_ones(each, opt)
        each.load_state_dict(net(1).bfloat16().state_dict())
        each[0].bias.data.fill_(0.25)
    for mode in ("eval", "train"):
        for opt in opts:
            getattr(opt, mode)()
        assert all(map(torch.equal, model.parameters(), (p.bfloat16() for p in plain.parameters())))


@pytest.mark.parametrize(
    ("kind", "outside"), [("sgd", True), ("sgd", False), ("adagrad", False), ("fused", False)]
)
def test_lookahead_on_either_side_of_amp_and_resumed(kind, outside):
    def make(params, kind=kind):
        return torch.optim.Adagrad(params) if kind == "adagrad" else OPTIMIZERS[kind](params)

    def build():
        base = make((model := net()).parameters())
        return (model, Lookahead(o2(model, base)[1])) if outside else o2(model, Lookahead(base))

    (model, opt), plain = build(), net()
    plain_opt = Lookahead(make(plain.parameters(), "adamw" if kind == "fused" else kind))
    for step in range(6):
        step_with_ones(model, opt)
        step_with_ones(plain, plain_opt)
        assert shows(model, plain, batch(step))
        if step == 1:
            saved = copy.deepcopy([model.state_dict(), opt.state_dict()])
            for target, state in zip(pair := build(), saved, strict=True):
                target.load_state_dict(state)
            model, opt = pair
    stepped = list(amp.master_params(opt))
    torch.testing.assert_close(stepped, list(plain.parameters()), rtol=0, atol=1e-6)


@on_ranks(2, device=DEVICES)
@resetting
def test_a_rank_that_runs_no_forward_follows_edited_masters(ctx):
    model, plain = lockstep.DDP(net(ctx.rank, ctx.device)), net(0, ctx.device)
    model, opt = o2(model, torch.optim.SGD(model.parameters(), 0.0))
    for _ in range(3):
        for param in (*opt.param_groups[0]["params"], *plain.parameters()):
            param.data.mul_(0.75)
        for x in model.accumulate([batch(0, ctx.device)]):
            loss_of(model, x).backward()
        opt.step()
        opt.zero_grad()
    assert shows(model, plain, batch(1, ctx.device))


@pytest.mark.parametrize("wrap", [lambda model: model, lockstep.DDP])
def test_a_compiled_function_sees_an_edit_after_zero_grad_or_is_named(wrap, caplog):
    model, opt = setup("sgd", dtype=BF16, wrap=wrap)
    total = torch.compile(lambda x: model(x).sum(), backend="eager")
    total(batch(0)).backward()
    for master in opt.param_groups[0]["params"]:
        master.data.zero_()
    opt.zero_grad()
    assert total(batch(0)) == 0
    assert "lockstep:" not in caplog.text
    master.data.fill_(1)
    total(batch(0)).backward()
    assert "the last forward ran without" in caplog.text


def test_edits_that_cannot_be_followed_are_named(caplog):
    model, opt = setup("sgd", dtype=BF16)
    step_with_ones(model, opt)
    master = opt.param_groups[0]["params"][0]
    loss_of(model, batch(0)).backward()
    master.detach().mul_(2)
    opt.step()
    assert not caplog.text
    master.detach().mul_(2)
    model[0](batch(0).bfloat16()).sum().backward()
    assert "the last forward ran without" in caplog.text
    model[0].weight.detach().zero_()
    master.detach().mul_(2)
    opt.step()
    assert "both edited" in caplog.text


@on_ranks(2, device=DEVICES)
@pytest.mark.parametrize("kind", [torch.optim.Adam, FusedAdam, DistributedFusedAdam])
@resetting
def test_validating_other_weights_loses_no_bit(ctx, kind):
    def by_hand(model, values):
        for name, param in model.named_parameters():
            param.data.copy_(values[name])

    def run(swap_in, swap_back, offsets):
        model = nn.Linear(300, 1, bias=False, device=ctx.device)
        nn.init.constant_(model.weight, 1.001)
        model, opt = o2(model, kind(model.parameters(), lr=2e-4))
        for step in range(30):
            if step % 5 == 0 and ctx.rank == 0:
                kept = copy.deepcopy(model.state_dict())
                for offset in offsets:
                    swap_in(model, {"weight": kept["weight"] + offset})
                    model(torch.ones(300, device=ctx.device))
                swap_back(model, kept)
            step_with_ones(model, opt)
            opt.zero_grad()
        return stepped_values(model, opt)[0]

    plain = nn.Linear(300, 1, bias=False)
    nn.init.constant_(plain.weight, 1.001)
    plain_opt = torch.optim.Adam(plain.parameters(), lr=2e-4)
    for _ in range(30):
        step_with_ones(plain, plain_opt)
    load = nn.Module.load_state_dict
    for way in [
        (load, load, [1e-4]),  # It rounds to the weights that it replaces.
        (load, load, [0.1, 0.2, 0.3]),
        (load, load, [-0.5]),  # It has no low bits.
        (load, by_hand, [0.1]),
        (by_hand, load, [0.1]),
        (by_hand, by_hand, [0.1]),
    ]:
        torch.testing.assert_close(run(*way), plain.weight.detach(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("kind", ["adamw", "fused"])
def test_loaded_bits_outlast_a_validation_and_a_round_trip(kind):
    model, opt = setup(kind, dtype=BF16)
    model.load_state_dict(net(1).state_dict())
    kept = model.state_dict()
    for values in (net(2).state_dict(), kept, kept):
        model.load_state_dict(values)
    assert all(map(torch.equal, stepped_values(model, opt), net(1).parameters()))


def test_an_embedding_grown_through_data_keeps_its_masters():
    torch.manual_seed(0)
    plain = nn.Embedding(4, 3)
    model = copy.deepcopy(plain)
    opts = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, plain)]
    o2(model, opts[0])
    for each, opt in zip((model, plain), opts, strict=True):
        for rows in (4, 6):
            grown = [each.weight.data, each.weight.new_ones(rows - 4, 3)]
            each.weight.data = torch.cat(grown)
            each(torch.arange(rows)).sum().backward()
            opt.step()
            opt.zero_grad()
    assert torch.equal(stepped_values(model, opts[0])[0], plain.weight)


@on_ranks(2, device=DEVICES)
@pytest.mark.parametrize("kind", ["sgd", "fused"])
@resetting
def test_broadcast(ctx, kind):
    model, plain = net(ctx.rank, ctx.device), net(1, ctx.device)
    model, opt = o2(model, OPTIMIZERS[kind](model.parameters()))
    channel, params = channel_of(dist.group.WORLD, "a test"), list(model.parameters())
    connect.broadcast(transports := connect.Transports(channel), params, 1)
    masters.broadcast(params, channel, transports, 1)
    assert all(map(torch.equal, stepped_values(model, opt), net(1).parameters()))
    for param in (*opt.param_groups[0]["params"], *plain.parameters()):
        param.data.mul_(2)
    assert shows(model, plain, batch(0, ctx.device))


def test_has_master():
    for kind, level, expected in [
        ("sgd", "O2", True),
        ("sgd", "O3", False),
        ("fused", "O1", False),
    ]:
        model, _opt = setup(kind, level)
        assert masters.has_master(model[0].weight) is expected
    model = net().bfloat16()
    assert not masters.has_master(model[0].weight)
    _opt = FusedAdam(model.parameters())
    assert masters.has_master(model[0].weight)
