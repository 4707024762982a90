"""A small model with awkward shapes, and ways to train and compare it."""

import copy

import torch
from torch import nn

import lockstep

OPTIMIZERS = {
    "sharded": lambda params: lockstep.optim.DistributedFusedAdam(params, 0.01, weight_decay=0.1),
    "fused": lambda params: lockstep.optim.FusedAdam(params, 0.01, weight_decay=0.1),
    "torch": lambda params: torch.optim.AdamW(params, 0.01, weight_decay=0.1),
}


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv = nn.Conv2d(3, 17, 3)
        self.module = nn.Linear(17, 17)  # Not a wrapper's: the name has to stay.
        self.twin = nn.Linear(17, 17)
        self.twin.weight = self.module.weight
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.frozen = nn.Parameter(torch.randn(17), requires_grad=False)
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("mask", torch.rand(17) > 0.2)

    def forward(self, x):
        x = self.dropout(self.conv(x.to(self.gain.dtype)).mean((2, 3))) + self.frozen
        return (self.twin(self.module(x).tanh()) * self.gain * self.mask).float().square().mean()


def build(kind, seed=0, *, device="cpu", dtype=None, wrap=True, last=False, dropout=0.0, **options):
    torch.manual_seed(seed)
    model = Net(dropout).to(device, dtype)
    if last:
        model.to(memory_format=torch.channels_last)
    if wrap:
        model = lockstep.DDP(model, **options)
    return {"model": model, "optimizer": OPTIMIZERS[kind](model.parameters())}


def train(state, steps, same_data=True):
    """With `same_data`, every world size follows one trajectory."""
    model, optimizer = state["model"], state["optimizer"]
    for step in steps:
        generator = torch.Generator().manual_seed(step) if same_data else None
        x = torch.randn(4, 3, 5, 5, generator=generator)
        model(x.to(next(model.parameters()).device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if "scheduler" in state:
            state["scheduler"].step()


def snapshot(state):
    """A copy of the weights and the whole optimizer state, taken without `lockstep.save`."""
    model, optimizer = state["model"], state["optimizer"]
    if hasattr(optimizer, "consolidate_state_dict"):
        optimizer.consolidate_state_dict()
    inner = model.module if isinstance(model, lockstep.DDP) else model
    packed = optimizer.state_dict()
    rates = [group["lr"] for group in packed["param_groups"]]
    return copy.deepcopy({"model": dict(inner.state_dict()), "state": packed["state"], "lr": rates})


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def data_files(path):
    return sorted(path.glob("*.data"))
