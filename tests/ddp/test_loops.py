"""Valid training loops of every shape, each against one process that does all the work."""

import copy
import pickle
import types

import pytest
import torch
from oracle import (
    SETUPS,
    WIDTH,
    Layers,
    Trial,
    data,
    fail_below,
    loss,
    mean_gradients,
    seeded,
    simple,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.engine import autograd
from lockstep.testing import on_ranks

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def routed(route):
    return lambda m, rank, step: loss(m(data(m, rank, step), route(rank, step))).backward()


def module(forward, **parts):
    def build():
        built = type("Custom", (nn.Module,), {"forward": forward})()
        for name, make in parts.items():
            setattr(built, name, make())
        return built

    return build


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


@program
def unused_parameters(trial):
    t = trial()
    t.train(routed(lambda rank, step: "ac"), steps=2)
    t.train(routed(lambda rank, step: ["ab", "d", "ca", "b"][(rank + step) % 4]), steps=4)
    t.train(routed(lambda rank, step: "abcd"[:: 1 if rank else -1]))


@program
def used_only_under_no_sync_or_in_the_loss(trial):
    def work(m, rank, step):
        with m.no_sync():
            for part in range(rank):
                loss(m(data(m, rank, step, part), "ab")).backward()
        (loss(m(data(m, rank, step), "b")) + (rank + 1) * m.module.d.bias.sum()).backward()

    trial().train(work)


@program
def a_rank_that_uses_no_parameter(trial):
    def work(m, rank, step):
        x = data(m, rank, step).requires_grad_()
        loss(m(x.cos(), "abc" * (rank != step))).backward()

    trial().train(work)


@program
def gradients_kept_zeroed_or_replaced(trial):
    def replace(model):
        for p in model.parameters():
            p.grad = torch.ones_like(p)

    def halve(model):
        for p in model.parameters():
            p.grad.data.mul_(0.5)

    def drop_one(model):
        model.module.b.weight.grad = None

    t = trial()
    for clear in (halve, lambda m: m.zero_grad(set_to_none=False), replace, drop_one):
        t.train(steps=1, clear=clear)
        t.train(routed(lambda rank, step: "bc"), steps=1, clear=clear)


@program
def several_forwards_and_backwards(trial):
    def work(m, rank, step):
        first, second, third = (m(data(m, rank, step, part)) for part in range(3))
        (loss(first) + loss(third)).backward(retain_graph=True)
        loss(second).backward()
        first.sum().backward()

    trial().train(work)


@program
def double_backward(trial):
    def work(m, rank, step):
        x = data(m, rank, step).requires_grad_()
        y = m(x)
        slopes = torch.autograd.grad(y.sum(), [x, m.module.a.weight], create_graph=True)
        (loss(y) + 0.1 * sum(map(loss, slopes))).backward()

    trial().train(work)


@program
def work_of_one_rank_alone(trial):
    t = trial()
    for _ in range(2):
        t.train(steps=1)
        if t.ctx.rank == 1:
            x = data(t.model).requires_grad_()
            torch.autograd.grad(t.model(x).sum(), [x, *t.model.parameters()])
            t.model(x).sum().backward(inputs=[x])
            copy.deepcopy(t.model)(x)
            with t.model.no_sync():
                simple(t.model, 0, 0)
            t.model.zero_grad()


@program
def nested_reentrant_checkpoints(trial):
    def forward(self, x, depth):
        def block(x, depth):
            x = torch.sin(self.shared(x))
            return checkpoint(block, x, depth - 1, use_reentrant=True) if depth else x

        return self.last(checkpoint(block, self.first(x), depth, use_reentrant=True))

    build = module(forward, first=linear, shared=linear, idle=linear, last=linear)
    t = trial(build=build)
    t.train(routed(lambda rank, step: (rank + step) % 3), steps=4)
    t.train(lambda m, r, s: loss(m.module.forward(data(m, r, s), 1)).backward())


@program
def the_wrapper_inside_a_checkpoint(trial):
    def work(m, rank, step):
        x = data(m, rank, step).requires_grad_()
        for route in ("ab", "bc"):
            x = checkpoint(m, x, route, use_reentrant=True)
        loss(x).backward()

    trial().train(work)


@program
def all_forwards_then_all_backwards(trial):
    def work(m, rank, step):
        with m.no_sync():
            *early, last = [loss(m(data(m, rank, step, part))) for part in range(2 + rank)]
        for each in early:
            each.backward()
        with m.force_sync():
            last.backward()

    trial().train(work)


@program
def outputs_of_any_type(trial):
    class Slotted:
        __slots__ = ("value",)

        def __init__(self, value):
            self.value = value

    kinds = [
        (lambda y: {"k": [None, (y,)]}, lambda out: out["k"][1][0]),
        (lambda y: types.SimpleNamespace(y=y), lambda out: out.y),
        (Slotted, lambda out: out.value),
        (lambda y: torch.distributions.Normal(y, 1.0), lambda out: out.mean),
        (lambda y: (y + 0)[1:], lambda out: out.mul_(2)),
    ]

    def work(m, rank, step):
        pack, unpack = kinds[step]
        synced = m.module(data(m, rank, step), pack)
        with m.no_sync():
            local = [m(data(m, rank, step, part), pack) for part in range(2 + rank)]
        for out in local[1:]:
            loss(unpack(out)).backward()
        # The forward under no_sync() ran later, so this backward reaches it first.
        (loss(unpack(synced)) + loss(unpack(local[0]))).backward()

    trial(build=module(lambda self, x, pack: pack(self.a(x)), a=linear)).train(work, len(kinds))


@program
def calls_that_go_round_the_wrapper(trial):
    t = trial()
    t.train(lambda m, rank, step: simple(m.module, rank, step), steps=2)
    t.train(lambda m, rank, step: simple(m.module.c, rank, step), steps=2)


@program
def abandoned_backwards(trial):
    def work(m, rank, step):
        fail_below(m, "abc"[(rank + step) % 3], rank, step + 50)
        m.zero_grad(set_to_none=step % 2 == 0)
        simple(m, rank, step)

    trial().train(work, steps=4)


@program
def a_failed_backward_that_autograd_still_holds(trial):
    """A GPU's autograd thread may let go of it only after the caller has caught the error."""

    def work(m, rank, step):
        held = []
        with m.module.d.weight.register_hook(lambda _: held.append(autograd._current())):
            fail_below(m, "ab"[rank], rank, step + 50)
        m.zero_grad(set_to_none=False)
        simple(m, rank, step)

    trial().train(work)


@program
def freezing_and_unfreezing(trial):
    def build():
        layers = Layers()
        layers.b.requires_grad_(False)
        return layers

    t = trial(build=build)
    for letter, trainable in [("c", False), ("b", True), ("c", True)]:
        t.train(steps=2)
        t.both(lambda m: getattr(m.module, letter).requires_grad_(trainable))  # noqa: B023
    t.train()


@program
def unfreezing_on_one_rank_first(trial):
    def build():
        layers = Layers()
        layers.a.requires_grad_(False)
        return layers

    def work(m, rank, step):
        m.module.a.requires_grad_(step > 1 - rank)
        simple(m, rank, step)

    trial(build=build).train(work, steps=4)


@program
def a_layer_added_in_mid_accumulation(trial):
    t = trial()
    t.train(steps=2, clear=lambda model: None)
    t.both(lambda m: m.module.add_module("e", linear().to(t.ctx.device)))
    t.optimizer.add_param_group({"params": t.model.module.e.parameters(), "lr": 0.01})
    t.plain_optimizer.add_param_group({"params": t.plain.module.e.parameters(), "lr": 0.01})
    t.train(routed(lambda rank, step: "aebcd"))


@program
def parameters_replaced(trial):
    t = trial()
    t.train(steps=1)
    t.both(lambda m: m.module.load_state_dict(Layers().to(t.ctx.device).state_dict(), assign=True))
    t.new_optimizers()
    t.train()


@program
def parameters_replaced_and_reached_by_no_call(trial):
    def swap(model):
        model.module = Layers().to(t.ctx.device)

    def reload(model):
        model.module.load_state_dict(Layers().to(t.ctx.device).state_dict(), assign=True)

    t = trial()
    for change in (reload, swap):
        t.both(change)
        t.new_optimizers()
        t.train(lambda m, rank, step: loss(m.module.forward(data(m, rank, step))).backward(), 2)


@program
def functional_calls(trial):
    def work(m, rank, step):
        x = data(m, rank, step)
        teacher = dict(seeded(Layers, 5).to(x.device).requires_grad_(False).named_parameters())
        halved = {name: p / 2 for name, p in m.module.named_parameters()}
        target = torch.func.functional_call(m.module, teacher, x)
        loss(torch.func.functional_call(m.module, halved, x) - target).backward()

    trial().train(work)


@program
def a_gradient_that_a_layer_writes_by_hand(trial):
    def work(m, rank, step):
        def write(grad):
            m.module.d.bias.grad = grad.sum(0)

        hidden = m(data(m, rank, step), "a")
        hidden.register_hook(write)
        loss(m(hidden, "bc")).backward()

    trial().train(work)


@program
def weights_swapped_through_data(trial):
    def swap(model):
        a, b = model.module.a.weight, model.module.b.weight
        a.data, b.data = b.data, a.data

    t = trial()
    for _ in range(2):
        t.train(steps=1)
        t.both(swap)
    t.train(steps=1)


@program
def cast_after_wrapping(trial):
    t = trial()
    t.train(steps=2)
    t.both(lambda m: m.double())
    for state in t.plain_optimizer.state.values():
        state.update({key: state[key].double() for key in ("exp_avg", "exp_avg_sq")})
    t.train(lambda m, rank, step: loss(m(data(m, rank, step).double())).backward())


@program
def copied_and_pickled(trial):
    for clone in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        trial(wrap=lambda wrapper, layers: clone(wrapper(layers))).train()  # noqa: B023


@program
def two_wrappers_reached_in_any_order(trial):
    def work(m, rank, step):
        first, second = m if rank else reversed(m)
        loss(second(first(data(m, rank, step)))).backward()

    t = trial(wrap=lambda wrapper, layers: nn.ModuleList(map(wrapper, [layers.a, layers.b])))
    t.train(work)
    t.train(lambda m, rank, step: simple(m[step % 2], rank, step))


@program
def tied_complex_scalar_and_empty_parameters(trial):
    def forward(self, x):
        x = self.b(self.a(x)) * self.gain + self.nothing.sum()
        return self.mix(torch.complex(x, x.cos()))

    def build():
        built = module(
            forward,
            a=linear,
            b=linear,
            gain=lambda: nn.Parameter(torch.tensor(0.7)),
            nothing=lambda: nn.Parameter(torch.empty(0)),
            mix=lambda: linear(dtype=torch.cfloat),
        )()
        built.b.weight = built.a.weight
        return built

    trial(build=build).train()


@program
def mixed_dtypes_and_memory_formats(trial):
    def conv():
        return nn.Conv2d(6, 7, 3).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.wide(self.conv(x).double()) / 8

    t = trial(build=module(forward, conv=conv, wide=lambda: linear(dtype=torch.float64)))
    with torch.backends.cudnn.flags(allow_tf32=False):
        t.train(lambda m, r, s: loss(m(data(m, r, s, shape=(2, 6, 4, 7)))).backward())
    assert t.model.module.conv.weight.is_contiguous(memory_format=torch.channels_last)


@program
def hooks_of_the_users_own(trial):
    def clamp(param):
        param.grad.clamp_(-0.3, 0.3)

    t = trial()
    for model in (t.model, t.plain):
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(clamp)
    t.train()


@program
def a_leaf_in_place_of_an_empty_batchs_loss(trial):
    def forward(self, x):
        return loss(self.a(x)) if len(x) else torch.zeros((), device=x.device, requires_grad=True)

    def work(m, rank, step):
        m(data(m, rank, step)[: 3 * (rank != step)]).backward()

    trial(build=module(forward, a=linear)).train(work)


@program
def a_backward_that_a_module_hook_starts(trial):
    def work(m, rank, step):
        output, head = m(data(m, rank, step)), nn.Tanh()
        head.register_full_backward_hook(lambda _, grads, __: output.backward(grads[0]))
        loss(head(output.detach().requires_grad_())).backward()

    trial().train(work)


@program
def wrappers_that_share_a_layer(trial):
    def wrap(wrapper, layers):
        actor = wrapper(nn.Sequential(layers.a, layers.b))
        return nn.ModuleList([actor, wrapper(nn.Sequential(layers.a, layers.c))])

    def through_the_critic(m, rank, step):
        m[1].module[1].requires_grad_(False)
        with m[1].no_sync():
            loss(m[1](m[0](data(m, rank, step)))).backward()

    def shared_layer_on_one_rank(m, rank, step):
        loss(m[0].module[rank:](data(m, rank, step))).backward()

    t = trial(wrap=wrap)
    t.train(through_the_critic)
    t.train(shared_layer_on_one_rank)


@program
def a_table_of_children_replaced(trial):
    def grow(model):
        del model.module[1:]  # Deletes nothing, but makes a new table.
        model.module.append(linear(device=model.module[0].weight.device))

    t = trial(build=lambda: nn.Sequential(linear()))
    t.train(steps=1)
    t.both(grow)
    t.new_optimizers()
    t.train()


@program
def weights_cut_or_transposed_where_they_lie(trial):
    def cut(model):
        for p in model.module.d.parameters():
            p.data = p.data[:2]

    def transpose(model):
        model.module.b.weight.data = model.module.b.weight.data.t()

    t = trial()
    for change in (cut, transpose):
        t.train(steps=1)
        t.both(change)
        t.new_optimizers()
    t.train()


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(ctx, name):
    for setup in SETUPS:
        print("set-up:", setup)
        PROGRAMS[name](lambda setup=setup, **options: Trial(ctx, setup, **options))


@on_ranks([1, 3])
@pytest.mark.parametrize("name", ["unused_parameters", "a_layer_added_in_mid_accumulation"])
def test_other_world_sizes(ctx, name):
    for setup in SETUPS:
        PROGRAMS[name](lambda setup=setup, **options: Trial(ctx, setup, **options))


@on_ranks(3, device=["cpu", "cuda"])
def test_sparse_gradients(ctx):
    def forward(self, x, route):
        rows = (x.abs() * 4).long() % 9
        y = self.head(x)
        y = y + self.table(rows).sum(1) if "s" in route else y
        return y + self.table.weight[0] if "d" in route else y

    build = module(forward, table=lambda: nn.Embedding(9, WIDTH, sparse=True), head=linear)
    routes = [("s", "s", "s"), ("s", "", ""), ("", "", ""), ("s", "d", ""), ("sd", "s", "s")]
    Trial(ctx, "ddp-tiny", build).train(routed(lambda rank, step: routes[step][rank]), len(routes))


@on_ranks(2)
def test_one_rank_retries_a_failed_backward_and_keeps_what_it_had(ctx):
    def work(m, rank, step):
        if rank == step % 2:
            fail_below(m, "b", rank, step + 50)
        simple(m, rank, step)

    Trial(ctx, "ddp-tiny").train(work, steps=4)


@on_ranks(2)
def test_an_input_that_the_model_returns_does_not_sync_for_ever(ctx):
    model = lockstep.DDP(module(lambda self, x: (self.a.bias * x, x), a=linear)())
    scalar, batch = torch.ones((), requires_grad=True), data(model, 0).requires_grad_()
    for _ in range(2):
        output, same = model(scalar)
    (output + same).sum().backward()
    if ctx.rank == 0:
        scalar.sum().backward()
        torch.autograd.grad(model(scalar)[1].sum(), scalar)
        model(batch)
        batch.sum().backward()
    lockstep.assert_synced(model)  # A sync on rank 0 would have paired with this call.


@on_ranks(2)
def test_a_shared_layer_that_gets_no_gradient_calls_no_other_wrapper(ctx):
    trunk = linear()
    probe = module(lambda self, x: self.b(self.a(x).detach()), a=lambda: trunk, b=linear)()
    probe, other = lockstep.DDP(probe), lockstep.DDP(trunk)
    for part in probe.accumulate(range(3)):
        simple(probe, part, 0)
    assert (probe._engine.step, other._engine.step) == (1, 0)


@on_ranks(2)
def test_a_gradient_dtype_chosen_after_wrapping(ctx):
    model = lockstep.DDP(nn.Linear(1, 1, bias=False, dtype=torch.bfloat16))
    model.module.weight.grad_dtype = torch.float32
    model(torch.tensor([256.0 if ctx.rank else 1.0]).bfloat16()).backward()
    assert model.module.weight.grad.item() == 128.5  # Which bf16 cannot hold.


@on_ranks(2)
def test_a_gradient_that_was_kept_is_not_overwritten(ctx):
    t = Trial(ctx, "ddp")
    simple(t.model, ctx.rank, 0)
    kept = t.model.module.a.weight.grad
    before = kept.clone()
    t.model.zero_grad()
    simple(t.model, ctx.rank, 1)
    assert torch.equal(kept, before)


@on_ranks([1, 2, 3], device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp-tiny", "sharded-tiny"])
def test_accumulate_gives_the_mean_over_microbatches(ctx, setup):
    t = Trial(ctx, setup)
    for count in (1, 2, 3, 5, 7):
        for _ in range(2):  # The second adds to the first.
            batches = [data(t.model, count, part) for part in range(count)]
            seen = []
            for x in t.model.accumulate(batches):
                seen.append(x)
                loss(t.model(x)).backward()
            assert list(map(id, seen)) == list(map(id, batches[ctx.rank :: ctx.world_size]))
            (sum(loss(t.plain(x)) for x in batches) / count).backward()
            t.check_gradients()
        t.update()
        t.both(nn.Module.zero_grad)


@on_ranks(2)
@pytest.mark.parametrize("reproducible", [False, True])
def test_accumulate_adds_to_sharded_gradients_across_new_buckets(ctx, reproducible):
    t = Trial(ctx, "sharded-tiny", reproducible=reproducible)
    for step in range(2):
        batches = [data(t.model, step, part) for part in range(5)]
        for x in t.model.accumulate(batches):
            loss(t.model(x)).backward()
        (sum(loss(t.plain(x)) for x in batches) / 5).backward()
        t.both(lambda m: m.module.register_parameter(f"new{step}", frozen()))  # noqa: B023
    t.update()


def frozen():
    return nn.Parameter(torch.ones(1), requires_grad=False)


@on_ranks(2)
def test_accumulate_weighs_ignored_parameters_like_the_rest(ctx):
    layers, plain = seeded(Layers), seeded(Layers)
    layers._ddp_params_and_buffers_to_ignore = ["d.bias"]
    model = lockstep.DDP(layers)
    for part in model.accumulate(range(6)):
        simple(model, part, 0)
    mean_gradients(plain, simple, range(ctx.rank, 6, 2), 0, 3)
    torch.testing.assert_close(layers.d.bias.grad, plain.d.bias.grad)


@on_ranks(2)
def test_a_column_turned_into_a_row_where_it_lies(ctx):
    model = lockstep.DDP(nn.Linear(1, 3, bias=False))
    weight = model.module.weight
    weight.data = weight.data.t()  # The address, the strides and the size all stay.
    model(torch.full((3,), 1.0 + ctx.rank)).backward()
    assert weight.grad.tolist() == [[1.5] * 3]
