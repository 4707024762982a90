"""The link between one parameter and the piece of it that this rank steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.errors import LockstepError
from lockstep.kernels.memory import reals
from lockstep.params import masters, registry

MOMENTS = ("exp_avg", "exp_avg_sq")
_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.complex64,
    torch.complex128,
)


class Slot:
    """A parameter as it lies in memory now, and the state for `span` of its elements.

    Attributes:
        span: The elements that this rank steps, counted in memory order.
        weight: The parameter's local tensor, or a dense copy of it if `staged`.
        used: Whether the state has ever been stepped or loaded.
    """

    piece: kernels.Piece

    def __init__(self, param: Tensor, span: range) -> None:
        if param.layout != torch.strided or param.dtype not in _DTYPES:
            raise TypeError(
                f"cannot optimize {registry.describe(param)}: it is {param.dtype} with layout "
                f"{param.layout}. Use a dense fp32, bf16, fp16, fp64 or complex parameter."
            )
        self.param = param
        self.span = span
        self.info = registry.info(param)
        self.shard_groups = _torch.shard_groups(param)
        self.used = False
        self._source = _torch.local(param).detach()
        self.staged = not kernels.is_dense(self._source)
        self.weight = self._source.contiguous() if self.staged else self._source
        self.shape, self.strides = self.weight.shape, self.weight.stride()
        self.whole = len(span) == self.weight.numel()
        self._order = sorted(range(self.weight.dim()), key=lambda dim: -self.strides[dim])

    def stage(self) -> None:
        self.weight.copy_(self._source)

    def unstage(self) -> None:
        self._source.copy_(self.weight)

    def cut(self, value: Tensor) -> Tensor:
        """This rank's run of a tensor shaped like the parameter; a view if the strides agree."""
        run = _torch.local(value).detach().permute(self._order).contiguous().view(-1)
        return reals(run[self.span.start : self.span.stop])

    def shaped(self, run: Tensor) -> Tensor:
        """The inverse of `cut` for a run that covers the whole parameter, as a view."""
        if self.weight.is_complex():
            run = torch.view_as_complex(run.view(-1, 2))
        return _torch.distributed_like(self.param, run.as_strided(self.weight.shape, self.strides))

    def master(self) -> Tensor:
        """The run's half-precision weights with all 32 bits, as a new tensor."""
        if (stash := masters.stash(self.param)) is None:
            return self.piece.read_master()
        return masters.resolve(self.cut(stash), self.piece.weight)

    def take_stash(self) -> None:
        """Move the stashed master into the piece."""
        if self.piece.master is not None:
            self.piece.write_master(self.master())
        masters.set_stash(self.param, None)

    def fits(self, old: "Slot") -> bool:
        """Whether the state of `old`, an earlier slot of this parameter, can be used as it is."""
        a, b = self.weight, old.weight
        return self._same_run(old) and (a.dtype, a.device) == (b.dtype, b.device)

    def _same_run(self, old: "Slot") -> bool:
        def walk(slot: Slot) -> list[int]:
            return [dim for dim in slot._order if slot.weight.shape[dim] != 1]

        same_shape = self.weight.shape == old.weight.shape
        return same_shape and self.span == old.span and walk(self) == walk(old)

    def inherit(self, old: "Slot") -> None:
        """Copy the state of `old` across a cast, a move or a change of memory format."""
        same_run = self._same_run(old)
        reordered = self.whole and old.whole and self.weight.shape == old.weight.shape
        if self.weight.is_complex() != old.weight.is_complex() or not (same_run or reordered):
            if old.used:
                raise LockstepError(
                    f"{registry.describe(self.param)} has changed its shape, or the order of its "
                    "sharded elements, since the optimizer gathered state for it. Make the change "
                    "before the first step, or build a new optimizer and load a state dict."
                )
            return
        if old.weight.is_meta:
            return

        def moved(run: Tensor) -> Tensor:
            return run if same_run else self.cut(old.shaped(run))

        self.used = old.used
        self.piece.step.copy_(old.piece.step)
        for name in MOMENTS:
            getattr(self.piece, name).copy_(moved(getattr(old.piece, name)))
        if self.piece.master is not None and self.weight.dtype == old.weight.dtype:
            self.piece.write_master(moved(old.piece.read_master()))

    def load(self, entry: Mapping[str, Any]) -> None:
        """Fill the piece from a checked state-dict entry, whose tensors have the full shape."""
        self.used = True
        self.piece.step.fill_(float(entry["step"]))
        for name in MOMENTS:
            getattr(self.piece, name).copy_(self.cut(entry[name]))
        if self.piece.master is None:
            return
        master = entry.get("master")
        # A torch optimizer rounds a master that passes through it, and leaves it behind.
        if master is not None and master.dtype in (torch.float32, torch.float64):
            self.piece.write_master(self.cut(master))
            masters.set_stash(self.param, None)
        else:
            self.piece.master.zero_()
            if self.piece.high is not None:
                self.piece.high.zero_()

    def holds(self, entry: Mapping[str, Any]) -> bool:
        """Whether the moments of `entry` are this slot's own memory."""
        return all(
            _torch.local(entry[name]).data_ptr() == getattr(self.piece, name).data_ptr()
            and _torch.local(entry[name]).stride() == self.strides
            for name in MOMENTS
        )
