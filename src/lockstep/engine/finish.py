"""The end of a synced backward, once the ranks have met: completing the same collectives on each.

Ranks may have launched different numbers of buckets, but always a prefix of the same order, so
those that are behind can catch up. Everything after that follows from the ranks' joint report.
"""

import itertools
from collections.abc import Sequence

import torch

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.connect import gather_uneven
from lockstep.engine.bucket import BROKEN, CARRIED, CLEARED, DENSE, SPARSE, Bucket, Hook, Slot
from lockstep.engine.ordered import Ordered
from lockstep.engine.plan import Plan
from lockstep.engine.precision import HALVES
from lockstep.engine.schedule import Schedule
from lockstep.engine.sharded_bucket import ShardedBucket
from lockstep.engine.standin import StandIn
from lockstep.errors import LockstepError, OutOfStepError, ranks_phrase

# What became of a bucket on some rank.
_LIVE = 1  # Launched by this backward.
_STALE = 2  # Launched by one that was abandoned.
_LATE = 4  # Added to since.


class Report:
    """A byte for each bucket and each slot of a plan: first this rank's, then the OR of all."""

    def __init__(self, plan: Plan, launched: int, stale: int, following: bool) -> None:
        self.plan = plan
        self.started = max(launched, stale)
        self.following = following
        fates = [
            _LIVE * (b.position < launched) | _STALE * (b.position < stale) | _LATE * b.late
            for b in plan.buckets
        ]
        held = ([0] * len(b.slots) if following else b.holdings() for b in plan.buckets)
        self.mine = self.all = bytes(itertools.chain(fates, *held))

    def merge(self, channel: Channel) -> None:
        """OR the ranks' reports. A collective."""
        joint = channel.union(int.from_bytes(self.mine, "little"), 8 * len(self.mine))
        self.all = joint.to_bytes(len(self.mine), "little")

    def rows(self, report: bytes) -> list[tuple[Bucket, int, bytes]]:
        """Each bucket, its fate, and the holdings of its slots."""
        rows, start = [], len(self.plan.buckets)
        for bucket, fate in zip(self.plan.buckets, report, strict=False):
            rows.append((bucket, fate, report[start : start + len(bucket.slots)]))
            start += len(bucket.slots)
        return rows

    def verify(self, channel: Channel, what: str) -> None:
        """Raise, on every rank, if sharded gradients have been lost on any."""
        for (bucket, fate, held), (_, own_fate, own) in zip(
            self.rows(self.all), self.rows(self.mine), strict=True
        ):
            if not isinstance(bucket, ShardedBucket):
                continue
            if fate & _LIVE and fate & _STALE and bucket.takes_gradients:
                ranks = channel.named(channel.who(bool(own_fate & _STALE)))
                raise channel.fail(OutOfStepError(_ALONE.format(what, ranks_phrase(ranks)), ranks))
            if self.all == self.mine and not any(has & BROKEN for has in set(held)):
                continue
            for slot, has, own_has in zip(bucket.slots, held, own, strict=True):
                if has & BROKEN:
                    raise LockstepError(_NOT_CLEARED.format(what, slot.name))
                if has & CARRIED and has & CLEARED:
                    ranks = channel.named(channel.who(bool(own_has & CARRIED)))
                    message = _UNEVEN.format(what, ranks_phrase(ranks), slot.name)
                    raise channel.fail(OutOfStepError(message, ranks))


_ALONE = (
    "at {}, {} had abandoned a backward that the others completed, and sharded gradients cannot "
    "be sent twice. Repeat a failed backward on every rank, or pass shard_grads=False."
)
_NOT_CLEARED = (
    "at {}, the sharded gradient of {!r} still holds part of a backward that failed. Zero the "
    "gradients after a failed backward, or pass shard_grads=False."
)
_UNEVEN = (
    "at {}, {} still held the last gradient of {!r}, which the others had cleared. Call "
    "zero_grad() on every rank at the same steps."
)


def catch_up(report: Report, hook: Hook | None, blank: bool) -> None:
    """Launch the buckets that some rank has launched; drop what abandoned backwards spoilt."""
    rows = report.rows(report.all)
    for bucket, fate, held in rows:
        if report.following and isinstance(bucket, ShardedBucket):
            bucket.follow(held)
        if fate and bucket.position >= report.started:
            bucket.launch(hook, blank=blank or bool(fate & _STALE))
    for bucket, fate, _ in rows:
        if fate & _STALE:
            bucket.discard()


def reduce(report: Report, channel: Channel, hook: Hook | None, factor: float, wide: bool) -> None:
    """Complete the reduction: each gradient that some rank has becomes `factor` times the mean.

    With `wide`, whole gradients are reduced in fp32.
    """
    catch_up(report, hook, blank=False)
    rows = report.rows(report.all)
    sparse = []
    for bucket, fate, held in rows:
        kinds = set(held)
        mixed = False
        if any(has & SPARSE for has in kinds):
            sparse += [s for s, has in zip(bucket.slots, held, strict=True) if has == SPARSE]
            mixed = _densify(bucket.slots, held)
        widen = wide and type(bucket) is Bucket and bucket.dtype in HALVES
        if fate == _LIVE and not mixed and not widen:
            continue
        if bucket.takes_gradients:
            bucket.land((), factor)
        else:
            bucket.discard()
        if widen:
            bucket.widen()
        if any(has & DENSE for has in kinds) or (hook and not bucket.on_demand):
            bucket.launch(hook)
    _separate([slot.param for b, _, _ in rows if not b.takes_gradients for slot in b.slots])
    for bucket, _, held in rows:
        bucket.land(held, factor)
    for slot in sparse:
        _reduce_sparse(slot, channel, factor)


def wind_down(report: Report, hook: Hook | None, schedule: Schedule) -> None:
    """Finish with a plan that is about to be replaced, leaving whole gradients in `.grad`.

    They may be part mean and part local. Averaging them again gives the right result.
    """
    catch_up(report, hook, blank=True)
    factor = schedule.factor()
    for bucket, fate, held in report.rows(report.all):
        carried = any(has & CARRIED for has in held)
        if isinstance(bucket, Ordered) and schedule.microbatches and (bucket.has_total or carried):
            raise LockstepError(
                "the model changed inside accumulate(), which reproducible=True cannot follow. "
                "Make the change between steps."
            )
        taken = bool(fate & _LIVE and bucket.takes_gradients)
        if taken:
            bucket.land(held, factor)
        bucket.discard()
        if isinstance(bucket, ShardedBucket):
            if taken or carried:
                bucket.gather()
            bucket.unshard(1 / factor)


def _separate(params: Sequence[torch.Tensor]) -> None:
    """Give each gradient memory of its own, or one mean would overwrite another.

    Autograd lets gradients be views of one tensor, as for `a[None] + b[None]`.
    """
    grads = [g for param in params if (g := param.grad) is not None and not g.is_sparse]
    parts = _torch.local_all([grad for grad in grads if not isinstance(grad, StandIn)])
    end = 0
    for start, index in sorted(zip(map(torch.Tensor.data_ptr, parts), itertools.count())):
        if start < end:
            parts[index].data = parts[index].detach().clone()
        else:
            end = start + parts[index].nbytes


def _densify(slots: Sequence[Slot], held: bytes) -> bool:
    """Make gradients dense that are dense on some other rank. Returns whether any rank had to."""
    mixed = [slot for slot, has in zip(slots, held, strict=True) if has == DENSE | SPARSE]
    for slot in mixed:
        if slot.param.grad is not None:
            slot.param.grad = slot.param.grad.to_dense()
    return bool(mixed)


def _reduce_sparse(slot: Slot, channel: Channel, factor: float) -> None:
    param, transport = slot.param, slot.bucket.transport
    grad = None if param.grad is None else param.grad.coalesce()
    dims = channel.union(0 if grad is None else grad.sparse_dim(), 8)
    if grad is None:
        indices = torch.empty(0, dims, dtype=torch.int64, device=param.device)
        values = param.new_empty(0, *param.shape[dims:], dtype=slot.bucket.grad_dtype)
    else:
        indices, values = grad.indices().T, grad.values() * (factor / channel.size)
    indices, values = (gather_uneven(channel, transport, rows) for rows in (indices, values))
    total = torch.sparse_coo_tensor(indices.T, values, param.shape, check_invariants=False)
    param.grad = total.coalesce()
