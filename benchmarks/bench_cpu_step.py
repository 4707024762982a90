"""Whole training steps on two CPU ranks of this host, and what the guard adds to the example's."""

import ctypes
import functools
import statistics
import sys
from collections.abc import Iterator

import cpu_ranks as ranks
import psutil
import torch
import torch.distributed as dist
from harness import Table

import lockstep


def steps(ctx) -> list[list[str | float]]:
    with ranks.transport("shm"):
        contenders = {
            "lockstep": ranks.sharded(),
            "lockstep, guard off": ranks.sharded(on_divergence="off"),
            "lockstep.DDP + torch's AdamW": ranks.drop_in(),
        }
    with ranks.transport("gloo"):
        contenders["lockstep over Gloo"] = ranks.sharded()
    contenders |= {
        "DDP": ranks.torch_ddp(),
        "DDP + ZeroRedundancyOptimizer": ranks.torch_ddp(zero=True),
        "FSDP2": ranks.fsdp2(),
        "bare forward + backward": ranks.training(ranks.gpt()),
    }
    times = ranks.medians(contenders, rounds=41, calls=3)
    return [[name, time, time / times["lockstep"]] for name, time in times.items()]


def example_step(on_divergence: str) -> ranks.Step:
    """The step of examples/train_gpt.py with its default options."""
    torch.manual_seed(0)
    model = lockstep.DDP(ranks.GPT(context=64, width=128, layers=4), on_divergence=on_divergence)
    optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), max_grad_norm=1.0)
    batch = torch.randint(ranks.BYTE_VALUES, (4, 8, 65))

    def step() -> None:
        for microbatch in model.accumulate(batch.unbind()):
            model(microbatch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def guard(ctx) -> list[list[str | float]]:
    times = ranks.sample({name: example_step(name) for name in ("raise", "off")}, 101, 2)
    on, off = times.values()
    ratio = statistics.median(a / b for a, b in zip(on, off, strict=True))
    return [["example", statistics.median(on), statistics.median(off), 100 * (ratio - 1)]]


HOLDERS = {
    "lockstep": ranks.sharded,
    "DDP": ranks.torch_ddp,
    "DDP + ZeroRedundancyOptimizer": functools.partial(ranks.torch_ddp, zero=True),
    "FSDP2": ranks.fsdp2,
}


def memory(ctx, name: str) -> float:
    """Megabytes that a rank holds between steps. A page that ranks share counts once in all."""

    def held() -> float:
        ctypes.CDLL(None).malloc_trim(0)
        dist.barrier()
        total = torch.tensor(psutil.Process().memory_full_info().pss)
        dist.all_reduce(total)
        return total.item() / ctx.world_size / 1e6

    ranks.training(ranks.gpt())()  # Loads torch's kernels.
    before = held()
    step = HOLDERS[name]()
    for _ in range(3):
        step()
    return held() - before


def run(device: torch.device) -> Iterator[Table]:
    title = "An fp32 step with clipping on 2 CPU ranks"
    yield Table(title, ["", "ms", "time over the first row's"], ranks.measure(steps))
    columns = ["", "on, ms", "off, ms", "median of the rounds' extra time, %"]
    yield Table("The guard on 2 CPU ranks", columns, ranks.measure(guard))
    if sys.platform == "linux":
        rows = [[name, ranks.measure(memory, name)] for name in HOLDERS]
        yield Table("Memory between steps on 2 CPU ranks", ["", "MB a rank"], rows)
