"""Tensors seen as runs of memory, whatever their shape and memory format."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# A tensor may be cut at multiples of this many elements without changing a bit of any result.
GRANULE = 128


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, with no gap and no overlap."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's elements in memory order, as a detached 1-D view."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def reals(tensor: Tensor) -> Tensor:
    """Like `flat`, with each complex number as two real ones. May return `tensor` itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.requires_grad:
        return flat(tensor)
    return tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))


def densified(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`tensors`, with a contiguous copy in place of each one that is not dense."""
    if all(map(Tensor.is_contiguous, tensors)):
        return tensors
    return [t if is_dense(t) else t.detach().contiguous() for t in tensors]


def overlapping(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Pairs of indices of dense tensors, of which the second begins inside an earlier one."""
    starts = np.array(list(map(Tensor.data_ptr, tensors)), dtype=np.uint64)
    ends = starts + np.array([tensor.nbytes for tensor in tensors], dtype=np.uint64)
    order = starts.argsort(kind="stable")
    order = order[((starts > 0) & (ends > starts))[order]]  # Meta and empty ones have no memory.
    inside = starts[order[1:]] < np.maximum.accumulate(ends[order[:-1]])
    return list(zip(order[:-1][inside].tolist(), order[1:][inside].tolist(), strict=True))


def check_addressable(tensors: Sequence[Tensor], device: torch.device) -> None:
    """Refuse what a kernel on `device` could not read through a bare pointer."""
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(
                f"expected tensors on one device, got {device} and {tensor.device}. "
                "Group them by device."
            )
        if not tensor.data_ptr() and tensor.numel():
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} on {tensor.device} has no memory behind "
                "it. Materialize meta tensors and freed parameters first. With FSDP2, call "
                "fully_shard on the module before wrapping it."
            )
