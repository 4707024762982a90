"""What grows with the number of ranks: real CPU ranks on this host, and a simulated save."""

import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from cpu_ranks import REPOSITORY, measure, transport
from harness import Table

import lockstep
from lockstep.checkpoint import manifest, offers, plan

sys.path.append(str(REPOSITORY / "tests"))

from counting_store import reconnect
from simulated_save import offers_of

REAL_RANKS = (4, 16, 32, 64)
SIMULATED_RANKS = (64, 256, 1024)


def on_rank(ctx) -> list[float]:
    began = time.perf_counter()
    ctx, store = reconnect(ctx, 600)
    started = time.perf_counter()
    at_start, opened = store.counts["requests"], psutil.Process().num_fds()
    with transport("gloo"):
        models = [lockstep.DDP(torch.nn.Linear(64, 64)) for _ in range(2)]
        optimizers = [lockstep.optim.DistributedFusedAdam(m.parameters()) for m in models]

    def step() -> None:
        for model, optimizer in zip(models, optimizers, strict=True):
            model(torch.ones(64)).sum().backward()
            optimizer.step()

    step()
    set_up = time.perf_counter()
    requests, descriptors = store.counts["requests"], psutil.Process().num_fds() - opened
    step()
    in_step = store.counts["requests"] - requests
    channel, times = models[0]._engine.channel, []
    for _ in range(9):
        start, cpu = time.perf_counter(), time.process_time()
        for _ in range(10):
            channel.control_all_reduce("the benchmark")
        times.append([(time.perf_counter() - start) * 100, (time.process_time() - cpu) * 100])
    own = [started - began, set_up - started, descriptors, at_start, requests - at_start, in_step]
    row = torch.tensor(own + [statistics.median(column) for column in zip(*times, strict=True)])
    dist.all_reduce(row, dist.ReduceOp.MAX)
    return row.tolist()


def cost(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """Its result, its seconds, and the most megabytes that it allocates."""
    began = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - began
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, seconds, peak / 1e6


def planning(ranks: int) -> list[float]:
    offer_of = offers_of(ranks)
    messages = [offers.dumps(offer_of(rank)) for rank in range(ranks)]
    replies, *first = cost(
        lambda: list(map(plan.dump_tasks, plan.make_plan(offers.merge(messages)).tasks))
    )
    offer, reply = offer_of(ranks - 1), max(replies, key=len)
    _, *other = cost(lambda: (offers.dumps(offer), plan.load_tasks(reply)))
    return [(len(messages[-1]) + len(reply)) / 1e6, *other, sum(map(len, messages)) / 1e6, *first]


def loading(ranks: int) -> list[float]:
    """Reading the manifest, and going through its chunks twice, as a load does on each rank."""
    offer_of = offers_of(ranks)
    made = plan.make_plan(offers.merge([offers.dumps(offer_of(rank)) for rank in range(ranks)]))
    for rank, tasks in enumerate(made.tasks):
        held = offer_of(rank).tensors
        for number, key, run in tasks:
            for box in held[key].region.boxes(run, 1 << 19):
                made.tensors[number]["chunks"].append(
                    [box.offsets, box.sizes, rank, 10**8, "f" * 16]
                )
    body = {"token": "", "grid": [], "files": {}, "entries": made.entries, "tensors": made.tensors}
    with tempfile.TemporaryDirectory() as folder:
        size = Path(folder, manifest.NAME).write_bytes(manifest.render(body))

        def read() -> None:
            for stored in 2 * manifest.read(Path(folder))[0]["tensors"]:
                manifest.chunks_of(stored)

        return [size / 1e6, *cost(read)[1:]]


def run(device: torch.device) -> Iterator[Table]:
    columns = ["ranks", "init, s", "set-up, s", "descriptors added", "store requests: init"]
    columns += ["set-up", "a step", "control all-reduce, ms", "its CPU time, ms"]
    rows = [[str(ranks), *measure(on_rank, ranks=ranks)] for ranks in REAL_RANKS]
    yield Table(
        "Two wrappers with sharded optimizers over Gloo: the most on any rank", columns, rows
    )
    columns = [
        "ranks",
        "any other rank: MB moved",
        "s",
        "MB held",
        "first: MB moved",
        "s",
        "MB held",
    ]
    rows = [[str(ranks), *planning(ranks)] for ranks in SIMULATED_RANKS]
    yield Table("Planning a save of GPT-2 medium with sharded Adam, simulated", columns, rows)
    rows = [[str(ranks), *loading(ranks)] for ranks in SIMULATED_RANKS]
    yield Table("Planning its load, simulated", ["ranks", "manifest, MB", "s", "MB held"], rows)
