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
from lockstep.kernels.constants import MIX_A, MIX_B, STRIDE
from lockstep.kernels.memory import check_addressable, densified, flat, is_dense

_nbytes = operator.attrgetter("nbytes")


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
            return _digest_triton(tensors, self._sizes, device)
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


def _digest_triton(tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> Tensor:
    from lockstep.kernels import triton_hash

    table = backend.table_for(sizes, triton_hash.TILE_BYTES.value, device)
    out = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    if table.tiles:
        with backend.launching_on(device):
            layout = table.pointers(tensors), table.sizes, table.owners, table.firsts
            table.launch(triton_hash.digest_tiles, None, table.tiles, *layout, out, num_warps=8)
    return out


def digest_aten(tensor: Tensor, chunk: int = 1 << 25) -> Tensor:
    """The Triton kernel's digest in ATen, so that a rank without Triton agrees with its peers."""
    data = flat(tensor).view(torch.uint8)
    total = torch.full((), len(data), dtype=torch.int64, device=data.device)
    total = _mix(total)
    for start in range(0, len(data), chunk):
        part = data[start : start + chunk]
        words = total.new_zeros(-(-len(part) // 8))
        words.view(torch.uint8)[: len(part)] = part
        position = torch.arange(len(words), device=data.device) + (start // 8 + 1)
        total += _mix(words + position * STRIDE).sum()
    return total


def _mix(x: Tensor) -> Tensor:
    for multiplier in (MIX_A, MIX_B):
        x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * multiplier
    return x ^ ((x >> 32) & 0xFFFFFFFF)
