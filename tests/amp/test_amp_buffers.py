"""What a cast does to buffers, and what a later cast does to the model's inputs."""

import copy
import io

import pytest
import torch
from amp_support import BF16, batch, net, resetting, setup
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep import amp
from lockstep.testing import on_ranks

LENGTH = 1500
FREQUENCIES = 1 / 10000 ** (torch.arange(4) / 4.3)
ANGLES = {
    "cast by name": lambda f, n: torch.outer(n.float(), f.float()),
    "type_as": lambda f, n: torch.einsum("i,j->ij", n.type_as(f), f),
    "dtype of": lambda f, n: n.to(f.dtype)[:, None] @ f[None],
}


class Rotary(nn.Module):
    """Unless `style` casts by name, nothing here casts the angles back."""

    def __init__(self, style="type_as", name="inv_freq"):
        super().__init__()
        self.style, self.name, self.out = style, name, nn.Linear(8, 8, bias=False)
        nn.init.eye_(self.out.weight)
        if name == "freqs":
            self.freqs = nn.Parameter(FREQUENCIES.clone(), requires_grad=False)
        else:
            self.register_buffer(name, FREQUENCIES.clone())

    def forward(self, x):
        positions = torch.arange(len(x), device=x.device)
        angles = ANGLES[self.style](getattr(self, self.name), positions)
        waves = torch.cat([angles.cos(), angles.sin()], -1)
        return self.out(x * (waves.to(x.dtype) if self.style == "cast by name" else waves))


def is_right(model, device="cpu"):
    x = torch.ones(LENGTH, 8)
    got = model(x.to(device))
    return type(got) is torch.Tensor and (got.cpu() - Rotary()(x)).abs().max() <= 2**-8


def o2(*given):
    return amp.initialize(*given, opt_level="O2", dtype=BF16)


@pytest.mark.parametrize("style", ANGLES)
@pytest.mark.parametrize("name", ["inv_freq", "sliding_attention_original_inv_freq", "freqs"])
def test_frequencies_stay_exact_and_the_model_runs(style, name, caplog):
    model = o2(Rotary(style, name))
    assert is_right(model)
    assert is_right(copy.deepcopy(model))
    assert is_right(copy.deepcopy(model).float())
    torch.compiler.reset()
    assert is_right(torch.compile(model, backend="aot_eager", fullgraph=True))
    checkpoint(model, torch.ones(5, 8), use_reentrant=False).sum().backward()
    torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(saved[name], FREQUENCIES)
    model.load_state_dict(saved)
    torch.save(model, file := io.BytesIO())
    assert is_right(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert "lockstep:" not in caplog.text


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("name", ["inv_freq", "freqs"])
@resetting
def test_frequencies_pass_through_the_wrapper_and_checkpoints(ctx, name, tmp_path):
    model = lockstep.DDP(o2(Rotary(name=name)).to(ctx.device))
    opt = lockstep.optim.DistributedFusedAdam(model.parameters(), lr=0)
    for _ in range(2):
        model(torch.ones(5, 8, device=ctx.device)).sum().backward()
        opt.step()
        opt.zero_grad()
    lockstep.assert_synced(model)
    lockstep.save(tmp_path / "run", {"model": model, "opt": opt})
    getattr(model.module, name).zero_()
    lockstep.load(tmp_path / "run", {"model": model, "opt": opt})
    assert is_right(model, ctx.device)
    assert is_right(torch.compile(model.module, backend="aot_eager", fullgraph=True), ctx.device)


def test_writes_of_half_values_reach_an_exact_buffer():
    model = nn.Linear(1, 1)
    model.register_buffer("expert_freq", torch.full((2,), 1001.0))
    counts, half = o2(model).expert_freq, torch.ones(2, dtype=BF16)
    counts += half
    counts.index_add_(0, torch.arange(2), half)
    torch._foreach_add_([counts, half], 1)
    assert model.expert_freq.tolist() == [1004, 1004]


def test_other_buffers_are_named_if_rounding_changes_them(caplog):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].register_buffer("mask", torch.tensor([0, -torch.inf, torch.nan]))
    model[0].register_buffer("table", torch.tensor([0.1]))
    model[0].register_buffer("graph", torch.tensor([0.1]).to_sparse())
    model[1].running_mean.fill_(0.1)
    o2(o2(model))
    assert len(caplog.records) == 1
    assert "buffers '0.table', '0.graph' to torch.bfloat16" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_a_copy_that_is_cast_again_takes_inputs_in_its_own_dtype(dtype):
    model, _ = setup("sgd", dtype=BF16)
    twin, x = copy.deepcopy(model).to(dtype), batch(0)
    expected = net().bfloat16().to(dtype)(x.to(dtype)).float()
    for call in (twin, twin.forward, torch.compile(twin, backend="eager", fullgraph=True)):
        assert torch.equal(call(x), expected)
    assert torch.equal(model(x), net().bfloat16()(x.bfloat16()).float())


def test_an_average_in_half_precision_is_pointed_out(caplog):
    model, _ = setup("sgd", dtype=BF16)
    average = AveragedModel(model, avg_fn=get_ema_avg_fn()).float()
    for _ in range(2):
        average.update_parameters(model)
    torch.testing.assert_close(average(batch(0)), net().bfloat16().float()(batch(0)))
    assert not caplog.text
    AveragedModel(model)(batch(0))
    assert "Call .float()" in caplog.text
