"""One Adam step over a list of pieces.

With `g` the gradient times the step's multiplier, and `t` the piece's step count:

    w *= 1 - lr * decay      if decoupled, else      g += decay * w
    m  = beta1 * m + (1 - beta1) * g
    v  = beta2 * v + (1 - beta2) * g * g
    w -= lr / (1 - beta1^t) * m / (sqrt(v / (1 - beta2^t)) + eps)
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.kernels import state_digests
from lockstep.kernels.aten_adam import AtenAdam
from lockstep.kernels.hyper import StepInputs
from lockstep.kernels.pieces import Piece, runs_on_triton


class _Runner(Protocol):
    """Steps pieces that share a device and a dtype."""

    def run(self, grads: Sequence[Tensor | None], inputs: StepInputs) -> None: ...

    def reset_checksums(self) -> None: ...


class AdamPlan:
    """Tables for stepping a fixed list of pieces. Make a new one when any field of them changes."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._count = len(pieces)
        kinds = defaultdict(list)
        for index, piece in enumerate(pieces):
            kinds[piece.weight.device, piece.weight.dtype, piece.checksum is None].append(index)
        self._runners = [(_runner([pieces[i] for i in own]), own) for own in kinds.values()]

    def run(self, grads: Sequence[Tensor | None], inputs: StepInputs) -> None:
        """Step the pieces that have a gradient, on the current stream.

        A gradient is dense, of any shape and floating dtype, with its elements in the piece's
        order. It is only read.
        """
        if len(grads) != self._count:
            raise ValueError(f"got {len(grads)} gradients for {self._count} pieces")
        for runner, own in self._runners:
            runner.run(grads if len(own) == self._count else [grads[i] for i in own], inputs)


def _runner(pieces: list[Piece]) -> _Runner:
    if runs_on_triton(pieces[0].weight):
        from lockstep.kernels.triton_adam import TritonAdam

        return TritonAdam(pieces)
    return AtenAdam(pieces)


def reset_checksums(pieces: Sequence[Piece]) -> None:
    """Accept the present state of those `pieces` that have a checksum."""
    checksummed = [
        piece for piece in pieces if piece.checksum is not None and not piece.checksum.is_meta
    ]
    for runner, _ in AdamPlan([piece for piece in checksummed if piece.is_adam])._runners:
        runner.reset_checksums()
    state_digests.store([piece for piece in checksummed if not piece.is_adam], forgive=True)


def verify_checksums(pieces: Sequence[Piece]) -> None:
    """Read the state of the `pieces` that have a checksum, as a step would, and change nothing."""
    if checksums := [piece.checksum for piece in pieces if piece.checksum is not None]:
        written = torch.stack(checksums).sum(1)
        reset_checksums(pieces)
        now = torch.stack(checksums)
        now[:, 0] = written - now[:, 1]
        _torch.copy_all(checksums, now.unbind())


def checksum_mismatches(pieces: Sequence[Piece]) -> Tensor:
    """For each checksummed piece, whether a step has read state other than what was last written.

    The flags are on the pieces' device, and stay set until `reset_checksums`.
    """
    return (
        torch.stack([piece.checksum for piece in pieces if piece.checksum is not None])[:, 0] != 0
    )
