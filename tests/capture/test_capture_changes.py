"""When a captured function replays, when it captures again, and when it has to be eager."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import os
import random
import re
import threading
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import stand_in
import torch
import torch.distributed as dist
from oracle import notices
from stand_in import graphs_on
from torch import nn
from torch.distributed.algorithms.join import Join

import lockstep
from lockstep.capturing import function as policy
from lockstep.testing import on_ranks

DEVICES = ["cpu", "cuda"]
TEMPERATURE = 1.0


class Net(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.a, self.b, self.drop = nn.Linear(8, 8), nn.Linear(8, 8), nn.Dropout(0.5)
        self.act, self.config = torch.tanh, types.SimpleNamespace(shift=0.0)
        self.register_buffer("mask", torch.ones(8))

    def forward(self, x):
        x = self.drop(self.act(self.a(x))) * self.mask + self.config.shift
        return (self.b(x) * self.gain / TEMPERATURE).square().mean()


def train(ctx, decorate, program, steps=10, build=Net):
    """`program(model)` gives the function, or that and what to do before each step."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model, seen = build().to(ctx.device), []
    function = program(model)
    function, between = function if isinstance(function, tuple) else (function, lambda step: None)
    function, data = decorate(function), torch.Generator().manual_seed(ctx.rank)
    for step in range(steps):
        between(step)
        seen.append(function(torch.randn(4, 8, generator=data).to(ctx.device)))
        for param in model.parameters():
            seen.append(None if param.grad is None else param.grad.clone())
            if param.grad is not None:
                param.data -= 0.1 * param.grad
        model.zero_grad()
    return seen, function


def compare(ctx, program, **options):
    """Returns the number of replays, and what was said about them."""
    with graphs_on(ctx.device), notices() as said:
        expected, _ = train(ctx, lambda function: function, program, **options)
        actual, function = train(ctx, lockstep.capture, program, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return function.replays, [text for text in said if "eager" in text]


def backward(loss):
    loss.backward()
    return loss.detach()


def replace(module, name):
    setattr(module, name, nn.Parameter(getattr(module, name).detach() * 2))


def set_temperature(value):
    global TEMPERATURE
    TEMPERATURE = value


MODEL_CHANGES = {
    "eval": lambda model: model.eval(),
    "one module's mode": lambda model: model.drop.eval(),
    "frozen": lambda model: model.a.weight.requires_grad_(False),
    "replaced parameter": lambda model: replace(model.b, "weight"),
    "replaced data": lambda model: setattr(model.a.bias, "data", model.a.bias.data + 1),
    "replaced buffer": lambda model: setattr(model, "mask", model.mask * 2),
    "replaced layer": lambda model: setattr(model, "drop", nn.Identity()),
    "rate": lambda model: setattr(model.drop, "p", 0.1),
    "function": lambda model: setattr(model, "act", torch.sin),
    "configuration": lambda model: setattr(model.config, "shift", 1.0),
    "class attribute": lambda model: setattr(Net, "gain", 2.0),
    "shadowed attribute": lambda model: setattr(model, "gain", 3.0),
    "global": lambda model: set_temperature(2.0),
    "forward hook": lambda model: model.a.register_forward_hook(lambda m, args, out: out * 2),
    "tensor hook": lambda model: model.a.weight.register_hook(lambda grad: grad * 2),
    "gradient hook": lambda model: model.b.bias.register_post_accumulate_grad_hook(double),
    "transposed": lambda model: setattr(model.a.weight, "data", model.a.weight.data.T),
}


def double(param):
    param.grad = param.grad * 2


@pytest.mark.parametrize("change", MODEL_CHANGES)
@on_ranks(1, device=DEVICES)
def test_a_change_to_the_model_is_captured_again(ctx, change):
    def program(model):
        Net.gain = 1.0
        set_temperature(1.0)
        return lambda x: backward(model(x)), lambda step: step == 5 and MODEL_CHANGES[change](model)

    assert compare(ctx, program) == (6, [])


@dataclasses.dataclass
class Settings:
    weight: float = 1.0
    step: int = 0

    def weighted(self, loss):
        return loss * self.weight


@pytest.mark.parametrize("kind", ["number", "tensor", "dict", "object", "array", "host tensor"])
@on_ranks(1, device=DEVICES)
def test_a_change_to_the_closure_is_captured_again(ctx, kind):
    def program(model):
        number, tensor = 1.0, torch.ones((), device=ctx.device)
        table, settings, array, host = {"w": [1.0]}, Settings(), np.ones(2), torch.ones(())

        def forward_backward(x):
            weight = number * table["w"][0] * float(array[1])
            return backward(settings.weighted(model(x)) * weight * tensor * host)

        def between(step):
            nonlocal number, tensor
            settings.step = step  # Nothing reads it.
            tensor.add_(0.125)  # A replay reads it.
            if step == 5:
                number += kind == "number"
                tensor = tensor * 2 if kind == "tensor" else tensor
                table["w"][0] += kind == "dict"
                settings.weight += kind == "object"
                array[1] += kind == "array"
                host.add_(kind == "host tensor")

        return forward_backward, between

    in_place = kind == "host tensor" and ctx.device.type == "cpu"
    assert compare(ctx, program) == (8 if in_place else 6, [])


class Table:
    def __init__(self):
        self.entries = {"value": 1.0}

    def __getattr__(self, name):
        return self.entries[name]


class Weights(list):
    value = 1.0


def indirect(kind, model):
    """What reads a number, and what doubles it."""
    key, holder = "val" + "ue"[:: model.training], types.SimpleNamespace(value=1.0)
    if kind == "__getattr__":
        table = Table()
        return lambda: table.value, lambda: table.entries.update(value=2.0)
    if kind == "computed name":
        return lambda: getattr(holder, key), lambda: vars(holder).update(value=2.0)
    if kind == "context variable":
        variable = contextvars.ContextVar("value", default=1.0)
        return variable.get, lambda: variable.set(2.0)
    owners = {"tensor": model.a.weight, "list": Weights(), "thread": threading.local()}
    owner = owners.get(kind, Settings())
    owner.value, reference = 1.0, weakref.ref(owner)
    return lambda: reference().value, lambda: setattr(owner, "value", 2.0)


@pytest.mark.parametrize(
    "kind", ["__getattr__", "computed name", "context variable", "tensor", "list", "thread", "weak"]
)
@on_ranks(1, device=DEVICES)
def test_a_change_is_seen_however_it_is_reached(ctx, kind):
    def program(model):
        read, change = indirect(kind, model)
        return lambda x: backward(model(x) * read()), lambda step: step == 5 and change()

    assert compare(ctx, program) == (6, [])


@on_ranks(1, device=DEVICES)
def test_a_dataclass_that_is_a_trainer(ctx):
    @dataclasses.dataclass
    class Trainer:
        model: nn.Module
        settings: Settings

        def forward_backward(self, x):
            return backward(self.settings.weighted(self.model(x)))

    with graphs_on(ctx.device):
        trainer = Trainer(Net().to(ctx.device).eval(), Settings())
        function, x = lockstep.capture(Trainer.forward_backward), torch.ones(1, 8).to(ctx.device)
        losses = [function(trainer, x) for _ in range(4)]
        trainer.settings.weight = 2.0
        assert function(trainer, x) == 2 * losses[-1] and function.replays == 2


@on_ranks([1, 2], device=DEVICES)
def test_parameters_that_only_the_function_unfreezes(ctx):
    def program(model):
        wrapper = lockstep.DDP(model).requires_grad_(False)

        def forward_backward(x):
            loss = backward(wrapper.requires_grad_()(x))
            wrapper.requires_grad_(False)
            return loss

        return forward_backward

    assert compare(ctx, program) == (8, [])


@on_ranks(1, device=DEVICES)
def test_inference_mode_lazy_layers_and_copies(ctx):
    model = nn.Sequential(nn.LazyLinear(4)).to(ctx.device)
    model.predict, x = lockstep.capture(model.forward), torch.ones(2, 8, device=ctx.device)
    with graphs_on(ctx.device):
        model.predict(x)
        with torch.inference_mode():
            assert all(torch.equal(model.predict(x), model(x)) for _ in range(4))
        twin = copy.deepcopy(model)
        twin[0].bias.data += 1
        assert torch.equal(twin.predict(x), twin(x))
    assert (model.predict.replays, twin.predict.replays) == (2, 0)


@on_ranks(1, device=DEVICES)
def test_a_state_that_returns_finds_its_graph(ctx):
    def program(model):
        return lambda x: backward(model(x)), lambda step: model.train(step % 2 == 0)

    assert compare(ctx, program) == (6, [])


@on_ranks(1, device=DEVICES)
def test_settings_of_torch_are_part_of_the_signature(ctx):
    def decorating(decorate):
        def wrap(function):
            inner, calls = decorate(function), iter(range(10))

            def outer(x):
                with torch.autocast(ctx.device.type, torch.bfloat16, enabled=next(calls) >= 5):
                    return inner(x)

            outer.inner = inner
            return outer

        return wrap

    with graphs_on(ctx.device):
        runs = [
            train(ctx, decorating(decorate), lambda model: lambda x: backward(model(x)))
            for decorate in (lambda function: function, lockstep.capture)
        ]
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)
    assert runs[1][1].inner.replays == 6


def reads_a_number(model):
    def forward_backward(x):
        loss = backward(model(x))
        return loss * loss.item()  # The line.

    return forward_backward


def has_a_shape_from_data(model):
    def forward_backward(x):
        return backward(model(x) + x.masked_select(x > 0).sum())  # The line.

    return forward_backward


def clips(model):
    def forward_backward(x):
        loss = backward(model(x))
        model.a.weight.grad.data.clamp_(-0.01, 0.01)  # The line.
        return loss

    return forward_backward


def steps(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def forward_backward(x):
        loss = backward(model(x))
        optimizer.step()  # The line.
        return loss

    return forward_backward


def communicates(model):
    def forward_backward(x):
        loss = backward(model(x)).clone()
        dist.all_reduce(loss)  # The line.
        return loss

    return forward_backward


def compares_replicas(model):
    def forward_backward(x):
        lockstep.assert_synced({"mask": model.mask})  # The line.
        return backward(model(x))

    return forward_backward


def counts(model):
    model.calls = 0

    def forward_backward(x):
        model.calls += 1
        return backward(model(x) * model.calls)

    return forward_backward


def carries_state(model):
    model.hidden = model.mask.clone()

    def forward_backward(x):
        model.hidden = model.hidden * 0.5 + x.mean(0)
        return backward(model(x + model.hidden))

    return forward_backward


def logs(model):
    losses = []

    def forward_backward(x):
        losses.append(backward(model(x)))
        return torch.stack(losses).sum()

    return forward_backward


def iterates(model):
    weights = iter(range(1, 99))
    return lambda x: backward(model(x) * next(weights))


def assigns(model):
    def forward_backward(x):
        (model.a.bias.grad,) = torch.autograd.grad(model(x), model.a.bias)

    return forward_backward


def is_stopped_half_way(model):
    def forward_backward(x):
        model.eval()
        hook = model.a.register_forward_hook(lambda module, args, out: out * 2)
        loss = backward(model(x))
        model.a.weight.grad.mul_(0.5)  # The line.
        hook.remove()
        model.train()
        return loss + model(x).detach()

    return forward_backward


def fills_a_cache(model):
    @functools.lru_cache(maxsize=1)
    def table(size):
        return torch.arange(size, device=model.mask.device).sin()  # The line.

    return lambda x: backward(model(x + table(8))), lambda step: table(3)


def reshapes_its_input(model):
    return lambda x: backward(model(x.unsqueeze_(0)))


def differentiates_its_input(model):
    return lambda x: (backward(model(x.requires_grad_())), x.grad)


def seeds(model):
    def forward_backward(x):
        with torch.random.fork_rng([x.device] * x.is_cuda):
            torch.manual_seed(0)  # The line.
            return backward(model(x))

    return forward_backward


def draws(make):
    def program(model):
        generator = make()
        return lambda x: backward(model(x) * (2 if generator.random() < 0.5 else 1))

    return program


def runs_two_backwards(model):
    wrapper = lockstep.DDP(model, broadcast_buffers=False)
    return lambda x: [backward(wrapper(x)), backward(wrapper(-x))]


def accumulates(model):
    wrapper = lockstep.DDP(model)
    return lambda x: [backward(wrapper(part)) for part in wrapper.accumulate(x.split(2))]


UNCAPTURABLE = {
    "item": (reads_a_number, "waits for the GPU, at .* # The line"),
    "shape": (has_a_shape_from_data, "waits for the GPU, at .* # The line"),
    "clipping": (clips, "uses gradients outside backward, at .* # The line"),
    "step": (steps, "steps an optimizer, at .* # The line"),
    "collective": (communicates, "a collective of its own, at .* # The line"),
    "our collective": (compares_replicas, "a collective of its own, at .* # The line"),
    "counter": (counts, "changes `model.calls`"),
    "recurrence": (carries_state, "changes `model.hidden`"),
    "list": (logs, "changes `losses`"),
    "iterator": (iterates, "the iterator `weights`"),
    "by hand": (assigns, "assigns to `.grad`"),
    "random": (draws(lambda: random), "random numbers on the host, from random"),
    "numpy": (draws(lambda: np.random), "from numpy.random"),
    "own generator": (draws(lambda: np.random.default_rng(0)), "from generator"),
    "two backwards": (runs_two_backwards, "several backwards"),
    "half way": (is_stopped_half_way, "uses gradients outside backward, at .* # The line"),
    "cache": (fills_a_cache, "keeps a tensor that it computes, at .* # The line"),
    "reshaped input": (reshapes_its_input, r"changes `args\[0\]`"),
    "input's gradient": (differentiates_its_input, r"changes `args\[0\]`"),
    "seed": (seeds, "seeds the GPU's random numbers, at .* # The line"),
    "accumulate": (accumulates, "calls accumulate"),
}


@pytest.mark.parametrize("case", UNCAPTURABLE)
@on_ranks(2, device=DEVICES)
def test_what_cannot_be_captured_is_eager_and_says_why_once(ctx, case):
    program, reason = UNCAPTURABLE[case]
    replays, said = compare(ctx, program)
    assert replays == 0 and len(said) == 1, said
    assert re.search(reason, said[0]), said


@on_ranks(1, device=DEVICES)
def test_a_number_that_changes_at_each_call_is_named(ctx):
    def program(model):
        return lambda x: backward(model(x)), lambda step: setattr(model.drop, "p", step / 100)

    replays, said = compare(ctx, program, steps=70)
    assert replays == 0 and len(said) == 1 and "`model.drop.p` keeps changing" in said[0]


@on_ranks(1, device=DEVICES)
def test_an_unseen_source_of_numbers_is_found_before_the_first_replay(ctx):
    model = Net().to(ctx.device)
    with graphs_on(ctx.device), notices() as said:
        function = lockstep.capture(lambda x: backward(model(x) * time.monotonic()))
        for _ in range(5):
            function(model.mask[None])
    assert function.replays == 0 and "cannot be watched" in said[0]


@on_ranks(1, device=DEVICES)
def test_an_unseen_change_is_found_by_the_rare_comparison(ctx):
    model = Net().to(ctx.device).eval()
    x = torch.ones(1 << 16, 8, device=ctx.device)  # So large that a comparison frees its results.
    with graphs_on(ctx.device), mock.patch.object(policy, "FIRST_CHECK", 4):
        function = lockstep.capture(lambda x: backward(model(x) * float(os.getenv("WEIGHT", 1))))
        for _ in range(9):  # One comparison passes.
            function(x)
        with mock.patch.dict(os.environ, WEIGHT="2"):
            function(x)
            before = model.a.bias.grad.clone()
            with pytest.raises(lockstep.LockstepError, match="no longer does what its CUDA graph"):
                function(x)
            assert torch.equal(model.a.bias.grad, before)
            assert function(x) == 2 * model(x)
    assert function.replays == 8


@on_ranks(1, device=DEVICES)
def test_graphs_are_bounded_and_a_frequent_shape_displaces_an_idle_one(ctx):
    model = Net().to(ctx.device)
    with graphs_on(ctx.device), mock.patch.object(policy, "MAX_GRAPHS", 2):
        function = lockstep.capture(lambda x: backward(model(x)))

        def replays(rows, calls):
            before = function.replays
            for _ in range(calls):
                function(torch.ones(rows, 8, device=ctx.device))
                model.zero_grad()
            return function.replays - before

        assert [replays(rows, 4) for rows in (1, 2, 3)] == [2, 2, 0]
        assert [replays(2, 1), replays(3, 14), replays(2, 1), replays(1, 1)] == [1, 3, 1, 0]


Batch = collections.namedtuple("Batch", "x extras")


@on_ranks(1, device=DEVICES)
def test_arguments_and_results_are_nests_that_stay_valid(ctx):
    model = Net().to(ctx.device).eval()

    def forward_backward(batch, *, name):
        batch.extras.pop("counter").data.add_(1)
        loss = model(batch.x + batch.extras["row"]) * batch.extras["settings"].weight
        loss.backward()
        return {"loss": loss, "rest": [name, batch.x, None, (batch.x.sum(), 1.5)]}

    outcomes = []
    with graphs_on(ctx.device):
        for function in (forward_backward, lockstep.capture(forward_backward)):
            torch.manual_seed(0)
            counter, results = torch.zeros(1, device=ctx.device), []
            for _ in range(6):
                x = torch.randn(8, 12, device=ctx.device).T[1:9:2]
                extras = {"row": x[:1].clone().expand(4, 8), "counter": counter}
                batch = Batch(x, extras | {"settings": Settings(2.0)})
                results.append(function(batch, name=3))
                assert "counter" not in batch.extras
            outcomes.append([results, counter])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert function.replays == 4
    assert not any(result["loss"].requires_grad for result in results)


@on_ranks(1, device=DEVICES)
def test_writing_into_an_argument_is_never_lost(ctx):
    model = Net().to(ctx.device)
    with graphs_on(ctx.device), notices() as said:
        function = lockstep.capture(lambda x, log: log.update(loss=backward(model(x))))
        for _ in range(5):
            function(model.mask[None], log := {})
            assert "loss" in log
    assert "changes `args[1]['loss']`" in said[0]


@on_ranks(1, device=DEVICES)
def test_an_argument_that_is_a_view_of_what_the_function_writes(ctx):
    memory = torch.zeros(2, 8, device=ctx.device)
    with graphs_on(ctx.device), notices() as said:
        function = lockstep.capture(lambda row: (memory.add_(1), row.sum())[1])
        assert [int(function(memory[0])) for _ in range(5)] == [8, 16, 24, 32, 40]
    assert "memory that an argument shares" in said[0]


@pytest.mark.parametrize("keep", ["gradient", "view"])
@on_ranks(1, device=DEVICES)
def test_gradients_that_are_kept_stay_as_they_were(ctx, keep):
    model, kept = Net().to(ctx.device), []
    with graphs_on(ctx.device):
        function = lockstep.capture(lambda x: backward(model(x)))
        for _ in range(6):
            function(torch.randn(4, 8, device=ctx.device))
            grad = model.a.weight.grad
            kept.append((grad if keep == "gradient" else grad.view(-1), grad.flatten().clone()))
            model.zero_grad()
    assert all(torch.equal(grad.flatten(), copy) for grad, copy in kept)
    assert function.replays == (4 if keep == "gradient" else 1)


@on_ranks(1, device=DEVICES)
def test_gradients_that_autograd_leaves_in_one_tensor(ctx):
    def program(model):
        def forward_backward(x):
            bias = model.a.bias[None] + model.b.bias[None]
            return backward((x + bias).square().sum())

        return forward_backward

    assert compare(ctx, program) == (8, [])


@on_ranks(1, device=DEVICES)
def test_an_old_graph_of_autograd_does_not_stop_a_capture(ctx):
    def program(model):
        program.loss = model(model.mask[None])
        return lambda x: backward(model(x))

    assert compare(ctx, program) == (8, [])


@on_ranks(1, device=DEVICES)
def test_methods_and_nested_captures(ctx):
    class Trainer:
        def __init__(self):
            self.model, self.step = Net().to(ctx.device), 0

        @lockstep.capture
        def loss(self, x):
            return self.model(x)

        @lockstep.capture
        def forward_backward(self, x):
            return backward(self.model(x)) + self.loss(x)

    trainer = Trainer()
    with graphs_on(ctx.device):
        for trainer.step in range(8):
            trainer.model.train(trainer.step < 4)
            total = trainer.forward_backward(trainer.model.mask[None])
            trainer.model.zero_grad()
    assert total == 2 * trainer.model(trainer.model.mask[None])
    assert (trainer.forward_backward.replays, trainer.loss.replays) == (4, 0)


@on_ranks(1, device=DEVICES)
def test_graphs_keep_no_old_model_alive(ctx):
    model = lockstep.DDP(Net().to(ctx.device))
    old = weakref.ref(model.module.a.weight)
    with graphs_on(ctx.device):
        function = lockstep.capture(lambda x: backward(model(x)))
        for step in range(8):
            model = lockstep.DDP(Net().to(ctx.device)) if step == 4 else model
            function(torch.ones(1, 8, device=ctx.device))
            model.zero_grad()
    gc.collect()
    assert old() is None and function.replays == 4


@on_ranks(2, device=DEVICES)
def test_under_join_calls_are_eager(ctx):
    model = lockstep.DDP(Net().to(ctx.device))
    with graphs_on(ctx.device), notices() as said, Join([model]):
        function = lockstep.capture(lambda x: backward(model(x)))
        for _ in range(3 + 2 * ctx.rank):
            model.zero_grad()
            function(torch.ones(1, 8, device=ctx.device))
    assert function.replays == 0 and any("under Join" in text for text in said[1:])


@on_ranks(1)
def test_running_out_of_memory_in_a_capture_loses_nothing(ctx):
    with mock.patch.object(stand_in.Pool, "most_steps", 25):
        replays, said = compare(ctx, lambda model: lambda x: backward(model(x)))
    assert replays == 0 and "does not fit" in said[0]


@on_ranks(1)
def test_graphs_give_way_to_an_eager_call_that_needs_their_memory(ctx):
    def program(model):
        return lambda x: backward(model(x)), lambda step: model.train(step != 4)

    with mock.patch.object(stand_in.Pool, "is_full", True):
        replays, said = compare(ctx, program, steps=11)
    assert replays == 4 and "no room" in said[0]


def test_without_a_gpu_it_calls_the_function():
    model, calls = Net(), []

    @lockstep.capture
    def forward_backward(x):
        """Its own words."""
        calls.append(x)
        return {"loss": model(x)}

    with notices() as said:
        results = [forward_backward(torch.ones(8)) for _ in range(5)]
    assert len(calls) == 5 and forward_backward.replays == 0 and not said
    assert not results[-1]["loss"].requires_grad
    assert forward_backward.__doc__ == "Its own words."
    with pytest.raises(TypeError, match="takes a function"):
        lockstep.capture(3)
