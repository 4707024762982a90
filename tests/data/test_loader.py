"""`ElasticLoader`."""

import collections
import itertools
import os
import random
import signal
import time
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import lockstep
from lockstep import ElasticLoader
from lockstep._signals import Deferred
from lockstep.data.order import shuffled
from lockstep.testing import on_ranks


class Drawn:
    """A sample is its index, and a number from each generator."""

    def __init__(self, length):
        self.length, self.asked = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.asked.append(index)
        return index, torch.rand(()).item(), np.random.rand(), random.random()


def steps_of(loader):
    return [[list(microbatch) for microbatch in step] for step in loader]


def samples_of(loader):
    return [sample for step in steps_of(loader) for microbatch in step for sample in microbatch]


def make(length=23, size=2, microbatches=3, **options):
    return ElasticLoader(Drawn(length), size, microbatches, collate_fn=list, **options)


@pytest.mark.parametrize("length", [1, 2, 3, 64, 65, 1000, 4097])
def test_the_order_is_a_permutation(length):
    assert sorted(shuffled(np.arange(length), length, 3, 1)) == list(range(length))


def test_orders_are_evenly_spread_and_never_change():
    orders = collections.Counter(
        tuple(shuffled(np.arange(4), 4, 0, epoch)) for epoch in range(2400)
    )
    assert (
        len(orders) == 24 and sum((n - 100) ** 2 / 100 for n in orders.values()) < 50
    )  # p = 0.001
    large = shuffled(np.arange(100_000), 10**9, 0, 0)
    assert abs(np.corrcoef(large[1:], large[:-1])[0, 1]) < 0.015
    assert np.histogram(large, 10, (0, 10**9))[0].min() > 9600
    assert large[:3].tolist() == [
        741219888,
        985209645,
        418396439,
    ]  # A resumed run goes on with this order.


@pytest.mark.parametrize(("drop_last", "last"), [(False, [[2, 2, 1]]), (True, [])])
def test_nothing_is_padded_or_repeated(drop_last, last):
    loader = make(drop_last=drop_last, shuffle=False)
    assert [list(map(len, step)) for step in steps_of(loader)] == [[2, 2, 2]] * 3 + last
    assert len(loader) == 3 + len(last)
    assert [sample[0] for sample in samples_of(loader)] == list(range(23 if last else 18))


def test_a_sample_depends_on_seed_epoch_and_index_alone():
    loader = make()
    first, second = samples_of(loader), samples_of(loader)
    assert loader.epoch == 2
    others = make(size=5), make(microbatches=1, num_workers=2), make(shuffle=False)
    assert samples_of(others[0]) == samples_of(others[1]) == first
    assert samples_of(others[2]) == sorted(first) != first
    rows = first + second + samples_of(make(seed=1))
    assert len({number for _, *numbers in rows for number in numbers}) == 3 * len(rows)
    assert [row[0] for row in first] != [row[0] for row in second]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(workers):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    samples_of(make(num_workers=workers))
    assert states() == before


@pytest.mark.parametrize("done", range(5))
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_it_goes_on_from_any_step_also_with_other_sizes(done, options):
    whole = make()
    expected = samples_of(whole)[6 * done :], samples_of(whole)
    loader, resumed = make(**options), make(size=3, seed=9, **options)
    for _ in itertools.islice(loader, done):
        pass
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        assert (samples_of(each), samples_of(each)) == expected


def test_steps_may_be_skipped_kept_or_rolled_back():
    expected = steps_of(make())
    assert steps_of(list(make(num_workers=1))[::-1]) == expected[::-1]
    loader, seen = make(), []
    for step in loader:
        seen.append(list(step))
        if len(seen) == 1:
            state = loader.state_dict()
        elif len(seen) == 3:
            loader.load_state_dict(state)
    assert seen == expected[:3] + expected[1:]


def test_a_billion_samples_take_no_memory_and_nothing_is_replayed():
    tracemalloc.start()
    loader = make(10**9)
    loader.load_state_dict(loader.state_dict() | {"epoch": 7, "position": 10**9 - 8})
    assert len(samples_of(loader)) == len(loader.dataset.asked) == 8
    next(iter(loader))[0]
    assert tracemalloc.get_traced_memory()[1] < 2 << 20
    tracemalloc.stop()


@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(4)
def test_a_rank_loads_only_its_share(ctx, tp):
    ctx = lockstep.init(tp=tp)
    torch.manual_seed(0)
    loader, model = make(), lockstep.DDP(torch.nn.Linear(1, 1))
    for step in loader:
        for _ in model.accumulate(step, count=len):
            model(torch.ones(1)).backward()
    asked = [None] * ctx.dp_pg.size()
    dist.all_gather_object(asked, loader.dataset.asked, ctx.dp_pg)
    assert sorted(itertools.chain(*asked)) == list(range(23))


@on_ranks(2)
def test_ranks_with_different_seeds_are_named(ctx):
    model = lockstep.DDP(torch.nn.Linear(1, 1))
    with pytest.raises(lockstep.OutOfStepError, match=r"rank 1: .* with seed 1"):
        for _ in model.accumulate(next(iter(make(seed=ctx.rank)))):
            model(torch.ones(1)).backward()


class Opened:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            raise IndexError("unreadable")
        return self.worker


def open_in_worker(worker):
    get_worker_info().dataset.worker = os.getpid()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_worker_init_fn_reaches_the_dataset_and_errors_reach_the_loop(context):
    options = {"worker_init_fn": open_in_worker, "multiprocessing_context": context}
    step = next(iter(ElasticLoader(Opened(), 1, 4, shuffle=False, num_workers=1, **options)))
    with Deferred():
        os.kill(worker := step[0].item(), signal.SIGTERM)
        time.sleep(0.2)
        with pytest.raises(IndexError, match="unreadable"):
            list(step)
        assert step[3] == worker != os.getpid() and psutil.Process(worker).status() != "zombie"
        del step


class Stream(IterableDataset):
    def __iter__(self):
        yield from range(5)

    def __len__(self):
        return 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ElasticLoader(Stream(), 1, 1), "map-style.*StatefulDataLoader"),
        (lambda: ElasticLoader(iter([1]), 1, 1), "map-style"),
        (lambda: make(0), "0 samples make no step"),
        (lambda: make(5, drop_last=True), "drop_last=False"),
        (lambda: make(size=0), "microbatch_size must be"),
        (lambda: make(batch_size=2), "takes no batch_size"),
        (lambda: make(in_order=False), "depend on timing"),
        (lambda: make(24).load_state_dict(make().state_dict()), "length was 23"),
    ],
)
def test_what_it_refuses(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
