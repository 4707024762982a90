"""The immutable bucket plan: the buckets and their order, as all ranks have agreed on them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import torch

from lockstep.comm.channel import Channel
from lockstep.comm.streams import Producers
from lockstep.engine import reconcile
from lockstep.engine.buckets import AllReduce, Bucket, Pass, State, SumInOrder, separate_gradients
from lockstep.engine.partition import Layout
from lockstep.engine.reconcile import BLANK, BROKEN, CARRIED, LATE, LIVE, STALE, Action, Report
from lockstep.engine.shard_norms import ShardNorms
from lockstep.errors import LockstepError, OutOfStepError, ranks_phrase
from lockstep.params.masters import HALVES
from lockstep.params.parameter_set import ParamSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Buckets in the order of their launches.

    Attributes:
        specs: The parameters that it was made for.
        overlapping: How many buckets may be launched during backward. The rest should be sparse.
        layouts: For the `order` of each sharded optimizer's reducer, those of its parameters.
        learned: Whether the order comes from a real backward.
    """

    specs: tuple[ParamSpec, ...] | None = None
    buckets: tuple[Bucket, ...] = ()
    overlapping: int = 0
    layouts: Mapping[object, Sequence[Layout]] = dataclasses.field(default_factory=dict)
    norms: ShardNorms | None = None
    learned: bool = False

    def __post_init__(self) -> None:
        for index, bucket in enumerate(self.buckets):
            bucket.position = index, index == self.overlapping - 1

    @functools.cached_property
    def bucket_of(self) -> dict[int, Bucket]:
        """By the id of each parameter."""
        return {id(param): bucket for bucket in self.buckets for param in bucket.params}

    @functools.cached_property
    def whole(self) -> list[torch.Tensor]:
        """The parameters whose gradients are not sharded."""
        return [param for bucket in self.buckets if not bucket.shard for param in bucket.params]

    @functools.cached_property
    def producers(self) -> list[Producers]:
        """One for each GPU. There a launched bucket spins until the other ranks launch it too."""
        return list({bucket.producers for bucket in self.buckets if bucket.flat.is_cuda})

    @property
    def bucket_bytes(self) -> list[int]:
        """What each bucket puts on the wire."""
        return [bucket.flat.nbytes for bucket in self.buckets]

    def traits(self, hooked: bool = False, wide: bool = False) -> tuple[reconcile.Traits, ...]:
        """What `reconcile` needs. With `wide`, half-precision all-reduces are to be in fp32."""
        return tuple(
            reconcile.Traits(
                sharded=bool(bucket.shard),
                consumes=bucket.reduction.consumes,
                always=hooked and index < self.overlapping,
                widens=wide and type(bucket.reduction) is AllReduce and bucket.flat.dtype in HALVES,
            )
            for index, bucket in enumerate(self.buckets)
        )

    def report(self, launched: int, stale: int, outdated: bool, idle: bool) -> Report:
        """This rank's, given how many buckets this backward and a failed one have launched."""
        sent = BLANK if outdated else LIVE
        fates = [
            sent * (index < launched) | STALE * (index < stale) | LATE * (b.state is State.LATE)
            for index, b in enumerate(self.buckets)
        ]
        held = [bytes(len(b.slots)) if idle else b.holdings() for b in self.buckets]
        return Report(bytes(fates), tuple(held))

    def refuse_conflicts(self, own: Report, joint: Report, channel: Channel, what: str) -> None:
        """Raise, on every rank, if sharded gradients have been lost on any."""
        if not self.norms or (found := reconcile.find_conflict(joint, self.traits())) is None:
            return
        bit, index, slot = found
        name = self.buckets[index].slots[slot or 0].name
        if bit == BROKEN:
            raise LockstepError(_CONFLICTS[bit].format(what=what, name=name))
        here = own.fates[index] if slot is None else own.holdings[index][slot]
        ranks = channel.named(channel.ranks_where(bool(here & bit)))
        message = _CONFLICTS[bit].format(what=what, name=name, ranks=ranks_phrase(ranks))
        raise channel.fail(OutOfStepError(message, ranks))

    def follow(self, joint: Report) -> None:
        """Keep the shards that the other ranks keep, on a rank that is out of inputs."""
        for bucket, held in zip(self.buckets, joint.holdings, strict=True):
            if bucket.shard:
                bucket.shard.follow(held)

    def has_ordered_sums(self, joint: Report) -> bool:
        """Whether `reproducible=True` has added anything up that a new plan would lose."""
        return any(
            bucket.reduction.total is not None or any(has & CARRIED for has in held)
            for bucket, held in zip(self.buckets, joint.holdings, strict=True)
            if isinstance(bucket.reduction, SumInOrder)
        )

    def execute(
        self, steps: Sequence[tuple[Action, int]], joint: Report, how: Pass, channel: Channel
    ) -> None:
        """Do what `reconcile` has said."""
        if self.whole:
            separate_gradients(self.whole)
        for action, index in steps:
            bucket, held = self.buckets[index], joint.holdings[index]
            match action:
                case Action.FINISH | Action.ADD_TO_SHARD:
                    bucket.finish(held if action is Action.FINISH else b"", how)
                case Action.LAUNCH | Action.LAUNCH_ZEROS:
                    bucket.launch(how, zeros=action is Action.LAUNCH_ZEROS)
                case Action.DISCARD:
                    bucket.discard()
                case Action.DENSIFY:
                    bucket.densify(held)
                case Action.WIDEN:
                    bucket.widen()
                case Action.REDUCE_SPARSE:
                    bucket.reduce_sparse(held, channel, how.factor)
                case Action.ALL_GATHER_SHARDS:
                    bucket.all_gather_shards()
                case Action.UNSHARD if bucket.shard:
                    bucket.shard.unshard(bucket.views, 1 / how.factor)
                    bucket.release()

    def in_order_of(self, arrived: Sequence[int], channel: Channel, source: int) -> "Plan":
        """With the buckets in the order in which the rank `source` filled them. A collective."""
        filled = {self.bucket_of.get(key): tick for tick, key in enumerate(arrived)}
        ticks = [filled.get(bucket, len(arrived)) for bucket in self.buckets[: self.overlapping]]
        order = channel.broadcast(sorted(range(len(ticks)), key=ticks.__getitem__), source)
        buckets = (*(self.buckets[i] for i in order), *self.buckets[self.overlapping :])
        return dataclasses.replace(self, buckets=buckets, learned=True)


_CONFLICTS = {
    STALE: "at {what}, {ranks} had abandoned a backward that the others completed, and sharded "
    "gradients cannot be sent twice. Repeat a failed backward on every rank, or pass "
    "shard_grads=False.",
    BROKEN: "at {what}, the sharded gradient of {name!r} still holds part of a backward that "
    "failed. Zero the gradients after a failed backward, or pass shard_grads=False.",
    CARRIED: "at {what}, {ranks} still held the last gradient of {name!r}, which the others had "
    "cleared. Call zero_grad() on every rank at the same steps.",
}
