"""Both CPU transports against arithmetic done in one process, and against their contract."""

import os
import random
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lockstep.comm.channel import channel_of
from lockstep.comm.connect import open_transport
from lockstep.testing import on_ranks

KINDS = ("all_reduce_mean", "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64)
LARGE = 150_001  # A rank's part: more than a tile, and too much to be summed in one round.


def connect(ctx, name):
    if name == "shm" and sys.platform != "linux":
        pytest.skip("shared memory needs Linux")
    with mock.patch.dict(os.environ, LOCKSTEP_TRANSPORT=name):
        transport = open_transport(channel_of(ctx.dp_pg, "the test"), ctx.device)
    assert type(transport).__name__.lower().startswith(name)
    return transport


def in_rank_order(inputs, divisor):
    dtype = inputs[0].dtype
    if dtype.is_complex:
        return torch.view_as_complex(in_rank_order(list(map(torch.view_as_real, inputs)), divisor))
    terms = [x.float() if dtype.itemsize == 2 else x for x in inputs]
    terms = [term / divisor for term in terms] if divisor > 1 else terms
    return sum(terms[1:], terms[0]).to(dtype)


class Case:
    """One collective, launched on making it, and what it should give."""

    def __init__(self, transport, kind, width, dtype, seed, in_buffer):
        rank, size = transport.rank, transport.size
        generator = torch.Generator().manual_seed(seed)
        numel = size * width + (
            kind in ("all_reduce_mean", "all_reduce", "broadcast") and width > 0
        )
        if dtype.is_floating_point or dtype.is_complex:
            inputs = torch.randn(size, numel, dtype=dtype, generator=generator)
        else:
            inputs = torch.randint(2**40, (size, numel), generator=generator).to(dtype)
        flat = transport.buffer(numel, dtype) if in_buffer else torch.empty(numel, dtype=dtype)
        self.result = flat.copy_(inputs[rank])
        self._use = []
        self.what = kind, width, dtype, in_buffer
        if kind in ("all_reduce_mean", "all_reduce"):
            self.expected = in_rank_order(inputs, size if kind == "all_reduce_mean" else 1)
            self.pending = getattr(transport, kind)(flat)
        elif kind == "broadcast":
            self.expected = inputs[seed % size]
            self.pending = transport.broadcast(flat, seed % size)
        elif kind == "all_gather":
            self.expected = inputs.view(size, size, width).diagonal().T.flatten()
            self.pending = transport.all_gather(flat)
        else:
            mine = inputs.view(size, size, width)[:, rank]
            self.expected = mine.flatten() if kind == "all_to_all" else in_rank_order(mine, size)
            self.result = torch.empty_like(self.expected, device=transport.device)
            if kind == "all_to_all":
                self.pending = transport.all_to_all(flat)
                self._use = [lambda parts: torch.cat(list(parts), out=self.result)]
            else:
                self.pending = transport.reduce_scatter(self.result, flat)
        self._flat = flat

    def check(self):
        self.pending.wait(*self._use)
        result = self.result.clone()
        self._flat.fill_(1)  # It is this rank's again, however far behind the peers are.
        assert torch.equal(result.cpu(), self.expected), self.what


@on_ranks([2, 3])
@pytest.mark.parametrize("name", ["shm", "gloo"])
def test_each_collective_gives_what_one_process_computes(ctx, name):
    transport = connect(ctx, name)
    for seed, kind in enumerate(KINDS):
        for width in (1, 1000, LARGE):
            for dtype in FLOATS if width < LARGE else (torch.float32, torch.bfloat16):
                for in_buffer in (False, True):
                    Case(transport, kind, width, dtype, seed, in_buffer).check()
        if kind not in ("all_reduce_mean", "reduce_scatter"):  # Integers have no mean.
            Case(transport, kind, LARGE, torch.int64, seed, False).check()
    for kind in ("all_gather", "all_to_all", "broadcast"):
        Case(transport, kind, 3, torch.bool, 0, False).check()


def check_uneven_parts(transport, device):
    rank = transport.rank
    for sizes in ([5, 0, 300], [0, LARGE, 0], [LARGE, 1, 70], [8, 8, 8], [0, 0, 7]):
        for dtype in (torch.float32, torch.complex64):
            generator = torch.Generator().manual_seed(0)
            inputs = (torch.randint(-9, 9, (3, sum(sizes)), generator=generator) * 3).to(
                device, dtype
            )
            parts = inputs.split(sizes, 1)
            flat, mine = transport.buffer(sum(sizes), dtype), parts[rank]
            mean = torch.empty_like(mine[0])
            transport.reduce_scatter(mean, flat.copy_(inputs[rank]), sizes).wait()
            torch.testing.assert_close(mean, mine.sum(0) / 3)
            got = []
            exchange = transport.all_to_all(flat.copy_(inputs[rank]), sizes)
            exchange.wait(lambda theirs, got=got: got.append(torch.stack(list(theirs))))
            assert torch.equal(got[0], mine)
            transport.all_gather(flat.copy_(inputs[rank]), sizes).wait()
            assert torch.equal(flat, torch.cat([part[r] for r, part in enumerate(parts)]))


@on_ranks(3)
@pytest.mark.parametrize("name", ["shm", "gloo"])
def test_parts_may_differ_in_size_or_be_empty(ctx, name):
    check_uneven_parts(connect(ctx, name), ctx.device)


@on_ranks(3, device="cuda")
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_uneven_parts_on_gpus(ctx, backend):
    transport = open_transport(channel_of(dist.new_group(backend=backend), "the test"), ctx.device)
    assert type(transport).__name__.lower().startswith(backend)
    check_uneven_parts(transport, ctx.device)


@on_ranks(3, device="cuda")
def test_gpu_tensors_in_a_gloo_group(ctx):
    transport = open_transport(channel_of(dist.new_group(backend="gloo"), "the test"), ctx.device)
    for case in [Case(transport, kind, LARGE, torch.float32, 1, True) for kind in KINDS]:
        case.check()


@on_ranks(3)
@pytest.mark.parametrize("name", ["shm", "gloo"])
def test_empty_tensors_and_large_values(ctx, name):
    transport = connect(ctx, name)
    for kind in KINDS:
        Case(transport, kind, 0, torch.float32, 0, True).check()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for numel in (4, LARGE):
            large = torch.full((numel,), torch.finfo(dtype).max / 2, dtype=dtype)
            transport.all_reduce_mean(mean := large.clone()).wait()
            torch.testing.assert_close(mean, large)


@on_ranks(3)
@pytest.mark.parametrize("name", ["shm", "gloo"])
def test_a_wait_needs_only_the_launches_of_the_peers(ctx, name):
    transport = connect(ctx, name)
    for first in range(ctx.world_size):
        cases = []
        for turn in range(ctx.world_size):  # One at a time, while the others sit in the barrier.
            if turn == ctx.rank:
                for width in (5, 20_000):
                    cases += [Case(transport, k, width, torch.float32, 1, first > 0) for k in KINDS]
            dist.barrier()
        for turn in range(ctx.world_size):
            for case in cases if (first + turn) % ctx.world_size == ctx.rank else ():
                case.check()
            dist.barrier()


@on_ranks(4)
@pytest.mark.parametrize("name", ["shm", "gloo"])
def test_ranks_wait_in_orders_of_their_own(ctx, name):
    transport = connect(ctx, name)
    shared, own, cases = random.Random(0), random.Random(ctx.rank + 1), []
    for seed in range(400):
        kind, width = shared.choice(KINDS), shared.choice([1, 77, 3000, 9000])
        cases.append(Case(transport, kind, width, shared.choice(FLOATS), seed, own.random() < 0.5))
        while cases and own.random() < 0.45:
            cases.pop(own.randrange(len(cases))).check()
    for case in cases:
        case.check()


@on_ranks(2)
@pytest.mark.parametrize("name", ["shm", "gloo"])
def test_thousands_of_launches_do_not_wait_for_a_late_rank(ctx, name):
    transport = connect(ctx, name)
    values = torch.arange(5000.0) * (ctx.rank + 1)
    for turn in range(2):
        if turn == ctx.rank:
            pending = [transport.all_reduce(value) for value in values.split(1)]
        dist.barrier()
    for each in reversed(pending):
        each.wait()
    assert torch.equal(values, torch.arange(5000.0) * 3)


@on_ranks(3)
def test_transports_on_shared_connections_may_be_launched_in_any_order(ctx):
    transports = [connect(ctx, "gloo") for _ in range(3)]
    turns = [(ctx.rank + turn) % 3 for turn in range(3)]
    cases = [Case(transports[i], k, 100 + i, torch.float32, i, False) for i in turns for k in KINDS]
    for case in cases:
        case.check()
