import copy
import io
import math
import pickle
from collections import defaultdict

import pytest
import torch
from torch import nn

from lockstep import LockstepError
from lockstep.optim import FusedAdam
from lockstep.params import registry
from lockstep.testing import on_ranks

SHAPES = [(5, 3), (300,), (), (0,), (2, 3, 4, 5)]
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.1}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def random_params(device="cpu", dtype=torch.float32):
    return [nn.Parameter(torch.randn(s, dtype=dtype, device=device)) for s in SHAPES]


def widened(params):
    wide = torch.promote_types(params[0].dtype, torch.float32)
    return [nn.Parameter(p.detach().to(wide, copy=True), p.requires_grad) for p in params]


def exact_weights(opt):
    state = opt.state_dict()["state"]
    params = [p for group in opt.param_groups for p in group["params"]]
    return [state.get(i, {}).get("master", p).detach().clone() for i, p in enumerate(params)]


class Twins:
    """FusedAdam beside a torch optimizer on full-precision copies of its parameters."""

    def __init__(self, params, reference=torch.optim.AdamW, **options):
        self.params, self.copies = params, widened(params)
        self.ours = FusedAdam(params, **SETTINGS, **options)
        self.torchs = reference(self.copies, **SETTINGS)

    def each(self):
        return [(self.ours, self.params), (self.torchs, self.copies)]

    def step(self, times=2, without=()):
        for _ in range(times):
            for i, (p, q) in enumerate(zip(self.params, self.copies, strict=True)):
                p.grad = q.grad = None
                if p.requires_grad and i not in without:
                    p.grad = torch.randn(p.shape, dtype=p.dtype, device=p.device)
                    q.grad = p.grad.to(q, copy=True)
            self.ours.step()
            if self.ours.max_grad_norm:
                norm = nn.utils.clip_grad_norm_(self.copies, self.ours.max_grad_norm)
                torch.testing.assert_close(self.ours.last_grad_norm, norm.float())
            self.torchs.step()
        for got, p, q in zip(exact_weights(self.ours), self.params, self.copies, strict=True):
            torch.testing.assert_close(got.to(q), q.detach(), rtol=2e-6, atol=2e-7)
            assert p.equal(got.to(p.dtype))


@pytest.mark.parametrize("clip", [None, 1.0, 1e4])
@pytest.mark.parametrize("adam_w_mode", [True, False])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64], ids=str
)
def test_follows_torch(device, dtype, adam_w_mode, clip):
    reference = torch.optim.AdamW if adam_w_mode else torch.optim.Adam
    params = random_params(device, dtype)
    twins = Twins(params, reference, adam_w_mode=adam_w_mode, max_grad_norm=clip)
    twins.step(without=[1])
    twins.step()
    assert [twins.ours.state[p]["step"].item() for p in params] == [4, 2, 4, 4, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_memory_format_and_mixed_dtypes(device, dtype):
    base = torch.randn(4, 6, 3, 5, device=device).to(dtype)
    last = base.contiguous(memory_format=torch.channels_last)
    tensors = [last, base.clone().permute(3, 1, 0, 2), base.clone()[:, ::2], base.float().clone()]
    twins = Twins([nn.Parameter(t) for t in tensors], max_grad_norm=1.0)
    twins.step()
    assert [p.data_ptr() for p in twins.params] == [t.data_ptr() for t in tensors]


def test_groups_schedulers_and_tensor_rates(device):
    twins = Twins(random_params(device))
    extra = torch.randn(7, device=device)
    schedulers = []
    for opt, params in twins.each():
        params.append(nn.Parameter(extra.clone()))
        lr = torch.tensor(0.125, device=device) if opt is twins.ours else 0.125
        opt.add_param_group({"params": params[-1], "lr": lr, "eps": 0.1, "maximize": True})
        schedulers.append(torch.optim.lr_scheduler.ExponentialLR(opt, 0.5))
    for _ in range(3):
        twins.step(1)
        for scheduler in schedulers:
            scheduler.step()


def test_a_closure_runs_first_and_hooks_run_once():
    p = nn.Parameter(torch.ones(2))
    opt, calls = FusedAdam([p], lr=0.5), []
    opt.register_step_post_hook(lambda *_: calls.append("step"))
    opt.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    opt.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    with torch.no_grad():
        assert opt.step(lambda: p.sum().backward() or "loss") == "loss"
    opt.load_state_dict(opt.state_dict())
    assert p.tolist() == pytest.approx([0.5, 0.5])
    assert calls == ["step", "before", "after"]


def test_autograd_notices_that_a_saved_weight_was_stepped(device):
    p = nn.Parameter(torch.ones(2, device=device))
    loss = (p * p).sum()
    loss.backward(retain_graph=True)
    FusedAdam([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_follows_parameters_that_change_in_mid_run(device, dtype):
    params = random_params("cpu", dtype)
    params[0].requires_grad_(False)
    twins = Twins(params)
    assert [p in twins.ours.state for p in params] == [False, True, True, True, True]
    twins.step()
    params[0].requires_grad_(True)
    params[1].data = params[1].data.clone()
    params[4].data = params[4].data.contiguous(memory_format=torch.channels_last)
    twins.step()
    for p in params:
        p.data = p.data.to(device)
    twins.step()
    for p, q in zip(params, twins.copies, strict=True):
        p.data = p.data.half()
        q.data = p.data.to(q)
    twins.step()


def test_a_resized_parameter_needs_empty_state():
    p = nn.Parameter(torch.ones(3))
    opt = FusedAdam([p], lr=0.5)
    p.data = torch.ones(4)
    p.grad = torch.ones(4)
    opt.step()
    assert p.tolist() == pytest.approx([0.5] * 4)
    p.data = torch.ones(6)
    p.grad = torch.ones(6)
    with pytest.raises(LockstepError, match="changed its shape"):
        opt.step()
    del opt.state[p]
    opt.step()
    assert p.tolist() == pytest.approx([0.5] * 6)


def swap_moments(opt, params):
    entry = opt.state[params[1]]
    entry["exp_avg"], entry["exp_avg_sq"] = entry["exp_avg_sq"], entry["exp_avg"].abs()


def prune(opt, params):
    entry = opt.state.pop(params[1])
    params[1] = opt.param_groups[0]["params"][1] = nn.Parameter(params[1].detach()[:7].clone())
    opt.state[params[1]] = {k: v[:7] if v.dim() else v for k, v in entry.items()}


EDITS = {
    "clear": lambda opt, ps: opt.state.clear(),
    "rebind": lambda opt, ps: setattr(opt, "state", defaultdict(dict)),
    "clear one": lambda opt, ps: opt.state[ps[0]].clear(),
    "in place": lambda opt, ps: opt.state[ps[4]]["exp_avg"][1].zero_(),
    "step": lambda opt, ps: opt.state[ps[0]].update(step=torch.tensor(50.0)),
    "data": lambda opt, ps: setattr(opt.state[ps[0]]["exp_avg"], "data", torch.ones_like(ps[0])),
    "swap": swap_moments,
    "prune": prune,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_state_act_as_in_torch(device, edit):
    twins = Twins(random_params(device))
    twins.step()
    for opt, params in twins.each():
        EDITS[edit](opt, params)
    twins.step()
    for p, q in zip(twins.params, twins.copies, strict=True):
        torch.testing.assert_close(twins.ours.state[p], twins.torchs.state[q], check_device=False)


def test_a_stashed_master_is_taken_where_it_still_rounds_to_the_weight(device):
    full = torch.randn(2, 3, 4, 5)
    p = nn.Parameter(full.to(device, torch.bfloat16, memory_format=torch.channels_last))
    opt = FusedAdam([p], lr=0)
    p.grad = torch.ones_like(p)
    for nudge in (0, 1e-6):  # At the first step, and again in mid-run.
        stash = registry.info(p).master = full + nudge
        p.data.copy_(stash)[0] = 7
        expected = stash.index_fill(0, torch.tensor(0), 7)
        assert exact_weights(opt)[0].cpu().equal(expected)
        opt.step()
        assert registry.info(p).master is None
        assert exact_weights(opt)[0].cpu().equal(expected)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def assert_same_future(*optimizers):
    for opt in optimizers:
        torch.manual_seed(1)
        for p in opt.param_groups[0]["params"]:
            p.grad = torch.randn_like(p)
        opt.step()
    torch.testing.assert_close(*map(exact_weights, optimizers), rtol=0, atol=0)


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_resumes_bit_for_bit(device, dtype, weights_first):
    twins = Twins(random_params(device, dtype))
    twins.step()
    model = nn.ParameterList(random_params(device, dtype))
    opt = FusedAdam(model.parameters())
    registry.info(model[1]).master = model[1].detach().float()
    loads = [(opt, twins.ours), (model, nn.ParameterList(twins.params))]
    for target, source in reversed(loads) if weights_first else loads:
        target.load_state_dict(through_a_file(source.state_dict()))
    assert_same_future(opt, twins.ours)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
def test_a_copy_is_whole_and_independent(device, clone):
    twins = Twins(random_params(device, torch.bfloat16), max_grad_norm=1.0)
    torch.optim.lr_scheduler.StepLR(twins.ours, 1)
    twins.step()
    assert_same_future(clone(twins.ours), twins.ours)


def test_a_pickled_state_dict_holds_each_tensor_once():
    opt = FusedAdam([nn.Parameter(torch.ones(1000)) for _ in range(50)])
    assert len(pickle.dumps(opt.state_dict())) < 1.25 * 50 * 1000 * 8


@pytest.mark.parametrize("reference", [torch.optim.AdamW, torch.optim.Adam])
def test_state_moves_to_torch_and_back(device, reference):
    twins = Twins(random_params(device), reference, adam_w_mode=reference is torch.optim.AdamW)
    twins.step(without=[1])
    ours, torchs = (through_a_file(opt.state_dict()) for opt, _ in twins.each())
    assert ours["param_groups"] == torchs["param_groups"]
    twins.ours, twins.torchs = FusedAdam(twins.params), reference(twins.copies)
    twins.ours.load_state_dict(torchs)
    twins.torchs.load_state_dict(ours)
    twins.step()


def test_loads_apex_state():
    twins = Twins(random_params())
    twins.step(3)
    state = twins.torchs.state_dict()["state"]
    moments = {i: {k: v for k, v in entry.items() if k != "step"} for i, entry in state.items()}
    group = {**SETTINGS, "bias_correction": True, "eps": 1e-8, "step": 3, "params": list(state)}
    twins.ours = FusedAdam(twins.params)
    twins.ours.load_state_dict({"state": moments, "param_groups": [group]})
    twins.step()


def test_a_load_leaves_earlier_state_dicts_alone():
    twins = Twins(random_params())
    empty = copy.deepcopy(twins.ours.state_dict())
    twins.step()
    live = twins.ours.state_dict()
    twins.ours.load_state_dict(empty)
    twins.ours.load_state_dict(live)
    twins.ours.load_state_dict(twins.ours.state_dict())
    twins.step()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda d: d["param_groups"][0].update(lr=-1), "lr must be"),
        (lambda d: d["param_groups"][0].pop("betas"), "not Adam's"),
        (lambda d: d["param_groups"][0]["params"].pop(), "sizes"),
        (lambda d: d["state"][4].update(exp_avg=torch.zeros(120)), r"shape \(120,\)"),
        (lambda d: d["state"][4].pop("exp_avg_sq"), "no exp_avg_sq"),
        (lambda d: d.pop("state"), "not an optimizer's"),
    ],
)
def test_a_bad_state_dict_changes_nothing(damage, message):
    twins = Twins(random_params())
    saved = copy.deepcopy(twins.ours.state_dict())
    twins.step()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        twins.ours.load_state_dict(saved)
    twins.step()


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"lr": "1e-3"},
        {"lr": torch.ones(2)},
        {"betas": (0.9, 1)},
        {"betas": 0.9},
        {"eps": -1},
        {"weight_decay": -1},
        {"amsgrad": True},
        {"max_grad_norm": 0},
    ],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        FusedAdam(random_params(), **options)
    opt = FusedAdam(random_params())
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        opt.add_param_group({"params": random_params(), **options})
    assert len(opt.param_groups) == 1


def test_a_sparse_gradient_is_refused_before_anything_is_stepped():
    dense, table = nn.Parameter(torch.ones(2)), nn.Embedding(4, 2, sparse=True)
    (table(torch.tensor(1)) * dense).sum().backward()
    with pytest.raises(LockstepError, match="sparse=False"):
        FusedAdam([dense, table.weight]).step()
    assert dense.tolist() == [1, 1]


def test_stock_grad_scaler(device):
    p = nn.Parameter(torch.ones(4, device=device))
    opt, scaler = FusedAdam([p], lr=0.5, max_grad_norm=9), torch.amp.GradScaler(device)
    for factor in (math.inf, 1):
        opt.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(opt)
        scaler.update()
    assert (opt.state[p]["step"].item(), opt.last_grad_norm.item()) == (1, pytest.approx(2))


class FixedScaler:
    def __init__(self, device):
        self.scale = torch.full((), 1024.0, device=device)

    def agree(self, overflow):
        return overflow

    def grad_scale(self):
        return self.scale

    def after_step(self, overflow, params, norms):
        self.overflow, self.norms = overflow, norms


@pytest.mark.parametrize("clip", [None, 1.0])
def test_a_scaler_is_fused_into_the_step(device, clip):
    params = random_params(device, torch.float16)
    copies = copy.deepcopy(params)
    scaled, plain = (FusedAdam(ps, eps=0.1, max_grad_norm=clip) for ps in (params, copies))
    scaler = scaled._scaler = FixedScaler(device)
    for p, q in zip(params, copies, strict=True):
        q.grad = torch.randn_like(q)
        p.grad = q.grad * 1024
    good = params[1].grad
    params[1].grad = good * math.inf
    scaled.step()
    assert scaler.overflow
    assert scaler.norms.isfinite().tolist() == [True, False, True, True, True]
    params[1].grad = good
    scaled.step()
    plain.step()
    assert not scaler.overflow
    torch.testing.assert_close(scaler.norms[1].float(), copies[1].grad.float().norm())
    torch.testing.assert_close(exact_weights(scaled), exact_weights(plain), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    params = random_params("cuda", torch.float16) + random_params("cuda")
    opt = FusedAdam(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0)
    opt._scaler = FixedScaler("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for stream in (None, torch.cuda.Stream(), None):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for p in params:
                    p.grad = torch.randn_like(p)
                opt.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert opt.state[params[0]]["step"] == 3


@on_ranks(2)
def test_dtensors_count_each_element_once(ctx):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    copies = [nn.Parameter(torch.randn(5, 3)) for _ in range(3)]
    places = [Shard(0), Shard(1), Replicate()]

    def spread(tensors):
        pairs = zip(tensors, places, strict=True)
        return [distribute_tensor(t.detach().clone(), mesh, [place]) for t, place in pairs]

    params = [nn.Parameter(t) for t in spread(copies)]
    ours = FusedAdam(params, eps=0.1, max_grad_norm=1.0, **SETTINGS)
    torchs = torch.optim.AdamW(copies, eps=0.1, **SETTINGS)
    for _ in range(2):
        grads = list(torch.randn(3, 5, 3))
        for p, grad in zip(params + copies, spread(grads) + grads, strict=True):
            p.grad = grad
        ours.step()
        torch.testing.assert_close(ours.last_grad_norm, nn.utils.clip_grad_norm_(copies, 1.0))
        torchs.step()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    for p, q in zip(params, copies, strict=True):
        torch.testing.assert_close(p.full_tensor(), q)
        moment = ours.state[p]["exp_avg"].full_tensor()
        torch.testing.assert_close(moment, torchs.state[q]["exp_avg"])
