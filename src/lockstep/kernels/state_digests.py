"""Checksums of state by a pass of their own, for the updates that do not hash as Adam's does."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.kernels.backend import upload
from lockstep.kernels.hashing import digest
from lockstep.kernels.pieces import Piece


@contextlib.contextmanager
def checksummed(pieces: Sequence[Piece]) -> Iterator[None]:
    """Around a change to the state of `pieces`: compare it with its checksums, then renew those."""
    for members, checksums in _by_device(pieces):
        now = torch.stack(checksums)
        now[:, 0] += now[:, 1] - _hashes(members)
        _torch.copy_all(checksums, now.unbind())
    try:
        yield
    finally:
        store(pieces, forgive=False)


def store(pieces: Sequence[Piece], forgive: bool) -> None:
    """Have the checksums be those of the present state. With `forgive`, forget any mismatch."""
    for members, checksums in _by_device(pieces):
        now = torch.stack(checksums) * (not forgive)
        now[:, 1] = _hashes(members)
        _torch.copy_all(checksums, now.unbind())


def _by_device(pieces: Sequence[Piece]) -> Iterator[tuple[list[Piece], list[Tensor]]]:
    found: dict[torch.device, tuple[list[Piece], list[Tensor]]] = {}
    for piece in pieces:
        if piece.checksum is not None and piece.weight.numel():
            members, checksums = found.setdefault(piece.weight.device, ([], []))
            members.append(piece)
            checksums.append(piece.checksum)
    return iter(found.values())


def _hashes(pieces: Sequence[Piece]) -> Tensor:
    """For each piece, the sum of the digests of its tensors. A step count may be on the host."""
    device = pieces[0].weight.device
    found = collections.defaultdict(list)
    for row, piece in enumerate(pieces):
        values = [*piece.moments.values(), piece.master, *_torch.leaves(piece.extra)]
        for tensor in _torch.plain_list(filter(torch.is_tensor, values)):
            # To read the state that bitsandbytes pages would move all of it to the host.
            if tensor.layout is torch.strided and not getattr(tensor, "is_paged", False):
                found[tensor.device].append((row, tensor))
    totals = torch.zeros(len(pieces), dtype=torch.int64, device=device)
    for members in found.values():
        rows, tensors = zip(*members, strict=True)
        digests = digest(tensors)
        digests = upload(digests, torch.int64, device) if digests.is_cpu else digests.to(device)
        totals.index_add_(0, upload(rows, torch.int64, device), digests)
    return totals
