"""Show from a profiler trace that NCCL runs beside backward, the update and the next forward.

    lockstep run -n 2 benchmarks/trace_overlap.py [TRACE.json]

Ranks may share a GPU: the shares are then of a slow network's time, but the order is the same.
"""

import sys

import torch
from gpt import GPT2
from tracing import spans, traced_kernels, under

import lockstep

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


kernels = traced_kernels(step, sys.argv[1] if len(sys.argv) > 1 and ctx.rank == 0 else None)
if ctx.rank == 0:
    reductions, gathers = spans(kernels, "reducescatter"), spans(kernels, "allgather")
    updates, products = spans(kernels, "_step_tiles"), spans(kernels, "gemm", "nvjet")
    backward = [span for span in products if span[0] < updates[0][0]]
    print(f"{under(backward, reductions)} products of backward ran during a reduction")
    print(f"{under(updates, gathers)} Adam kernels ran during a gather")
    forward, gathering = products[len(backward) :], [(gathers[0][0], gathers[-1][1])]
    print(f"{under(forward, gathering)} products of forward ran before the last gather ended")
