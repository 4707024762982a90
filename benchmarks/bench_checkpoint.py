"""What a save and a load cost a run on one rank, beside `torch.distributed.checkpoint`."""

import functools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import Table
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from workloads import gpt2

import lockstep

ROUNDS = 2
Step = Callable[[], None]


def seconds(call: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """Its result, and the time until the device has finished too."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - began


def step_time(step: Step, goes_on: Callable[[int], bool], device: torch.device) -> float:
    def loop() -> int:
        count = 0
        while not count or goes_on(count):
            step()
            count += 1
        return count

    count, total = seconds(loop, device)
    return total / count


def training(forward_backward: Callable[[], Any], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        forward_backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(6):
        step()
    return step


def saving(start: Callable[[], Any], step: Step, device: torch.device) -> list[float]:
    """The first stall, later stalls, the write's seconds, and the steps during it over others."""
    rows = []
    for _ in range(1 + ROUNDS):
        alone = step_time(step, lambda count: count < 20, device)
        future, stall = seconds(start, device)
        began = time.perf_counter()
        during = step_time(step, lambda _, future=future: not future.done(), device)
        future.result()
        rows.append([stall, time.perf_counter() - began, during / alone])
    return [rows[0][0], *map(statistics.median, zip(*rows[1:], strict=True))]


def run(device: torch.device) -> Iterator[Table]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    with device:
        (ours, batch, *_), (theirs, *_) = (gpt2(8, tiny=device.type == "cpu") for _ in range(2))
    model = lockstep.DDP(ours.bfloat16())
    optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), max_grad_norm=1.0)
    state = {"model": model, "optimizer": optimizer}
    adam = torch.optim.AdamW(theirs.parameters(), fused=True)

    def forward_backward() -> None:
        model(*batch).backward()

    def with_autocast() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            loss = theirs(*batch)
        loss.backward()

    def their_state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(theirs, adam), strict=True))

    def their_load() -> None:
        dcp.load(loaded := their_state(), checkpoint_id=there)
        set_state_dict(
            theirs, adam, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    eager, stock = training(forward_backward, optimizer), training(with_autocast, adam)
    with tempfile.TemporaryDirectory() as folder:
        here, there = Path(folder, "ours"), Path(folder, "theirs")
        # Its fastest form, which keeps its pinned memory from save to save.
        writer = dcp.FileSystemWriter(there, cache_staged_state_dict=device.type == "cuda")
        background = functools.partial(lockstep.save, here, state, background=True)
        peer = saving(lambda: dcp.async_save(their_state(), storage_writer=writer), stock, device)
        rows = [["dcp.async_save", *peer], ["lockstep", *saving(background, eager, device)]]
        captured = training(lockstep.capture(forward_backward), optimizer)
        rows.append(["lockstep, captured", *saving(background, captured, device)])
        loads = {"lockstep": lambda: lockstep.load(here, state), "dcp.load": their_load}
        times = [[seconds(load, device)[1] for load in loads.values()] for _ in range(ROUNDS)]
    dist.destroy_process_group()
    columns = ["", "first stall, s", "later stalls, s", "write, s", "steps meanwhile, over others"]
    yield Table("A background save with Adam", columns, rows)
    medians = map(statistics.median, zip(*times, strict=True))
    yield Table(
        "A load from the page cache", ["", "s"], list(map(list, zip(loads, medians, strict=True)))
    )
