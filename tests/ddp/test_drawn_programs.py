"""Programs drawn by Hypothesis, the same on each rank."""

import oracle
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from oracle import Trial, data, loss
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.testing import on_ranks

LETTERS = "abcde"
RANKS = 3

routes = st.text(LETTERS, min_size=1, max_size=5)
# A micro-batch: its route, whether it is checkpointed, and where no_sync() goes if it is not last.
microbatches = st.tuples(routes, st.booleans(), st.sampled_from(["both", "forward", "backward"]))
steps = st.tuples(
    st.lists(st.lists(microbatches, min_size=1, max_size=3), min_size=RANKS, max_size=RANKS),
    st.sampled_from([True, False, None]),
)


class Net(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        for letter, size in zip(LETTERS, hidden, strict=True):
            block = nn.Linear(oracle.WIDTH, size), nn.Tanh(), nn.Linear(size, oracle.WIDTH)
            self.add_module(letter, nn.Sequential(*block))

    def forward(self, x, route, checkpointed):
        for block in (getattr(self, letter) for letter in route):
            x = checkpoint(block, x, use_reentrant=True) if checkpointed else block(x)
        return x


def run(schedule):
    def work(model, rank, step):
        for part, (route, checkpointed, where) in enumerate(schedule[rank], 1):
            local = part < len(schedule[rank])
            model.require_backward_grad_sync = not (local and where != "backward")
            value = loss(model(data(model, rank, step, part).requires_grad_(), route, checkpointed))
            model.require_backward_grad_sync = not (local and where != "forward")
            (value / 8).backward()

    return work


@on_ranks(RANKS)
@seed(20)
@settings(max_examples=25)
@given(
    hidden=st.lists(st.integers(1, 70), min_size=len(LETTERS), max_size=len(LETTERS)),
    cap=st.sampled_from([1e-5, 2e-4, 1e-3, 4e-3, None]),
    sharding=st.sampled_from([None, {}, {"shard_grads": False}]),
    program=st.lists(steps, min_size=2, max_size=4),
)
def test_drawn_program(ctx, hidden, cap, sharding, program):
    trial = Trial(ctx, (cap, sharding), lambda: Net(hidden))
    for schedule, set_to_none in program:
        trial.train(run(schedule), steps=1, clear=lambda model: None)
        if set_to_none is not None:
            trial.both(lambda model: model.zero_grad(set_to_none))  # noqa: B023
