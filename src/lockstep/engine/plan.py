"""The immutable bucket plan: the buckets and their order, as all ranks have agreed on them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.connect import Transports
from lockstep.comm.streams import Producers
from lockstep.comm.transport import Transport
from lockstep.engine import partition
from lockstep.engine.buckets import (
    AllReduce,
    Bucket,
    Pass,
    ReduceScatter,
    Reduction,
    State,
    SumInOrder,
    separate_gradients,
)
from lockstep.engine.partition import Slot
from lockstep.engine.precision import wire_dtype
from lockstep.engine.reconcile import (
    BLANK,
    BROKEN,
    CARRIED,
    LATE,
    LIVE,
    STALE,
    Action,
    Report,
    Traits,
    find_conflict,
)
from lockstep.engine.shard_norms import ShardNorms
from lockstep.engine.sharded_grad import ShardedGrad
from lockstep.engine.shards import Shard, ShardedSlot
from lockstep.errors import LockstepError, OutOfStepError, ranks_phrase
from lockstep.params import masters, registry
from lockstep.params.changes import grad_dtype
from lockstep.params.masters import HALVES
from lockstep.params.parameter_set import ParameterSet, ParamSpec, Tensors, shape_of


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a reducer is built with.

    Attributes:
        bucket_caps: The most bytes in the first bucket, the second, and so on. The last repeats.
        shard_grads: None for a wrapper's reducer; else the argument of its sharded optimizer.
    """

    group: dist.ProcessGroup | None
    on_divergence: str
    bucket_caps: tuple[int, ...] = ()
    reduce_dtype: torch.dtype | None = None
    reproducible: bool = False
    shard_grads: bool | None = None

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()


class Layout(NamedTuple):
    """Where one bucket's parameters lie. A sharded optimizer lays its weights out alike."""

    slots: Sequence[Slot]
    numel: int
    transport: Transport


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

    def traits(self, hooked: bool, wide: bool) -> tuple[Traits, ...]:
        """What `reconcile` needs. With `wide`, half-precision all-reduces are to be in fp32."""
        traits = []
        for index, bucket in enumerate(self.buckets):
            widens = (
                wide and isinstance(bucket.reduction, AllReduce) and bucket.flat.dtype in HALVES
            )
            uses_hook = hooked and index < self.overlapping
            traits.append(Traits(bool(bucket.shard), bucket.reduction.consumes, uses_hook, widens))
        return tuple(traits)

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
        if not self.norms or (found := find_conflict(joint, self.traits(False, False))) is None:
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
        order = torch.tensor(ticks, dtype=torch.int64, device="cpu").argsort(stable=True)
        if not channel.alone:
            channel.broadcast(order, source)
        buckets = (*(self.buckets[i] for i in order.tolist()), *self.buckets[self.overlapping :])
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


def listing(
    params: ParameterSet, settings: Settings, hooked: bool, first_buffers: Tensors | None
) -> list[tuple[str, str]]:
    """What must be the same on all ranks. Only the first plan is given the buffers."""
    found = [(spec.name, spec.description) for spec in params.specs]
    if first_buffers is not None:
        tensors = params.owned.values()
        stashed = masters.stashed(list(map(registry.info, tensors)))
        found = [
            (name, text + " (frozen)" * (not param.requires_grad) + " with an fp32 master" * master)
            for (name, text), param, master in zip(found, tensors, stashed, strict=True)
        ]
        found += [(name, f"a buffer, {shape_of(buffer)}") for name, buffer in first_buffers.items()]
    return found + [
        ("bucket_cap_mb", str([cap / 2**20 for cap in settings.bucket_caps])),
        ("on_divergence", settings.on_divergence),
        ("reproducible", str(settings.reproducible)),
        ("reduce_dtype", str(settings.reduce_dtype)),
        ("the comm hook", "set" if hooked else "not set"),
    ]


def build(
    params: ParameterSet,
    settings: Settings,
    channel: Channel,
    transports: Transports,
    settle: Callable[[], Callable[[], None] | None],
) -> Plan:
    """Put the trainable parameters into buckets. A collective. `settle` is for `Shard`."""
    # One rank shards nothing, unless it has to compute exactly what several would.
    sharding = channel.size > 1 or settings.reproducible
    specs = [
        spec if sharding else spec._replace(optimizer=None, shard_gradient=False)
        for spec in params.specs
        if spec.trainable
    ]
    tensors = [params.owned[spec.name] for spec in specs]
    wire = (settings.reduce_dtype, channel.size, settings.reproducible)
    dtypes = [wire_dtype(param, *wire) for param in tensors]
    items = list(map(_item, specs, tensors, dtypes))
    on_gpu = sum(item.nbytes for item, param in zip(items, tensors, strict=True) if param.is_cuda)
    producers = {spec.device: Producers(spec.device) for spec in specs}
    dense: list[Bucket] = []
    sparse: list[Bucket] = []
    sharded = []
    layouts: dict[object, list[Layout]] = {}
    for indices in partition.assign(items, settings.bucket_caps or partition.default_caps(on_gpu)):
        spec, transport = specs[indices[0]], transports[specs[indices[0]].device]
        named = {specs[index].name: tensors[index] for index in indices}
        layout = _lay_out(named, spec, transport, settings.reproducible)
        flat, shard = transport.buffer(layout.numel, dtypes[indices[0]]), None
        if spec.shard_gradient:
            slots = [slot for slot in layout.slots if isinstance(slot, ShardedSlot)]
            values = flat.new_zeros(layout.numel // transport.size)
            shard = Shard(slots, values, transport.rank * len(values), ShardedGrad, settle)
            sharded += slots
        unordered: Reduction = ReduceScatter(shard) if shard else AllReduce()
        reduction = SumInOrder() if settings.reproducible else unordered
        bucket = Bucket(layout.slots, flat, transport, producers[spec.device], reduction, shard)
        (sparse if spec.sparse and not shard else dense).append(bucket)
        if spec.optimizer:
            layouts.setdefault(spec.optimizer, []).append(layout)
    norms = None
    if sharded:
        transport = transports[sharded[0].param.device]
        norms = ShardNorms([s.piece for s in sharded], channel, transport, settings.reproducible)
        for row, slot in enumerate(sharded):
            slot.norms, slot.row = norms, row
    return Plan(params.specs, (*dense, *sparse), len(dense), layouts, norms)


def _item(spec: ParamSpec, param: torch.Tensor, dtype: torch.dtype) -> partition.Item:
    dtypes = param.dtype, grad_dtype(param)
    kind = spec.optimizer, spec.shard_gradient, spec.device, dtypes, spec.sparse and spec.name
    return partition.Item(kind, _torch.local(param).numel() * dtype.itemsize)


def _lay_out(
    params: Mapping[str, torch.Tensor], spec: ParamSpec, transport: Transport, in_order: bool
) -> Layout:
    """`spec` is that of any of `params`."""
    shards = transport.size if spec.optimizer or in_order else None
    numels = [_torch.local(param).numel() for param in params.values()]
    offsets, total = partition.place(numels, shards)
    slots, make = [], ShardedSlot if spec.shard_gradient else Slot
    for (name, param), offset, numel in zip(params.items(), offsets, numels, strict=True):
        owned = partition.owned(offset, numel, total, transport.rank if shards else 0, shards or 1)
        slots.append(make(name, param, offset, numel, owned))
    return Layout(slots, total, transport)
