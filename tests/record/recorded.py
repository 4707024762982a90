"""A small run with a place for each cause of a difference, and ways to look at its record."""

import contextlib
import json
import os
import threading
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

import lockstep
from lockstep import cli
from lockstep.optim import DistributedFusedAdam, DistributedMuon, FusedAdam, ShardedOptimizer
from lockstep.record import model_record, starts

DEVICES = ["cpu", "cuda"]
WIDTH, STEPS, MICROBATCHES = 24, 6, 6
OPTIMIZERS = {
    "stock": lambda params, **_: torch.optim.AdamW(params, 0.01),
    "fused": lambda params: FusedAdam(params, 0.01, max_grad_norm=1.0),
    "sharded": lambda params, **group: DistributedFusedAdam(params, 0.01, max_grad_norm=1, **group),
    "whole": lambda params: DistributedFusedAdam(params, 0.01, shard_grads=False),
    "muon": lambda params, **group: DistributedMuon(params[::2], 0.01, **group),
    "any": lambda params: ShardedOptimizer(params, torch.optim.RMSprop, lr=0.01),
}


@contextlib.contextmanager
def recording(folder):
    """Record as new processes would, which end with the block."""
    with mock.patch.dict(os.environ, LOCKSTEP_RECORD=str(folder)):
        try:
            yield folder
        finally:
            for table in (model_record._records, model_record._counts, starts._claimed):
                table.clear()
            for thread in threading.enumerate():
                if thread.name == "lockstep-record":
                    thread._target.__self__._finish()
            if dist.is_initialized():
                dist.barrier()


class Net(nn.Module):
    """Its layers are not registered in the order in which they run."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.last, self.first, self.middle = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.drop = nn.Dropout(dropout)

    def forward(self, x, mask=None):
        x = self.middle(self.drop(self.first(x.to(self.first.weight.dtype)).tanh()))
        return self.last(x.tanh()).float().square().mean()


def sample(step, index, device="cpu"):
    generator = torch.Generator().manual_seed(1000 * step + index)
    return torch.randn(4, WIDTH, generator=generator).to(device)


class Run:
    """`plant(run)` is called before each step, when `run.samples` are ready."""

    def __init__(self, ctx, optimizer="stock", seed=0, dropout=0.0, dtype=None, **options):
        torch.manual_seed(seed)
        self.ctx, self.step = ctx, 0
        self.module = Net(dropout).to(ctx.device, dtype)
        self.model = lockstep.DDP(self.module, **options)
        group = {"process_group": options["process_group"]} if "process_group" in options else {}
        self.optimizer = OPTIMIZERS[optimizer](list(self.module.parameters()), **group)

    def forward_backward(self, x):
        self.model(x).backward()

    def train(self, steps=STEPS, plant=None):
        for self.step in range(self.step + 1, steps + 1):  # noqa: B020
            self.samples = [sample(self.step, i, self.ctx.device) for i in range(MICROBATCHES)]
            if plant:
                plant(self)
            for x in self.model.accumulate(self.samples):
                self.forward_backward(x)
            self.update()
            self.module.zero_grad()
        return self

    def update(self):
        self.optimizer.step()

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}


def record(ctx, folder, plant=None, steps=STEPS, **options):
    with recording(folder):
        Run(ctx, **options).train(steps, plant)
    return folder


def command(*arguments):
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def diff(a, b):
    """The JSON, after a check of the exit status, and the text under "text"."""
    status, output = command("diff", a, b, "--json")
    assert status in (0, 1), output
    found = json.loads(output)
    assert status == (found["step"] is not None)
    return found | {"text": command("diff", a, b)[1]}


def verdict(a, b):
    found = diff(a, b)
    return found["step"], found["kind"], found["tensors"], found["ranks"]


NOWHERE = None, None, [], []


def lines(folder, kind, rank=0, start=1, model="model-1"):
    text = (folder / model / f"start-{start}" / f"rank-{rank}.jsonl").read_text()
    return [line for line in map(json.loads, text.splitlines()) if line["type"] == kind]
