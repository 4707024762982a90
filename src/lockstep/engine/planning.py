"""Making a bucket plan: the ranks check that they have the same model, and lay it out alike."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.comm import kernel_choice
from lockstep.comm.channel import Channel
from lockstep.comm.connect import Transports
from lockstep.comm.streams import Producers
from lockstep.comm.transport import Transport
from lockstep.engine import partition
from lockstep.engine.buckets import AllReduce, Bucket, ReduceScatter, SumInOrder
from lockstep.engine.partition import Layout, Slot
from lockstep.engine.plan import Plan
from lockstep.engine.precision import wire_dtype
from lockstep.engine.shard_norms import ShardNorms
from lockstep.engine.sharded_grad import ShardedGrad
from lockstep.engine.shards import Shard, ShardedSlot
from lockstep.params import masters, placement, registry
from lockstep.params.changes import grad_dtype
from lockstep.params.parameter_set import ParameterSet, ParamSpec, Tensors, shape_of


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a reducer is built with.

    Attributes:
        bucket_caps: The most bytes in the first bucket, the second, and so on. The last repeats.
        shard_grads: None for a wrapper's reducer; else the argument of its sharded optimizer.
        of_experts: Whether it averages over only those ranks of `group` that hold copies.
    """

    group: dist.ProcessGroup | None
    on_divergence: str
    bucket_caps: tuple[int, ...] = ()
    reduce_dtype: torch.dtype | None = None
    reproducible: bool = False
    shard_grads: bool | None = None
    of_experts: bool = False

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()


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
    hooked: bool,
    settle: Callable[[], Callable[[], None] | None],
) -> Plan:
    """Put into buckets what any rank trains. A collective. `settle` is for `Shard`."""
    placement.require_replicated(params.owned, channel.ranks)  # Some may be sharded by now.
    if not channel.alone:
        kernel_choice.agree(
            {spec.device for spec in params.specs}, channel.ranks, channel.all_gather
        )
    needed = channel.all_reduce_bytes(bytes(spec.trainable for spec in params.specs))
    params.mark_trainable(list(itertools.compress(params.owned, needed)))
    # One rank shards nothing, unless it has to compute exactly what several would.
    sharding = channel.size > 1 or settings.reproducible
    if not (sharding or hooked):
        return Plan(params.specs)
    specs = [
        spec if sharding else spec._replace(optimizer=None, shard_gradient=False, whole_cost=0)
        for spec in params.specs
        if spec.trainable
    ]
    tensors = [params.owned[spec.name] for spec in specs]
    wire = (settings.reduce_dtype, channel.size, settings.reproducible)
    dtypes = [wire_dtype(param, *wire) for param in tensors]
    items = list(map(_item, specs, tensors, dtypes))
    on_gpu = sum(item.nbytes for item, param in zip(items, tensors, strict=True) if param.is_cuda)
    producers = {spec.device: Producers(spec.device) for spec in specs}
    whole = {spec.name: spec.whole_cost for spec in specs if spec.whole_cost}
    owners = dict(zip(whole, partition.owners(list(whole.values()), channel.size), strict=True))
    dense: list[Bucket] = []
    sparse: list[Bucket] = []
    sharded = []
    layouts: dict[object, list[Layout]] = {}
    for indices in partition.assign(items, settings.bucket_caps or partition.default_caps(on_gpu)):
        spec, transport = specs[indices[0]], transports[specs[indices[0]].device]
        named = {specs[index].name: tensors[index] for index in indices}
        if spec.whole_cost:
            layout = _lay_out_whole(named, spec, transport, owners)
        else:
            layout = _lay_out(named, spec, transport, settings.reproducible)
        flat, shard = transport.buffer(layout.numel, dtypes[indices[0]]), None
        if spec.shard_gradient:
            slots = [slot for slot in layout.slots if isinstance(slot, ShardedSlot)]
            sizes = layout.sizes or [layout.numel // transport.size] * transport.size
            values, first = flat.new_zeros(sizes[transport.rank]), sum(sizes[: transport.rank])
            shard = Shard(slots, values, first, ShardedGrad, settle)
            sharded += slots
        reduction = SumInOrder if settings.reproducible else ReduceScatter if shard else AllReduce
        bucket = Bucket(layout, flat, producers[spec.device], reduction(), shard)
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
    sharding = spec.optimizer, spec.shard_gradient, bool(spec.whole_cost)
    kind = sharding, spec.device, dtypes, spec.sparse and spec.name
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
    return Layout(slots, total, transport, None)


def _lay_out_whole(
    params: Mapping[str, torch.Tensor],
    spec: ParamSpec,
    transport: Transport,
    owners: Mapping[str, int],
) -> Layout:
    """Likewise, with each tensor in the part of its owner, so that the parts differ in size."""
    numels = [param.numel() for param in params.values()]
    offsets, sizes = partition.place_whole(numels, [owners[n] for n in params], transport.size)
    slots, make = [], ShardedSlot if spec.shard_gradient else Slot
    for (name, param), offset, numel in zip(params.items(), offsets, numels, strict=True):
        owned = range(numel * (owners[name] == transport.rank))
        slots.append(make(name, param, offset, numel, owned))
    return Layout(slots, sum(sizes), transport, sizes)
