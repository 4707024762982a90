"""The Newton-Schulz iteration in Triton, with one launch for each product over many matrices.

The matrices lie end to end in one bf16 buffer, each with its shorter side as rows and padded with
zeros to whole tiles. The iteration keeps those zeros, so its kernels need no masks. Two of its
three products are symmetric, and only their upper tiles are computed.
"""

import functools
import os
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels import backend
from lockstep.kernels.hyper import MuonHyper
from lockstep.kernels.triton_floats import BF16, narrow, widen

# Measured on an H100, where wider tiles, more warps and more stages were no faster.
_SIDE, _DEPTH = tl.constexpr(128), tl.constexpr(64)
_PRODUCT = {"num_warps": 4, "num_stages": 3}
_AREA = tl.constexpr(_SIDE.value**2)
_RUN = tl.constexpr(4096)
# Triton's interpreter can neither multiply bf16 nor round to it.
_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
_OPERAND = tl.constexpr(tl.float32 if _INTERPRETED else tl.bfloat16)


@triton.jit
def locate(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, and the row and the column of its tile, counted in tiles."""
    at = tiles + tl.program_id(0) * 3
    return tl.load(at), tl.load(at + 1).to(tl.int64), tl.load(at + 2).to(tl.int64)


@triton.jit
def extent(layout: tl.tensor, matrix: tl.tensor) -> tuple[tl.tensor, ...]:
    """A matrix's padded rows and columns, its offset, and that of its Gram matrix.

    They are stored in tiles, which shows the compiler how they are aligned.
    """
    at = layout + matrix * 4
    rows, columns = tl.load(at) * _SIDE, tl.load(at + 1) * _SIDE
    return rows, columns, tl.load(at + 2) * _AREA, tl.load(at + 3) * _AREA


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        x = widen(narrow(x, BF16), BF16)
    return x.to(tl.bfloat16)


@triton.jit
def _block(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * width + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _sum_squares(x: tl.tensor, sums: tl.tensor) -> None:
    x += tl.program_id(0).to(tl.int64) * _AREA + tl.arange(0, _RUN)
    total = tl.zeros([_RUN], tl.float32)
    for start in tl.static_range(0, _AREA, _RUN):
        values = tl.load(x + start).to(tl.float32)
        total += values * values
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit
def _normalize(
    layout: tl.tensor, tiles: tl.tensor, x: tl.tensor, sums: tl.tensor, eps: float
) -> None:
    matrix, _, _ = locate(tiles)
    rows, columns, offset, _ = extent(layout, matrix)
    done, end = offset // _AREA, (offset + rows * columns) // _AREA
    total = tl.zeros([256], tl.float32)
    while done < end:
        at = done + tl.arange(0, 256)
        total += tl.load(sums + at, mask=at < end, other=0)
        done += 256
    norm = tl.maximum(tl.sqrt_rn(tl.sum(total)), eps, propagate_nan=tl.PropagateNan.ALL)
    norm = rounded(norm).to(tl.float32)
    x += tl.program_id(0).to(tl.int64) * _AREA + tl.arange(0, _RUN)
    for start in tl.static_range(0, _AREA, _RUN):
        tl.store(x + start, rounded(tl.div_rn(tl.load(x + start).to(tl.float32), norm)))


@triton.jit
def _symmetric(
    layout: tl.tensor,
    tiles: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    b: float,
    c: float,
    OF_GRAM: tl.constexpr,
) -> None:
    """`source @ source.T`, or for a Gram matrix `b * source + c * source @ source`."""
    matrix, i, j = locate(tiles)
    rows, width, offset, square = extent(layout, matrix)
    if OF_GRAM:
        width, offset = rows, square
    left = source + offset + i * _SIDE * width + _block(width, _SIDE, _DEPTH)
    right = source + offset + j * _SIDE * width + _block(width, _SIDE, _DEPTH)
    total = tl.zeros([_SIDE, _SIDE], tl.float32)
    for _ in range((width // _DEPTH).to(tl.int32)):
        total = tl.dot(tl.load(left).to(_OPERAND), tl.load(right).to(_OPERAND).T, total)
        left += _DEPTH
        right += _DEPTH
    at = square + (i * rows + j) * _SIDE + _block(rows, _SIDE, _SIDE)
    if OF_GRAM:
        total = b * tl.load(source + at).to(tl.float32) + c * total
    result = rounded(total)
    tl.store(out + at, result)
    if i != j:
        tl.store(out + square + (j * rows + i) * _SIDE + _block(rows, _SIDE, _SIDE), result.T)


@triton.jit
def _combine(
    layout: tl.tensor,
    tiles: tl.tensor,
    polynomial: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    a: float,
) -> None:
    """`a * x + polynomial @ x`."""
    matrix, i, j = locate(tiles)
    rows, columns, offset, square = extent(layout, matrix)
    left = polynomial + square + i * _SIDE * rows + _block(rows, _SIDE, _DEPTH)
    right = x + offset + j * _SIDE + _block(columns, _DEPTH, _SIDE)
    total = tl.zeros([_SIDE, _SIDE], tl.float32)
    for _ in range((rows // _DEPTH).to(tl.int32)):
        total = tl.dot(tl.load(left).to(_OPERAND), tl.load(right).to(_OPERAND), total)
        left += _DEPTH
        right += _DEPTH * columns
    at = offset + i * _SIDE * columns + j * _SIDE + _block(columns, _SIDE, _SIDE)
    tl.store(out + at, rounded(a * tl.load(x + at).to(tl.float32) + total))


def tile_table(
    grids: Sequence[tuple[int, int]], device: torch.device, upper: bool = False
) -> Tensor:
    """What `locate` reads, for matrices with these numbers of rows and columns of tiles."""
    parts = [np.insert(_tile_order(*grid, upper), 0, index, 1) for index, grid in enumerate(grids)]
    return backend.upload(np.concatenate(parts), torch.int32, device)


@functools.lru_cache(maxsize=64)
def _tile_order(rows: int, columns: int, upper: bool) -> np.ndarray:
    """Eight rows at a time, so that the tiles in flight share their operands in the cache."""
    i, j = np.triu_indices(rows) if upper else np.indices((rows, columns)).reshape(2, -1)
    return np.stack([i, j], 1)[np.lexsort([i, j, i // 8])]


class NewtonSchulz:
    """Tables for matrices of these shapes, valid on the current stream.

    Attributes:
        padded: Each matrix's rows and columns in the buffer.
        layout: What `extent` reads.
    """

    def __init__(self, shapes: Sequence[tuple[int, int]], device: torch.device) -> None:
        side = _SIDE.value
        grids = [(triton.cdiv(min(shape), side), triton.cdiv(max(shape), side)) for shape in shapes]
        self.padded = [(rows * side, columns * side) for rows, columns in grids]
        counts = np.array([(rows * columns, rows * rows) for rows, columns in grids])
        layout = np.hstack([grids, counts.cumsum(0) - counts])
        self.layout = backend.upload(layout, torch.int64, device)
        self._tiles, self._upper = tile_table(grids, device), tile_table(grids, device, upper=True)
        self._gram_size = int(counts[:, 1].sum()) * _AREA.value
        self._launch = backend.Launcher(backend.stream_of(device))

    def new_buffer(self) -> Tensor:
        return self.layout.new_empty(len(self._tiles) * _AREA.value, dtype=torch.bfloat16)

    def __call__(self, x: Tensor, hyper: MuonHyper) -> Tensor:
        """Orthogonalize the matrices in the buffer `x`, which is overwritten."""
        launch, a, b, c = self._launch, float(hyper.a), float(hyper.b), float(hyper.c)
        count, upper_count = len(self._tiles), len(self._upper)
        every = None, count, self.layout, self._tiles
        upper = upper_count, self.layout, self._upper
        sums, spare = x.new_empty(count, dtype=torch.float32), torch.empty_like(x)
        gram, polynomial = x.new_empty(self._gram_size), x.new_empty(self._gram_size)
        launch(_sum_squares, None, count, x, sums, num_warps=8)
        launch(_normalize, *every, x, sums, float(hyper.eps), num_warps=8)
        for _ in range(hyper.ns_steps):
            launch(_symmetric, False, *upper, x, gram, b, c, False, **_PRODUCT)
            launch(_symmetric, True, *upper, gram, polynomial, b, c, True, **_PRODUCT)
            launch(_combine, *every, polynomial, x, spare, a, **_PRODUCT)
            x, spare = spare, x
        return x
