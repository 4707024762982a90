"""How set-up and a step grow with the number of tensors, on two CPU ranks."""

import gc
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from cpu_ranks import Step, measure, medians
from harness import Table
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lockstep

COUNTS = (1_000, 10_000)


class Many(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(64) for _ in range(count))
        self.listed = list(self.weights)

    def forward(self) -> torch.Tensor:
        return torch.cat(self.listed).square().sum()


def adamw(params) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, fused=True)


CONTENDERS = {
    "DDP + torch's AdamW": (
        lambda module: DistributedDataParallel(module, gradient_as_bucket_view=True),
        adamw,
    ),
    "lockstep.DDP + torch's AdamW": (lockstep.DDP, adamw),
    "lockstep.DDP + DistributedFusedAdam": (lockstep.DDP, lockstep.optim.DistributedFusedAdam),
}


def set_up(name: str, count: int) -> tuple[float, Step]:
    """Milliseconds to the end of the first step, as torch allocates state there, and the step."""
    wrap, make_optimizer = CONTENDERS[name]
    module = Many(count)
    gc.collect()
    dist.barrier()
    start = time.perf_counter()
    model = wrap(module)
    optimizer = make_optimizer(model.parameters())

    def step() -> None:
        model().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return 1e3 * (time.perf_counter() - start), step


def on_rank(ctx) -> list[list[str | float]]:
    set_ups, steps = [], []
    for count in COUNTS:
        rounds = [{name: set_up(name, count)[0] for name in CONTENDERS} for _ in range(3)]
        set_ups.append({name: statistics.median(r[name] for r in rounds) for name in CONTENDERS})
        steps.append(medians({name: set_up(name, count)[1] for name in CONTENDERS}, 7, 2))
    return [
        [f"{what}, {name}", few[name], many[name], many[name] / few[name]]
        for what, (few, many) in {"Set-up and first step": set_ups, "Step": steps}.items()
        for name in CONTENDERS
    ]


def run(device: torch.device) -> Iterator[Table]:
    columns = ["", *(f"{count:,} tensors, ms" for count in COUNTS), "growth"]
    yield Table("Tensors of 64 elements on 2 CPU ranks", columns, measure(on_rank))
