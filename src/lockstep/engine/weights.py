"""Collectives on a reducer's weights, outside a backward."""

from collections.abc import Collection, Iterable

import torch

from lockstep.comm import connect
from lockstep.engine.reducer import Reducer
from lockstep.guard.replicas import ReplicaGuard
from lockstep.params import masters, registry


@torch.no_grad()
def broadcast(
    reducer: Reducer, params: Collection[torch.Tensor], source: int, buffers: Iterable[torch.Tensor]
) -> None:
    """Copy `params`, their masters and `buffers` from the group rank `source`."""
    registry.wait_for_weights()
    if not reducer.channel.alone:
        connect.broadcast(reducer.transports, [*params, *buffers], source)
        masters.broadcast(params, reducer.channel, reducer.transports, source)
    reducer.guard.forget()


def verify(reducer: Reducer, what: str, insist: bool = False) -> None:
    """Wait for the guards' verdicts on them. With `insist`, raise whatever `on_divergence` says."""
    registry.wait_for_weights()
    reducer.params.refresh()
    weights, what = reducer.params.owned, f"{what} with {reducer.label}"
    guard = ReplicaGuard("raise") if insist and reducer.guard.policy != "raise" else reducer.guard
    guard.check(reducer.channel, weights, reducer.step, what, wait=True)
    reducer.copies_guard.check(reducer.settings.group, weights, reducer.step, what, wait=True)
    if reducer.shards:
        reducer.shards.refresh()
        reducer.shards.verify(reducer.step, what, wait=True, insist=insist)
