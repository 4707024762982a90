"""Under `Join`, telling a rank that is out of inputs what it needs to step its part.

It has missed all that the training loop did since the backward: a scheduler's changes, clipping,
unscaling, gradients that were dropped, and edits of the weights.
"""

import contextlib
from typing import Any

import torch

from lockstep.comm.channel import Channel
from lockstep.comm.connect import broadcast
from lockstep.engine.shard import ShardedSlot
from lockstep.errors import LockstepError
from lockstep.guard.compare import Sample
from lockstep.optim.agreement import Treatment


def hand_over(optimizer: Any, channel: Channel, following: bool) -> contextlib.ExitStack:
    """Make the followers like the first rank that still runs. A collective.

    Returns a context whose end gives a follower its own hyperparameters back.
    """
    sharding, undo = optimizer._sharding, contextlib.ExitStack()
    optimizer._agreement.forget_gradients()
    source = channel.who(not following)[0]
    params = sharding.params_in(channel)
    reducers = [reducer for reducer in sharding.reducers if reducer.channel is channel]
    all_norms = [reducer.plan.norms for reducer in reducers if reducer.plan.norms]
    digests = Sample({str(i): param for i, param in enumerate(params)}).digests()
    news: Any = None
    if channel.rank == source:
        news = (
            [
                {k: _portable(v) for k, v in g.items() if k != "params"}
                for g in optimizer.param_groups
            ],
            [param.grad is not None for param in params],
            [None if norms.clamped else norms.of_order(2).cpu() for norms in all_norms],
            digests,
        )
    settings, present, their_norms, their_digests = channel.gather(news)[source]
    if any(norms is None for norms in their_norms):
        raise LockstepError(
            "under Join, a rank that is out of inputs cannot clamp its part of sharded gradients. "
            "Clip by norm, or pass shard_grads=False."
        )
    edited = channel.gather(Treatment.of(optimizer, params).replaced)
    if any(theirs != edited[source] for theirs in edited):
        raise LockstepError(
            "under Join, the optimizer's state was replaced after a rank had run out of inputs, "
            "which holds a part of it. Do that outside the Join."
        )
    if channel.who(following and digests != their_digests):
        broadcast(reducers[0].transports, params, source)
    if following:
        for group, theirs in zip(optimizer.param_groups, settings, strict=True):
            undo.callback(group.update, dict(group))
            group.update(theirs)
        for param, has in zip(params, present, strict=True):
            if not has:
                param.grad = None
    plans = {id(reducer.plan.norms): reducer.plan for reducer in reducers}
    for norms, theirs in zip(all_norms, their_norms, strict=True) if following else ():
        mine = norms.of_order(2).cpu()
        for slot in plans[id(norms)].slots.values():
            if isinstance(slot, ShardedSlot) and slot.attached and mine[slot.index] > 0:
                grad: Any = slot.stand_in
                grad.mul_((theirs[slot.index] / mine[slot.index]).item())
        norms.adopt(theirs)
    for reducer in reducers:
        slots = (reducer.plan.slots.get(id(param)) for param in params)
        whole = [s.param.grad for s in slots if s and not isinstance(s, ShardedSlot)]
        broadcast(reducer.transports, [grad for grad in whole if grad is not None], source)
    return undo


def _portable(value: object) -> object:
    return value.item() if isinstance(value, torch.Tensor) else value
