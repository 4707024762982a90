"""The part of a tensor that one rank holds, and its cutting into boxes.

A sharded optimizer owns flat runs in memory order, which depend on buckets and memory formats.
A checkpoint holds boxes in the whole tensor's own coordinates, which depend on neither.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _torch

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A block of a rank's local tensor that is also one run of its memory."""

    run: range
    offsets: Shape
    sizes: Shape


class Region(NamedTuple):
    """Which elements of a tensor a rank holds."""

    shape: Shape  # Of the whole tensor.
    origin: Shape  # Where the local tensor begins in it: zeros, unless it is a DTensor.
    sizes: Shape  # Of the local tensor.
    order: Shape  # Its dimensions, from the slowest in memory to the fastest.
    span: range  # The elements held, counted in that order.

    @classmethod
    def of(cls, tensor: Tensor) -> "Region":
        local = _torch.local(tensor)
        strides = local.stride()
        order = tuple(sorted(range(local.dim()), key=lambda dim: -strides[dim]))
        origin = _torch.shard_origin(tensor)
        return cls(tuple(tensor.shape), origin, tuple(local.shape), order, range(local.numel()))

    def boxes(self, run: range, most: int | None = None) -> Iterator[Box]:
        """Boxes of at most `most` elements that tile `run`."""
        sizes = [self.sizes[dim] for dim in self.order]
        strides = [math.prod(sizes[level + 1 :]) for level in range(len(sizes))]
        start = run.start
        while start < run.stop:
            room = min(run.stop - start, most or len(run))
            offsets, extents, count = [0] * len(sizes), [1] * len(sizes), 1
            grown = False
            for dim, size, stride in zip(self.order, sizes, strides, strict=True):
                offsets[dim] = start // stride % size
                if grown:
                    extents[dim] = size
                elif start % stride == 0 and stride <= room:
                    extents[dim] = min(room // stride, size - offsets[dim])
                    count, grown = extents[dim] * stride, True
            yield Box(range(start, start + count), tuple(offsets), tuple(extents))
            start += count

    def place(self, box: Box) -> Shape:
        """Where `box` begins in the whole tensor."""
        return tuple(map(operator.add, self.origin, box.offsets))

    def within(self, box: Box) -> slice:
        """Where `box` lies in a flat tensor that holds the span."""
        return slice(box.run.start - self.span.start, box.run.stop - self.span.start)

    def shaped(self, box: Box, run: Tensor) -> Tensor:
        """A view of the box's flat `run` that is indexed like the tensor."""
        inverse = [self.order.index(dim) for dim in range(len(self.order))]
        if inverse == sorted(inverse):
            return run.view(box.sizes)
        return run.view([box.sizes[dim] for dim in self.order]).permute(inverse)


@dataclasses.dataclass(frozen=True)
class Part:
    """What a rank can write of one tensor.

    Attributes:
        read: The values in a box. They may be computed on demand.
        witnesses: Existing tensors that settle those values, for comparing ranks.
        peers: The ranks that hold the rest of the tensor.
    """

    region: Region
    dtype: torch.dtype
    read: Callable[[Box], Tensor]
    witnesses: Sequence[Tensor]
    peers: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Part":
        local = _torch.local(tensor).detach().resolve_conj().resolve_neg()

        def read(box: Box) -> Tensor:
            return block(local, box.offsets, box.sizes)

        return cls(Region.of(tensor), tensor.dtype, read, [local], peers_of(tensor))


def peers_of(tensor: Tensor) -> tuple[int, ...]:
    """The ranks with which this one splits a DTensor."""
    groups = _torch.shard_groups(tensor)
    return tuple(rank for group in groups for rank in dist.get_process_group_ranks(group))


def block(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True))]
