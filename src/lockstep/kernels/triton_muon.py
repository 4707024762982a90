"""Muon in Triton: one pass over all the matrices before the iteration, and one after it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels import backend, state_digests
from lockstep.kernels.hyper import Hyper, MuonHyper, StepInputs
from lockstep.kernels.memory import check_addressable
from lockstep.kernels.pieces import MUON_MOMENT, Matrix
from lockstep.kernels.triton_floats import (
    FORMATS,
    FP32,
    is_zero,
    load_floats,
    narrow,
    pointer,
    widen,
)
from lockstep.kernels.triton_hash import hash_words, mix
from lockstep.kernels.triton_newton_schulz import NewtonSchulz, extent, locate, rounded, tile_table

_SIDE = tl.constexpr(64)
# Columns of the table of matrices. The first four are addresses. The shape is that in memory, and
# a matrix that flips lies transposed in the iteration's buffer.
_WEIGHT, _MOMENT, _MASTER, _CHECKSUM, _HEIGHT, _WIDTH, _FLIPS, _GROUP, _COLUMNS = map(
    tl.constexpr, range(9)
)
_LR, _MOMENTUM, _DECAY = map(tl.constexpr, range(3))  # Of a `MuonHyper`.
_HYPERS = tl.constexpr(len(Hyper._fields))


@triton.jit
def _tile(table: tl.tensor, tiles: tl.tensor, ALIGNED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's matrix and its row of the table, and the elements of its tile.

    Those are given by row and column, as `start + at` in memory, and as a mask.
    """
    matrix, i, j = locate(tiles)
    row = table + matrix * _COLUMNS
    width = tl.load(row + _WIDTH)
    if ALIGNED:
        width = width // 8 * 8  # Tells the compiler.
    down, across = tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :]
    r, c = i * _SIDE + down, j * _SIDE + across
    inside = (r < tl.load(row + _HEIGHT)) & (c < width)
    return matrix, row, r, c, (i * width + j) * _SIDE, down * width + across, inside


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """With torch's roundings."""
    weight, gap = weight.to(tl.float32), end - start
    near = tl.abs(weight) < 0.5
    return tl.fma(tl.where(near, weight, weight - 1), gap, tl.where(near, start, end))


@triton.jit
def _begin_checksums(table: tl.tensor, skip: tl.tensor, TENSORS: tl.constexpr) -> None:
    """Leave in each checksum what `state_digests` would, but for the terms of the elements."""
    row = table + tl.program_id(0) * _COLUMNS
    checksum = tl.load(row + _CHECKSUM).to(tl.pointer_type(tl.int64))
    lengths = TENSORS * mix(4 * tl.load(row + _HEIGHT) * tl.load(row + _WIDTH))
    active = True if skip is None else is_zero(skip)
    residue = tl.load(checksum) + tl.load(checksum + 1) - lengths
    tl.debug_barrier()  # Every warp must have read them before they are written.
    tl.store(checksum, residue, mask=active)
    tl.store(checksum + 1, lengths, mask=active)


@triton.jit
def _pairs(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(tile, [_SIDE, _SIDE // 2, 2]))


@triton.jit
def _terms(values: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A tile's part of the digest of its fp32 tensor, whose width must be even."""
    low, high = _pairs(values.to(tl.uint32, bitcast=True))
    words = (high.to(tl.int64) << 32) | low.to(tl.int64)
    return tl.sum(tl.where(_pairs(inside)[0], hash_words(words, _pairs(index)[0] >> 1), 0))


@triton.jit
def _add_terms(
    row: tl.tensor, read: tl.tensor, written: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> None:
    checksum = tl.load(row + _CHECKSUM).to(tl.pointer_type(tl.int64))
    tl.atomic_add(checksum, -_terms(read, index, inside), sem="relaxed")
    tl.atomic_add(checksum + 1, _terms(written, index, inside), sem="relaxed")


@triton.jit
def _advance(
    table: tl.tensor,
    tiles: tl.tensor,
    layout: tl.tensor,
    x: tl.tensor,
    hypers: tl.tensor,
    skip: tl.tensor,
    multiplier: tl.tensor,
    grads: tl.tensor,
    GRAD_FORMAT: tl.constexpr,
    NESTEROV: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHECKSUMMED: tl.constexpr,
) -> None:
    """Update the momentum, and fill `x` with what is to be orthogonalized."""
    matrix, row, r, c, start, at, inside = _tile(table, tiles, ALIGNED)
    if skip is not None:
        inside &= is_zero(skip)
    g = load_floats(tl.load(grads + matrix), start, at, inside, GRAD_FORMAT, ALIGNED)
    if multiplier is not None:
        g = tl.where(inside, g * tl.load(multiplier).to(tl.float32), 0)
    momentum = tl.load(hypers + tl.load(row + _GROUP) * _HYPERS + _MOMENTUM)
    m_at = pointer(tl.load(row + _MOMENT), start, tl.float32, ALIGNED) + at
    old = tl.load(m_at, mask=inside, other=0)
    m = _lerp(old, g, 1 - momentum)
    tl.store(m_at, m, mask=inside)
    if CHECKSUMMED:
        _add_terms(row, old, m, start + at, inside)
    if NESTEROV:
        m = _lerp(g, m, momentum)
    _, columns, offset, _ = extent(layout, matrix)
    if tl.load(row + _FLIPS) != 0:
        tl.store(x + offset + c * columns + r, rounded(m))
    else:
        tl.store(x + offset + r * columns + c, rounded(m))


@triton.jit
def _apply(
    table: tl.tensor,
    tiles: tl.tensor,
    layout: tl.tensor,
    x: tl.tensor,
    hypers: tl.tensor,
    skip: tl.tensor,
    ratios: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHECKSUMMED: tl.constexpr,
) -> None:
    """Decay the weight, and subtract `x` times the learning rate and the matrix's ratio."""
    matrix, row, r, c, start, at, inside = _tile(table, tiles, ALIGNED)
    if skip is not None:
        inside &= is_zero(skip)
    if FORMAT == FP32:
        exact_at = pointer(tl.load(row + _WEIGHT), start, tl.float32, ALIGNED) + at
    else:
        exact_at = pointer(tl.load(row + _MASTER), start, tl.float32, ALIGNED) + at
    old = tl.load(exact_at, mask=inside, other=0)
    exact = old
    if FORMAT != FP32:  # The master counts only where it rounds to the weight.
        half_at = pointer(tl.load(row + _WEIGHT), start, tl.int16, ALIGNED) + at
        half = tl.load(half_at, mask=inside, other=0)
        exact = tl.where(narrow(exact, FORMAT) == half, exact, widen(half, FORMAT))
    _, columns, offset, _ = extent(layout, matrix)
    if tl.load(row + _FLIPS) != 0:
        update = tl.load(x + offset + c * columns + r)
    else:
        update = tl.load(x + offset + r * columns + c)
    hyper = hypers + tl.load(row + _GROUP) * _HYPERS
    lr = tl.load(hyper + _LR)
    exact *= (1 - lr * tl.load(hyper + _DECAY)).to(tl.float32)
    exact = tl.fma(update.to(tl.float32), (-lr * tl.load(ratios + matrix)).to(tl.float32), exact)
    tl.store(exact_at, exact, mask=inside)
    if FORMAT != FP32:
        tl.store(half_at, narrow(exact, FORMAT), mask=inside)
        if CHECKSUMMED:
            _add_terms(row, old, exact, start + at, inside)


class TritonMuon:
    """Steps matrices that share a group, a device and a dtype."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._matrices, self._first = matrices, matrices[0].piece
        self._device = self._first.weight.device
        self._built_for: object = None

    def _upload_tables(self, hyper: MuonHyper) -> None:
        """Build the tables on first use, and again on another stream, which would not own them."""
        device, stream = self._device, backend.stream_of(self._device)
        if self._built_for == (stream, hyper.adjust_lr_fn):
            return
        check_addressable([matrix.piece.weight for matrix in self._matrices], device)
        shapes = [matrix.shape for matrix in self._matrices]
        self._iteration = NewtonSchulz(shapes, device)
        rows, grids, self._aligned = [], [], True
        for matrix, padded in zip(self._matrices, self._iteration.padded, strict=True):
            piece, shape, transposed = matrix
            height, width = shape[::-1] if transposed else shape
            flips = (shape[0] > shape[1]) != transposed
            tensors = piece.weight, piece.moments[MUON_MOMENT], piece.master, piece.checksum
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            rows.append([*addresses, height, width, flips, piece.group])
            grids.append((padded[flips] // _SIDE.value, padded[not flips] // _SIDE.value))
            self._aligned &= width % 8 == 0 and _aligned(addresses)
        self._table = backend.upload(rows, torch.int64, device)
        self._tiles = tile_table(grids, device)
        self._ratios = backend.upload([hyper.ratio(*s) for s in shapes], torch.float64, device)
        self._addresses: list[int] = []
        # The aligned and the unaligned variant must not differ in what they fuse.
        options: dict[str, Any] = {"num_warps": 8, "enable_fp_fusion": False}
        self._launch: Callable[..., None] = functools.partial(backend.Launcher(stream), **options)
        self._built_for = stream, hyper.adjust_lr_fn

    def run(self, grads: Sequence[Tensor], inputs: StepInputs) -> None:
        hyper, device = inputs.groups[self._first.group], self._device
        if grads[0].dtype not in FORMATS:
            grads = [grad.float() for grad in grads]
        with backend.launching_on(device):
            self._upload_tables(hyper)
            if (addresses := list(map(Tensor.data_ptr, grads))) != self._addresses:
                check_addressable(grads, device)
                self._grads = backend.upload(addresses, torch.int64, device)
                self._addresses = addresses
            aligned = self._aligned and _aligned(addresses)
            # Only the aligned kernels hash the state as they go.
            with state_digests.checksummed([] if aligned else [m.piece for m in self._matrices]):
                self._step(inputs, FORMATS[grads[0].dtype], aligned)

    def _step(self, inputs: StepInputs, grad_format: int, aligned: bool) -> None:
        first, hyper = self._first, inputs.groups[self._first.group]
        hypers, multiplier, skip = inputs.on(self._device)
        flags = aligned, aligned and first.checksum is not None
        kinds = [None if tensor is None else tensor.dtype for tensor in (multiplier, skip)]
        variant = *kinds, grad_format, hyper.nesterov, aligned
        if all(flags):
            count, tensors = len(self._matrices), 1 + (first.master is not None)
            self._launch(_begin_checksums, variant, count, self._table, skip, tensors)
        tables = variant, len(self._tiles), self._table, self._tiles, self._iteration.layout
        x = self._iteration.new_buffer()
        gradients = multiplier, self._grads, grad_format
        self._launch(_advance, *tables, x, hypers, skip, *gradients, hyper.nesterov, *flags)
        x, weight_format = self._iteration(x, hyper), FORMATS[first.weight.dtype]
        self._launch(_apply, *tables, x, hypers, skip, self._ratios, weight_format, *flags)


def _aligned(addresses: Sequence[int]) -> bool:
    return not any(address % 16 for address in addresses)
