"""Moving flat tensors between the ranks of a group.

Each reducer has transports of its own, so its buckets can leave at any moment of a backward without
being mistaken for another wrapper's, or for the user's collectives.
"""

from collections.abc import Callable
from typing import Protocol

import torch


class Pending(Protocol):
    """An operation under way."""

    def wait(self) -> None:
        """Make the result safe to use: on a GPU, on the current stream, without blocking."""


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


class Transport:
    """Collectives on contiguous tensors of one device. Every rank gets the same bits.

    No method waits for a peer. This base class has no peers: it serves one rank, and torch's `fake`
    group, where it does the local part of the work alone.
    """

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device

    def buffer(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Uninitialized memory that this transport moves fastest. All ranks ask together."""
        return torch.empty(numel, dtype=dtype, device=self.device)

    def mine(self, flat: torch.Tensor) -> torch.Tensor:
        """This rank's part of `flat`, whose length the group's size divides."""
        return flat.view(self.size, -1)[self.rank]

    def average(self, flat: torch.Tensor) -> Pending:
        """Replace `flat` by its mean over the ranks."""
        return Finished()

    def add(self, flat: torch.Tensor) -> Pending:
        """Replace `flat` by its sum over the ranks."""
        return Finished()

    def average_scatter(self, out: torch.Tensor, flat: torch.Tensor) -> Pending:
        """Put this rank's part of the mean of `flat` in `out`. `flat` may be overwritten."""
        out.copy_(self.mine(flat))
        return Finished()

    def gather(self, flat: torch.Tensor) -> Pending:
        """Fill each part of `flat` from the rank that owns it."""
        return Finished()

    def exchange(self, out: torch.Tensor, flat: torch.Tensor) -> Pending:
        """Fill part `r` of `out` with rank `r`'s copy of this rank's part of `flat`."""
        out.copy_(flat)
        return Finished()

    def broadcast(self, flat: torch.Tensor, source: int) -> Pending:
        """Copy `flat` from the group rank `source`."""
        return Finished()


def as_real(flat: torch.Tensor) -> torch.Tensor:
    """`flat` with complex numbers as pairs, which is how back ends can add them."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    """`flat` as bytes, which every back end can move whatever the dtype."""
    return flat.view(-1).view(torch.uint8)
