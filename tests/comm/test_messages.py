"""The control channel carries plain values, and nothing that a reader would have to run."""

import collections
import dataclasses
import enum
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch

import lockstep
from lockstep.comm import messages
from lockstep.comm.channel import channel_of
from lockstep.comm.sockets import Sockets, pack
from lockstep.testing import on_ranks


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_values_of_every_length_arrive_in_rank_order(ranks):
    for outcome in lockstep.testing.run_ranks(exchange_values, ranks):
        assert outcome.ok, outcome.traceback


def exchange_values(ctx):
    channel, ranks = channel_of(ctx.dp_pg, "the test"), range(ctx.world_size)

    def value(rank):
        return {(rank % 2, "key"): ["x" * 70_000 * (rank % 3), None, 2**64 - 1, float("inf")]}

    assert channel.all_gather(value(ctx.rank)) == list(map(value, ranks))
    tensors = [torch.arange(6.0).view(2, 3).bfloat16().T, torch.tensor(True), torch.empty(0, 2)]
    theirs = channel.broadcast(tensors if ctx.rank == 1 else None, 1)
    torch.testing.assert_close(theirs, tensors, rtol=0, atol=0)
    data = [b"x" * rank for rank in ranks]
    assert channel.gather(data[ctx.rank]) == ([] if ctx.rank else data)
    assert channel.scatter([] if ctx.rank else data[::-1]) == data[::-1][ctx.rank]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@on_ranks(2)
def test_an_object_is_refused_on_every_rank_and_the_channel_goes_on(ctx, tmp_path):
    channel = channel_of(ctx.dp_pg, "the test")
    with pytest.raises(lockstep.LockstepError, match=r"would have to send a \S*Touch"):
        channel.all_gather(Touch(tmp_path / "ran") if ctx.rank else 0)
    assert channel.all_gather(ctx.rank) == [0, 1]


@pytest.mark.parametrize("what", ["pickle", "pointers"])
def test_a_message_that_we_would_not_write_is_an_error(tmp_path, what):
    pointers = b'{"value": {"numpy.scalar": ["O", "0100000000000000"]}, "tensors": []}'
    message = pickle.dumps(Touch(tmp_path / "ran")) if what == "pickle" else pointers
    with pytest.raises(ValueError):
        messages.loads(pack([message]), "the test")
    assert not (tmp_path / "ran").exists()


@on_ranks(4)
def test_what_ranks_have_alike_travels_once(ctx):
    channel = channel_of(ctx.dp_pg, "the test")
    with mock.patch.object(Sockets, "exchange", autospec=True, side_effect=Sockets.exchange) as spy:
        channel.all_gather("x" * 10_000)
    assert [len(sent) // 10_000 for c in spy.call_args_list for sent in c.args[2].values()] == [
        1,
        1,
    ]


class Phase(enum.IntEnum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Entry:
    number: int


class Average:
    __slots__ = ("count", "generator", "history", "total")

    def __init__(self, like):
        self.total, self.count = torch.zeros_like(like), 0
        self.generator, self.history = torch.Generator().manual_seed(0), collections.deque()


class WithObjects(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "phase": Phase.EARLY})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            average = self.state[param].setdefault("average", Average(param))
            average.total += param.grad
            average.count += 1
            average.history.append(Entry(int(torch.randint(99, (), generator=average.generator))))
            self.state[param]["phase"] = Phase.LATE if average.count > 2 else Phase.EARLY
            param -= 0.1 * average.total / average.count


@on_ranks(2)
def test_join_still_shares_state_that_is_kept_in_objects(ctx):
    model = lockstep.DDP(torch.nn.Linear(1, 1, bias=False))
    optimizer = WithObjects(model.parameters())
    with model.join():
        for _ in range(1 + 3 * ctx.rank):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
    state = optimizer.state[model.module.weight]
    assert (state["average"].count, state["average"].total.item()) == (4, 1 + 3 * 0.5)
    assert state["phase"] is Phase.LATE
    expected = torch.Generator().manual_seed(0)
    draws = [Entry(int(torch.randint(99, (), generator=expected))) for _ in range(4)]
    assert list(state["average"].history) == draws
    assert torch.equal(state["average"].generator.get_state(), expected.get_state())


@on_ranks(2)
def test_an_object_that_a_rank_has_never_had_is_refused_on_all(ctx):
    model = lockstep.DDP(torch.nn.Linear(1, 1, bias=False))
    optimizer = WithObjects(model.parameters())
    with pytest.raises(lockstep.LockstepError, match=r"rank 0 has no .*Average"), model.join():
        for _ in range(ctx.rank):
            model(torch.ones(1)).backward()
            optimizer.step()
