"""What a rank pays as the job grows: descriptors, store requests, and planning a save."""

import collections
import math
import os
import resource
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from counting_store import reconnect
from simulated_save import offers_of
from torch import nn

import lockstep
from lockstep.checkpoint import offers, plan
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks, run_ranks


def train(width=4):
    model = lockstep.DDP(nn.Linear(width, width))
    optimizer = DistributedFusedAdam(model.parameters(), max_grad_norm=1.0)
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@on_ranks(3, fresh=True)
def test_wrappers_and_optimizers_share_their_connections(ctx):
    os.environ["LOCKSTEP_TRANSPORT"] = "gloo"
    before = psutil.Process().num_fds()
    runs = [train()]
    first = psutil.Process().num_fds()
    runs += [train() for _ in range(4)]
    assert psutil.Process().num_fds() == first > before


@on_ranks(2, fresh=True)
def test_a_low_soft_limit_is_raised_and_a_low_hard_one_is_refused_at_the_start(ctx):
    dist.barrier()
    ctx.destroy()
    limit = psutil.Process().num_fds() + 200
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit - 199, limit))
    lockstep.init()
    train()
    dist.barrier()
    lockstep.init().destroy()
    os.environ["WORLD_SIZE"] = "512"
    with pytest.raises(lockstep.LockstepError, match=f"512 ranks.*only {limit}.*ulimit -n"):
        lockstep.init()


def lose_the_last(ctx):
    ctx, store = reconnect(ctx, 10)
    model = lockstep.DDP(nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    dist.barrier()
    if ctx.rank == ctx.world_size - 1:
        os._exit(1)
    store.counts.clear()
    with pytest.raises(lockstep.OutOfStepError) as caught:
        model(torch.ones(1)).backward()
    return caught.value.ranks, store.counts["keys"]


def test_naming_a_lost_rank_costs_the_store_a_few_keys_for_each_rank():
    outcomes = run_ranks(lose_the_last, 8, timeout=90)[:-1]
    assert [outcome.value[0] for outcome in outcomes] == [[7]] * 7
    *others, _ = sorted(outcome.value[1] for outcome in outcomes)
    assert max(others) < 4 * 8  # One rank reads all the heartbeats, and the others never do.


def test_a_plan_for_a_thousand_ranks_is_small_for_each_and_writes_everything_once():
    shapes = [(2000, 1024), (1024,), (1024, 1024), (3,)]
    small, large = (offers_of(ranks, shapes) for ranks in (8, 1024))
    messages = [offers.dumps(large(rank)) for rank in range(1024)]
    assert max(map(len, messages)) < 1.1 * len(offers.dumps(small(0)))
    made = plan.make_plan(offers.merge(messages))
    runs = collections.defaultdict(list)
    for rank, tasks in enumerate(made.tasks):
        message = plan.dump_tasks(tasks)
        assert len(message) < 2000
        for number, key, run in plan.load_tasks(message):
            held = large(rank).tensors[key].region.span
            assert held.start <= run.start < run.stop <= held.stop
            runs[number].append((run.start, run.stop))
    assert len(made.tensors) == 5 * len(shapes) + 1024
    for number, stored in enumerate(made.tensors):
        starts, stops = zip(*sorted(runs[number]), strict=True)
        assert (*starts, math.prod(stored["shape"])) == (0, *stops)


@pytest.mark.parametrize("ranks", [[3], [0, 1, 2, 3], [1, 5, 9], [0, 1, 4, 5, 6, 20], [2, 0, 2, 7]])
def test_any_group_of_peers_arrives_as_it_was(ranks):
    offer = offers_of(2, [(8,)])(0)
    key = list(offer.tensors)[2]
    offer.tensors[key] = offer.tensors[key]._replace(peers=tuple(ranks))
    ((arrived, _),) = offers.merge([offers.dumps(offer)]).tensors[key]
    assert arrived == offer.tensors[key]._replace(peers=tuple(sorted(set(ranks))))


@on_ranks(3, fresh=True)
@pytest.mark.parametrize("room", ["enough", "one"])
def test_a_load_opens_each_file_once_and_closes_it(ctx, tmp_path, room):
    state = train(512)
    lockstep.save(tmp_path, state)
    saved = lockstep.fingerprint(state["model"])
    opened, before = [], psutil.Process().num_fds()
    sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
    state["model"].module.weight.data.zero_()
    if room == "one":
        resource.setrlimit(resource.RLIMIT_NOFILE, (before + 17, before + 17))
    lockstep.load(tmp_path, state)
    assert lockstep.fingerprint(state["model"]) == saved
    counts = collections.Counter(name for name in opened if name.endswith(".data"))
    assert (list(counts.values()) == [1, 1, 1]) == (room == "enough")
    assert psutil.Process().num_fds() == before
