"""Checking that the ranks have the same model, and agreeing on its buckets."""

import itertools
from typing import TYPE_CHECKING

import torch

from lockstep.comm.channel import checksum
from lockstep.engine.plan import Plan
from lockstep.engine.roster import Tensors
from lockstep.errors import OutOfStepError
from lockstep.guard.compare import Sample, first_mismatch, shape_of
from lockstep.params import masters, placement, registry

if TYPE_CHECKING:
    from lockstep.engine.reducer import Reducer


def replan(reducer: "Reducer", first: bool, buffers: Tensors) -> None:
    """Give `reducer` a plan for its parameters as they are now. A collective."""
    channel, members = reducer.channel, reducer.members
    reducer.plan = Plan()
    members.invalidate()
    members.changed()
    _compare_models(reducer, first, buffers)
    placement.require_replicated(members.params, reducer.group)  # It may have been sharded since.
    if not reducer.number:
        reducer.number = channel.enroll(reducer)
        reducer.label += f" #{reducer.number}"

    # What needs a gradient on one rank is averaged by all.
    mine = bytes(name in members.trainable for name in members.params)
    joint = channel.union(int.from_bytes(mine, "little"), 8 * len(mine))
    needed = set(itertools.compress(members.params, joint.to_bytes(len(mine), "little")))
    # One rank needs no buckets, unless it has to compute exactly what several would.
    in_order_of = None if reducer.streams is None else reducer.schedule
    like_many = channel.size > 1 or in_order_of is not None
    entries = members.entries(needed, sharding=like_many)
    if like_many or reducer.hook:
        reducer.plan = Plan.build(
            entries, reducer.caps, channel, reducer.transports, in_order_of, reducer.precision
        )
        if reducer.plan.norms is not None:
            reducer.plan.norms.notice_failure = reducer.listener.notice_failure
    if reducer.plan.on_gpu and reducer.guard.policy != "off":
        Sample(members.params)  # Loading its kernel later could wait behind a bucket in flight.
    for sharder in members.sharders() - {reducer}:
        reducer.followers.add(sharder)
        sharder.leaders.add(reducer)


def _compare_models(reducer: "Reducer", first: bool, buffers: Tensors) -> None:
    params = reducer.members.params
    listing = [
        (name, text + _start_of(params[name]) * first) for name, text in reducer.members.listing()
    ]
    listing += [(name, f"a buffer, {shape_of(buffer)}") for name, buffer in buffers.items()]
    settings = {
        "bucket_cap_mb": [cap / 2**20 for cap in reducer.caps],
        "on_divergence": reducer.guard.policy,
        "reproducible": reducer.streams is not None,
        "reduce_dtype": reducer.precision.reduce_dtype,
        "the comm hook": "set" if reducer.hook else "not set",
    }
    listing += [(name, str(value)) for name, value in settings.items()]
    # Until it has a number, its label has the module's class, which may be the very difference.
    what = f"the set-up of {reducer.label if reducer.number else 'a wrapper or optimizer'}"
    if not reducer.channel.meet(what, [checksum(listing)]).agreed[0]:
        _, sentence, ranks = first_mismatch(reducer.channel, listing)
        when = f"after step {reducer.step}" if reducer.step else "before the first step"
        raise OutOfStepError(
            f"the ranks do not have the same model in {reducer.label} {when}: {sentence}. Build "
            "the same model on every rank, and make any later change on all of them at one step.",
            ranks,
        )


def _start_of(param: torch.Tensor) -> str:
    has_master = masters.is_stashed(registry.info(param))
    return " (frozen)" * (not param.requires_grad) + " with an fp32 master" * has_master
