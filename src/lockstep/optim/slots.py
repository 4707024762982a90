"""The link between one parameter and the piece of it that this rank steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.errors import LockstepError
from lockstep.kernels.memory import reals
from lockstep.params import masters, registry

_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.complex64,
    torch.complex128,
)


class StateSlot:
    """A parameter as it lies in memory now, and the state for `span` of its elements.

    Attributes:
        span: The elements that this rank steps, counted in memory order.
        weight: The parameter's local tensor, or a dense copy of it if `staged`.
        used: Whether the state has ever been stepped or loaded.
    """

    piece: kernels.Piece

    @staticmethod
    def check(param: Tensor) -> None:
        """Refuse what no kernel can step."""
        if param.layout != torch.strided or param.dtype not in _DTYPES:
            raise TypeError(
                f"cannot optimize {registry.describe(param)}: it is {param.dtype} with layout "
                f"{param.layout}. Use a dense fp32, bf16, fp16, fp64 or complex parameter."
            )

    def __init__(self, param: Tensor, span: range) -> None:
        self.check(param)
        self.param = param
        self.span = span
        self.info = registry.info(param)
        self.used = False
        self._source = _torch.local(param).detach()
        self.staged = not kernels.is_dense(self._source)
        self.weight = self._source.contiguous() if self.staged else self._source
        self.shape, self.strides = self.weight.shape, self.weight.stride()
        self.whole = len(span) == self.weight.numel()
        self.order = sorted(range(self.weight.dim()), key=lambda dim: -self.strides[dim])

    def stage(self) -> None:
        self.weight.copy_(self._source)

    def unstage(self) -> None:
        self._source.copy_(self.weight)

    def cut(self, value: Tensor) -> Tensor:
        """This rank's run of a tensor shaped like the parameter; a view if the strides agree."""
        run = _torch.local(value).detach().permute(self.order).contiguous().view(-1)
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

    def state(self) -> dict[str, Tensor]:
        """The step count and the moments' runs, in place."""
        return {"step": self.piece.step, **self.piece.moments}

    def entry(self) -> dict[str, Tensor]:
        """The state of a `whole` slot as in a state dict. The moments are views."""
        entry = {name: self.shaped(run) for name, run in self.piece.moments.items()}
        if self.piece.master is not None:
            entry["master"] = self.shaped(self.master())
        return {"step": self.piece.step if self.weight.is_meta else self.piece.step.cpu(), **entry}

    def gradient(self) -> Tensor | None:
        """The run of `param.grad`. Only a gradient laid out unlike its weight is copied."""
        grad = self.param.grad
        if grad is None:
            return None
        if type(grad) is not Tensor:
            grad = _torch.local_as(self.param, grad)
        if grad.layout is not torch.strided:
            raise LockstepError(
                f"{registry.describe(self.param)} has a sparse gradient, which a fused optimizer "
                "cannot use. Build its layer with sparse=False, or give it to "
                "torch.optim.SparseAdam."
            )
        if grad.shape != self.shape:
            raise LockstepError(
                f"{registry.describe(self.param)} has a gradient of shape {tuple(grad.shape)}, "
                "left from before it was resized. Call zero_grad() after resizing."
            )
        return grad if self.whole and grad.stride() == self.strides else self.cut(grad)

    def take_stash(self) -> None:
        """Move the stashed master into the piece."""
        if self.piece.master is not None:
            self.piece.write_master(self.master())
        masters.set_stash(self.param, None)

    def fits(self, old: "StateSlot") -> bool:
        """Whether the state of `old`, an earlier slot of this parameter, can be used as it is."""
        a, b = self.weight, old.weight
        return self._same_run(old) and (a.dtype, a.device) == (b.dtype, b.device)

    def _same_run(self, old: "StateSlot") -> bool:
        def walk(slot: StateSlot) -> list[int]:
            return [dim for dim in slot.order if slot.weight.shape[dim] != 1]

        same_shape = self.weight.shape == old.weight.shape
        return same_shape and self.span == old.span and walk(self) == walk(old)

    def inherit(self, old: "StateSlot") -> None:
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
        for name, moment in self.piece.moments.items():
            moment.copy_(moved(old.piece.moments[name]))
        if self.piece.master is not None and self.weight.dtype == old.weight.dtype:
            self.piece.write_master(moved(old.piece.read_master()))

    def load(self, entry: Mapping[str, Any]) -> None:
        """Fill the piece from a checked state-dict entry, whose tensors have the full shape."""
        self.used = True
        self.piece.step.fill_(float(entry["step"]))
        for name, moment in self.piece.moments.items():
            moment.copy_(self.cut(entry[name]))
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
            _torch.local(entry[name]).data_ptr() == moment.data_ptr()
            and _torch.local(entry[name]).stride() == self.strides
            for name, moment in self.piece.moments.items()
        )
