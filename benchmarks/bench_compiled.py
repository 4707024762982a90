"""The fp32 step beside `torch.compile`'s AdamW. It stands apart because compiling takes minutes."""

from collections.abc import Iterator

import torch
from bench_optimizer import SETTINGS, compare, parameters
from harness import Table

from lockstep.optim import FusedAdam


def run(device: torch.device) -> Iterator[Table]:
    adamw = torch.optim.AdamW(parameters(device), **SETTINGS)
    contenders = {
        "lockstep": FusedAdam(parameters(device), **SETTINGS).step,
        "torch compiled": torch.compile(lambda: adamw.step()),
    }
    yield compare("AdamW step against torch.compile, fp32", contenders, device)
