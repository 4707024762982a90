"""A 64-bit digest of each tensor's bits."""

import ctypes
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from lockstep.kernels import backend
from lockstep.kernels.constants import DIGEST_TILE_BYTES, FEW, MIX_A, MIX_B, OPAQUE, STRIDE
from lockstep.kernels.memory import check_addressable, densified, flat, is_dense

Numbers = tuple[int, ...]

_nbytes = operator.attrgetter("nbytes")
# For NumPy, which takes as many words at a time as stay in a CPU's cache.
_STRIDES = (np.arange(1, 2**14 + 1, dtype=np.int64) * STRIDE).view(np.uint64)
_MULTIPLIERS, _HALF = np.array([MIX_A, MIX_B], dtype=np.int64).view(np.uint64), np.uint64(32)


def digest(tensors: Sequence[Tensor]) -> Tensor:
    """One int64 for each tensor, on the device that they share.

    Dense tensors are read in memory order, others in logical order. CPUs use XXH3. GPUs add up
    `mix(word + position * STRIDE)` over the 64-bit words; `mix` is a bijection, so a change
    within one word always changes the sum. Digests from a CPU and a GPU cannot be compared.
    """
    return Hasher(tensors)() if tensors else torch.empty(0, dtype=torch.int64, device="cpu")


class Hasher:
    """`digest` of the same tensors again and again, for as long as their layouts stay."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._device = tensors, tensors[0].device
        self._dense = all(map(Tensor.is_contiguous, tensors)) or all(map(is_dense, tensors))
        self._sizes = tuple(map(_nbytes, tensors))

    def __call__(self) -> Tensor:
        tensors, device = self._tensors if self._dense else densified(self._tensors), self._device
        if backend.uses_triton(device):
            return _on_triton(tensors, self._sizes, None)
        check_addressable(tensors, device)
        if device.type == "cpu":
            hashes = [xxhash.xxh3_64_intdigest(host_bytes(tensor)) for tensor in tensors]
            return torch.from_numpy(np.array(hashes, dtype=np.uint64).view(np.int64))
        return torch.stack([digest_aten(tensor) for tensor in tensors])


def host_bytes(tensor: Tensor) -> Any:
    """The memory of a dense CPU tensor as a buffer, valid while the tensor lives."""
    # Tensor.numpy() is several times slower, lacks bf16 and forbids resizing the storage after.
    size = tensor.nbytes
    return _buffer_type(size).from_address(tensor.data_ptr()) if size else b""


@functools.lru_cache(maxsize=4096)
def _buffer_type(size: int) -> Any:
    return ctypes.c_char * size


class TritonHasher:
    """Takes the `digest` of tensors of these sizes in bytes, or with `origins` `part_digests`.

    It is made and called while `stream` is the current one.
    """

    def __init__(
        self, sizes: Numbers, origins: Numbers | None, device: torch.device, stream: int
    ) -> None:
        from lockstep.kernels import triton_hash

        self._device, self._launch = device, backend.launcher_for(device, stream)
        self._tiles = sum(-(-size // DIGEST_TILE_BYTES) for size in sizes)
        self._table: backend.TensorTable | None = None
        self._layout: tuple[Any, ...]
        if origins is None and len(sizes) <= FEW:  # Such as a batch, of new shapes each time.
            self._kernel, self._padding = triton_hash.digest_few, [OPAQUE] * (FEW - len(sizes))
            self._layout = ((*[OPAQUE + 2 * size for size in sizes], *self._padding),)
        else:
            table = self._table = backend.TensorTable(sizes, DIGEST_TILE_BYTES, device)
            self._kernel = triton_hash.digest_parts if origins else triton_hash.digest_tiles
            self._layout = table.sizes, table.owners, table.firsts
            self._layout += (backend.upload(origins, torch.int64, device),) if origins else ()

    def __call__(self, tensors: Sequence[Tensor], out: Tensor, row: int) -> None:
        """Add the digests of dense, addressable tensors to the zeros in `out[row:]`."""
        if not self._tiles:
            return
        with backend.launching_on(self._device):
            if self._table:
                where: Any = self._table.pointers(tensors)
            else:
                where = (*[OPAQUE + 2 * tensor.data_ptr() for tensor in tensors], *self._padding)
            args = where, *self._layout, out, row
            self._launch(self._kernel, None, self._tiles, *args, num_warps=8)


_triton_hasher = functools.lru_cache(maxsize=256)(TritonHasher)


def _on_triton(tensors: Sequence[Tensor], sizes: Numbers, origins: Numbers | None) -> Tensor:
    device = tensors[0].device
    if len(tensors) <= FEW:  # A table checks new addresses itself.
        check_addressable(tensors, device)
    out = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    _triton_hasher(sizes, origins, device, backend.stream_of(device))(tensors, out, 0)
    return out


def part_digests(parts: Sequence[Tensor], origins: Sequence[int]) -> Tensor:
    """Digests that add up to the same, on any device and however a tensor has been cut.

    Each is the GPU's sum over the words of a dense part, which begins `origin` bytes into its
    tensor. Origins are multiples of 8.
    """
    device, parts = parts[0].device, densified(parts)
    if backend.uses_triton(device):
        return _on_triton(parts, tuple(map(_nbytes, parts)), tuple(origins))
    check_addressable(parts, device)
    if device.type == "cpu":
        sums = list(map(_sum_words_numpy, parts, origins))
        return torch.from_numpy(np.array(sums, dtype=np.uint64).view(np.int64))
    return torch.stack(list(map(_sum_words_aten, parts, origins)))


def _sum_words_numpy(part: Tensor, origin: int) -> int:
    data, total = np.frombuffer(host_bytes(part), np.uint8), 0
    for start in range(0, len(data), _STRIDES.nbytes):
        run = data[start : start + _STRIDES.nbytes]
        words = (np.pad(run, (0, -len(run) % 8)) if len(run) % 8 else run).view(np.uint64)
        x = words + _STRIDES[: len(words)]
        x += np.uint64((origin + start) // 8 * STRIDE % 2**64)
        for multiplier in _MULTIPLIERS:
            x ^= x >> _HALF
            x *= multiplier
        x ^= x >> _HALF
        total += int(x.sum())
    return total % 2**64


def digest_aten(tensor: Tensor, chunk: int = 1 << 25) -> Tensor:
    """The Triton kernel's digest in ATen, so that a rank without Triton agrees with its peers."""
    size = torch.full((), tensor.nbytes, dtype=torch.int64, device=tensor.device)
    return _mix(size) + _sum_words_aten(tensor, 0, chunk)


def _sum_words_aten(tensor: Tensor, origin: int, chunk: int = 1 << 25) -> Tensor:
    data = flat(tensor).view(torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    for start in range(0, len(data), chunk):
        part = data[start : start + chunk]
        words = total.new_zeros(-(-len(part) // 8))
        words.view(torch.uint8)[: len(part)] = part
        position = torch.arange(len(words), device=data.device) + ((origin + start) // 8 + 1)
        total += _mix(words + position * STRIDE).sum()
    return total


def _mix(x: Tensor) -> Tensor:
    for multiplier in (MIX_A, MIX_B):
        x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * multiplier
    return x ^ ((x >> 32) & 0xFFFFFFFF)
