"""What apex.amp adds to lockstep.amp, apex.fp16_utils, and apex.normalization."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lockstep.compat.apex import amp, fp16_utils, normalization
from lockstep.compat.apex.normalization import fused_layer_norm as functional
from lockstep.compat.apex.optimizers import FusedAdam
from lockstep.compat.apex.parallel.LARC import LARC


@pytest.fixture(autouse=True)
def _amp_off():
    yield
    amp.initialize([], enabled=False)


class Dot(nn.Module):
    """Its gradient is its input, in any precision."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.norm = nn.BatchNorm1d(1)

    def forward(self, x):
        return (self.weight * x).sum().float() + 0.5 * self.norm.bias.sum()


X = torch.tensor([0.25, -0.5])


def amp_step(model, optimizer):
    optimizer.zero_grad()
    with amp.scale_loss(model(X), optimizer) as scaled:
        scaled.backward()
    optimizer.step()


def test_a_scale_that_is_assigned_is_used():
    model = Dot()
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters()), opt_level="O2")
    scaler = amp._amp_state.loss_scalers[0]
    scaler._loss_scale = 2**16
    amp_step(model, optimizer)
    assert scaler.loss_scale() == 2**15 and model.weight.eq(1).all()
    assert "step" not in optimizer.param_groups[0]
    scaler._loss_scale = 8
    amp_step(model, optimizer)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 8, "unskipped": 1}}
    assert optimizer.param_groups[0]["step"] == 1
    assert amp._amp_state.opt_properties.master_weights
    with pytest.raises(AttributeError):
        scaler._scale_seq_len = 5


@pytest.mark.parametrize("kind", [torch.optim.Adam, FusedAdam])
def test_the_stash_shows_the_masters_that_are_stepped(kind):
    model = Dot()
    optimizer = kind(model.parameters(), 1e-5)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=4.0)
    optimizer._lazy_init_maybe_master_weights()
    amp_step(model, optimizer)
    stash = optimizer._amp_stash
    (master,) = stash.all_fp32_from_fp16_params
    assert stash.fp16_groups[0][0] is model.weight and len(stash.all_fp32_from_fp32_params) == 2
    stash.all_fp16_params, stash.all_fp32_from_fp16_params = [], []
    amp_step(model, optimizer)
    assert_close(master.detach(), 1 - 2e-5 * X.sign(), atol=2e-7, rtol=0)
    master.data.fill_(3)
    optimizer._master_params_to_model_params()
    assert model.weight.eq(3).all()


@pytest.mark.parametrize("larc_first", [True, False])
def test_larc_under_amp(larc_first):
    model, reference = Dot(), Dot()
    optimizer = FusedAdam(model.parameters(), 0.5, eps=0.1, weight_decay=0.1)
    optimizer = LARC(optimizer) if larc_first else optimizer
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=64.0)
    amp_step(model, optimizer if larc_first else LARC(optimizer))
    reference(X).backward()
    LARC(torch.optim.AdamW(reference.parameters(), 0.5, eps=0.1, weight_decay=0.1)).step()
    assert_close(next(amp.master_params(optimizer)), reference.weight)


def test_init_casts_until_it_is_deactivated():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.ones(2, 2, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([x], 1.0)
    handle = amp.init(loss_scale=8.0)
    assert (x @ x).dtype == torch.float16
    assert amp.float_function(torch.mm)(x.half(), x).dtype == torch.float32
    with handle.scale_loss((x @ x).sum(), optimizer) as scaled:
        scaled.backward()
    assert scaled == 64 and x.grad.eq(4).all()
    amp._amp_state.handle._deactivate()
    assert (x @ x).dtype == torch.float32 and not handle.is_active()


def fp16_pair(**options):
    model = fp16_utils.convert_network(Dot(), torch.float16)
    inner = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.5)
    return model, fp16_utils.FP16_Optimizer(inner, **options)


def fp16_step(model, optimizer):
    optimizer.zero_grad()
    for _ in range(2):
        optimizer.backward(model(X.half()))
    norm = optimizer.clip_master_grads(1.0)
    optimizer.step()
    return norm


@pytest.mark.parametrize(
    "options",
    [
        {"static_loss_scale": 128.0},
        {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 4, "scale_window": 3}},
    ],
)
def test_fp16_optimizer_accumulates_clips_and_resumes_like_fp32(options):
    reference = Dot()
    plain = torch.optim.SGD(reference.parameters(), 1e-4, momentum=0.5)
    model, optimizer = fp16_pair(**options)
    for _ in range(4):
        plain.zero_grad()
        (2 * reference(X)).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        plain.step()
        assert_close(fp16_step(model, optimizer), norm)

        file, scale = io.BytesIO(), optimizer.loss_scale
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        model, optimizer = fp16_pair()
        for target, saved in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue()))):  # noqa: B905
            target.load_state_dict(saved)
        assert optimizer.loss_scale == scale
    assert_close(optimizer.fp32_from_fp16_groups[0][0], reference.weight, atol=0, rtol=0)
    assert_close(model.weight, reference.weight.half(), atol=0, rtol=0)
    assert_close(model.norm.bias, reference.norm.bias)
    assert optimizer.loss_scale == options.get("static_loss_scale", 16)


def test_fp16_optimizer_skips_an_overflow_and_retries_a_closure():
    model, optimizer = fp16_pair(dynamic_loss_scale=True)
    assert fp16_step(model, optimizer) == -1
    assert optimizer.loss_scale == 2**30 and model.norm.bias == 0

    def closure():
        optimizer.zero_grad()
        optimizer.backward(model(X.half()))

    optimizer.step(closure)
    assert optimizer.loss_scale == 2**15
    assert_close(optimizer.fp32_from_fp16_groups[0][0].detach(), 1 - 1e-4 * X, atol=1e-7, rtol=0)
    with pytest.raises(RuntimeError, match="FP16_Optimizer"):
        amp.initialize(model, optimizer)


@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand(flat):
    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.LayerNorm(3))
    model = fp16_utils.network_to_half(network)
    assert [layer.weight.element_size() for layer in network] == [2, 4, 2]
    params, masters = fp16_utils.prep_param_lists(model, flat)
    model(torch.randn(4, 2)).float().pow(3).sum().backward()
    stepped = [(p.detach().float() - p.grad.float()).to(p.dtype) for p in params]
    fp16_utils.model_grads_to_master_grads(params, masters, flat)
    torch.optim.SGD(masters, 1.0).step()
    fp16_utils.master_params_to_model_params(params, masters, flat)
    assert_close([param.detach() for param in params], stepped, atol=0, rtol=0)


def by_formula(x, weight, bias, centred, eps):
    x = x - x.mean((-2, -1), keepdim=True) if centred else x
    return x / (x.square().mean((-2, -1), keepdim=True) + eps).sqrt() * weight + bias


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("kind", [normalization.FusedLayerNorm, normalization.FusedRMSNorm])
def test_norms_follow_their_formulas(kind, affine):
    layer = copy.deepcopy(kind((2, 3), 0.1, affine, memory_efficient=True)).double()
    for param in layer.parameters():
        nn.init.normal_(param)
    x, dy = torch.randn(2, 4, 2, 3, dtype=torch.float64)
    inputs = [x.requires_grad_(), *layer.parameters()]
    weight, bias = [*inputs[1:], 0, 0][:2] if affine else (1, 0)
    centred = kind is normalization.FusedLayerNorm
    expected = by_formula(x, weight, bias, centred, 0.1)
    name = f"fused_{'layer' if centred else 'rms'}_norm{'_affine' * affine}"
    for y in (layer(x), getattr(functional, name)(*inputs, (2, 3), 0.1)):
        assert_close(y, expected)
        grads = [torch.autograd.grad(out, inputs, dy, retain_graph=True) for out in (y, expected)]
        assert_close(*grads)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("FusedLayerNorm", torch.float32),
        ("MixedFusedLayerNorm", torch.float16),
        ("FusedRMSNorm", torch.float16),
        ("MixedFusedRMSNorm", torch.float16),
    ],
)
def test_half_norms_take_fp32_beyond_the_range_of_fp16(name, dtype):
    x = 1e6 * torch.randn(4, 2, 3)  # As the residual stream of T5 is.
    y = getattr(normalization, name)((2, 3)).half()(x)
    assert_close(y, by_formula(x.double(), 1, 0, "Layer" in name, 1e-5).to(dtype))


@pytest.mark.gpu
def test_norms_follow_autocast_on_a_gpu():
    x = torch.randn(4, 2, 3, device="cuda")
    for kind in (normalization.FusedLayerNorm, normalization.FusedRMSNorm):
        layer = kind((2, 3)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x)
        assert_close(y, layer(x).bfloat16())
