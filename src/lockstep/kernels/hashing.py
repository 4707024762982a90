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
from lockstep.kernels.memory import check_addressable, densified, flat

_nbytes = operator.attrgetter("nbytes")


def digest(tensors: Sequence[Tensor]) -> Tensor:
    """One int64 for each tensor, on the device that they share.

    Dense tensors are read in memory order, others in logical order. CPUs use XXH3. GPUs add up
    `mix(word + position * STRIDE)` over the 64-bit words; `mix` is a bijection, so a change
    within one word always changes the sum. Digests from a CPU and a GPU cannot be compared.
    """
    if not tensors:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    device = tensors[0].device
    tensors = densified(tensors)
    if backend.uses_triton(device):
        return _digest_triton(tensors, device)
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


def _digest_triton(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    from lockstep.kernels import triton_hash

    table = backend.table_for(tuple(map(_nbytes, tensors)), triton_hash.TILE_BYTES.value, device)
    out = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    if table.tiles:
        with backend.launching_on(device):
            triton_hash.digest_tiles[(table.tiles,)](
                table.pointers(tensors), table.sizes, table.owners, table.firsts, out, num_warps=8
            )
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
