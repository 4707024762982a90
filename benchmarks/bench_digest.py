"""Hashing a model's weights, beside the least that reading or copying them costs."""

from collections.abc import Iterator

import torch
from harness import Table, gpt_shapes, interleave

from lockstep import kernels


def compare(title: str, shapes: list[tuple[int, ...]], device: torch.device) -> Table:
    weights = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    copies = [torch.empty_like(weight) for weight in weights]
    contenders = {
        "lockstep digest": lambda: kernels.digest(weights),
        "torch foreach norm": lambda: torch._foreach_norm(weights),
        "torch foreach copy": lambda: torch._foreach_copy_(copies, weights),
    }
    times = interleave(contenders, device, calls=2 if len(shapes) > 1000 else 0)
    ours = times["lockstep digest"].total
    rows = [[name, t.total, t.host, t.total / ours] for name, t in times.items()]
    return Table(title, ["", "ms", "ms on the host", "time over the first row's"], rows)


def run(device: torch.device) -> Iterator[Table]:
    yield compare("Digest of the model's bf16 weights", gpt_shapes(device), device)
    yield compare("Digest of 10,000 tensors of 1,000 elements", [(1000,)] * 10_000, device)
