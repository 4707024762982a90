"""Finding out whether the user has written to a master weight, without waiting for a GPU."""

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.streams import Readback
from lockstep.errors import notice

_audits: collections.deque[Readback] = collections.deque()  # Whether each has found a write.


class WriteWatch:
    """Of one tensor, since the last `restart`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.token: _torch.WriteToken | None = None
        self.digest: Tensor | None = None  # Only on a GPU, where a token can miss a write.

    def is_clean(self) -> bool:
        """Whether no write has shown."""
        return _torch.is_unwritten(_torch.local(self.tensor), self.token)


def restart(watches: Sequence[WriteWatch]) -> None:
    """Forget the writes so far."""
    for members in _by_gpu(watches):  # First, as a kernel's read counts as a write.
        _take_digests(members)
    for watch in watches:
        _take_token(watch)


def audit(watches: Sequence[WriteWatch]) -> None:
    """Compare the values of those that look clean. A later call gives the notice."""
    while _audits and _audits[0].has_arrived():
        if _audits.popleft().get():
            notice(
                "master weights were edited by a foreach operation that leaves no trace, and "
                "forwards ran without the edit. Use torch.no_grad() in place of `.data`, and "
                "zero_() in place of _foreach_zero_."
            )
    with _torch.unobserved(), torch.inference_mode(False):
        for members in _by_gpu([w for w in watches if w.digest is not None and w.is_clean()]):
            before = torch.stack([watch.digest for watch in members])  # type: ignore[misc]
            _audits.append(Readback((before != _take_digests(members)).any()))
            for watch in members:
                _take_token(watch)


def _by_gpu(watches: Sequence[WriteWatch]) -> list[list[WriteWatch]]:
    by_device = collections.defaultdict(list)
    for watch in watches:
        if watch.tensor.is_cuda:
            by_device[watch.tensor.device].append(watch)
    return list(by_device.values())


def _take_digests(watches: Sequence[WriteWatch]) -> Tensor:
    digests = kernels.digest(_torch.local_all(watch.tensor for watch in watches))
    for watch, digest in zip(watches, digests, strict=True):
        watch.digest = digest
    return digests


def _take_token(watch: WriteWatch) -> None:
    watch.token = _torch.watch_writes(_torch.local(watch.tensor))
    if watch.token is None and watch.tensor.numel() and not watch.tensor.is_meta:
        notice(
            "master weights in shared or mapped memory cannot be watched for edits, so every "
            "forward rounds them into the model again, which is slower."
        )
