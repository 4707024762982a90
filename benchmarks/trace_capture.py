"""Show from a profiler trace that buckets leave while a captured graph is still running.

    lockstep run -n 2 benchmarks/trace_capture.py [TRACE.json]

Ranks may share a GPU: the shares are then of a slow network's time, but the order is the same.
"""

import sys

import torch
from gpt import GPT2
from tracing import spans, traced_kernels, under

import lockstep

ctx = lockstep.init()
model = lockstep.DDP(GPT2(layers=8, vocabulary=1024).to(ctx.device, torch.bfloat16))
optimizer = lockstep.optim.DistributedFusedAdam(model.parameters())
text = torch.randint(1024, (8, 1024), device=ctx.device)
forward_backward = lockstep.capture(lambda text: model(text).backward())


def step() -> None:
    forward_backward(text)
    optimizer.step()
    optimizer.zero_grad()


kernels = traced_kernels(step, sys.argv[1] if len(sys.argv) > 1 and ctx.rank == 0 else None)
if ctx.rank == 0:
    reductions, products = spans(kernels, "reducescatter"), spans(kernels, "gemm", "nvjet")
    graph = [(products[0][0], products[-1][1])]
    print(f"{forward_backward.replays} calls were replayed, the traced one among them")
    print(f"{under(reductions, graph)} reduce-scatters began before the graph's last product ended")
    print(f"{under(products, reductions)} products of the graph ran during one")
