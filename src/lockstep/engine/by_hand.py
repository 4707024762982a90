"""Gradients that were assigned to `.grad`, so that no backward has averaged them.

`autograd.grad`, `torch.func` and torch's zero-bubble pipeline schedules all work that way. Left
alone, each rank would train a model of its own, and with no sync the guard would never look.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lockstep import _torch
from lockstep.engine import claims
from lockstep.engine.reducer import Reducer
from lockstep.errors import notice
from lockstep.params import masters, registry

# For each wrapper's reducer: its count of `accumulations` when each optimizer last stepped.
_seen: weakref.WeakKeyDictionary[Reducer, weakref.WeakKeyDictionary[Optimizer, int]]
_seen = weakref.WeakKeyDictionary()


_stepping: weakref.WeakKeyDictionary[Optimizer, tuple[object, list[weakref.ref[Reducer]]]]
_stepping = weakref.WeakKeyDictionary()


def watch(reducer: Reducer) -> None:
    """Have `reducer` sync before any optimizer steps on such gradients of its parameters."""
    if not reducer.shards:
        _seen[reducer] = weakref.WeakKeyDictionary()
    _hook_optimizers()


def before_update(action: Callable[[Optimizer], None]) -> Callable[..., Any]:
    """A step pre-hook that calls `action` once the gradients are there: after any closure."""

    @_torch.uncompiled
    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            return action(optimizer)

        def closure_then_action(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            action(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_action}
        return (args[0], closure_then_action, *args[2:]), kwargs

    return hook


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_torch.blind_to_weights(before_update(_average)))
    register_optimizer_step_pre_hook(_torch.blind_to_weights(_compare_overdue))


def _reducers_of(optimizer: Optimizer) -> list[Reducer]:
    """Those that average any of its parameters, in an order that all ranks share."""
    key = claims.epoch(), [len(group["params"]) for group in optimizer.param_groups]
    if _stepping.get(optimizer, (None,))[0] != key:
        params = (param for group in optimizer.param_groups for param in group["params"])
        owners = {claims.owner(registry.lookup(masters.model_parameter(p))) for p in params}
        ordered = sorted(filter(None, owners), key=lambda reducer: reducer.order)
        _stepping[optimizer] = key, list(map(weakref.ref, ordered))
    return [reducer for ref in _stepping[optimizer][1] if (reducer := ref())]


@_torch.uncompiled
def _compare_overdue(optimizer: Optimizer, *_: object) -> None:
    """Compare what `local_weights()` has put off. Not after a closure, which SAM runs perturbed."""
    for reducer in _reducers_of(optimizer):
        guard, weights = reducer.guard, reducer.members.params
        if guard.overdue and reducer.joining:  # The ranks that are out of inputs do not step.
            guard.sample_for_later(weights, reducer.step)
        elif guard.overdue:
            guard.check(reducer.channel, weights, reducer.step, f"a step of {reducer.label}")


def _average(optimizer: Optimizer) -> None:
    for reducer, seen in list(_seen.items()):
        idle = reducer.listener.accumulations == seen.get(optimizer, 0)
        seen[optimizer] = reducer.listener.accumulations
        if _were_assigned(optimizer, reducer, idle):
            notice(
                f"gradients of {reducer.label} were set by hand, so step() averages them. Until "
                "then they are local: to clip their mean, use FusedAdam's max_grad_norm."
            )
            reducer.sync()
    for reducer in _reducers_of(optimizer):
        reducer.before_step()


def _were_assigned(optimizer: Optimizer, reducer: Reducer, idle: bool) -> bool:
    """Whether gradients were computed without a backward, and the optimizer's written since.

    A yes starts a collective, so what one rank may do alone must not give one. After a backward,
    that is, unless `idle`, a gradient may merely have been clipped: only new ones count.
    """
    listener, before = reducer.listener, reducer.listener.detour
    if before is None or listener.unsynced or listener.round is not None:
        return False
    if not reducer.gate.enabled or reducer.channel.size == 1 or not (idle or reducer.repeatable):
        return False
    stepped = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    return any(
        not before.is_intact(param) if idle else before.had_none(param)
        for param in map(masters.model_parameter, stepped)
        # A sharded optimizer sees to its own gradients.
        if claims.owner(record := registry.info(param)) is reducer and not claims.sharder(record)
    )
