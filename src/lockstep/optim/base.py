"""What the replicated and the sharded Adam share: arguments, state and the outline of a step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import _torch, kernels
from lockstep.errors import LockstepError
from lockstep.optim import formats
from lockstep.optim.grid_norms import join_sum_over_stages, sum_over_shards, sum_over_stages
from lockstep.optim.shards_io import ShardsIO
from lockstep.optim.slots import Slot
from lockstep.params import masters, registry

Gradients = Sequence[Tensor | None]


class Scaler(Protocol):
    """Loss scaling as a step sees it. No call should wait for the GPU."""

    def agree(self, overflow: Tensor) -> Tensor:
        """Whether to skip the step, given whether the gradients here are non-finite."""

    def grad_scale(self) -> Tensor:
        """The scalar by which the gradients are multiplied at present."""

    def after_step(self, overflow: Tensor, params: Sequence[Tensor], norms: Tensor) -> None:
        """Told whether the step was skipped, and the unscaled gradient norm of each parameter."""


class AdamBase(ShardsIO, torch.optim.Optimizer):
    """Adam over slots, one for each parameter that trains.

    A subclass may override `_owned`, `_gradients`, `_squared_norms`, `_update` and
    `_slots_changed`. The constructor already allocates state, so it calls the first and the last.
    """

    _sealed = False  # Whether pieces carry a seal: see `kernels.broken_seals`.
    _scaler: Scaler | None = None
    last_grad_norm: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
        max_grad_norm: float | None = None,
        *,
        bias_correction: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            **formats.TORCH_SWITCHES,
            "decoupled_weight_decay": bool(adam_w_mode),
        }
        if not bias_correction:
            defaults["bias_correction"] = False
        formats.check_group(defaults)
        formats.check_max_grad_norm(max_grad_norm)
        self.max_grad_norm = max_grad_norm
        super().__init__(params, defaults)
        self._forget_slots()
        self._refresh()

    def _forget_slots(self) -> None:
        self._slots: list[Slot] = []  # In the order of the groups.
        self._slot_of: dict[Tensor, Slot] = {}
        self._staged: list[Slot] = []
        self._resting: list[Tensor] = []  # The parameters that have no slot.
        self._placement: list[list[Any]] | None = None
        self._plan: kernels.AdamPlan | None = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch has the message for anything else.
            if param_group.get("max_grad_norm", self.max_grad_norm) != self.max_grad_norm:
                raise ValueError(
                    "max_grad_norm cannot be set for one group: the norm spans all of them. "
                    "Pass it to the optimizer."
                )
            formats.check_group(self.defaults | param_group)
            if "adam_w_mode" in param_group:
                param_group["decoupled_weight_decay"] = bool(param_group.pop("adam_w_mode"))
        super().add_param_group(param_group)
        if hasattr(self, "_slots"):
            try:
                self._refresh()
            except Exception:
                self.param_groups.pop()
                raise

    # What subclasses change.

    def _owned(self, param: Tensor) -> range:
        """The elements that this rank steps, in memory order, cut at multiples of GRANULE."""
        return range(_torch.local(param).numel())

    def _slots_changed(self) -> None:
        """Called when `_slots`, or any piece in it, has been replaced: drop cached plans."""
        self._plan = None

    def _gradients(self) -> Gradients:
        """Each slot's gradient as `AdamPlan.run` takes it, or None to skip the slot."""
        return [local_gradient(slot) for slot in self._slots]

    def _squared_norms(self, grads: Gradients) -> Tensor:
        """Each parameter's whole squared gradient norm, in fp64, with equal bits on all ranks."""
        pairs = zip(self._slots, grads, strict=True)
        squares = kernels.squared_norms([s.piece.weight[:0] if g is None else g for s, g in pairs])
        return sum_over_shards(squares, self._slots)

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        """Run the kernels; the weights must be current afterwards."""
        if self._plan is None:
            self._plan = kernels.AdamPlan([slot.piece for slot in self._slots])
        self._plan.run(grads, inputs)

    # The step.

    @_torch.uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise LockstepError(
                f"{type(self).__name__}.step() cannot be captured in a CUDA graph: a replay would "
                "use stale hyperparameters. Call it outside the graph."
            )
        with torch.no_grad():
            self._refresh()
            if self._slots:
                self._step_slots()
            elif self.max_grad_norm is not None:
                join_sum_over_stages()
        return loss

    def _step_slots(self) -> None:
        groups = [formats.hyper(group) for group in self.param_groups]
        grads = self._gradients()
        multiplier = overflow = norms = None
        if self.max_grad_norm is not None or self._scaler is not None:
            multiplier, overflow, norms = self._measure(grads)
        self._take_stashes()
        self._update(grads, kernels.StepInputs(groups, multiplier, overflow))

        stepped = []
        for slot, grad in zip(self._slots, grads, strict=True):
            if grad is not None:
                slot.used = True
                stepped.append(slot.param)
                if slot.staged:
                    slot.unstage()
        # The kernels write behind autograd's back; a graph that saved these weights must notice.
        torch.autograd.graph.increment_version(stepped)
        if self._scaler is not None and overflow is not None and norms is not None:
            self._scaler.after_step(overflow, [slot.param for slot in self._slots], norms)

    def _measure(self, grads: Gradients) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients' multiplier and, under a scaler, the overflow flag and unscaled norms."""
        squares = self._squared_norms(grads)
        clipping = self.max_grad_norm is not None
        norm = (sum_over_stages(squares, self._slots) if clipping else squares.sum()).sqrt()
        multiplier = overflow = norms = None
        if self._scaler is not None:
            overflow = self._scaler.agree(~norm.isfinite())
            multiplier = self._scaler.grad_scale().reshape(()).to(norm).reciprocal()
            norm, norms = norm * multiplier, squares.sqrt() * multiplier
        self.last_grad_norm = norm.float()
        if self.max_grad_norm is not None:
            clip = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)  # As torch clips.
            multiplier = clip if multiplier is None else clip * multiplier
        return multiplier, overflow, norms

    def _take_stashes(self) -> None:
        if waiting := [slot for slot in self._slots if masters.is_stashed(slot.info)]:
            for slot in waiting:
                slot.take_stash()
            kernels.reseal([slot.piece for slot in waiting])

    # Keeping slots in line with the parameters.

    def _refresh(self, respan: bool = False) -> None:
        """Follow new, removed, unfrozen, cast and moved parameters; with `respan`, `_owned` too."""
        moved = self._placement_now() != self._placement or any(map(self._trains, self._resting))
        if moved or (respan and any(s.span != self._owned(s.param) for s in self._slots)):
            self._rebuild()
        for slot in self._staged:
            slot.stage()

    def _placement_now(self) -> list[list[Any]]:
        grouped = [list(map(id, group["params"])) for group in self.param_groups]
        # Slots keep the old memory alive, so an equal address means the same memory.
        return [grouped, *_torch.placement(self._slot_of)]

    def _trains(self, param: Tensor) -> bool:
        return param.requires_grad or param.grad is not None or bool(self.state.get(param))

    def _members(self, also: Mapping[Tensor, Any] | None = None) -> dict[Tensor, int]:
        """The parameters that need state, each with the index of its group."""
        return {
            param: index
            for index, group in enumerate(self.param_groups)
            for param in group["params"]
            if self._trains(param) or param in self._slot_of or (also is not None and param in also)
        }

    def _rebuild(self, entries: Mapping[Tensor, formats.Entry] | None = None) -> None:
        """Make new slots, with the state of the old ones or else with just that in `entries`."""
        members = self._members(entries)
        slots = [Slot(param, self._owned(param)) for param in members]
        bare = []
        for slot in slots:
            old = self._slot_of.get(slot.param)
            entry = None if entries is None else entries.get(slot.param)
            # A load gets new memory, as in torch, because an earlier state dict may share the old.
            if old and slot.fits(old) and (entries is None or (entry and old.holds(entry))):
                weight, group = slot.cut(slot.weight), members[slot.param]
                slot.piece = dataclasses.replace(old.piece, weight=weight, group=group)
                slot.used = old.used
            else:
                bare.append(slot)
        weights, groups = [s.cut(s.weight) for s in bare], [members[s.param] for s in bare]
        with torch.inference_mode(False):
            pieces = kernels.make_pieces(weights, groups, self._sealed)
        for slot, piece in zip(bare, pieces, strict=True):
            slot.piece = piece
            if entries is None and slot.param in self._slot_of:
                slot.inherit(self._slot_of[slot.param])
        for slot in slots:
            if entries is not None and entries.get(slot.param):
                slot.load(entries[slot.param])
        kernels.reseal([slot.piece for slot in (bare if entries is None else slots)])
        masters.kept_by(self, members)
        self._slots = slots
        self._slot_of = {slot.param: slot for slot in slots}
        self._staged = [slot for slot in slots if slot.staged]
        self._resting = [p for g in self.param_groups for p in g["params"] if p not in members]
        self._placement = self._placement_now()
        self._slots_changed()

    @_torch.uncompiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the whole state of this optimizer, of torch's Adam or AdamW, or of apex's FusedAdam.

        Nothing is rounded, and nothing is changed unless all of it fits.
        """
        before, after = _torch.optimizer_load_hooks(self)
        state_dict = dict(state_dict)
        for hook in before:
            replaced = hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced
        groups, entries = formats.parse(state_dict, self.param_groups)
        self._load_entries(entries)
        self.param_groups = groups
        for hook in after:
            hook(self)

    def _load_entries(self, entries: Mapping[Tensor, formats.Entry]) -> None:
        with torch.no_grad():
            self._rebuild(entries)


def local_gradient(slot: Slot) -> Tensor | None:
    """The slot's run of `param.grad`. Only a gradient laid out unlike its weight is copied."""
    grad = slot.param.grad
    if grad is None:
        return None
    if type(grad) is not Tensor:
        grad = _torch.local_as(slot.param, grad)
    if grad.layout is not torch.strided:
        raise LockstepError(
            f"{registry.describe(slot.param)} has a sparse gradient, which fused Adam cannot use. "
            "Build its layer with sparse=False, or give it to torch.optim.SparseAdam."
        )
    if grad.shape != slot.shape:
        raise LockstepError(
            f"{registry.describe(slot.param)} has a gradient of shape {tuple(grad.shape)}, left "
            "from before it was resized. Call zero_grad() after resizing."
        )
    return grad if slot.whole and grad.stride() == slot.strides else slot.cut(grad)
