"""Show from a profiler trace that NCCL runs beside backward, the update and the next forward.

    lockstep run -n 2 benchmarks/trace_overlap.py [TRACE.json]

Ranks may share a GPU: the shares are then of a slow network's time, but the order is the same.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from gpt import GPT2
from torch.profiler import ProfilerActivity, profile, schedule

import lockstep


def spans(events: list[dict], *words: str) -> list[tuple[float, float]]:
    chosen = [e for e in events if any(word in e["name"].lower() for word in words)]
    return sorted((e["ts"], e["ts"] + e["dur"]) for e in chosen)


def under(work: list[tuple[float, float]], cover: list[tuple[float, float]]) -> str:
    count = sum(any(a < end and start < b for start, end in cover) for a, b in work)
    return f"{count} of {len(work)}"


ctx = lockstep.init()
model = lockstep.DDP(GPT2(layers=8, vocabulary=1024).to(ctx.device, torch.bfloat16))
optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), overlap_param_sync=True)
text = torch.randint(1024, (8, 1024), device=ctx.device)
loss = model(text)


def step() -> None:
    global loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss = model(text)


# Only the last step is kept. The profiler can stall a kernel's first launch until the GPU is idle.
with profile(
    activities=[ProfilerActivity.CUDA], schedule=schedule(wait=3, warmup=2, active=1, repeat=1)
) as profiler:
    for _ in range(6):
        step()
        torch.cuda.synchronize()
        profiler.step()
if ctx.rank == 0:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(sys.argv[1] if len(sys.argv) > 1 else f"{folder}/trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    reductions, gathers = spans(kernels, "reducescatter"), spans(kernels, "allgather")
    updates, products = spans(kernels, "_step_tiles"), spans(kernels, "gemm", "nvjet")
    backward = [span for span in products if span[0] < updates[0][0]]
    print(f"{under(backward, reductions)} products of backward ran during a reduction")
    print(f"{under(updates, gathers)} Adam kernels ran during a gather")
    forward, gathering = products[len(backward) :], [(gathers[0][0], gathers[-1][1])]
    print(f"{under(forward, gathering)} products of forward ran before the last gather ended")
