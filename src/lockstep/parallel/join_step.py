"""Under `Join`, telling a rank that is out of inputs what it needs to step its shards.

It has missed all that the training loop did since the backward: a scheduler's changes, clipping,
unscaling, gradients that were dropped, and edits of the weights.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lockstep.comm.connect import broadcast
from lockstep.engine.partition import Slot
from lockstep.engine.reducer import Reducer
from lockstep.engine.shards import ShardedSlot
from lockstep.errors import LockstepError
from lockstep.guard.compare import Sample
from lockstep.parallel.objects import Objects


def hand_over(
    groups: Sequence[dict[str, Any]],
    params: Sequence[torch.Tensor],
    slots: Mapping[torch.Tensor, Slot],
    reducers: Sequence[Reducer],
    replaced: object,
    following: bool,
) -> contextlib.ExitStack:
    """Make the followers like the first rank that still runs. A collective.

    `reducers` share a group, and average `params`. `replaced` tells whose state the user has
    replaced. Returns a context whose end gives a follower its own hyperparameters back.
    """
    channel, undo = reducers[0].channel, contextlib.ExitStack()
    source = channel.ranks_where(not following)[0]
    all_norms = [reducer.plan.norms for reducer in reducers if reducer.plan.norms]
    digests = Sample({str(i): param for i, param in enumerate(params)}).digests()
    objects = Objects()
    own = [{k: _portable(v) for k, v in group.items() if k != "params"} for group in groups]
    news = (
        objects.take_apart(own),
        [param.grad is not None for param in params],
        [norms.known[2] for norms in all_norms if 2 in norms.known],
        digests,
        replaced,
    )
    settings, present, their_norms, their_digests, their_replaced = channel.broadcast(news, source)
    settings = objects.put_together(settings, channel)
    if len(their_norms) < len(all_norms):
        raise LockstepError(
            "under Join, a rank that is out of inputs cannot clamp or add to its part of sharded "
            "gradients. Clip by norm, or pass shard_grads=False."
        )
    if channel.ranks_where(replaced != their_replaced):
        raise LockstepError(
            "under Join, the optimizer's state was replaced after a rank had run out of inputs, "
            "which holds a part of it. Do that outside the Join."
        )
    if channel.ranks_where(following and digests != their_digests):
        broadcast(reducers[0].transports, params, source)
    placed = [slots[param] for param in params if param in slots]
    if following:
        for group, theirs in zip(groups, settings, strict=True):
            undo.callback(_put_back, group, dict(group), theirs)
            group.update(theirs)
        for param, has in zip(params, present, strict=True):
            param.grad = param.grad if has else None
        for norms, theirs in zip(all_norms, their_norms, strict=True):
            mine = norms.of_order(2).to("cpu", copy=True)
            for slot in (s for s in placed if isinstance(s, ShardedSlot) and s.norms is norms):
                if slot.attached and mine[slot.row] > 0:
                    slot.sharded_grad.mul_((theirs[slot.row] / mine[slot.row]).item())
            norms.known[2].copy_(theirs)
    whole = [slot.param.grad for slot in placed if not isinstance(slot, ShardedSlot)]
    broadcast(reducers[0].transports, [grad for grad in whole if grad is not None], source)
    return undo


def _put_back(group: dict[str, Any], own: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Except what the step has changed: some optimizers count in their groups."""
    group.update({key: own[key] for key in own.keys() & theirs if group[key] is theirs[key]})


def _portable(value: object) -> object:
    return value.item() if isinstance(value, torch.Tensor) else value
