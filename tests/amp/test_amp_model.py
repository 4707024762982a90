"""Casts, masters, state dicts and arguments, on one rank."""

import collections
import copy
import dataclasses
import inspect
import io
import types
import warnings

import pytest
import torch
from amp_support import (
    BF16,
    FP16,
    OPTIMIZERS,
    Reference,
    backward,
    batch,
    loss_of,
    net,
    same,
    scale,
    setup,
    stepped_values,
    weights,
)
from torch import nn

import lockstep
from lockstep import LockstepError, amp
from lockstep.amp import casts
from lockstep.params import registry

FP32 = torch.float32
kinds = pytest.mark.parametrize("kind", ["adamw", "fused", "sharded"])


def train(model, opt, steps):
    for step in steps:
        backward(loss_of(model, batch(step)), opt)
        opt.step()
        opt.zero_grad()


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    ("options", "linear", "norm", "output"),
    [
        ({"opt_level": "O0"}, FP32, FP32, FP32),
        ({"opt_level": "O1"}, FP32, FP32, FP16),
        ({"opt_level": "O1", "cast_model_outputs": FP32}, FP32, FP32, FP32),
        ({"opt_level": "O2"}, FP16, FP32, FP32),
        (
            {"opt_level": "O2", "cast_model_type": BF16, "cast_model_outputs": BF16},
            BF16,
            FP32,
            BF16,
        ),
        ({"opt_level": "O2", "cast_model_type": False}, FP32, FP32, FP32),
        ({"opt_level": "O3", "dtype": BF16}, BF16, BF16, FP32),
        ({"opt_level": "O3", "keep_batchnorm_fp32": "True"}, FP16, FP32, FP32),
        ({"opt_level": "O2", "enabled": False}, FP32, FP32, FP32),
    ],
)
def test_dtypes(options, linear, norm, output):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    assert amp.initialize(model, **options) is model
    assert (model[0].weight.dtype, model[1].weight.dtype) == (linear, norm)
    assert model[1].running_mean.dtype == norm
    assert model(batch(0)).dtype == output
    assert {value.dtype for value in model.state_dict().values()} == {FP32, torch.int64}
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


def test_containers_keep_their_types():
    Pair = collections.namedtuple("Pair", "x n")
    Box = dataclasses.make_dataclass("Box", ["x"], frozen=True)

    class Echo(nn.Module):
        def forward(self, pair, *, extra):
            assert pair.x.dtype == extra["box"].x.dtype == extra["list"][0].dtype == FP16
            return pair, extra

    x = torch.ones(1)
    given = collections.OrderedDict(box=Box(x), list=[x, "text"])
    pair, extra = amp.initialize(Echo(), opt_level="O2")(Pair(x, x.long()), extra=given)
    assert (type(pair), pair.x.dtype, pair.n.dtype) == (Pair, FP32, torch.int64)
    assert (type(extra), extra["box"].x.dtype, extra["list"][1]) == (type(given), FP32, "text")
    assert given["box"].x is x


def test_recurrent_and_scripted_models():
    rnn = nn.LSTM(6, 4)
    packed = nn.utils.rnn.pack_sequence([batch(0), batch(1)[:3]])
    expected = rnn(packed)[0].data
    got = amp.initialize(rnn, opt_level="O2")(packed)[0].data
    torch.testing.assert_close(got, expected, atol=4e-3, rtol=0)
    if not hasattr(torch.jit, "script"):  # It is gone in torch 2.16.
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        scripted = amp.initialize(torch.jit.script(net()), opt_level="O2")
    assert torch.equal(scripted(batch(0)), net().half()(batch(0).half()).float())


def test_the_casts_compile_into_one_graph():
    model, _ = setup("sgd")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(input=batch(0)), net().half()(batch(0).half()).float())


@pytest.mark.parametrize("clone", [copy.deepcopy, through_a_file])
def test_a_copy_runs_its_own_weights(clone):
    model, opt = setup("sgd")
    train(model, opt, [0])
    before, twin = weights(model), clone(model)
    for value in twin.state_dict().values():
        value.zero_()
    assert torch.equal(twin(batch(0)), torch.zeros(8, 3))
    assert twin(batch(0)).dtype == FP32
    assert same(model, before)


@kinds
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_masters_have_the_bits_from_before_the_cast_and_of_a_load(kind, dtype):
    model, opt = setup(kind, dtype=dtype)
    assert same(net(), stepped_values(model, opt))
    train(model, opt, [0])
    model.load_state_dict(net(1).state_dict())
    assert same(net(1), stepped_values(model, opt))


@pytest.mark.parametrize("kind", ["adamw", "fused"])
def test_master_params_are_fp32_and_name_their_parameters(kind):
    model, opt = setup(kind)
    masters = list(amp.master_params(opt))
    assert same(net(), masters)
    assert [registry.info(m).name for m in masters] == [n for n, _ in model.named_parameters()]
    assert registry.info(masters[0]).master_of() is model[0].weight


@kinds
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_edited_weights_are_the_ones_stepped(kind, dtype):
    model, opt = setup(kind, dtype=dtype)
    reference = Reference(kind, dtype=dtype)
    for step in range(2):
        train(model, opt, [step])
        reference.add(batch(step))
        reference.step()
        if not step:
            for each in (model, reference.model):
                each[0].weight.data[:4] = 0
                each[2].bias.data = torch.full_like(each[2].bias, 0.5)
    reference.check(model, opt)


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize(
    ("saver", "loader"),
    [("adamw", "adamw"), ("fused", "fused"), ("sharded", "sharded"), ("exposed", "fused")],
)
def test_state_dicts_resume_bit_for_bit(saver, loader, optimizer_first):
    model, opt = setup("fused" if saver == "exposed" else saver)
    if saver == "exposed":
        amp.master_params(opt)
    backward(loss_of(model, batch(0)) * 1e6, opt)
    train(model, opt, range(3))
    saved = through_a_file([model.state_dict(), opt.state_dict(), amp.state_dict()])
    train(model, opt, range(3, 5))
    expected, scales = stepped_values(model, opt), amp.state_dict()

    model = net(1)
    opt = OPTIMIZERS[loader](model.parameters())
    amp.initialize(model, opt, opt_level="O2")
    pairs = list(zip([model, opt, amp], saved, strict=True))
    for target, state in reversed(pairs) if optimizer_first else pairs:
        target.load_state_dict(state)
    train(model, opt, range(3, 5))
    assert all(map(torch.equal, stepped_values(model, opt), expected))
    assert amp.state_dict() == scales


@pytest.mark.parametrize(("saver", "loader"), [("adamw", "fused"), ("fused", "adamw")])
def test_masters_move_between_torchs_optimizers_and_ours(saver, loader):
    model, opt = setup(saver)
    train(model, opt, [0])
    other, other_opt = setup(loader)
    other.load_state_dict(model.state_dict())
    other_opt.load_state_dict(opt.state_dict())
    assert all(map(torch.equal, stepped_values(other, other_opt), stepped_values(model, opt)))


@pytest.mark.parametrize(("level", "dtype"), [("O2", FP32), ("O3", FP16)])
def test_state_from_before_initialize_is_kept(level, dtype):
    model = net()
    opt = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=3.0)
    amp.initialize(model, opt, opt_level=level)
    total = opt.state[opt.param_groups[0]["params"][0]]["sum"]
    assert (total.dtype, total.unique().item(), len(opt.state)) == (dtype, 3.0, 4)


def test_o1_covers_the_loss_but_not_backward_or_step_and_can_be_undone():
    model, opt = setup("sgd", "O1")
    seen = []
    model[0].weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
    opt.register_step_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    x = batch(0)
    assert (x @ x.T).dtype == FP16
    assert nn.functional.mse_loss(model(x), torch.ones(8, 3)).dtype == FP32
    train(model, opt, [0])
    assert seen == [False, False]
    for param in model.parameters():
        param.data.zero_()
    assert not model(x).any()
    amp.initialize(net(), opt_level="O0")
    assert (x @ x.T).dtype == FP32
    assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_cast_annotations_act_under_o1_only(level):
    def dtypes(a, b):
        return a.dtype, b[0].dtype

    space = types.SimpleNamespace(half=dtypes, full=dtypes, wide=dtypes)
    casts.register_half_function(space, "half")
    casts.register_float_function(space, "full")
    casts.register_promote_function(space, "wide")
    with pytest.raises(ValueError, match="'missing'"):
        casts.register_half_function(space, "missing")
    amp.initialize(net(), opt_level=level, dtype=BF16)
    x = torch.ones(2, 2)
    got = [f(x, b=[x.bfloat16()]) for f in (space.half, space.full, space.wide)]
    assert got == ([(BF16, BF16)] + [(FP32, FP32)] * 2 if level == "O1" else [(FP32, BF16)] * 3)
    assert casts.float_function(torch.mm)(x, x).dtype == FP32
    with casts.disable_casts(), casts.disable_casts():
        assert (x @ x).dtype == FP32
        assert space.half(x, [x]) == (FP32, FP32)
    assert (x @ x).dtype == (BF16 if level == "O1" else FP32)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"opt_level": "02"}, LockstepError, "letter O"),
        ({"opt_level": "O1", "master_weights": True}, LockstepError, "drop master_weights"),
        ({"patch_torch_functions": True}, LockstepError, "needs opt_level='O1'"),
        ({"dtype": FP32}, ValueError, "opt_level='O0'"),
        ({"dtype": BF16, "cast_model_type": FP16}, ValueError, "contradicts"),
        ({"keep_batchnorm_fp32": "yes"}, ValueError, "True or False"),
        ({"loss_scale": "auto"}, ValueError, "positive"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, ValueError, "above"),
        ({"num_losses": 0}, ValueError, "1 or more"),
        ({"optimizers": "adam"}, TypeError, "not str"),
    ],
)
def test_bad_arguments_change_nothing(options, error, words):
    model = net()
    with pytest.raises(error, match=words):
        amp.initialize(model, **{"opt_level": "O2"} | options)
    assert model[0].weight.dtype == FP32


def test_misuse():
    loss = torch.ones((), requires_grad=True)
    with pytest.raises(LockstepError, match=r"call amp\.initialize"):
        backward(loss, [])
    model, opt = setup("sgd")
    with pytest.raises(LockstepError, match="once"):
        amp.initialize(model, opt)
    with pytest.raises(LockstepError, match="has not been through"):
        backward(loss, OPTIMIZERS["sgd"]([loss]))
    with pytest.raises(ValueError, match="num_losses=1"):
        backward(loss, opt, loss_id=1)
    with amp.scale_loss(loss, opt), pytest.raises(LockstepError, match="nested"):
        backward(loss, opt)
    with pytest.raises(LockstepError, match="not amp's"):
        amp.load_state_dict(model.state_dict())
    assert scale() == 1024


def test_forward_casts_when_called_directly_and_copies_do_not_share_it():
    model, _ = setup("sgd", wrap=lockstep.DDP)
    inner, expected = model.module, net().half()(batch(0).half()).float()
    assert torch.equal(inner.forward(batch(0)), expected)
    assert list(inspect.signature(inner.forward).parameters) == ["input"]
    twin, replica = copy.deepcopy(model).module, copy.copy(inner)
    for value in twin.state_dict().values():
        value.zero_()
    vars(replica)["_modules"] = twin._modules
    assert not twin.forward(batch(0)).any()
    assert not replica(batch(0)).any()
    assert torch.equal(model(batch(0)), expected)


@pytest.mark.parametrize("kind", ["sgd", "fused"])
@pytest.mark.parametrize("place", ["pre-hook", "post-hook", "closure", "master"])
def test_edits_around_a_step_are_kept(kind, place):
    def run(model, opt, masters):
        def edit(*_):
            (masters[0] if place == "master" else model[0].weight).data.mul_(0.5)

        def closure():
            if place == "closure":
                edit()
            for param in model.parameters():
                param.grad = torch.ones_like(param)

        if place == "pre-hook":
            opt.register_step_pre_hook(edit)
        if place == "post-hook":
            opt.register_step_post_hook(edit)
        for _ in range(2):
            if place == "master":
                edit()
            opt.step(closure)
        return model[0].weight.float()

    plain = Reference(kind)
    expected = run(plain.model, plain.optimizer, list(plain.model.parameters()))
    model, opt = setup(kind)
    got = run(model, opt, list(amp.master_params(opt)))
    torch.testing.assert_close(got, expected, rtol=0, atol=2**-12)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_a_file])
@pytest.mark.parametrize("kind", ["adamw", "fused", "fused, masters out"])
def test_a_copy_of_model_and_optimizer_trains_like_the_original(kind, clone):
    model, opt = setup(kind.partition(",")[0], dtype=BF16)
    if kind.endswith("out"):
        amp.master_params(opt)
    train(model, opt, [0])
    twins = [clone((model, opt)), amp.initialize(*clone((model, opt)), opt_level="O2", dtype=BF16)]
    for pair in [(model, opt), *twins]:
        loss_of(pair[0], batch(1)).backward()
        pair[1].step()
    for twin in twins:
        assert same(twin[0], weights(model))
        assert all(map(torch.equal, stepped_values(*twin), stepped_values(model, opt)))


def test_a_step_that_outlives_its_optimizer_says_so():
    step = setup("sgd")[1].step
    with pytest.raises(LockstepError, match="Keep a reference"):
        step()
