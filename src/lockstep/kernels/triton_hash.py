"""The digest kernel. `hashing.digest` defines what it computes."""

import triton
import triton.language as tl

from lockstep.kernels import constants

TILE_BYTES = tl.constexpr(constants.DIGEST_TILE_BYTES)
FEW = tl.constexpr(constants.FEW)
OPAQUE = tl.constexpr(constants.OPAQUE)
_STRIDE = tl.constexpr(constants.STRIDE)
_MIX_A = tl.constexpr(constants.MIX_A)
_MIX_B = tl.constexpr(constants.MIX_B)


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    return x ^ ((x >> 32) & 0xFFFFFFFF)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """A bijection of int64 in which every input bit reaches every output bit."""
    return _fold(_fold(_fold(x) * _MIX_A) * _MIX_B)


@triton.jit
def hash_words(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The terms that int64 `words` at int64 positions `index` add to a digest."""
    return mix(words + (index + 1) * _STRIDE)


@triton.jit
def probe(out: tl.tensor) -> None:
    """The least kernel that shows whether Triton's tool chain works."""
    tl.store(out, mix(tl.program_id(0).to(tl.int64)))


@triton.jit
def _add_tile(total: tl.tensor, address: tl.tensor, left: tl.tensor, start: tl.tensor) -> tl.tensor:
    """`total` plus the terms of `left` bytes, which come `start` bytes into their tensor."""
    done = 0
    if address % 16 == 0:
        done = left // 16 * 16
        lane = tl.arange(0, TILE_BYTES // 8)
        aligned = tl.multiple_of(address.to(tl.pointer_type(tl.int64)), 16)
        inside = lane < left // 16 * 2
        words = tl.load(aligned + lane, mask=inside, other=0)
        total += tl.sum(tl.where(inside, hash_words(words, start // 8 + lane), 0))
    # A ragged end, or a whole unaligned tile, is put together from bytes.
    while done < left:
        at = done + tl.arange(0, 512) * 8
        joined = tl.zeros([512], tl.int64)
        for i in tl.static_range(8):
            source = address.to(tl.pointer_type(tl.uint8)) + at + i
            joined |= tl.load(source, mask=at + i < left, other=0).to(tl.int64) << (8 * i)
        total += tl.sum(tl.where(at < left, hash_words(joined, (start + at) // 8), 0))
        done += 512 * 8
    return total


@triton.jit
def _digest_tile(address: tl.tensor, size: tl.tensor, start: tl.tensor, out: tl.tensor) -> None:
    left = tl.minimum(size - start, TILE_BYTES).to(tl.int32)
    total = _add_tile(tl.where(start == 0, mix(size), 0), address + start, left, start)
    # Integer sums do not depend on the order in which tiles finish.
    tl.atomic_add(out, total, sem="relaxed")


@triton.jit(do_not_specialize=["row"])
def digest_tiles(
    pointers: tl.tensor,
    sizes: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
) -> None:
    tile = tl.program_id(0)
    owner = tl.load(owners + tile)
    start = (tile - tl.load(firsts + owner)) * TILE_BYTES
    _digest_tile(tl.load(pointers + owner), tl.load(sizes + owner), start, out + row + owner)


@triton.jit(do_not_specialize=["row"])
def digest_few(addresses: tl.tuple, sizes: tl.tuple, out: tl.tensor, row: tl.tensor) -> None:
    """`digest_tiles` with no table to upload. Each tuple has `FEW` integers, made `OPAQUE`."""
    rest = tl.program_id(0).to(tl.int64) * TILE_BYTES
    owner, address, size, start = rest, rest, rest, rest  # Exactly one tensor replaces these.
    for i in tl.static_range(FEW):
        its_size = (sizes[i] - OPAQUE) >> 1
        is_owner = (rest >= 0) & (rest < its_size)
        owner = tl.where(is_owner, i, owner)
        address = tl.where(is_owner, (addresses[i] - OPAQUE) >> 1, address)
        size, start = tl.where(is_owner, its_size, size), tl.where(is_owner, rest, start)
        rest -= tl.cdiv(its_size, TILE_BYTES) * TILE_BYTES
    _digest_tile(address, size, start, out + row + owner)


@triton.jit(do_not_specialize=["row"])
def digest_parts(
    pointers: tl.tensor,
    sizes: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    origins: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
) -> None:
    tile = tl.program_id(0)
    owner = tl.load(owners + tile)
    start = (tile - tl.load(firsts + owner)) * TILE_BYTES
    address = tl.load(pointers + owner) + start
    left = tl.minimum(tl.load(sizes + owner) - start, TILE_BYTES).to(tl.int32)
    total = _add_tile(tl.zeros([], tl.int64), address, left, tl.load(origins + owner) + start)
    tl.atomic_add(out + row + owner, total, sem="relaxed")
