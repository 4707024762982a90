"""Adam through torch's fused kernel, in tiles that keep casts and scaling inside the cache."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep import _torch
from lockstep.kernels.aten_checksums import Checksums
from lockstep.kernels.hashing import host_bytes
from lockstep.kernels.hyper import StepInputs
from lockstep.kernels.memory import reals
from lockstep.kernels.pieces import Piece, reconciled

# Elements in a tile. Both are multiples of GRANULE, so the same elements fall to the scalar tail
# of torch's vectorized loop however a parameter is cut.
_CPU_TILE = 1 << 19
_GPU_TILE = 1 << 24


class _Chunk(NamedTuple):
    """At most a tile of one piece."""

    piece: int
    part: slice | None  # None for all of it.
    size: int
    weight: Tensor
    exact: Tensor  # What is stepped: the master if there is one, else the weight.
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    runs: range  # Where its state stands in the list that `Checksums` is given.


class AtenAdam:
    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self._device = pieces[0].weight.device
        self._half = pieces[0].master is not None
        self._tile = _CPU_TILE if self._device.type == "cpu" else _GPU_TILE
        self._runs = [(index, piece.step) for index, piece in enumerate(pieces)]
        self._tiles = self._cut()
        self._checksums = Checksums(pieces, self._runs) if pieces[0].checksum is not None else None
        self._largest = max((sum(c.size for c in chunks) for _, chunks in self._tiles), default=0)

    def _cut(self) -> list[tuple[int, list[_Chunk]]]:
        """Split large pieces and pack small ones: each tile's group and chunks."""
        tiles: list[tuple[int, list[_Chunk]]] = []
        room = 0
        for index, piece in sorted(enumerate(self._pieces), key=lambda item: item[1].group):
            exact = piece.weight if piece.master is None else piece.master
            planes = (piece.weight, exact, *piece.moments.values())
            for start in range(0, len(exact), self._tile):
                part = slice(start, start + self._tile)
                w, x, m, v = (plane[part] for plane in planes)
                if len(w) > room or tiles[-1][0] != piece.group:
                    tiles.append((piece.group, []))
                    room = self._tile
                room -= len(w)
                cut = part if len(w) < len(exact) else None
                state = (m, v, x) if self._half else (m, v)
                runs = range(len(self._runs), len(self._runs) + len(state))
                self._runs += [(index, run) for run in state]
                tiles[-1][1].append(_Chunk(index, cut, len(w), w, x, m, v, piece.step, runs))
        return tiles

    def run(self, grads: Sequence[Tensor | None], inputs: StepInputs) -> None:
        flats = {i: reals(grad) for i, grad in enumerate(grads) if grad is not None}
        active = [self._pieces[i] for i in flats]
        for piece, grad in zip(active, flats.values(), strict=True):
            if grad.numel() != piece.weight.numel():
                raise ValueError(f"got {len(grad)} gradients for {len(piece.weight)} weights")
        skip = inputs.skip
        if not active or (self._device.type == "cpu" and skip is not None and skip.item()):
            return
        found_inf = None
        if self._device.type != "cpu" and skip is not None:
            found_inf = skip.to(self._device, torch.float32)

        multiplier = inputs.multiplier
        if multiplier is not None:  # Exactly 1 whenever the norm was under its limit.
            needless = multiplier.is_cpu and multiplier.item() == 1
            multiplier = None if needless else multiplier.to(active[0].exp_avg)

        checksums = self._checksums
        with contextlib.ExitStack() as stack:
            if checksums:
                stack.enter_context(checksums.renewing(list(flats)))
                stack.enter_context(checksums.watching(list(flats)))  # Their step counts.
            self._step_tiles(flats, inputs, multiplier, found_inf)

    def _step_tiles(
        self,
        flats: dict[int, Tensor],
        inputs: StepInputs,
        multiplier: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        steps = [self._pieces[index].step for index in flats]
        if self._device.type == "cpu":  # A number would be wrapped in a tensor for each piece.
            torch._foreach_add_(steps, steps[0].new_ones(()), alpha=1)
        else:
            torch._foreach_add_(steps, 1)
        scratch = self._pieces[0].exp_avg.new_empty(self._largest)
        for group, chunks in self._tiles:
            if len(flats) < len(self._pieces):
                chunks = [chunk for chunk in chunks if chunk.piece in flats]
            if chunks:
                parts = [flats[c.piece][c.part] if c.part else flats[c.piece] for c in chunks]
                with self._watching(chunks):
                    self._step_tile(chunks, parts, scratch, group, inputs, multiplier, found_inf)
        if found_inf is not None:
            torch._foreach_sub_(steps, [found_inf] * len(steps))

    def _watching(self, chunks: list[_Chunk]) -> contextlib.AbstractContextManager[None]:
        if self._checksums is None:
            return contextlib.nullcontext()
        return self._checksums.watching([run for chunk in chunks for run in chunk.runs])

    def _step_tile(
        self,
        chunks: list[_Chunk],
        grads: list[Tensor],
        scratch: Tensor,
        group: int,
        inputs: StepInputs,
        multiplier: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        sizes = [chunk.size for chunk in chunks]
        scratch = scratch[: sum(sizes)]
        if self._half:
            halves = scratch.view(chunks[0].weight.dtype)[: sum(sizes)]
            _take_edits(chunks, halves.split_with_sizes(sizes))

        # torch's kernel can scale gradients too, but it writes them back.
        same_dtype = all(grad.dtype == scratch.dtype for grad in grads)
        if multiplier is not None and same_dtype and len(grads) == 1:
            grads = [torch.mul(grads[0], multiplier, out=scratch)]
        elif multiplier is not None or not same_dtype:
            sources, grads = grads, list(scratch.split_with_sizes(sizes))
            torch._foreach_copy_(grads, sources)
            if multiplier is not None:
                scratch.mul_(multiplier)

        hyper = inputs.groups[group]
        steps = [chunk.step for chunk in chunks]
        if not hyper.bias_correction:  # After this many steps there is no bias left to correct.
            steps = [torch.full_like(steps[0], 1e30)] * len(steps)
        lr = hyper.lr
        on_gpu = isinstance(lr, Tensor) and not lr.is_cpu and self._device.type != "cpu"
        exact = [chunk.exact for chunk in chunks]
        _torch.fused_adam(hyper.decoupled)(
            exact,
            grads,
            [chunk.exp_avg for chunk in chunks],
            [chunk.exp_avg_sq for chunk in chunks],
            [],
            steps,
            lr=inputs.on(self._device)[0][group, 0].float() if on_gpu else float(lr),
            beta1=float(hyper.beta1),
            beta2=float(hyper.beta2),
            weight_decay=float(hyper.weight_decay),
            eps=float(hyper.eps),
            amsgrad=False,
            maximize=hyper.maximize,
            found_inf=found_inf,
        )
        if self._half:
            torch._foreach_copy_([chunk.weight for chunk in chunks], exact)

    def reset_checksums(self) -> None:
        assert self._checksums is not None
        self._checksums.reset_checksums()


def _take_edits(chunks: list[_Chunk], rounded: Sequence[Tensor]) -> None:
    """Let the weight replace the master wherever the master no longer rounds to it."""
    if chunks[0].weight.is_cpu:  # Looking first is much cheaper than selecting, and edits are rare.
        torch._foreach_copy_(list(rounded), [chunk.exact for chunk in chunks])
        chunks = [c for c, r in zip(chunks, rounded, strict=True) if not _same_bits(c.weight, r)]
    for chunk in chunks:
        chunk.exact.copy_(reconciled(chunk.exact, chunk.weight))


def _same_bits(a: Tensor, b: Tensor) -> bool:
    left, right = (np.frombuffer(host_bytes(tensor), np.int16) for tensor in (a, b))
    return bool((left == right).all())
