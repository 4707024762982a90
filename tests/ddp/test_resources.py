"""What a long run, a large model and a dropped wrapper cost."""

import gc
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from oracle import Layers, simple
from torch import nn

import lockstep
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks


def usage():
    gc.collect()
    process = psutil.Process()
    return (
        process.num_threads(),
        process.num_fds(),
        process.memory_info().rss,
        len(gc.get_objects()),
    )


@pytest.mark.slow
@on_ranks(2, fresh=True, timeout=300)
def test_two_thousand_steps_use_no_more_than_the_first(ctx):
    models = [lockstep.DDP(Layers()) for _ in range(2)]
    kinds = torch.optim.SGD, DistributedFusedAdam
    optimizers = [kind(m.parameters(), lr=1e-3) for kind, m in zip(kinds, models, strict=True)]
    for step in range(2600):
        if step == 600:  # By now torch's flight recorder has filled its ring of collectives.
            threads, descriptors, memory, objects = usage()
        for model, optimizer in zip(models, optimizers, strict=True):
            simple(model, ctx.rank, step)
            optimizer.step()
            optimizer.zero_grad()
    now = usage()
    assert now[:2] == (threads, descriptors)
    assert now[2] - memory < 1 << 20
    assert now[3] - objects < 100


@on_ranks(2, device=["cpu", "cuda"], fresh=True)
def test_dropped_wrappers_free_their_buffers_and_groups(ctx):
    def train():
        model = lockstep.DDP(Layers().to(ctx.device))
        optimizer = DistributedFusedAdam(model.parameters())
        simple(model, ctx.rank, 0)
        optimizer.step()
        return weakref.ref(model._engine.plan.buckets[0].flat)

    for _ in range(2):
        train()
    before = usage()[:2]
    gc.disable()
    try:
        assert all(train()() is None for _ in range(5))
    finally:
        gc.enable()
    threads, descriptors, *_ = usage()
    assert threads <= before[0]
    assert descriptors <= before[1]


def lines_run(function):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


@on_ranks(2, timeout=300)
@pytest.mark.parametrize("kind", [torch.optim.SGD, DistributedFusedAdam])
def test_work_grows_linearly_with_the_number_of_tensors(ctx, kind):
    """Counts lines of Python, which do not depend on the machine. The benchmarks have times."""

    def costs(count):
        layers, made = nn.ParameterList(torch.ones(2) for _ in range(count)), []

        def set_up():
            made.append(lockstep.DDP(layers, bucket_cap_mb=100 * 8 / 2**20))
            made.append(kind(layers.parameters(), lr=0.1))

        def step():
            torch.stack(list(layers)).sum().backward()
            made[1].step()

        return lines_run(set_up), lines_run(step)

    for small, large in zip(costs(300), costs(3000), strict=True):
        assert large < 10.5 * small


def our_calls(function):
    """Python calls into lockstep, less the kernels and the shared-memory transport."""
    package, calls = Path(lockstep.__file__).parent, []
    left_out = str(package / "kernels"), str(package / "comm" / "shm")

    def profile(frame, event, arg):
        name = frame.f_code.co_filename
        if event == "call" and name.startswith(str(package)) and not name.startswith(left_out):
            calls.append(name)

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


@on_ranks(2, fresh=True)  # `mark_tied` leaves a hook on every optimizer of its process.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sharded", [True, False])
def test_a_parameter_costs_two_calls_a_step(ctx, sharded, dtype):
    def calls(layers):
        model = lockstep.DDP(
            nn.Sequential(*(nn.Linear(4, 4, dtype=dtype) for _ in range(layers))), bucket_cap_mb=25
        )
        if sharded:
            optimizer = DistributedFusedAdam(model.parameters(), max_grad_norm=1.0)
        else:
            optimizer = torch.optim.AdamW(model.parameters())

        def step():
            model(torch.ones(4, dtype=dtype)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        gc.collect()  # When an earlier wrapper goes, the next step looks at every parameter again.
        return [our_calls(step) for _ in range(4)][-1]

    # The hook and `grad_ready`. A few calls in all depend on which rank arrives first.
    assert round((calls(128) - calls(8)) / (2 * 120)) == 2
