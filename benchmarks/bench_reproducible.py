"""What `reproducible=True` costs on two CPU ranks."""

import statistics
from collections.abc import Callable, Iterator

import cpu_ranks as ranks
import torch
from harness import Table

import lockstep

# Each model, and the shape of one of its micro-batches.
MODELS: dict[str, tuple[Callable[[], torch.nn.Module], tuple[int, int]]] = {
    "the example's": (lambda: ranks.GPT(context=64, width=128, layers=4), (8, 65)),
    "13M parameters, 128 tokens": (ranks.gpt, (1, 129)),
}


def training(name: str, count: int, reproducible: bool) -> ranks.Step:
    build, shape = MODELS[name]
    model = lockstep.DDP(build(), reproducible=reproducible)
    optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), max_grad_norm=1.0)
    batch = torch.randint(ranks.BYTE_VALUES, (count, *shape))

    def step() -> None:
        for microbatch in model.accumulate(batch):
            model(microbatch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def costs(ctx) -> list[list[str | float]]:
    rows = []
    for name in MODELS:
        for each in (1, 4):
            count = each * ctx.world_size
            steps = {str(mode): training(name, count, mode) for mode in (False, True)}
            usual, exact = ranks.sample(steps, rounds=15, calls=4 // each).values()
            ratio = statistics.median(b / a for a, b in zip(usual, exact, strict=True))
            rows.append([name, each, statistics.median(usual), statistics.median(exact), ratio])
    return rows


def run(device: torch.device) -> Iterator[Table]:
    columns = ["model", "micro-batches a rank", "default, ms", "reproducible, ms", "median ratio"]
    yield Table("A step with reproducible=True on 2 CPU ranks", columns, ranks.measure(costs))
