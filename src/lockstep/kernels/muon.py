"""One Muon step over a list of whole matrices.

With `g` the gradient times the step's multiplier, and `r` a factor that depends on the shape:

    m = momentum * m + (1 - momentum) * g
    x = (1 - momentum) * g + momentum * m     with nesterov, else m
    w = (1 - lr * decay) * w - lr * r * orthogonalize(x)

`m` and `w` are in fp32 at least. `x` is in bf16, and is rounded wherever torch rounds it: the
iteration magnifies such errors some hundred times. No bit depends on the other matrices.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lockstep.errors import notice
from lockstep.kernels import state_digests
from lockstep.kernels.hyper import MuonHyper, StepInputs
from lockstep.kernels.memory import reals
from lockstep.kernels.pieces import MUON_MOMENT, Matrix, Piece, reconciled, runs_on_triton

_Runner = Callable[[Sequence[Tensor], StepInputs], None]
_BATCH_ELEMENTS = 1 << 26  # Bounds the temporaries, which take 4 to 8 bytes for each.


class MuonPlan:
    """Steps the `matrices` whose pieces are not empty."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._own = {row: m for row, m in enumerate(matrices) if m.piece.weight.numel()}
        self._dtypes: dict[int, torch.dtype] = {}  # Of the gradients that `_runners` are for.
        self._runners: list[tuple[_Runner, list[int]]] = []

    def run(self, grads: Sequence[Tensor | None], inputs: StepInputs) -> None:
        """As `AdamPlan.run`."""
        given = {row: grad for row in self._own if (grad := grads[row]) is not None}
        if (dtypes := {row: grad.dtype for row, grad in given.items()}) != self._dtypes:
            batches = _batches({row: self._own[row] for row in given}, dtypes)
            self._runners = [(_runner([self._own[r] for r in rows]), rows) for rows in batches]
            self._dtypes = dtypes
        for runner, rows in self._runners:
            runner([given[row] for row in rows], inputs)


def _batches(matrices: dict[int, Matrix], dtypes: dict[int, torch.dtype]) -> list[list[int]]:
    kinds = collections.defaultdict[object, list[list[int]]](list)
    room: dict[object, int] = {}
    # The longest products start first, so that the last ones leave few cores idle.
    for row, (piece, shape, _) in sorted(matrices.items(), key=lambda item: -max(item[1].shape)):
        aligned = math.gcd(*shape) % 8 == 0  # One that is not would slow down its whole batch.
        kind = piece.group, piece.weight.device, piece.weight.dtype, dtypes[row], aligned
        if room.get(kind, 0) < len(piece.weight):
            kinds[kind].append([])
            room[kind] = _BATCH_ELEMENTS
        kinds[kind][-1].append(row)
        room[kind] -= len(piece.weight)
    return [batch for batches in kinds.values() for batch in batches]


def _runner(matrices: list[Matrix]) -> _Runner:
    weight = matrices[0].piece.weight
    if runs_on_triton(weight):
        if weight.is_cpu or torch.cuda.get_device_capability(weight.device) >= (8, 0):
            from lockstep.kernels.triton_muon import TritonMuon

            return TritonMuon(matrices).run
        notice("This GPU has no bf16 tensor cores, so Muon uses slower ATen kernels.")
    return functools.partial(_run_aten, matrices)


def _run_aten(matrices: Sequence[Matrix], grads: Sequence[Tensor], inputs: StepInputs) -> None:
    with state_digests.checksummed([matrix.piece for matrix in matrices]):
        for matrix, grad in zip(matrices, grads, strict=True):
            _step(matrix, grad, inputs)


def _step(matrix: Matrix, grad: Tensor, inputs: StepInputs) -> None:
    piece, (rows, columns), transposed = matrix
    x = advance(piece, grad, inputs)
    x = x.view(columns, rows).T if transposed else x.view(rows, columns)
    x = orthogonalize(x, inputs.groups[piece.group])
    apply(piece, (x.T if transposed else x).flatten(), matrix.shape, inputs)


def cost(shape: Sequence[int]) -> int:
    """Of orthogonalizing a matrix, in proportion."""
    return max(1, max(shape) * min(shape) ** 2)


def advance(piece: Piece, grad: Tensor, inputs: StepInputs) -> Tensor:
    """Update the momentum of a matrix, or of a shard of one. Returns its part of `x`."""
    hyper, moment = inputs.groups[piece.group], piece.moments[MUON_MOMENT]
    grad, momentum = reals(grad).to(moment.dtype), float(hyper.momentum)
    if inputs.multiplier is not None:
        grad = grad * inputs.multiplier.to(moment)
    _write(moment, moment.lerp(grad, 1 - momentum), inputs.skip)
    return (grad.lerp(moment, momentum) if hyper.nesterov else moment).bfloat16()


def orthogonalize(x: Tensor, hyper: MuonHyper) -> Tensor:
    """The quintic Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T, hyper).T
    x = x / torch.linalg.vector_norm(x).clamp_(min=hyper.eps)
    for _ in range(hyper.ns_steps):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=hyper.b, alpha=hyper.c)
        x = torch.addmm(x, polynomial, x, beta=hyper.a)
    return x


def apply(piece: Piece, update: Tensor, shape: tuple[int, int], inputs: StepInputs) -> None:
    """Step the weights by their flat part of the orthogonalized matrix, which has this `shape`."""
    hyper, master = inputs.groups[piece.group], piece.master
    exact, lr = (
        piece.weight if master is None else reconciled(master, piece.weight),
        float(hyper.lr),
    )
    exact = exact.mul(1 - lr * float(hyper.weight_decay)).add_(
        update, alpha=-lr * hyper.ratio(*shape)
    )
    for target in [piece.weight] if master is None else [master, piece.weight]:
        _write(target, exact, inputs.skip)


def _write(target: Tensor, values: Tensor, skip: Tensor | None) -> None:
    if skip is None:
        target.copy_(values)
    else:
        torch.where(skip.to(target.device), target, values.to(target.dtype), out=target)
