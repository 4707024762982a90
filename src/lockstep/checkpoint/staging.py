"""Bringing a rank's share into host memory: a chunk at a time, or all of it for a later write."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.checkpoint.offers import Key
from lockstep.checkpoint.parts import Box, Part, Shape

# Reading a chunk takes a few temporaries of its size, so it is a small share of what a rank holds.
_CHUNKS_A_RANK = 256
_CHUNK_BYTES = range(1 << 16, 1 << 23)
_CHUNKS_A_BLOCK = 16
_ALIGNMENT = 64


class Staged(NamedTuple):
    """A box of a tensor, as the bytes to write."""

    offsets: Shape
    sizes: Shape
    raw: Tensor


class Stream:
    """Reads each chunk when it is asked for, into one buffer."""

    def __init__(self, parts: Mapping[Key, Part]) -> None:
        self._parts = parts
        held = sum(len(part.region.span) * part.dtype.itemsize for part in parts.values())
        most = min(max(held // _CHUNKS_A_RANK, _CHUNK_BYTES.start), _CHUNK_BYTES.stop)
        self._most = 1 << most.bit_length() - 1
        self._buffer = torch.empty(self._most, dtype=torch.uint8, device="cpu")

    def take(self, runs: Iterable[tuple[Key, range]]) -> None:
        """These may be asked for."""

    def finish(self) -> None:
        """No others will be."""

    def chunks(self, key: Key, run: range) -> Iterator[Staged]:
        """The chunks of a run of this rank's part of `key`. Each is valid until the next."""
        part = self._parts[key]
        for box in part.region.boxes(run, self._most // part.dtype.itemsize):
            yield self._stage(part, box)

    def _stage(self, part: Part, box: Box) -> Staged:
        raw = self._buffer[: len(box.run) * part.dtype.itemsize]
        raw.view(part.dtype).view(box.sizes).copy_(part.read(box))
        return Staged(part.region.place(box), box.sizes, raw)


class Snapshot(Stream):
    """Copies chunks ahead, so that training can go on. A GPU's go to pinned memory."""

    def __init__(self, parts: Mapping[Key, Part]) -> None:
        super().__init__(parts)
        self._taken: dict[Key, list[Staged]] = {}
        self._devices: set[torch.device] = set()
        self._block_bytes = _CHUNKS_A_BLOCK * self._most
        self._blocks: list[Tensor] = []
        self._used = self._block_bytes  # Of the last block.

    def take(self, runs: Iterable[tuple[Key, range]]) -> None:
        """Start copying those of `runs` whose keys have not been taken."""
        for key, run in runs:
            if key not in self._taken:
                self._taken[key] = list(super().chunks(key, run))

    def finish(self) -> None:
        """Wait for the copies, and let go of the state."""
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()
        self._parts = {}
        # The writer must not free pinned memory: that calls CUDA, perhaps during a graph's capture.
        _last_blocks[:] = self._blocks

    def chunks(self, key: Key, run: range) -> Iterator[Staged]:
        return iter(self._taken.pop(key))

    def _stage(self, part: Part, box: Box) -> Staged:
        values, nbytes = part.read(box), len(box.run) * part.dtype.itemsize
        if values.is_cuda:
            self._devices.add(values.device)
            raw = self._pinned(nbytes)
        else:
            raw = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        raw.view(part.dtype).view(box.sizes).copy_(values, non_blocking=values.is_cuda)
        return Staged(part.region.place(box), box.sizes, raw)

    def _pinned(self, nbytes: int) -> Tensor:
        """torch rounds a pinned allocation up to a power of two, so chunks share blocks."""
        if self._used + nbytes > self._block_bytes:
            block = _last_blocks.pop() if _last_blocks else None
            if block is None or len(block) != self._block_bytes:
                block = torch.empty(
                    self._block_bytes, dtype=torch.uint8, device="cpu", pin_memory=True
                )
            self._blocks.append(block)
            self._used = 0
        start, self._used = self._used, self._used + nbytes + -nbytes % _ALIGNMENT
        return self._blocks[-1][start : start + nbytes]


# The pinned blocks of the last snapshot, which the next one takes over.
_last_blocks: list[Tensor] = []
