"""The kernels behind `norms`, for dense tensors of one device and dtype."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels import backend, constants, memory
from lockstep.kernels.triton_floats import FORMATS, load_floats

_TILE = tl.constexpr(8192)
_GRANULE = tl.constexpr(memory.GRANULE)
_BINS = tl.constexpr(constants.BINS)
_FINITE_BINS = tl.constexpr(constants.FINITE_BINS)


@triton.jit
def _load_tile(
    pointers: tl.tensor, sizes: tl.tensor, firsts: tl.tensor, owner: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Only the load branches, so the order of the sums does not depend on alignment."""
    address = tl.load(pointers + owner)
    start = (tl.program_id(0) - tl.load(firsts + owner)) * _TILE
    left = tl.minimum(tl.load(sizes + owner) - start, _TILE).to(tl.int32)
    lane = tl.arange(0, _TILE)
    if (address | left) % 16 == 0:
        values = load_floats(address, start, lane, lane < left // 16 * 16, FORMAT, True)
    else:
        values = load_floats(address, start, lane, lane < left, FORMAT, False)
    return values


@triton.jit
def _square_tiles(
    pointers: tl.tensor,
    sizes: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    partials: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    values = _load_tile(pointers, sizes, firsts, tl.load(owners + tl.program_id(0)), FORMAT)
    tl.store(partials + tl.program_id(0), tl.sum(values * values))


@triton.jit
def _add_tiles(partials: tl.tensor, firsts: tl.tensor, out: tl.tensor) -> None:
    """A second launch in place of float atomics, whose order would differ between replicas."""
    owner = tl.program_id(0)
    at, end = tl.load(firsts + owner), tl.load(firsts + owner + 1)
    total = tl.zeros([1024], tl.float64)
    while at < end:
        tile = at + tl.arange(0, 1024)
        total += tl.load(partials + tile, mask=tile < end, other=0).to(tl.float64)
        at += 1024
    tl.store(out + owner, tl.sum(total))


@triton.jit
def _bin_tiles(
    pointers: tl.tensor,
    sizes: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    owner = tl.load(owners + tl.program_id(0))
    values = _load_tile(pointers, sizes, firsts, owner, FORMAT)
    sums = tl.sum(tl.reshape(values * values, [_TILE // _GRANULE, _GRANULE]), axis=1)
    bits = sums.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    exponent = tl.maximum(bits >> 23, 1)
    finite = exponent < 255
    index = tl.where(finite, exponent >> 3, _FINITE_BINS + (sums != sums).to(tl.int32))
    amount = tl.where(finite, (bits - ((exponent - 1) << 23)) << (exponent & 7), 1).to(tl.int64)
    # Neighbouring granules fall into very few bins.
    current, last = tl.min(tl.where(amount != 0, index, _BINS)), tl.max(index)
    while current <= last:
        total = tl.sum(tl.where(index == current, amount, 0))
        tl.atomic_add(out + owner * _BINS + current, total, sem="relaxed")
        current += 1


def _table(tensors: Sequence[Tensor]) -> backend.TensorTable:
    return backend.table_for(tuple(map(Tensor.numel, tensors)), _TILE.value, tensors[0].device)


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    table = _table(tensors)
    partials = torch.empty(table.tiles, dtype=torch.float32, device=table.device)
    out = torch.empty(len(tensors), dtype=torch.float64, device=table.device)
    if not table.tiles:
        return out.zero_()
    with backend.launching_on(table.device):
        layout = table.pointers(tensors), table.sizes, table.owners, table.firsts
        dtype = tensors[0].dtype
        table.launch(
            _square_tiles, dtype, table.tiles, *layout, partials, FORMATS[dtype], num_warps=8
        )
        table.launch(_add_tiles, None, len(tensors), partials, table.firsts, out)
    return out


def binned_squares(tensors: Sequence[Tensor]) -> Tensor:
    table = _table(tensors)
    out = torch.zeros(len(tensors), constants.BINS, dtype=torch.int64, device=table.device)
    if table.tiles:
        with backend.launching_on(table.device):
            layout = table.pointers(tensors), table.sizes, table.owners, table.firsts
            _bin_tiles[(table.tiles,)](
                *layout, out, FORMATS[tensors[0].dtype], num_warps=8, enable_fp_fusion=False
            )
    return out
