"""FSDP2 with and without lockstep, as rank 0 of 8 on torch's `fake` group: no network."""

import argparse
import gc
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
from bench_gpu_step import RANKS, fake_group, time_steps, time_table
from contenders import SETTINGS, Contender, Step, stepper
from gpt import GPT2
from harness import Table, publish
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from workloads import WORKLOADS, Instance

import lockstep


def sharded(work: Instance, ours: bool, replicas: int = 1) -> Step:
    device, names = work.batch[0].device, ("replicate", "shard")
    mesh = dist.init_device_mesh(device.type, (replicas, RANKS // replicas), mesh_dim_names=names)
    mesh, policy = mesh if replicas > 1 else mesh["shard"], MixedPrecisionPolicy(torch.bfloat16)
    for module in (*work.blocks, work.model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if next(work.model.parameters()).is_meta:
        for param in work.model.to_empty(device=device).parameters():
            param.detach().to_local().normal_(std=0.02)
    if not ours:
        return stepper(work.model, work.batch)
    model = lockstep.DDP(work.model)
    optimizer = lockstep.optim.FusedAdam(model.parameters(), max_grad_norm=1.0, **SETTINGS)
    return stepper(model, work.batch, optimizer, clip=False)


def contenders(replicas: int) -> dict[str, Contender]:
    return {
        "lockstep": Contender("lockstep", partial(sharded, ours=True, replicas=replicas)),
        "fsdp2": Contender("plain FSDP2", partial(sharded, ours=False, replicas=replicas)),
    }


def alone(large: bool, ours: bool, tiny: bool, device: torch.device) -> list[float]:
    """In a process of its own: billions of parameters, milliseconds a step, and the peak in GiB."""
    with fake_group():
        work = WORKLOADS["gpt2-8"].build(device, tiny)
        if large and not tiny:
            with torch.device("meta"):
                model = GPT2(layers=40, width=5120)
            work = Instance(model, (work.batch[0][:2],), model.blocks)
        count, step = sum(p.numel() for p in work.model.parameters()), sharded(work, ours)
        time_steps(step, 2, device)
        gc.collect()
        if device.type == "cpu":
            return [count / 1e9, time_steps(step, 5, device), float("nan")]
        torch.cuda.reset_peak_memory_stats()
        return [count / 1e9, time_steps(step, 5, device), torch.cuda.max_memory_allocated() / 2**30]


def run(device: torch.device, tiny: bool = False, rounds: int = 12) -> Iterator[Table]:
    if device.type == "cpu" and not tiny:
        return
    options = argparse.Namespace(device=device, tiny=tiny, rounds=rounds, calls=2)
    for title, replicas in {"8 shards": 1, "2 replicas of 4 shards": 2}.items():
        workload = WORKLOADS["gpt2-8"]
        yield time_table(f"{workload.title}, {title}", workload, contenders(replicas), options)
    context, rows = multiprocessing.get_context("spawn"), []
    for large, ours in [(False, True), (False, False), (True, True), (True, False)]:
        with ProcessPoolExecutor(1, context) as pool:
            figures = pool.submit(alone, large, ours, tiny, device).result()
        rows.append(["lockstep" if ours else "plain FSDP2", *figures])
    yield Table(
        "8 shards, one contender a process", ["", "parameters, 1e9", "ms", "peak GiB"], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="shrink the models, to see that it runs"
    )
    parser.add_argument("--rounds", type=int, default=12)
    chosen = parser.parse_args()
    here = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if here.type == "cpu" and not chosen.tiny:
        parser.error("torch sees no GPU; without one, use --tiny")
    publish(run(here, chosen.tiny, chosen.rounds), here, None)
