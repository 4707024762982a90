"""Checksums without Triton: hashing Adam's state a tile at a time, while that is in the cache."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from lockstep.kernels.backend import upload
from lockstep.kernels.hashing import digest, host_bytes
from lockstep.kernels.memory import check_addressable
from lockstep.kernels.pieces import Piece


class Checksums:
    """The hashes of some pieces' state, as a step reads it and as it writes it.

    Args:
        runs: All that state, in short tensors, each with the index of its piece. Every instance
            must cut a piece at the same places, and list its runs in the same order.
    """

    def __init__(self, pieces: Sequence[Piece], runs: Sequence[tuple[int, Tensor]]) -> None:
        self._checksums = [piece.checksum for piece in pieces if piece.checksum is not None]
        self._device = pieces[0].weight.device
        self._runs = [run for _, run in runs]
        self._owners = [owner for owner, _ in runs]
        # Distinct odd factors within a piece, or swapping two of its runs would go unseen.
        self._factors, seen = [], collections.Counter[int]()
        for owner in self._owners:
            self._factors.append(2 * seen[owner] + 1)
            seen[owner] += 1
        self._hashes = torch.empty(0)
        self._addresses: list[int] = []
        # Kept, because on a CPU finding a small tensor's memory takes longer than hashing it.
        self._buffers: list[Any] = []

    @contextlib.contextmanager
    def renewing(self, pieces: Sequence[int]) -> Iterator[None]:
        """Around a step of these pieces, which passes each of their runs to `watching`."""
        self._begin()
        yield
        read, written = self._totals(pieces)
        before = torch.stack([self._checksums[index] for index in pieces])
        self._store(pieces, before.sum(1) - read, written)

    @contextlib.contextmanager
    def watching(self, runs: Sequence[int]) -> Iterator[None]:
        """Around a change to these runs."""
        self._hash(runs, 0)
        yield
        self._hash(runs, 1)

    def reset_checksums(self) -> None:
        """Accept the state as it is."""
        self._begin()
        self._hash(range(len(self._runs)), 1)
        pieces = range(len(self._checksums))
        self._store(pieces, *self._totals(pieces))

    def _begin(self) -> None:
        self._hashes = torch.zeros(2, len(self._runs), dtype=torch.int64, device=self._device)
        if self._device.type == "cpu":
            addresses = list(map(Tensor.data_ptr, self._runs))
            if addresses != self._addresses:  # `share_memory_()` moves a tensor.
                check_addressable(self._runs, self._device)
                self._addresses, self._buffers = addresses, list(map(host_bytes, self._runs))

    def _hash(self, runs: Sequence[int], row: int) -> None:
        if self._device.type == "cpu":
            hashes = [xxhash.xxh3_64_intdigest(self._buffers[run]) for run in runs]
            self._hashes.numpy().view(np.uint64)[row, runs] = hashes
        else:
            self._hashes[row, self._upload(runs)] = digest([self._runs[run] for run in runs])

    def _totals(self, pieces: Sequence[int]) -> tuple[Tensor, Tensor]:
        terms = self._hashes * self._upload(self._factors)
        totals = terms.new_zeros(2, len(self._checksums))
        totals = totals.index_add_(1, self._upload(self._owners), terms)[:, self._upload(pieces)]
        return totals[0], totals[1]

    def _store(self, pieces: Sequence[int], residues: Tensor, hashes: Tensor) -> None:
        rows = torch.stack([residues, hashes], dim=1).unbind()
        torch._foreach_copy_([self._checksums[index] for index in pieces], list(rows))

    def _upload(self, numbers: Sequence[int]) -> Tensor:
        return upload(np.array(numbers), torch.int64, self._device)
