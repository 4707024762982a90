"""The committed checkpoint of format 1, which every release must load. Never regenerate it.

It was written by `write` on two ranks. `expected.json` has what those ranks' own `state_dict()`
methods gave.
"""

import collections
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lockstep
from lockstep import amp
from lockstep.testing import on_ranks

HOME = Path(__file__).parent / "version-1"
VALUES = {"epoch": (1, 2.5, math.inf), 7: {b"\x00"}, "seen": collections.Counter(a=2)}


def make(optimizer_class):
    model = nn.Sequential(nn.Conv2d(2, 9, 4), nn.BatchNorm2d(9))
    model.to(memory_format=torch.channels_last)
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    amp.initialize(model, optimizer, opt_level="O2", dtype=torch.bfloat16, loss_scale="dynamic")
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 9])
    return {"model": lockstep.DDP(model), "optimizer": optimizer, "scheduler": scheduler}


def numbers(state):
    if hasattr(state["optimizer"], "consolidate_state_dict"):
        state["optimizer"].consolidate_state_dict()
    states = {"model": state["model"].module.state_dict()}
    states |= {
        str(index): entry for index, entry in state["optimizer"].state_dict()["state"].items()
    }
    tensors = {f"{a}/{b}": t.flatten().tolist() for a, s in states.items() for b, t in s.items()}
    return tensors | {
        "lr": state["optimizer"].param_groups[0]["lr"],
        "last_epoch": state["scheduler"].last_epoch,
        "amp": dict(amp.state_dict()),
    }


def write(ctx):
    state = make(lockstep.optim.DistributedFusedAdam)
    for _ in range(3):
        loss = state["model"](torch.randn(3, 2, 5, 5)).pow(3).mean()
        with amp.scale_loss(loss, state["optimizer"]) as scaled:
            scaled.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    plain = {"values": VALUES, "array": np.arange(3, dtype=np.int16)}
    lockstep.save(HOME / "checkpoint", state | plain | {"amp": amp})
    expected = numbers(state)
    if ctx.rank == 0:
        (HOME / "expected.json").write_text(json.dumps(expected) + "\n")


@on_ranks(2)
def test_its_masters_survive_the_layout_of_the_first_step(ctx):
    state = lockstep.load(HOME / "checkpoint", make(lockstep.optim.DistributedFusedAdam))
    state["optimizer"].param_groups[0]["lr"] = 0.0
    state["model"](torch.randn(3, 2, 5, 5)).sum().backward()
    state["optimizer"].step()
    expected = json.loads((HOME / "expected.json").read_text())
    assert numbers(state)["0/master"] == expected["0/master"]
    amp.initialize([], enabled=False)


@pytest.mark.parametrize("optimizer", [lockstep.optim.DistributedFusedAdam, torch.optim.AdamW])
@on_ranks([1, 2, 3])
def test_it_loads(ctx, optimizer):
    state = make(optimizer) | {"values": None, "array": None, "amp": amp}
    lockstep.load(HOME / "checkpoint", state)
    assert numbers(state) == json.loads((HOME / "expected.json").read_text())
    assert state["values"] == VALUES and repr(state["array"]) == repr(np.arange(3, dtype=np.int16))
    assert state["scheduler"].milestones == collections.Counter([2, 9])
    amp.initialize([], enabled=False)
