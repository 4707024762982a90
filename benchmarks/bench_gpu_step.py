"""Whole training steps as rank 0 of 8, on torch's `fake` group: the network is left out."""

import argparse
import contextlib
import gc
import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import record_cost
import torch
import torch.distributed as dist
from contenders import COMPILED, IN_BF16, IN_FP32, IN_GRAPHS, RECORDED, WITH_MUON, Contender, Step
from harness import WARM_UP_STEPS, Table, publish
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import WORKLOADS, Workload

from lockstep.capturing.function import FIRST_CHECK

RANKS = 8
FIVE = ("gpt2-8", "gpt2-2", "llama", "bert", "resnet")
# Each kind of table, with its contenders and the workloads that it has by default.
TABLES = {
    "steps": (IN_BF16, FIVE),
    "wrappers": (IN_FP32, ("gpt2-8", "tensors")),
    "memory": (IN_BF16, ("gpt2-8",)),
    "graphs": (IN_GRAPHS, FIVE),
    "compiled": (COMPILED, ("llama",)),
    "muon": (WITH_MUON, ("gpt2-8",)),
    "record": (RECORDED, FIVE),
    "reserved": ({name: IN_GRAPHS[name] for name in ("eager", "lockstep")}, FIVE),
}


@contextlib.contextmanager
def fake_group(rank: int = 0) -> Iterator[None]:
    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    try:
        yield
    finally:
        gc.collect()
        dist.destroy_process_group()
        torch.cuda.empty_cache()


def time_steps(step: Step, calls: int, device: torch.device) -> float:
    """Milliseconds a step. A GPU's queue is as full at both ends as it is in a long run."""
    step()
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - began) * 1e3 / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        step()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / calls


def race(
    workload: Workload, contenders: dict[str, Contender], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Each contender's time in each round. Rounds are short, so a drift hits all alike."""
    steps = {}
    for name, contender in contenders.items():
        steps[name] = contender.prepare(workload.build(options.device, options.tiny))
        time_steps(steps[name], WARM_UP_STEPS - 1, options.device)
    gc.collect()
    gc.freeze()  # Or one contender's collection would walk the models of all.
    times, order = {name: [] for name in steps}, list(steps)
    for turn in range(options.rounds):
        random.Random(turn).shuffle(order)
        for name in order:
            times[name].append(time_steps(steps[name], options.calls, options.device))
    gc.unfreeze()
    return times


def difference(times: Sequence[float], base: Sequence[float]) -> str:
    """The median over the rounds of how much slower `times` is, with its 95% interval."""
    gaps = sorted(own / other - 1 for own, other in zip(times, base, strict=True))
    outside = max(0, round(len(gaps) / 2 - 0.98 * math.sqrt(len(gaps))) - 1)  # By the sign test.
    return f"{statistics.median(gaps):+.1%} ({gaps[outside]:+.1%} to {gaps[-1 - outside]:+.1%})"


def time_table(
    title: str, workload: Workload, contenders: dict[str, Contender], options: argparse.Namespace
) -> Table:
    with fake_group():
        times = race(workload, contenders, options)
    bases = [name for name in ("lockstep", "bare", "captured") if name in times]
    rows = [
        [contenders[name].title, statistics.median(own)]
        + ["" if base == name else difference(own, times[base]) for base in bases]
        for name, own in times.items()
    ]
    return Table(title, ["", "ms", *(f"against {base}" for base in bases)], rows)


def record_table(
    workload: Workload, contenders: dict[str, Contender], options: argparse.Namespace
) -> Table:
    rows = []
    for contender in contenders.values():
        with fake_group():
            work = workload.build(options.device, options.tiny)
            on, off, writer = record_cost.measure(contender, work, options.rounds)
            del work
        plain = statistics.median(off)
        rows.append([contender.title, plain, difference(on, off), writer, f"{writer / plain:.1%}"])
    columns = ["", "ms", "with a record", "its writer, ms of CPU time a step", "over a step"]
    return Table(f"{workload.title}, rank 0 of {RANKS}, no network", columns, rows)


def memory(workload: str, contender: str, tiny: bool) -> tuple[float, float]:
    """In a process of its own: the peak in GiB, and bytes a parameter between steps."""
    device = torch.device("cuda")
    with fake_group():
        IN_BF16["bare"].prepare(WORKLOADS["gpt2-8"].build(device, tiny=True))()
        gc.collect()
        before = torch.cuda.memory_allocated()  # cuBLAS keeps its workspaces.
        work = WORKLOADS[workload].build(device, tiny)
        count = sum(param.numel() for param in work.model.parameters())
        step = IN_BF16[contender].prepare(work)
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            step()
        held = torch.cuda.memory_allocated() - before
        return torch.cuda.max_memory_allocated() / 2**30, held / count


def reserved(workload: str, contender: str, tiny: bool) -> tuple[float, float]:
    """In a process of its own: GiB after some steps, and the most over a run of a few hundred."""
    with fake_group():
        step = IN_GRAPHS[contender].prepare(WORKLOADS[workload].build(torch.device("cuda"), tiny))
        torch.cuda.empty_cache()  # The model was built in fp32.
        torch.cuda.reset_peak_memory_stats()
        for _ in range(8):
            step()
        early = torch.cuda.max_memory_reserved()
        for _ in range(FIRST_CHECK if contender == "lockstep" else 0):
            step()
        return early / 2**30, torch.cuda.max_memory_reserved() / 2**30


MEMORY = {
    "memory": (memory, ["peak GiB", "bytes a parameter between steps"]),
    "reserved": (reserved, ["reserved GiB", "after the first comparison with the function"]),
}


def memory_table(kind: str, workload: str, contenders: dict[str, Contender], tiny: bool) -> Table:
    measure, columns = MEMORY[kind]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench_gpu_step", "torch._dynamo"])
    rows = []
    for name, contender in contenders.items():
        with ProcessPoolExecutor(1, context) as pool:
            rows.append([contender.title, *pool.submit(measure, workload, name, tiny).result()])
    title = f"Memory at rank 0 of {RANKS}: {WORKLOADS[workload].title}"
    return Table(title, ["", *columns], rows)


def tables(options: argparse.Namespace) -> Iterator[Table]:
    for kind in options.tables:
        known, usual = TABLES[kind]
        contenders = {name: known[name] for name in options.contenders or known if name in known}
        for name in options.workloads or usual:
            workload = WORKLOADS[name]
            if kind in MEMORY:
                yield memory_table(kind, name, contenders, options.tiny)
            elif kind == "record":
                yield record_table(workload, contenders, options)
            elif kind != "wrappers":
                title = f"{workload.title}, rank 0 of {RANKS}, no network"
                yield time_table(title, workload, contenders, options)
            else:
                title = "fp32 weights, TF32 products, torch's fused AdamW, no network: "
                torch.set_float32_matmul_precision("high")
                yield time_table(title + workload.title, workload, contenders, options)
                torch.set_float32_matmul_precision("highest")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, everyone = parser.add_argument, IN_BF16 | IN_FP32 | COMPILED | WITH_MUON | RECORDED
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: each table's own")
    add(
        "--contenders",
        nargs="+",
        choices=everyone,
        help="default: each table's own",
    )
    add("--rounds", type=int, default=30, help="turns for each contender (default %(default)s)")
    add("--calls", type=int, default=2, help="timed steps in a turn (default %(default)s)")
    add("--tiny", action="store_true", help="shrink the workloads, to see that they run")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args(arguments)
    options.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if min(options.rounds, options.calls) < 1:
        parser.error("--rounds and --calls must be 1 or more")
    on_cpu = {"steps", "wrappers", "record"}
    needs_gpu = not (options.tiny and on_cpu.issuperset(options.tables))
    if options.device.type == "cpu" and needs_gpu:
        parser.error("torch sees no GPU; without one, use --tiny --tables steps wrappers")
    for kind in options.tables:
        if options.contenders and not TABLES[kind][0].keys() & options.contenders:
            parser.error(f"none of those contenders is in the {kind} table; choose --tables")
    return options


def run(device: torch.device) -> Iterator[Table]:
    if device.type == "cuda":
        yield from tables(parse([]))


if __name__ == "__main__":
    chosen = parse(None)
    publish(tables(chosen), chosen.device, chosen.json)
