"""The link between one parameter and the piece of it that this rank steps."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.errors import LockstepError
from lockstep.kernels.memory import reals
from lockstep.kernels.pieces import runs_on_triton
from lockstep.params import masters, registry

_DTYPES = (*masters.HALVES, torch.float32, torch.float64, torch.complex64, torch.complex128)


class StateSlot:
    """A parameter as it lies in memory now, and the state for `span` of its elements.

    Attributes:
        span: The elements that this rank steps, counted in memory order.
        weight: The parameter's local tensor, or a dense copy of it if `staged`.
        used: Whether the state has ever been stepped or loaded.
        peers: The ranks that hold the rest of the local tensor's state.
    """

    piece: kernels.Piece
    peers: tuple[int, ...] = ()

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
        self.param, self.span, self.info, self.used = param, span, registry.info(param), False
        self._source = _torch.local(param).detach()
        self.staged = not kernels.is_dense(self._source)
        self.weight = self._source.contiguous() if self.staged else self._source
        self.shape, self.strides = self.weight.shape, self.weight.stride()
        self._on_triton = runs_on_triton(self.weight)  # The two paths keep masters differently.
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

    @property
    def moments(self) -> dict[str, Tensor]:
        """The moments' runs, in place, with one element for each of `span`."""
        runs = self.piece.moments
        if self.weight.is_complex():
            return {name: torch.view_as_complex(run.view(-1, 2)) for name, run in runs.items()}
        return runs

    def master_sources(self) -> list[Tensor]:
        """The tensors from which `master` computes its values; none for a full-precision weight."""
        piece, stash = self.piece, masters.stash(self.param)
        if piece.master is None and masters.model_parameter(self.param) is self.param:
            return []
        planes = [piece.master, piece.high] if stash is None else [stash]
        return [piece.weight, *(plane for plane in planes if plane is not None)]

    def master(self, part: slice = slice(None)) -> Tensor:
        """The run's weights with all 32 bits, or a part of them, as a new tensor."""
        if (stash := masters.stash(self.param)) is None:
            return self.piece.read_master(part)
        return masters.resolve(self.cut(stash)[part], self.piece.weight[part])

    def write_master(self, values: Tensor) -> None:
        """Replace them, and any stash. Under amp, the weight may itself be the master."""
        piece = self.piece
        piece.weight.copy_(values) if piece.master is None else piece.write_master(values)
        masters.set_stash(self.param, None)
        for master in masters.of([masters.model_parameter(self.param)]):
            master.load(master.tensor)

    def state(self) -> dict[str, Tensor]:
        """The step count and the moments' runs, in place."""
        return self.piece.counts | self.piece.moments

    def entry(self) -> dict[str, Tensor]:
        """The state of a `whole` slot as in a state dict. The moments are views."""
        entry = {name: self.shaped(run) for name, run in self.piece.moments.items()}
        if self.piece.master is not None:
            entry["master"] = self.shaped(self.master())
        counts = {name: n if n.is_meta else n.cpu() for name, n in self.piece.counts.items()}
        return counts | (self.piece.extra or {}) | entry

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
        now, was = ((s._run(), s.weight.dtype, s.weight.device, s._on_triton) for s in (self, old))
        return now == was

    def _run(self) -> tuple[object, ...]:
        """Equal for slots that hold the same elements in the same order."""
        return self.shape, self.span, [dim for dim in self.order if self.shape[dim] != 1]

    def inherit(self, old: "StateSlot") -> None:
        """Copy the state of `old` across a cast, a move or a change of memory format."""
        same_run = self._run() == old._run()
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
        if old.piece.extra is not None:
            was, now = old.weight.device, self.weight.device
            follow = lambda t: t.to(now) if t.device == was and t.dim() else t  # noqa: E731
            self.piece.extra = _torch.map_tensors(follow, old.piece.extra)
        for name, moment in self.piece.moments.items():
            moment.copy_(moved(old.piece.moments[name]))
        if self.piece.master is not None and self.weight.dtype == old.weight.dtype:
            self.piece.write_master(moved(old.piece.read_master()))

    def load(self, entry: Mapping[str, Any]) -> None:
        """Fill the piece from a checked state-dict entry, whose tensors have the full shape."""
        self.used = True
        for name, count in self.piece.counts.items():
            count.fill_(float(entry[name]))
        if self.piece.extra is not None:
            own = {key: value for key, value in entry.items() if key != "master" and self.whole}
            # Quantized tensors cannot all be copied. torch's own load copies nothing.
            kept = filter(_torch.is_wrapper, filter(torch.is_tensor, _torch.leaves(own)))
            self.piece.extra = copy.deepcopy(own, {id(tensor): tensor for tensor in kept})
        for name, moment in self.piece.moments.items():
            moment.copy_(self.cut(entry[name]))
        if self.piece.master is None:
            return
        master = entry.get("master")
        # A torch optimizer rounds a master that passes through it, and leaves it behind.
        if master is not None and master.dtype in (torch.float32, torch.float64):
            self.write_master(self.cut(master))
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
