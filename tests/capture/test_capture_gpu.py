"""What only real CUDA graphs can show."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from oracle import notices
from test_capture_changes import backward, compare
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from lockstep.capturing.pool import Pool
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks, run_ranks


def wide(device, layers=8, width=1024):
    torch.manual_seed(0)
    pairs = [(nn.Linear(width, width), nn.GELU()) for _ in range(layers)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair)).to(device)


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("fault", ["device", "event", "copy in", "pinned copy in", "copy out"])
@on_ranks(1, device="cuda")
def test_a_failed_capture_leaves_cuda_and_its_generator_usable(ctx, fault):
    pinned = torch.ones(8).pin_memory()
    faults = {
        "device": lambda x: torch.cuda.synchronize(),
        "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
        "copy in": lambda x: torch.tensor([1.0, 2.0], device=x.device),
        "pinned copy in": lambda x: pinned.to(x.device, non_blocking=True),
        "copy out": lambda x: x.to("cpu", non_blocking=True),
    }

    def program(model):
        def forward_backward(x):
            loss = model(x)
            faults[fault](x)
            return backward(loss)

        return forward_backward

    replays, said = compare(ctx, program)
    assert replays == 0 and len(said) == 1 and "lambda x:" in said[0], said
    assert compare(ctx, lambda model: lambda x: backward(model(x))) == (8, [])


@on_ranks(1, device="cuda", fresh=True)
def test_running_out_of_memory_in_a_capture_loses_nothing(ctx):
    def program(model):
        def forward_backward(x):
            loss = model(x)
            if torch.cuda.graphs.is_current_stream_capturing():
                torch.empty(1 << 40, device=x.device)
            return backward(loss)

        return forward_backward

    replays, said = compare(ctx, program)
    assert replays == 0 and "does not fit" in said[0]


@on_ranks(1, device="cuda", fresh=True)
def test_shapes_share_memory_and_give_it_up_for_an_eager_call(ctx):
    model = wide(ctx.device)

    def train(function, *rows):
        for count in rows:
            function(torch.ones(count, 1024, device=ctx.device))
            model.zero_grad()

    def forward_backward(x):
        model(x).square().mean().backward()

    train(forward_backward, 32768)
    eager, captured = torch.cuda.max_memory_reserved(), lockstep.capture(forward_backward)
    train(captured, *[32768] * 3, *[32000] * 3, *[30000] * 3)
    assert captured.replays == 3 and reserved() < 1.25 * eager
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1.4 * eager / total)
    with notices() as said:
        train(captured, 31000, *[32768] * 6)
    assert captured.replays == 5 and "no room" in said[0]
    del captured
    assert reserved() < 0.25 * eager


@on_ranks(1, device="cuda")
def test_other_threads_and_streams(ctx):
    """A loader pins memory in a thread of its own, and the calls come on a stream of the user's."""
    model, outcomes = wide(ctx.device, 2, 64), []
    loader = DataLoader(torch.randn(400, 64), 4, pin_memory=True, num_workers=1)

    def forward_backward(x):
        return backward(model(x).square().mean())

    for function in (forward_backward, lockstep.capture(forward_backward)):
        model.zero_grad()
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses = [function(x.to(ctx.device, non_blocking=True)) for x in loader]
        stream.synchronize()
        outcomes.append([*losses, *(param.grad.clone() for param in model.parameters())])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert function.replays == 98


@on_ranks(1, device="cuda")
def test_another_threads_host_reads_are_not_the_functions(ctx):
    done, value = threading.Event(), torch.ones((), device=ctx.device)

    def read():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.wait(0.0005):
                value.item()

    with ThreadPoolExecutor() as threads:
        reader = threads.submit(read)
        try:
            assert compare(ctx, lambda model: lambda x: backward(model(x))) == (8, [])
        finally:
            done.set()
        reader.result()


@on_ranks(1, device="cuda")
def test_a_replay_waits_for_what_its_capture_does_to_the_generator(ctx):
    def delay(pool):
        with torch.cuda.stream(pool._stream):
            torch.cuda._sleep(1_000_000_000)

    def program(model):
        def forward_backward(x):
            torch.cuda._sleep(1_200_000_000)  # Dropout then comes just after that delay.
            return backward(model(x))

        return forward_backward

    with mock.patch.object(Pool, "tidy", delay):
        assert compare(ctx, program, steps=3) == (1, [])


class Slow(torch.autograd.Function):
    """Holds the GPU up in backward, so that the host and the side stream get far ahead."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(20_000_000)
        return grad


@pytest.mark.parametrize("shard_grads", [False, True])
@on_ranks(2, device="cuda")
def test_buckets_wait_for_their_place_in_the_graph(ctx, shard_grads):
    outcomes = []
    for decorate in (lambda function: function, lockstep.capture):
        net = wide(ctx.device, 4, 256)
        for layer in net[1::2]:
            layer.register_forward_hook(lambda module, args, out: Slow.apply(out))
        model = lockstep.DDP(net, bucket_cap_mb=0.3)
        optimizer = DistributedFusedAdam(model.parameters(), 0.01, shard_grads=shard_grads)
        function = decorate(lambda x, model=model: backward(model(x).square().mean()))
        torch.manual_seed(ctx.rank)
        for _ in range(8):
            function(torch.randn(8, 256, device=ctx.device))
            optimizer.step()
            optimizer.zero_grad()
        outcomes.append(list(net.parameters()))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert function.replays == 6


def lose_a_rank(ctx):
    model = lockstep.DDP(wide(ctx.device, 2, 64), bucket_cap_mb=0.01)
    function = lockstep.capture(lambda x: backward(model(x).sum()))
    try:
        for step in range(9):
            if (step, ctx.rank) == (5, 1):
                time.sleep(1)  # Until then, NCCL may still be sending the last gradients.
                os.kill(os.getpid(), signal.SIGKILL)
            function(torch.ones(4, 64, device=ctx.device)).item()
            model.zero_grad()
    except lockstep.OutOfStepError as error:
        error.replays = function.replays
        raise


@pytest.mark.gpu
def test_a_dead_rank_is_named_while_replaying():
    first, _ = run_ranks(lose_a_rank, 2, device="cuda", group_timeout=15, abandon=[1])
    assert isinstance(first.error, lockstep.OutOfStepError), first.traceback or first.output
    assert (first.error.ranks, first.error.replays) == ([1], 3)
