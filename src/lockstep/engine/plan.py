"""A reducer's buckets and the order in which they leave, as all ranks have agreed on them."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.connect import Transports
from lockstep.comm.streams import Producers
from lockstep.engine import layout
from lockstep.engine.bucket import Bucket, Slot
from lockstep.engine.norms import Norms
from lockstep.engine.ordered import OrderedBucket, OrderedShardedBucket
from lockstep.engine.precision import Precision, grad_dtype
from lockstep.engine.schedule import Schedule
from lockstep.engine.shard import ShardedSlot
from lockstep.engine.sharded_bucket import ShardedBucket
from lockstep.engine.standin import StandIn


class Entry(NamedTuple):
    """A parameter to be placed."""

    name: str
    param: torch.Tensor
    sharder: Any  # The reducer of the sharded optimizer that steps it, if there is one.
    sparse: bool
    shard_gradient: bool


class Plan:
    """Buckets, in launch order. Making one is a collective."""

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.slots: dict[int, Slot] = {}  # By the id of the parameter.
        self.producers: dict[torch.device, Producers] = {}
        self.norms: Norms | None = None
        self.sharded: list[ShardedBucket] = []
        # Each sharded optimizer's buckets, in an order that does not change.
        self.stepped_by: weakref.WeakKeyDictionary[Any, list[Bucket]] = weakref.WeakKeyDictionary()
        self.in_order = 0  # How many buckets may leave during backward.
        self.ordered = False  # Whether the order comes from a real backward.

    @classmethod
    def build(
        cls,
        entries: Sequence[Entry],
        caps: Sequence[int],
        channel: Channel,
        transports: Transports,
        in_order_of: Schedule | None,
        precision: Precision,
    ) -> "Plan":
        """Lay `entries` out in buckets of at most `caps` bytes, if any are given.

        With `in_order_of`, they sum that schedule's micro-batches in a fixed order.
        """
        plan = cls()
        dtypes = [precision.on_the_wire(e.param) for e in entries]
        items = list(map(_item, entries, dtypes))
        on_gpu = (
            i.nbytes for i, e in zip(items, entries, strict=True) if e.param.device.type == "cuda"
        )
        for indices in layout.assign(items, caps or layout.default_caps(sum(on_gpu))):
            plan._add([entries[i] for i in indices], transports, dtypes[indices[0]], in_order_of)
        plan.arrange(plan.buckets)
        if plan.sharded:
            slots = [slot for bucket in plan.sharded for slot in bucket.slots]
            plan.norms = Norms(slots, channel, plan.sharded[0].transport)
            plan.norms.exact = in_order_of is not None
        return plan

    @property
    def on_gpu(self) -> bool:
        """Whether a launched bucket occupies a GPU until the other ranks launch it too."""
        return any(device.type == "cuda" for device in self.producers)

    def arrange(self, buckets: Sequence[Bucket]) -> None:
        """Set the order of launches."""
        self.buckets = sorted(buckets, key=lambda bucket: bucket.on_demand)
        self.in_order = sum(not bucket.on_demand for bucket in buckets)
        for position, bucket in enumerate(self.buckets):
            bucket.position, bucket.last = position, position == self.in_order - 1

    def learn_order(self, channel: Channel, finishing: Sequence[Slot], leader: int) -> None:
        """Launch buckets in the order that the leader's backward filled them. A collective."""
        filled = {slot.bucket.position: tick for tick, slot in enumerate(finishing)}
        order = sorted(range(len(self.buckets)), key=lambda old: filled.get(old, len(finishing)))
        message = torch.tensor(order, dtype=torch.int64, device="cpu")
        if not channel.alone:
            channel.share(message, leader)
        self.arrange([self.buckets[position] for position in message.tolist()])
        self.ordered = True

    def _add(
        self,
        entries: Sequence[Entry],
        transports: Transports,
        dtype: torch.dtype,
        schedule: Schedule | None,
    ) -> None:
        sharder, device = entries[0].sharder, entries[0].param.device
        bucket: Bucket
        if entries[0].shard_gradient:
            slots = [ShardedSlot(entry.name, entry.param, StandIn) for entry in entries]
            if schedule:
                bucket = OrderedShardedBucket(slots, transports[device], dtype, schedule)
            else:
                bucket = ShardedBucket(slots, transports[device], dtype)
            self.sharded.append(bucket)
        else:
            whole = [Slot(entry.name, entry.param) for entry in entries]
            if schedule:
                bucket = OrderedBucket(whole, transports[device], dtype, schedule)
            else:
                bucket = Bucket(whole, transports[device], dtype, sharded_state=bool(sharder))
            bucket.on_demand = entries[0].sparse
        bucket.producers = self.producers.setdefault(device, bucket.producers)
        self.buckets.append(bucket)
        self.slots.update({id(slot.param): slot for slot in bucket.slots})
        if sharder:
            self.stepped_by.setdefault(sharder, []).append(bucket)


def _item(entry: Entry, dtype: torch.dtype) -> layout.Item:
    param = entry.param
    kind = (
        entry.sharder,
        entry.shard_gradient,
        param.device,
        param.dtype,
        grad_dtype(param),
        entry.sparse and entry.name,
    )
    return layout.Item(kind, _torch.local(param).numel() * dtype.itemsize)
