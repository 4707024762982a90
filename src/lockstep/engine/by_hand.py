"""Gradients that were assigned to `.grad`, so that no backward has averaged them.

`autograd.grad`, `torch.func` and torch's zero-bubble pipeline schedules all work that way. Left
alone, each rank would train a model of its own, and with no sync the guard would never look.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep import _torch, registry
from lockstep.engine import claims
from lockstep.engine.reducer import Reducer
from lockstep.errors import notice

# For each wrapper's reducer: how many syncs it had done when each optimizer last stepped.
_seen: weakref.WeakKeyDictionary[Reducer, weakref.WeakKeyDictionary[Any, int]]
_seen = weakref.WeakKeyDictionary()


def watch(reducer: Reducer) -> None:
    """Have `reducer` sync before any optimizer steps on such gradients of its parameters."""
    _seen[reducer] = weakref.WeakKeyDictionary()
    _hook_optimizers()


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@_torch.uncompiled
def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for reducer, seen in list(_seen.items()):
        idle = reducer.step == seen.get(optimizer, 0)
        if idle and _went_round_backward(reducer) and _steps_for(optimizer, reducer):
            notice(
                f"gradients of {reducer.label} were set by hand, so step() averages them. Until "
                "then they are local: to clip their mean, use FusedAdam's max_grad_norm."
            )
            reducer.sync()
        seen[optimizer] = reducer.step


def _went_round_backward(reducer: Reducer) -> bool:
    """What `no_sync()` has kept local stays so."""
    listener = reducer.listener
    wanted = reducer.gate.enabled and reducer.schedule.ranks > 1
    return wanted and listener.forwarded and not listener.unsynced and listener.round is None


def _steps_for(optimizer: torch.optim.Optimizer, reducer: Reducer) -> bool:
    """A sharded optimizer sees to its own gradients."""
    params = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    records = (registry.info(registry.model_parameter(param)) for param in params)
    return any(claims.owner(r) is reducer and claims.sharder(r) is None for r in records)
