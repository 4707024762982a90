"""What the benchmarks of several CPU ranks share: starting them, timing them, and their steps."""

import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lockstep
from lockstep.testing import run_ranks

REPOSITORY = Path(__file__).resolve().parent.parent
sys.path.append(str(REPOSITORY / "examples"))

from train_gpt import BYTE_VALUES, GPT  # noqa: E402

Step = Callable[[], object]


def measure(function: Callable[..., Any], *args: Any, ranks: int = 2) -> Any:
    """Call `function(ctx, *args)` on new CPU ranks of one thread each. Returns rank 0's result."""
    outcomes = run_ranks(function, ranks, *args, timeout=1800, group_timeout=600)
    if failed := [outcome for outcome in outcomes if not outcome.ok]:
        raise RuntimeError(f"rank {failed[0].rank} failed:\n{failed[0].traceback}")
    return outcomes[0].value


def sample(contenders: dict[str, Step], rounds: int, calls: int) -> dict[str, list[float]]:
    """The slowest rank's milliseconds a call, in each round. The contenders take turns."""
    seconds = torch.zeros(len(contenders), 1 + rounds, dtype=torch.float64)
    order = list(enumerate(contenders.values()))
    for turn in range(1 + rounds):  # The first round warms up.
        random.Random(turn).shuffle(order)  # Each inherits the heap and caches of the one before.
        for row, call in order:
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            seconds[row, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(contenders, (seconds[:, 1:] * 1e3 / calls).tolist(), strict=True))


def medians(contenders: dict[str, Step], rounds: int, calls: int) -> dict[str, float]:
    return {name: statistics.median(t) for name, t in sample(contenders, rounds, calls).items()}


def transport(name: str) -> Any:
    """A context in which lockstep opens this transport."""
    return mock.patch.dict(os.environ, LOCKSTEP_TRANSPORT=name)


def gpt() -> GPT:
    """4 layers of width 512: 13M parameters."""
    torch.manual_seed(0)
    return GPT(context=128, width=512, layers=4)


def training(model: nn.Module, optimizer: Any = None, clip: bool = False) -> Step:
    """One step on 128 tokens."""
    text = torch.randint(BYTE_VALUES, (1, 129), generator=torch.manual_seed(dist.get_rank()))
    params = list(model.parameters())

    def step() -> None:
        model(text).backward()
        if clip:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        if optimizer:
            optimizer.step()
        (optimizer or model).zero_grad()

    return step


def torch_ddp(zero: bool = False, dtype: torch.dtype = torch.float32, hook: Any = None) -> Step:
    model = DistributedDataParallel(gpt(), gradient_as_bucket_view=True, static_graph=True)
    if hook:
        model.register_comm_hook(None, hook)
    if dtype != torch.float32:
        model.module.forward = torch.autocast("cpu", dtype)(model.module.forward)
    if zero:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, fused=True
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return training(model, optimizer, clip=True)


def fsdp2(dtype: torch.dtype = torch.float32) -> Step:
    model = gpt()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        policy = MixedPrecisionPolicy(dtype)
        fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    return training(model, torch.optim.AdamW(model.parameters(), fused=True), clip=True)


def sharded(dtype: torch.dtype = torch.float32, **options: Any) -> Step:
    model = lockstep.DDP(gpt().to(dtype), **options)
    optimizer = lockstep.optim.DistributedFusedAdam(
        model.parameters(), weight_decay=0.01, max_grad_norm=1.0
    )
    return training(model, optimizer)


def drop_in() -> Step:
    model = lockstep.DDP(gpt())
    return training(model, torch.optim.AdamW(model.parameters(), fused=True), clip=True)
