"""Moving flat tensors between the ranks of a group.

Each reducer has transports of its own, so it can launch a bucket at any moment of a backward
and never have it matched with another wrapper's collectives, or with the user's.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from lockstep import _torch
from lockstep.comm import streams

_TILE = 1 << 17  # Elements that a thread sums at a time, which then stay in its cache.

# The elements in each rank's part of a tensor, which may be none. None stands for equal parts.
Sizes = list[int] | None
PartsUser = Callable[[Sequence[torch.Tensor]], object]


class Pending(Protocol):
    """An operation under way."""

    def wait(self) -> None:
        """Make the result safe to use: on a GPU, on the current stream, without blocking."""


class AllToAll(Protocol):
    """An operation that brings every rank's copy of this rank's part of a tensor, in rank order."""

    def wait(self, use: PartsUser | None = None) -> None:
        """Wait, and show the parts to `use`, which must not keep or change them, or communicate."""


class Finished:
    """An operation that needs no wait."""

    def wait(self) -> None:
        pass


class Then:
    """An operation followed by some local work."""

    def __init__(self, first: Pending, then: Callable[[], object]) -> None:
        self._first, self._then = first, then

    def wait(self) -> None:
        self._first.wait()
        self._then()


class All:
    """Several operations as one."""

    def __init__(self, operations: Sequence[Pending]) -> None:
        self._operations = operations

    def wait(self) -> None:
        for operation in self._operations:
            operation.wait()


class Parts:
    """An all-to-all whose parts arrive in this rank's own memory."""

    def __init__(self, arrival: Pending, parts: Sequence[torch.Tensor]) -> None:
        self._arrival, self._parts = arrival, parts

    def wait(self, use: PartsUser | None = None) -> None:
        self._arrival.wait()
        if use is not None:
            streams.hold(part for part in self._parts if part.is_cuda)
            use(self._parts)


class Transport:
    """Collectives on contiguous tensors of one device. Every rank gets the same bits.

    No method waits for a peer. This base class has no peers: it serves one rank, and torch's `fake`
    group, where it does the local part of the work alone.

    Attributes:
        bytes_sent: This rank's share of the least traffic that its collectives so far can take.
    """

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.bytes_sent = 0

    def buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Uninitialized memory that this transport reduces fastest. All ranks ask together.

        It is for scratch only: a forked child may share it, where it would expect a copy.
        """
        return torch.empty(numel, dtype=dtype, device=self.device)

    def mine(self, flat: torch.Tensor, sizes: Sizes = None) -> torch.Tensor:
        """This rank's part of a 1-D tensor."""
        width = sizes[self.rank] if sizes else flat.numel() // self.size
        start = sum(sizes[: self.rank]) if sizes else self.rank * width
        return flat[start : start + width]

    def parts(self, flat: torch.Tensor, sizes: Sizes = None) -> list[torch.Tensor]:
        """Each rank's part of `flat`."""
        return list(flat.split(sizes) if sizes else flat.view(self.size, flat.numel() // self.size))

    def all_reduce_mean(self, flat: torch.Tensor) -> Pending:
        """Replace `flat` by its mean over the ranks."""
        with self._sending("lockstep::all_reduce", 2 * flat.nbytes * (self.size - 1) // self.size):
            return self._all_reduce(flat, mean=True)

    def all_reduce(self, flat: torch.Tensor) -> Pending:
        """Replace `flat` by its sum over the ranks."""
        with self._sending("lockstep::all_reduce", 2 * flat.nbytes * (self.size - 1) // self.size):
            return self._all_reduce(flat, mean=False)

    def reduce_scatter(self, out: torch.Tensor, flat: torch.Tensor, sizes: Sizes = None) -> Pending:
        """Put this rank's part of the mean of `flat` in `out`. `flat` may be overwritten."""
        with self._sending("lockstep::reduce_scatter", flat.nbytes - self._own_bytes(flat, sizes)):
            return self._reduce_scatter(out, flat, sizes)

    def all_gather(self, flat: torch.Tensor, sizes: Sizes = None) -> Pending:
        """Fill each part of `flat` from the rank that owns it."""
        with self._sending("lockstep::all_gather", self._own_bytes(flat, sizes) * (self.size - 1)):
            return self._all_gather(flat, sizes)

    def all_to_all(self, flat: torch.Tensor, sizes: Sizes = None) -> AllToAll:
        """Send each rank its part of `flat`, which must stay as it is until the wait."""
        with self._sending("lockstep::all_to_all", flat.nbytes - self._own_bytes(flat, sizes)):
            return self._all_to_all(flat, sizes)

    def broadcast(self, flat: torch.Tensor, source: int) -> Pending:
        """Copy `flat` from the group rank `source`."""
        with self._sending("lockstep::broadcast", flat.nbytes * (self.size - 1) // self.size):
            return self._broadcast(flat, source)

    def _sending(self, name: str, nbytes: int) -> AbstractContextManager[object]:
        self.bytes_sent += nbytes
        return _torch.profiled(name)

    def _own_bytes(self, flat: torch.Tensor, sizes: Sizes) -> int:
        return sizes[self.rank] * flat.itemsize if sizes else flat.nbytes // self.size

    # What subclasses replace.

    def _all_reduce(self, flat: torch.Tensor, mean: bool) -> Pending:
        return Finished()

    def _reduce_scatter(self, out: torch.Tensor, flat: torch.Tensor, sizes: Sizes) -> Pending:
        out.copy_(self.mine(flat, sizes))
        return Finished()

    def _all_gather(self, flat: torch.Tensor, sizes: Sizes) -> Pending:
        return Finished()

    def _all_to_all(self, flat: torch.Tensor, sizes: Sizes) -> AllToAll:
        return Parts(Finished(), [self.mine(flat, sizes)] * self.size)

    def _broadcast(self, flat: torch.Tensor, source: int) -> Pending:
        return Finished()


def add_up(parts: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], divisor: int) -> None:
    """Fill `targets` with the sum of `parts` over `divisor`, in order and in fp32 at least.

    All are 1-D and alike. A target may be one of the parts.
    """
    first = targets[0]
    narrow = first.dtype in (torch.float16, torch.bfloat16)
    scratch = None
    if narrow or any(first is part for part in parts[1:]):
        scratch = first.new_empty(0, dtype=torch.float32 if narrow else first.dtype)
    for row in tiles([*parts, *targets]):
        _add_tile(row[: len(parts)], row[len(parts) :], divisor, scratch)


def tiles(runs: Sequence[torch.Tensor]) -> Iterable[Sequence[torch.Tensor]]:
    """Runs of one length, cut alike into pieces that stay in a CPU's cache."""
    tile = _TILE * torch.get_num_threads()
    if runs[0].numel() <= tile or not runs[0].is_cpu:
        return [runs]
    return zip(*(run.split(tile) for run in runs), strict=True)


def _add_tile(
    parts: Sequence[torch.Tensor],
    targets: Sequence[torch.Tensor],
    divisor: int,
    scratch: torch.Tensor | None,
) -> None:
    if scratch is None:
        total, *targets = targets
        if divisor > 1:  # Divide first: a sum can overflow where the mean does not.
            torch.div(parts[0], _scalar(divisor, total.dtype), out=total)
        else:
            total.copy_(parts[0])
    else:
        total = scratch.resize_(parts[0].shape).copy_(parts[0])
        if divisor > 1:
            total.div_(_scalar(divisor, total.dtype))
    for part in parts[1:]:
        if divisor == 1:
            total.add_(part)
        elif divisor & (divisor - 1):  # The inverse is not exact.
            total.addcdiv_(part, _scalar(divisor, total.dtype).to(total.device))
        else:
            total.add_(part, alpha=1 / divisor)
    for target in targets:
        target.copy_(total)


@functools.cache
def _scalar(value: int, dtype: torch.dtype) -> torch.Tensor:
    """torch takes longer to wrap a number than to divide a small tensor by it."""
    return torch.tensor(value, dtype=dtype, device="cpu")


def as_real(flat: torch.Tensor) -> torch.Tensor:
    """`flat` with complex numbers as pairs, which is how back ends can add them."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def in_bytes(sizes: Sizes, flat: torch.Tensor) -> list[int]:
    """The sizes of the parts of `as_bytes(flat)`; none for equal parts."""
    return [size * flat.itemsize for size in sizes or ()]


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    """`flat` as bytes, which every back end can move whatever the dtype."""
    return flat.view(-1).view(torch.uint8)
