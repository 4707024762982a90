"""What is due before any optimizer's step, such as averaging gradients that were assigned by hand.

`autograd.grad`, `torch.func` and torch's zero-bubble pipeline schedules all assign to `.grad`. Left
alone, each rank would train a model of its own, and with no sync the guard would never look.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lockstep import _torch
from lockstep.engine.reducer import Reducer
from lockstep.errors import notice
from lockstep.params import masters, ownership, registry
from lockstep.params.protocols import Fused


class _Stepped:
    """The reducers of an optimizer's parameters, each with its `accumulations` at the last step."""

    def __init__(self) -> None:
        self._key: object = None
        self.weights: set[int] = set()  # Their ids.
        self.reducers: weakref.WeakKeyDictionary[Reducer, int] = weakref.WeakKeyDictionary()

    def refresh(self, optimizer: Optimizer) -> None:
        key = ownership.epoch.number, [len(group["params"]) for group in optimizer.param_groups]
        if key != self._key:
            weights = weights_of(optimizer)
            self.weights = set(map(id, weights))
            owners = {*map(ownership.owner, weights), *map(ownership.wrapper, weights)} - {None}
            found = {r: self.reducers.get(r, 0) for r in sorted(owners, key=lambda r: r.order)}
            self._key, self.reducers = key, weakref.WeakKeyDictionary(found)


_stepped: weakref.WeakKeyDictionary[Optimizer, _Stepped] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    """Hook every optimizer of this process."""
    after_closure = before_update(_prepare_gradients)

    @_torch.uncompiled
    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stepped = _stepped.get(optimizer) or _stepped.setdefault(optimizer, _Stepped())
        stepped.refresh(optimizer)
        for reducer in stepped.reducers:
            if reducer.guard.overdue:  # Not after the closure, which SAM runs on other weights.
                _compare_weights(reducer)
        return after_closure(optimizer, args, kwargs)

    register_optimizer_step_pre_hook(_torch.blind_to_weights(hook))


def before_update(action: Callable[[Optimizer], None]) -> Callable[..., Any]:
    """A step pre-hook that calls `action` once the gradients are there: after any closure."""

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


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The model's parameters that `optimizer` steps, itself or through their masters."""
    return [masters.model_parameter(p) for group in optimizer.param_groups for p in group["params"]]


def _compare_weights(reducer: Reducer) -> None:
    """What `local_weights()` has put off."""
    registry.wait_for_weights()  # SAM may have put the masters back.
    guard, weights = reducer.guard, reducer.params.owned
    if reducer.join:  # The ranks that are out of inputs do not step.
        guard.sample_for_later(weights, reducer.step)
    else:
        guard.check(reducer.channel, weights, reducer.step, f"a step of {reducer.label}")
        if reducer.shards:
            reducer.shards.verify(reducer.step, f"a step of {reducer.label}", wait=True)


def _prepare_gradients(optimizer: Optimizer) -> None:
    reducers = _stepped[optimizer].reducers
    for reducer, accumulations in list(reducers.items()):
        reducers[reducer] = reducer.accumulations
        if _were_assigned(optimizer, reducer, idle=reducer.accumulations == accumulations):
            notice(
                f"gradients of {reducer.label} were set by hand, so step() averages them. Until "
                "then they are local: to clip their mean, use FusedAdam's max_grad_norm."
            )
            reducer.sync()
        elif reducer.shards and reducer.is_unsynced:  # As FSDP2's own switches may leave it.
            reducer.sync()
        reducer.before_step(_stepped[optimizer].weights, optimizer.param_groups)
    if not isinstance(optimizer, Fused):  # Those call it themselves.
        record_update(optimizer)


def record_update(optimizer: Optimizer, skip: torch.Tensor | None = None) -> None:
    """Tell the records of its models that `optimizer` steps, unless `skip` holds."""
    if (stepped := _stepped.get(optimizer)) is None:  # The hook comes with the first wrapper.
        return
    for reference in stepped.reducers.keyrefs():  # Much faster than iterating over the keys.
        if (reducer := reference()) and reducer.feed:
            reducer.feed.add_update(optimizer, stepped.weights, skip)


def _were_assigned(optimizer: Optimizer, reducer: Reducer, idle: bool) -> bool:
    """Whether gradients were computed without a backward, and the optimizer's written since.

    A yes starts a collective, so what one rank may do alone must not give one. After a backward,
    that is, unless `idle`, a gradient may merely have been clipped: only new ones count.
    """
    before = reducer.differentiated
    if before is None or reducer.is_unsynced or reducer.state or not reducer.policy.enabled:
        return False
    if reducer.channel.size == 1 or not (idle or reducer.is_repeatable):
        return False

    def is_new(param: torch.Tensor) -> bool:
        if id(param) not in before:
            return True
        grad, version = before[id(param)]
        return idle and (grad() is not param.grad or _torch.version(param.grad) != version)  # type: ignore[arg-type]

    stepped = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    return any(
        is_new(param)
        for param in map(masters.model_parameter, stepped)
        # A sharded optimizer sees to its own gradients.
        if ownership.owner(param) is reducer and not ownership.sharder(param)
    )
