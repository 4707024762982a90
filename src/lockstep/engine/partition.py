"""Which tensors share a bucket, and which rank owns which elements. It never communicates."""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lockstep import _torch, kernels
from lockstep.comm.transport import Sizes, Transport

# Tensors and shards start at multiples of this many elements in a sharded bucket. That keeps
# weights aligned for cuBLAS, and shard borders at the same marks within a tensor on any world size.
ALIGNMENT = 128

DEFAULT_CAP = 25 << 20
_FIRST_CAP = 1 << 20  # A small first bucket gets the network going early.
_LARGEST_CAP = 128 << 20


class Item(NamedTuple):
    """A tensor to be placed. Only items of the same kind share a bucket."""

    kind: Hashable
    nbytes: int


@dataclass(eq=False)
class Slot:
    """One parameter's place in a flat buffer."""

    name: str
    param: torch.Tensor
    offset: int
    numel: int
    owned: range  # The elements that this rank steps, in memory order.

    def view_in(self, flat: torch.Tensor) -> torch.Tensor:
        """This parameter's part of such a buffer, in its shape and memory format."""
        like, part = _torch.local(self.param), flat[self.offset : self.offset + self.numel]
        dense = kernels.is_dense(like)
        return part.as_strided(like.shape, like.stride()) if dense else part.view(like.shape)


class Layout(NamedTuple):
    """Where one bucket's parameters lie. A sharded optimizer lays its weights out alike."""

    slots: Sequence[Slot]
    numel: int
    transport: Transport
    sizes: Sizes  # Of the ranks' parts.


def default_caps(gpu_bytes: int) -> tuple[int, ...]:
    """Bucket sizes for a model with this many bytes of gradients on a GPU.

    Each bucket there costs the host several launches, so a large model gets about eight. A small
    one in front of those would keep the network busy for no time worth having.
    """
    if (eighth := gpu_bytes // 8) <= DEFAULT_CAP:
        return _FIRST_CAP, DEFAULT_CAP
    return (min(eighth, _LARGEST_CAP),)


def assign(items: Sequence[Item], caps: Sequence[int]) -> list[list[int]]:
    """Group the items' indices into buckets, last item first, as backward tends to reach them.

    The n-th bucket holds at most `caps[n]` bytes, or one item; the last cap repeats.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index in reversed(range(len(items))):
        kind, nbytes = items[index]
        bucket, room = filling.get(kind, (None, 0))
        if bucket is None or nbytes > room:
            bucket, room = [], caps[min(len(buckets), len(caps) - 1)]
            buckets.append(bucket)
        bucket.append(index)
        filling[kind] = bucket, room - nbytes
    return sorted(buckets, key=lambda bucket: -bucket[-1])


def place(numels: Sequence[int], shards: int | None) -> tuple[list[int], int]:
    """Each tensor's offset in a flat buffer, and its length. `shards=None` packs without gaps."""
    alignment = 1 if shards is None else ALIGNMENT
    offsets, end = [], 0
    for numel in numels:
        offsets.append(end)
        end += _round_up(numel, alignment)
    return offsets, _round_up(max(end, 1), alignment * (shards or 1))


def owned(offset: int, numel: int, total: int, rank: int, shards: int) -> range:
    """The elements, counted from its own start, that `rank` owns of the tensor at `offset`."""
    width = total // shards
    first = rank * width - offset
    return range(numel)[max(first, 0) : max(first + width, 0)]


def owners(costs: Sequence[int], ranks: int) -> list[int]:
    """A rank for each tensor that is stepped whole: the dearest first, to the least loaded.

    Equal costs go round the ranks in turn, so the owners within a bucket differ.
    """
    loads, found = [(0, rank) for rank in range(ranks)], [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, found[index] = loads[0]
        heapq.heapreplace(loads, (load + costs[index], found[index]))
    return found


def place_whole(
    numels: Sequence[int], owned_by: Sequence[int], ranks: int
) -> tuple[list[int], list[int]]:
    """Each tensor's offset in a flat buffer that is in rank order, and each rank's length."""
    offsets, sizes = [0] * len(numels), [0] * ranks
    for index in sorted(range(len(numels)), key=owned_by.__getitem__):
        offsets[index] = sum(sizes)
        sizes[owned_by[index]] += _round_up(max(numels[index], 1), ALIGNMENT)
    return offsets, sizes


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
