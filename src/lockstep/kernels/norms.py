"""Sums of squares for gradient norms. Equal inputs give equal bits, on any number of threads."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lockstep.kernels import backend
from lockstep.kernels.constants import BINS, FINITE_BINS
from lockstep.kernels.memory import GRANULE, densified, reals

_WIDE_ROW = 512  # Faster than granules on a CPU, and still accurate in fp32.
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_kind = operator.attrgetter("device", "dtype")


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's sum of squares, as fp64 on the first one's device.

    Short runs are summed in fp32 and their sums in fp64. The result is not finite if any element
    is not, or if its square overflows fp32, as in torch.
    """
    if not tensors:
        return torch.empty(0, dtype=torch.float64, device="cpu")
    return _by_kind(_squared_norms, tensors)


def binned_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's sum of squares as a row of int64 bins, for `sum_bins`.

    Rows add exactly. Cut a tensor at any multiples of GRANULE, and the rows of its parts add up
    to its own row, in any order and on any ranks.
    """
    if not tensors:
        return torch.empty(0, BINS, dtype=torch.int64, device="cpu")
    return _by_kind(_binned_squares, tensors)


def sum_bins(bins: Tensor) -> Tensor:
    """The fp64 value of each row of bins."""
    units = _units(bins.device, backend.stream_of(bins.device))
    return torch.where(bins == 0, 0, bins * units).sum(-1)


@functools.lru_cache(maxsize=64)
def _units(device: torch.device, stream: int) -> Tensor:
    units = [2.0 ** (8 * i - 150) for i in range(FINITE_BINS)] + [math.inf, math.nan]
    return backend.upload(units, torch.float64, device)


def _by_kind(function: Callable[[Sequence[Tensor]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """Call `function` once for each device and dtype, and put its rows back in order."""
    tensors = densified(tensors)
    kinds = list(map(_kind, tensors))
    if kinds.count(kinds[0]) == len(kinds):
        return function(tensors)
    members = defaultdict(list)
    for index, kind in enumerate(kinds):
        members[kind].append(index)
    device = tensors[0].device
    rows = torch.cat([function([tensors[i] for i in own]).to(device) for own in members.values()])
    order = backend.upload([i for own in members.values() for i in own], torch.int64, device)
    return rows.index_copy(0, order, rows)


def _on_triton(tensor: Tensor) -> bool:
    return tensor.dtype in _TRITON_DTYPES and backend.uses_triton(tensor.device)


def _squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    if _on_triton(tensors[0]):
        from lockstep.kernels import triton_norms

        return triton_norms.squared_norms(tensors)
    sums, counts = _row_sums(tensors, _WIDE_ROW)
    return torch.segment_reduce(sums.double(), "sum", lengths=counts, unsafe=True, initial=0)


def _binned_squares(tensors: Sequence[Tensor]) -> Tensor:
    if _on_triton(tensors[0]):
        from lockstep.kernels import triton_norms

        return triton_norms.binned_squares(tensors)
    sums, counts = _row_sums(tensors, GRANULE)
    bits = sums.float().view(torch.int32) & 0x7FFFFFFF
    exponent = (bits >> 23).clamp_(min=1)  # Subnormals have the scale of exponent 1.
    mantissa = bits - ((exponent - 1) << 23)
    finite = exponent < 255
    index = torch.where(finite, exponent >> 3, FINITE_BINS + sums.isnan())
    index += torch.repeat_interleave(counts, output_size=len(sums)) * BINS
    amount = torch.where(finite, mantissa << (exponent & 7), 1).long()
    return counts.new_zeros(len(tensors) * BINS).index_add_(0, index, amount).view(-1, BINS)


def _row_sums(tensors: Sequence[Tensor], width: int) -> tuple[Tensor, Tensor]:
    """The sum of squares of every `width` elements, and how many such rows each tensor has."""
    runs = [reals(tensor) for tensor in tensors]
    on_cpu = runs[0].is_cpu
    dtype = torch.promote_types(runs[0].dtype, torch.float32)
    tile, scratch = 1 << 24, None
    if on_cpu and dtype != runs[0].dtype:  # Cast into one buffer, which stays in the cache.
        tile = 1 << 18
        scratch = runs[0].new_empty(tile, dtype=dtype)
    sums = [runs[0].new_empty(0, dtype=dtype)]
    for run in runs:
        size = run.numel()
        whole = size - size % width
        parts = [run[i : min(i + tile, whole)].view(-1, width) for i in range(0, whole, tile)]
        if whole < size:
            parts.append((run[whole:] if whole else run).unsqueeze(0))
        for rows in parts:
            if scratch is not None:
                rows = scratch.as_strided(rows.shape, (width, 1)).copy_(rows)
            if on_cpu:
                sums.append(torch.linalg.vector_norm(rows, dim=1))
            else:
                padded = torch.nn.functional.pad(rows.to(dtype), (0, width - rows.shape[1]))
                sums.append(_tree_sum(padded.square()))
    counts = backend.upload([-(-run.numel() // width) for run in runs], torch.long, runs[0].device)
    joined = torch.cat(sums)
    return joined.square_() if on_cpu else joined, counts


def _tree_sum(rows: Tensor) -> Tensor:
    """Row sums in a fixed order. On a GPU, the order of torch's own depends on the row count."""
    while rows.shape[1] > 1:
        rows = torch.add(*rows.chunk(2, dim=1))
    return rows[:, 0]
