"""Muon's step on GPT-2 medium in bf16, and how evenly whole tensors share out its state.

The public `muon` module, from `pip install muon-optimizer`, takes part if it is installed.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.distributed as dist
from bench_gpu_step import RANKS, fake_group
from contenders import SETTINGS, sharded_adam, sharded_muon, split_for_muon
from gpt import GPT2
from harness import Table, interleave
from torch import nn

import lockstep
from lockstep.engine.partition import owners

public = importlib.import_module("muon") if importlib.util.find_spec("muon") else None
PUBLIC = "muon-optimizer, matrices only"
TORCH = "torch.optim.Muon, matrices only"


def build(device: torch.device) -> GPT2:
    with device:
        return (GPT2() if device.type == "cuda" else GPT2(2, 128, 256)).bfloat16()


def matrices_with_gradients(device: torch.device) -> list[nn.Parameter]:
    matrices, _ = split_for_muon(build(device))
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix) * 0.01
    return matrices


def one_rank(device: torch.device) -> Table:
    kinds = {"lockstep, with masters": lockstep.optim.DistributedMuon, TORCH: torch.optim.Muon}
    kinds |= {PUBLIC: public.SingleDeviceMuon} if public else {}
    steps = {n: kind(matrices_with_gradients(device), **SETTINGS).step for n, kind in kinds.items()}
    times = interleave(steps, device, rounds=5)
    rows = [[name, t.total, t.host, times[TORCH].total / t.total] for name, t in times.items()]
    return Table("Muon's step on one rank", ["", "ms", "ms on the host", "speed-up"], rows)


def after_backward(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], list[float]]:
    """A timer for one step: from an idle GPU, on the host alone, and behind queued work."""
    text = torch.randint(50257, (1, 1024), device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def step(queued_cycles: int) -> tuple[float, float]:
        model(text).backward()
        torch.cuda.synchronize()
        torch.cuda._sleep(queued_cycles)
        start.record()
        began = time.perf_counter()
        optimizer.step()
        host = (time.perf_counter() - began) * 1e3
        end.record()
        model.zero_grad()
        end.synchronize()
        return start.elapsed_time(end), host

    return lambda: [*step(0), step(20_000_000)[0]]


def one_of_eight(rank: int, device: torch.device) -> Table:
    ours = {"lockstep Muon + AdamW + clip": sharded_muon, "lockstep AdamW + clip": sharded_adam}
    peers = {TORCH: torch.optim.Muon} | ({PUBLIC: public.Muon} if public else {})
    timers = {}
    # The fake group's all-gather would copy, which lockstep's does not.
    with fake_group(rank), mock.patch.object(dist, "all_gather"):
        for name, make in ours.items():
            timers[name] = after_backward(model := lockstep.DDP(build(device)), make(model))
        for name, kind in peers.items():
            matrices, _ = split_for_muon(model := build(device))
            timers[name] = after_backward(model, kind(matrices, **SETTINGS))
        rounds = [[timer() for timer in timers.values()] for _ in range(12)][3:]
    rows = [
        [name, *map(statistics.median, zip(*samples, strict=True))]
        for name, samples in zip(timers, zip(*rounds, strict=True), strict=True)
    ]
    title = f"The optimizer's step as rank {rank} of {RANKS}, no network"
    return Table(title, ["", "ms from an idle GPU", "ms on the host", "ms behind a backward"], rows)


def shares(sizes: list[int], costs: list[int], ranks: int) -> list[int]:
    """The sum of `sizes` on each rank, when `costs` decide the owners."""
    found = [0] * ranks
    for size, owner in zip(sizes, owners(costs, ranks), strict=True):
        found[owner] += size
    return found


def run(device: torch.device) -> Iterator[Table]:
    with torch.device("meta"):
        matrices, rest = split_for_muon(GPT2())
    costs = [max(matrix.shape) * min(matrix.shape) ** 2 for matrix in matrices]
    sizes, others = ([param.numel() for param in params] for params in (matrices, rest))
    rows = []
    for ranks in (8, 64):
        # Bytes for each element: momentum and master, or AdamW's state in equal parts.
        state = [8 * share + 11 * sum(others) / ranks for share in shares(sizes, costs, ranks)]
        whole = shares(sizes + others, sizes + others, ranks)
        loads = state, shares(costs, costs, ranks), whole, shares(sizes, sizes, ranks)
        rows.append([str(ranks), *(max(load) / statistics.mean(load) for load in loads)])
    columns = ["Muon's state", "Muon's products", "ShardedOptimizer's state", "its matrices alone"]
    yield Table("GPT-2 medium: the fullest rank over the mean", ["ranks", *columns], rows)
    yield one_rank(device)
    if device.type == "cuda":
        work = shares(costs, costs, RANKS)
        for rank in sorted({0, work.index(max(work))}):
            yield one_of_eight(rank, device)
