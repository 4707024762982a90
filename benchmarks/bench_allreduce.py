"""All-reduce between two CPU ranks on this host: shared memory beside Gloo."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from cpu_ranks import measure, medians, transport
from harness import Table

from lockstep.comm.channel import channel_of
from lockstep.comm.connect import open_transport

SIZES = {"4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "24 MiB": 24 << 20}


def on_rank(ctx) -> list[list[str | float]]:
    with transport("shm"):
        shm = open_transport(channel_of(ctx.dp_pg, "the benchmark"), ctx.device)

    def row(label: str, nbytes: int) -> list[str | float]:
        bucket, plain = shm.buffer(nbytes // 4, torch.float32).zero_(), torch.zeros(nbytes // 4)
        contenders = {  # lockstep divides too; Gloo is only asked for the sum.
            "gloo": lambda: dist.all_reduce(plain),
            "bucket": lambda: shm.all_reduce_mean(bucket).wait(),
            "plain": lambda: shm.all_reduce_mean(plain).wait(),
        }
        gloo, ours, staged = medians(contenders, 15, min(200, (128 << 20) // nbytes)).values()
        return [label, gloo, ours, staged, gloo / ours]

    return [row(*size) for size in SIZES.items()]


def run(device: torch.device) -> Iterator[Table]:
    columns = ["", "Gloo, ms", "lockstep, ms", "from private memory, ms", "Gloo over lockstep"]
    yield Table("All-reduce of fp32 on 2 CPU ranks", columns, measure(on_rank))
