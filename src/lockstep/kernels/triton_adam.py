"""Adam in Triton: a tiny prologue over the pieces, then one pass over all their elements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels import backend
from lockstep.kernels.hyper import Hyper, StepInputs
from lockstep.kernels.memory import check_addressable, reals
from lockstep.kernels.pieces import Piece
from lockstep.kernels.triton_floats import (
    FORMATS,
    FP16,
    FP32,
    is_zero,
    load_floats,
    narrow,
    pointer,
    widen,
)
from lockstep.kernels.triton_hash import hash_words, mix
from lockstep.kernels.triton_masters import load_master, needs_high

# Measured on an H100. Checksummed tiles are larger, as each ends with two reductions and atomics.
_TILE = 1024
_CHECKSUMMED_TILE = 4096
_WARPS = 4

# Columns of the table of pieces. The first seven are addresses.
_WEIGHT, _EXP_AVG, _EXP_AVG_SQ, _LOW, _HIGH, _STEP, _CHECKSUM, _SIZE, _GROUP, _COLUMNS = map(
    tl.constexpr, range(10)
)
# Columns of the table of fp32 coefficients that the prologue leaves for the main pass.
_ACTIVE, _SCALE, _L2, _KEEP, _B1, _REST1, _B2, _REST2, _RATE, _UNBIAS, _EPS, _COEFFICIENTS = map(
    tl.constexpr, range(12)
)
_HYPERS = tl.constexpr(len(Hyper._fields))
_PIECES = tl.constexpr(128)  # Pieces for each program of the prologue.


@triton.jit(do_not_specialize=["count"])
def _prologue(
    table: tl.tensor,
    grads: tl.tensor,
    hypers: tl.tensor,
    multiplier: tl.tensor,
    skip: tl.tensor,
    coefficients: tl.tensor,
    count: int,
    CHECKSUMMED: tl.constexpr,
) -> None:
    """Advance the step counts, and work out each piece's coefficients in fp64."""
    piece = tl.program_id(0) * _PIECES + tl.arange(0, _PIECES)
    exists = piece < count
    active = tl.load(grads + piece, mask=exists, other=0) != 0
    if skip is not None:
        active &= is_zero(skip)
    out = coefficients + piece * _COEFFICIENTS
    tl.store(out + _ACTIVE, active.to(tl.float32), mask=exists)

    row = table + tl.where(exists, piece, 0) * _COLUMNS
    counter = tl.load(row + _STEP).to(tl.pointer_type(tl.float32))
    before = tl.load(counter, mask=active, other=0)
    step = before + 1
    # Warps may hold copies of an element: all of them must have read it before it is written.
    tl.debug_barrier()
    tl.store(counter, step, mask=active)
    if CHECKSUMMED:
        checksum = tl.load(row + _CHECKSUM).to(tl.pointer_type(tl.int64))
        residue = tl.load(checksum, mask=active) + tl.load(checksum + 1, mask=active)
        tl.debug_barrier()
        tl.store(checksum, residue - _hash_step(before), mask=active)
        tl.store(checksum + 1, _hash_step(step), mask=active)

    hyper = hypers + tl.load(row + _GROUP) * _HYPERS
    lr, beta1, beta2 = tl.load(hyper), tl.load(hyper + 1), tl.load(hyper + 2)
    eps, decay = tl.load(hyper + 3), tl.load(hyper + 4)
    decoupled, corrected = tl.load(hyper + 5), tl.load(hyper + 6)
    scale = 1 - 2 * tl.load(hyper + 7)
    if multiplier is not None:
        scale *= tl.load(multiplier).to(tl.float64)
    bias1 = 1 - corrected * tl.exp(tl.log(beta1) * step.to(tl.float64))
    bias2 = 1 - corrected * tl.exp(tl.log(beta2) * step.to(tl.float64))
    tl.store(out + _SCALE, scale, mask=active)
    tl.store(out + _L2, (1 - decoupled) * decay, mask=active)
    tl.store(out + _KEEP, 1 - decoupled * lr * decay, mask=active)
    tl.store(out + _B1, beta1, mask=active)
    tl.store(out + _REST1, 1 - beta1, mask=active)
    tl.store(out + _B2, beta2, mask=active)
    tl.store(out + _REST2, 1 - beta2, mask=active)
    tl.store(out + _RATE, lr / bias1, mask=active)
    tl.store(out + _UNBIAS, 1 / tl.sqrt(bias2), mask=active)
    tl.store(out + _EPS, eps, mask=active)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _hash_step(step: tl.tensor) -> tl.tensor:
    return mix(_bits(step).to(tl.int64))


@triton.jit
def _hash_state(
    m: tl.tensor, v: tl.tensor, low: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    words = (_bits(m).to(tl.int64) << 32) + _bits(v) + low.to(tl.int64) * 0x5851F42D4C957F2D
    return tl.where(inside, hash_words(words, index), 0)


@triton.jit
def _step_block(
    row: tl.tensor,
    grad: tl.tensor,
    c: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    FORMAT: tl.constexpr,
    GRAD_FORMAT: tl.constexpr,
    CHECKSUMMED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Step the elements from `start`; return their hash terms as read and as written."""
    BLOCK: tl.constexpr = inside.shape[0]
    lane = tl.arange(0, BLOCK)
    m_at = pointer(tl.load(row + _EXP_AVG), start, tl.float32, ALIGNED) + lane
    v_at = pointer(tl.load(row + _EXP_AVG_SQ), start, tl.float32, ALIGNED) + lane
    g = load_floats(grad, start, lane, inside, GRAD_FORMAT, ALIGNED)
    m = tl.load(m_at, mask=inside, other=0)
    v = tl.load(v_at, mask=inside, other=1)
    if FORMAT == FP32:
        w_at = pointer(tl.load(row + _WEIGHT), start, tl.float32, ALIGNED) + lane
        w = tl.load(w_at, mask=inside, other=0)
        low = tl.zeros([BLOCK], tl.int16)
    else:
        w_at = pointer(tl.load(row + _WEIGHT), start, tl.int16, ALIGNED) + lane
        low_at = pointer(tl.load(row + _LOW), start, tl.int16, ALIGNED) + lane
        if FORMAT == FP16:
            high_at = pointer(tl.load(row + _HIGH), start, tl.int16, ALIGNED) + lane
        else:
            high_at = pointer(tl.load(row + _HIGH), start, tl.int8, ALIGNED) + lane
        half = tl.load(w_at, mask=inside, other=0)
        low = tl.load(low_at, mask=inside, other=0)
        w = load_master(half, low, high_at, inside, FORMAT)
    read = tl.zeros([BLOCK], tl.int64)
    if CHECKSUMMED:
        read = _hash_state(m, v, low, start + lane, inside)

    g *= tl.load(c + _SCALE)
    l2 = tl.load(c + _L2)
    g = tl.where(l2 != 0, g + l2 * w, g)
    m = tl.load(c + _B1) * m + tl.load(c + _REST1) * g
    v = tl.load(c + _B2) * v + tl.load(c + _REST2) * g * g
    denominator = tl.sqrt_rn(v) * tl.load(c + _UNBIAS) + tl.load(c + _EPS)
    w = w * tl.load(c + _KEEP) - tl.div_rn(tl.load(c + _RATE) * m, denominator)

    tl.store(m_at, m, mask=inside)
    tl.store(v_at, v, mask=inside)
    if FORMAT == FP32:
        tl.store(w_at, w, mask=inside)
    else:
        half = narrow(w, FORMAT)
        rounded = widen(half, FORMAT)
        delta = tl.where(w == w, _bits(w) - _bits(rounded), 0)
        low = delta.to(tl.int16)
        tl.store(w_at, half, mask=inside)
        tl.store(low_at, low, mask=inside)
        tl.store(high_at, (delta - low) >> 16, mask=inside & needs_high(rounded, low, FORMAT))
    written = tl.zeros([BLOCK], tl.int64)
    if CHECKSUMMED:
        written = _hash_state(m, v, low, start + lane, inside)
    return read, written


@triton.jit
def _step_tiles(
    table: tl.tensor,
    grads: tl.tensor,
    coefficients: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    FORMAT: tl.constexpr,
    GRAD_FORMAT: tl.constexpr,
    CHECKSUMMED: tl.constexpr,
    THREADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    piece = tl.load(owners + tile)
    row = table + piece * _COLUMNS
    c = coefficients + piece * _COEFFICIENTS
    grad = tl.load(grads + piece)
    start = (tile - tl.load(firsts + piece)) * TILE
    left = tl.minimum(tl.load(row + _SIZE) - start, TILE).to(tl.int32)
    addresses = grad | tl.load(row + _WEIGHT) | tl.load(row + _EXP_AVG) | tl.load(row + _EXP_AVG_SQ)
    if tl.load(c + _ACTIVE) != 0:
        read = tl.zeros([THREADS], tl.int64)
        written = tl.zeros([THREADS], tl.int64)
        done = 0
        vectors = tl.where(addresses % 16 == 0, left // 16 * 16, 0)
        while done < vectors:
            # Spelt so that the compiler sees that the mask never splits a vector.
            wide = tl.arange(0, THREADS * 4) < (vectors - done) // 16 * 16
            olds, news = _step_block(
                row, grad, c, start + done, wide, FORMAT, GRAD_FORMAT, CHECKSUMMED, True
            )
            if CHECKSUMMED:
                read += tl.sum(tl.reshape(olds, [THREADS, 4]), axis=1)
                written += tl.sum(tl.reshape(news, [THREADS, 4]), axis=1)
            done += THREADS * 4
        # A ragged end or an unaligned piece: one element a thread, to spare registers.
        done = vectors
        while done < left:
            inside = tl.arange(0, THREADS) < left - done
            old, new = _step_block(
                row, grad, c, start + done, inside, FORMAT, GRAD_FORMAT, CHECKSUMMED, False
            )
            read += old
            written += new
            done += THREADS
        if CHECKSUMMED:
            checksum = tl.load(row + _CHECKSUM).to(tl.pointer_type(tl.int64))
            tl.atomic_add(checksum, -tl.sum(read), sem="relaxed")
            tl.atomic_add(checksum + 1, tl.sum(written), sem="relaxed")


@triton.jit
def _checksum_tiles(
    table: tl.tensor, owners: tl.tensor, firsts: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    piece = tl.load(owners + tile)
    row = table + piece * _COLUMNS
    start = (tile - tl.load(firsts + piece)) * TILE
    index = start + tl.arange(0, TILE)
    inside = index < tl.load(row + _SIZE)
    m = tl.load(pointer(tl.load(row + _EXP_AVG), 0, tl.float32, False) + index, mask=inside)
    v = tl.load(pointer(tl.load(row + _EXP_AVG_SQ), 0, tl.float32, False) + index, mask=inside)
    low = tl.zeros([TILE], tl.int16)
    if FORMAT != FP32:
        low = tl.load(pointer(tl.load(row + _LOW), 0, tl.int16, False) + index, mask=inside)
    checksum = tl.load(row + _CHECKSUM).to(tl.pointer_type(tl.int64))
    tl.atomic_add(checksum + 1, tl.sum(_hash_state(m, v, low, index, inside)), sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _checksum_steps(table: tl.tensor, count: int) -> None:
    piece = tl.program_id(0) * _PIECES + tl.arange(0, _PIECES)
    exists = piece < count
    row = table + tl.where(exists, piece, 0) * _COLUMNS
    step = tl.load(tl.load(row + _STEP).to(tl.pointer_type(tl.float32)))
    checksum = tl.load(row + _CHECKSUM).to(tl.pointer_type(tl.int64))
    tl.store(checksum, 0, mask=exists)
    tl.store(checksum + 1, _hash_step(step), mask=exists)


class TritonAdam:
    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self._device = pieces[0].weight.device
        self._format = FORMATS[pieces[0].weight.dtype]
        self._checksummed = pieces[0].checksum is not None
        self._sizes = [len(piece.weight) for piece in pieces]
        self._tile = _CHECKSUMMED_TILE if self._checksummed else _TILE
        self._piece_grid = (triton.cdiv(len(pieces), _PIECES.value),)
        self._stream: int | None = None

    def _upload_tables(self) -> None:
        """Build the tables on first use, and again on another stream, which would not own them."""
        stream = backend.stream_of(self._device)
        if stream == self._stream:
            return
        check_addressable([piece.weight for piece in self._pieces], self._device)
        rows = []
        for p, size in zip(self._pieces, self._sizes, strict=True):
            tensors = (p.weight, p.exp_avg, p.exp_avg_sq, p.master, p.high, p.step, p.checksum)
            rows.append([0 if t is None else t.data_ptr() for t in tensors] + [size, p.group])
        self._table = backend.upload(rows, torch.int64, self._device)
        self._owners, self._firsts = backend.tiling(self._sizes, self._tile, self._device)
        self._tiles = len(self._owners)
        self._coefficients = self._table.new_empty(
            len(rows), _COEFFICIENTS.value, dtype=torch.float32
        )
        self._grad_tables: dict[torch.dtype, tuple[list[int], Tensor]] = {}
        # With fused multiply-adds, the aligned and the unaligned loop might round differently.
        options: dict[str, Any] = {"num_warps": _WARPS, "enable_fp_fusion": False}
        self._launch: Callable[..., None] = functools.partial(backend.Launcher(stream), **options)
        self._stream = stream

    def run(self, grads: Sequence[Tensor | None], inputs: StepInputs) -> None:
        dtypes = {grad.dtype for grad in grads if grad is not None}
        if not dtypes <= FORMATS.keys():
            grads = [g if g is None or g.dtype in FORMATS else reals(g).float() for g in grads]
            return self.run(grads, inputs)
        with backend.launching_on(self._device):
            self._upload_tables()
            for dtype in dtypes:
                self._step(self._grad_table(grads, dtype), FORMATS[dtype], inputs)

    def _grad_table(self, grads: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """The address of each gradient of `dtype`, and 0 for the pieces to skip."""
        # An empty gradient has no address, but its piece still counts the step.
        addresses = [0 if g is None or g.dtype != dtype else g.data_ptr() or 16 for g in grads]
        known = self._grad_tables.get(dtype)
        if known is None or known[0] != addresses:
            check_addressable([grad for grad in grads if grad is not None], self._device)
            for grad, size in zip(grads, self._sizes, strict=True):
                if grad is not None and grad.numel() != size:
                    raise ValueError(f"got {grad.numel()} gradients for {size} weights")
            known = addresses, backend.upload(addresses, torch.int64, self._device)
            self._grad_tables[dtype] = known
        return known[1]

    def _step(self, grads: Tensor, grad_format: int, inputs: StepInputs) -> None:
        table, coefficients, count = self._table, self._coefficients, len(self._pieces)
        hypers, multiplier, skip = inputs.on(self._device)
        variant = tuple(None if t is None else t.dtype for t in (multiplier, skip))
        args: tuple[Any, ...] = table, grads, hypers, multiplier, skip, coefficients, count
        self._launch(_prologue, variant, self._piece_grid[0], *args, self._checksummed)
        if self._tiles:
            args = table, grads, coefficients, self._owners, self._firsts
            constants = self._format, grad_format, self._checksummed, 32 * _WARPS, self._tile
            self._launch(_step_tiles, grad_format, self._tiles, *args, *constants)

    def reset_checksums(self) -> None:
        with backend.launching_on(self._device):
            self._upload_tables()
            _checksum_steps[self._piece_grid](self._table, len(self._pieces))
            if self._tiles:
                _checksum_tiles[(self._tiles,)](
                    self._table, self._owners, self._firsts, self._format, self._tile, num_warps=8
                )
