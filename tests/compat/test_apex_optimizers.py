"""apex's local optimizers, against torch's or against their formulas in fp64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lockstep
from lockstep.compat.apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from lockstep.compat.apex.parallel.LARC import LARC

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def drawn(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(*shape, generator=generator).to(dtype) for shape in [(5, 3), (7,)]]


def weights(dtype=torch.float64, device="cpu"):
    return [nn.Parameter(value.to(device)) for value in drawn(100, dtype)]


def train(optimizer, params, seeds=range(4)):
    for seed in seeds:
        for param, grad in zip(params, drawn(seed), strict=True):
            param.grad = grad.to(param)
        optimizer.step()
    return params


def trained(kind, *args, **kwargs):
    params = weights()
    return train(kind(params, *args, **kwargs), params)


@pytest.mark.parametrize("decoupled", [True, False])
def test_adam_takes_apexs_positional_order(decoupled):
    reference = torch.optim.AdamW if decoupled else torch.optim.Adam
    assert_close(
        trained(FusedAdam, 0.1, True, (0.8, 0.9), 1e-3, decoupled, 0.2),
        trained(reference, 0.1, (0.8, 0.9), 1e-3, 0.2),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("corrected", [True, False])
def test_adam_counts_steps_for_the_group(corrected, device):
    early, late = weights(torch.float32, device)
    optimizer = FusedAdam([early, late], 0.1, corrected, max_grad_norm=0)
    assert "step" not in optimizer.param_groups[0]
    for _ in range(2):
        early.grad = torch.ones_like(early)
        optimizer.step()
    before, late.grad = late.detach().clone(), torch.full_like(late, 3.0)
    optimizer.step()
    first, second = (1 - 0.9**3, 1 - 0.999**3) if corrected else (1, 1)
    assert_close(late.detach(), before - 0.1 * (0.3 / first) / (0.009 / second) ** 0.5)
    assert optimizer.param_groups[0]["step"] == 3


def test_adam_follows_a_step_count_that_the_user_resets():
    ours, theirs = weights(), weights()
    optimizer, reference = FusedAdam(ours), torch.optim.Adam(theirs)
    train(optimizer, ours), train(reference, theirs)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["step"] = 0
    optimizer.load_state_dict(saved)
    for entry in reference.state.values():
        entry["step"].zero_()
    assert_close(train(optimizer, ours), train(reference, theirs))


@pytest.mark.parametrize("source", ["torch", "apex", "lockstep.save"])
def test_adam_resumes(source, tmp_path):
    params = weights()
    first = torch.optim.AdamW(params, weight_decay=0) if source == "torch" else FusedAdam(params)
    train(first, params, range(2))
    second, saved = FusedAdam(params), first.state_dict()
    if source == "apex":
        for entry in saved["state"].values():
            del entry["step"]
    if source == "lockstep.save":
        lockstep.save(tmp_path / "run", {"optimizer": first})
        lockstep.load(tmp_path / "run", {"optimizer": second})
    else:
        second.load_state_dict(saved)
    assert_close(train(second, params, range(2, 4)), trained(torch.optim.Adam))
    assert second.param_groups[0]["step"] == 4


def test_adam_runs_step_hooks_once_and_steps_added_groups():
    lockstep.optim.FusedAdam(weights())
    params, calls = weights(), []
    optimizer = FusedAdam(params[:1])
    optimizer.add_param_group({"params": params[1:]})
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    assert_close(train(optimizer, params), trained(torch.optim.Adam))
    assert len(calls) == 4


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("device", DEVICES)
def test_capturable_adam_serves_a_grad_scaler_on_fp16(device):
    param, reference = (nn.Parameter(torch.ones(3, device=device)) for _ in range(2))
    param.data = param.data.half()
    optimizer = FusedAdam([param], 0.1, eps=1.0, capturable=True, master_weights=True)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**16)
    for _ in range(2):  # The first overflows.
        optimizer.zero_grad()
        scaler.scale(param.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    reference.grad = torch.ones_like(reference)
    torch.optim.Adam([reference], 0.1, eps=1.0).step()
    assert_close(param.detach(), reference.detach().half())
    assert (scaler.get_scale(), optimizer.param_groups[0]["step"]) == (2.0**15, 1)


def capturable_adam(params, lr):
    return FusedAdam(params, lr, capturable=True, max_grad_norm=0.1)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("unscaled_first", [False, True])
@pytest.mark.parametrize("kind", [capturable_adam, FusedAdam, FusedLAMB, FusedSGD])
def test_a_grad_scalers_step_leaves_true_gradients(kind, unscaled_first, device):
    params, plain = weights(torch.float32, device), weights(torch.float32, device)
    optimizer = kind([{"params": params[:1]}, {"params": params[1:]}], 0.1)
    scaler, grads = torch.amp.GradScaler(device), [g.to(params[0]) for g in drawn(0)]
    for factor in (torch.inf, 1):  # The first step is skipped.
        optimizer.zero_grad(set_to_none=True)
        loss = sum((param * grad).sum() for param, grad in zip(params, grads, strict=True))
        scaler.scale(loss + (params[1].sum() * factor if factor > 1 else 0)).backward()
        if unscaled_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_close(params[0].grad, grads[0], atol=0, rtol=0)
    assert_close(params[1].grad, grads[1], atol=0, rtol=0)
    assert_close(params, train(kind(plain, 0.1), plain, [0]))


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_capturable_adam_unscales_by_more_than_fp16_holds(dtype, device):
    param = nn.Parameter(torch.ones(3, dtype=dtype, device=device))
    scaler = torch.amp.GradScaler(device, init_scale=2.0**26)
    scaler.scale(param.float().sum() * 2.0**-12).backward()
    scaler.step(FusedAdam([param], capturable=True))
    assert param.grad.tolist() == [2.0**-12] * 3


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9, "nesterov": True}],
)
def test_sgd_is_torchs(options):
    options |= {"lr": 0.1, "weight_decay": 0.2}
    assert_close(trained(FusedSGD, **options), trained(torch.optim.SGD, **options))


def test_sgd_can_keep_decay_out_of_the_momentum():
    expected, velocity = drawn(100), [0, 0]
    for seed in range(4):
        for i, grad in enumerate(drawn(seed)):
            velocity[i] = 0.9 * velocity[i] + grad
            expected[i] = expected[i] - 0.1 * (velocity[i] + 0.2 * expected[i])
    assert_close(trained(FusedSGD, 0.1, 0.9, 0, 0.2, False, True), expected)


def lamb(
    bias_correction=True,
    weight_decay=0.01,
    adam_w_mode=True,
    grad_averaging=True,
    max_grad_norm=1.0,
    use_nvlamb=False,
):
    values, m, v = drawn(100), [0, 0], [0, 0]
    for step in range(1, 5):
        grads = drawn(step - 1)
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        for i, (p, g) in enumerate(zip(values, grads, strict=True)):
            g = g * max_grad_norm / norm if 0 < max_grad_norm < norm else g
            g = g if adam_w_mode else g + weight_decay * p
            m[i] = 0.9 * m[i] + (0.1 if grad_averaging else 1) * g
            v[i] = 0.999 * v[i] + 0.001 * g * g
            c1, c2 = (1 - 0.9**step, 1 - 0.999**step) if bias_correction else (1, 1)
            update = m[i] / c1 / ((v[i] / c2).sqrt() + 1e-6) + adam_w_mode * weight_decay * p
            trust = p.norm() / update.norm() if weight_decay or use_nvlamb else 1
            values[i] = p - 0.1 * trust * update
    return values


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias_correction": False, "max_grad_norm": 0},
        {"adam_w_mode": False, "weight_decay": 0.3, "max_grad_norm": 100.0},
        {"grad_averaging": False, "weight_decay": 0},
        {"use_nvlamb": True, "weight_decay": 0},
    ],
)
def test_lamb_follows_its_formula(options):
    assert_close(trained(FusedLAMB, 0.1, **options), lamb(**options))


def test_lamb_moves_a_weight_of_zeros():
    param = nn.Parameter(torch.zeros(2))
    param.grad = torch.full((2,), 0.5)
    FusedLAMB([param], 0.1).step()
    assert_close(param.detach(), torch.full((2,), -0.1))


@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB, lambda p: FusedSGD(p, 0.1, 0.9)])
def test_copies_and_checkpoints_of_half_weights_continue_exactly(kind):
    params = weights(torch.bfloat16)
    optimizer = kind(params)
    train(optimizer, params)
    twins, twin = copy.deepcopy((params, optimizer))
    others = copy.deepcopy(params)
    other = kind(others)
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(optimizer, params)
    for stepper, stepped in [(twin, twins), (other, others)]:
        assert_close(train(stepper, stepped), params, atol=0, rtol=0)
        assert_close(stepper.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)


@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB, FusedSGD])
@pytest.mark.parametrize("dropped", [True, False])
def test_zero_grad_does_what_the_constructor_said(kind, dropped):
    params = weights()
    optimizer = kind(params, 0.1, set_grad_none=dropped)
    train(optimizer, params, [0])
    optimizer.zero_grad()
    assert params[0].grad is None if dropped else not params[0].grad.any()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("amsgrad", lambda p: FusedAdam(p, amsgrad=True)),
        ("amsgrad", lambda p: FusedLAMB(p, amsgrad=True)),
        ("scale", lambda p: FusedAdam(p).step(scale=2.0)),
        ("max_grad_norm", lambda p: FusedLAMB([{"params": p, "max_grad_norm": 5}])),
        ("lr", lambda p: FusedSGD(p)),
        ("nesterov", lambda p: FusedSGD(p, 0.1, nesterov=True)),
    ],
)
def test_refusals_name_the_option(name, call):
    with pytest.raises((RuntimeError, ValueError), match=name):
        call(weights())


@pytest.mark.parametrize(("clip", "trust"), [(True, 0.02), (True, 5.0), (False, 0.02)])
def test_larc_follows_its_formula(clip, trust):
    expected = drawn(100)
    for seed in range(4):
        for i, (p, g) in enumerate(zip(expected, drawn(seed), strict=True)):
            rate = trust * p.norm() / (g.norm() + 0.3 * p.norm() + 1e-8)
            expected[i] = p - (min(rate, 0.1) if clip else 0.1 * rate) * (g + 0.3 * p)
    params = weights()
    optimizer = LARC(torch.optim.SGD(params, 0.1, weight_decay=0.3), trust, clip)
    assert_close(train(optimizer, params), expected)
    assert optimizer.param_groups[0]["weight_decay"] == 0.3


def test_larc_leaves_a_zero_weight_or_gradient_alone():
    zero, idle = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))
    zero.grad, idle.grad = torch.ones(2), torch.zeros(2)
    LARC(torch.optim.SGD([zero, idle], 0.5, weight_decay=0.3)).step()
    assert (zero.tolist(), idle.tolist()) == ([-0.5, -0.5], [1, 1])
