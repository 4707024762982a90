"""What lockstep's optimizers share: state for the elements that this rank steps, and a step."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import _torch, kernels
from lockstep.errors import LockstepError
from lockstep.kernels import backend
from lockstep.optim.slots import StateSlot
from lockstep.parallel import sharded_model
from lockstep.parallel.norms import GridNorms
from lockstep.parallel.step_hook import record_update
from lockstep.params import masters
from lockstep.params.changes import ChangeDetector
from lockstep.params.protocols import Fused

Gradients = Sequence[Tensor | None]
Group = dict[str, Any]
Entries = Mapping[Tensor, Mapping[str, Any]]  # Each parameter's whole state, as in a state dict.

# The options that span all groups, each with its advice for a bad value.
LIMITS = {
    "max_grad_norm": "Pass None for no clipping.",
    "skip_grad_norm": "Pass math.inf to skip only steps that are not finite, or None to skip none.",
}


class StepPlan(Protocol):
    def run(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        """Step the pieces that have a gradient."""


class UpdateRule(Protocol):
    """An optimizer's arithmetic. It sees runs of elements, and knows nothing of ranks."""

    @property
    def algorithm(self) -> str:
        """The name that optimizers share if they can take each other's state."""

    def prepare_group(self, group: Group, defaults: Group) -> None:
        """Check the options of a new group."""

    def whole_costs(self, groups: Sequence[Group]) -> dict[Tensor, int]:
        """Check the groups' tensors. Returns what it costs to step those that cannot be split."""

    def hyperparameters(self, group: Group) -> Any:
        """What a step needs of a group, as a named tuple or a dict."""

    def make_state(
        self,
        weights: Sequence[Tensor],
        indices: Sequence[int],
        groups: Sequence[Group],
        checksummed: bool,
    ) -> list[kernels.Piece]:
        """Zeroed state for flat runs of weights, each in the group of that index."""

    def plan(self, slots: Sequence[StateSlot]) -> StepPlan:
        """What steps these slots. No bit may depend on which of them are empty."""

    def parse(
        self, state_dict: Mapping[str, Any], groups: list[Group]
    ) -> tuple[list[Group], Entries]:
        """Check a state dict. Returns the groups that replace `groups`, and the state."""


def number(name: str, value: Any) -> float:
    """The value of the hyperparameter `name`."""
    if not hasattr(value, "__float__") or (isinstance(value, Tensor) and value.numel() != 1):
        raise TypeError(f"{name} must be a number or a tensor of one element, got {value!r}")
    return float(value)


def check_not_negative(group: Group, names: Sequence[str]) -> None:
    for name in names:
        if not 0 <= number(name, group[name]) < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more; got {group[name]}")


class OptimizerBase(Fused, torch.optim.Optimizer):
    """Applies `_rule` to slots, one for each parameter that trains.

    The constructor already allocates state, so it calls `_owned` and `_slots_changed`.
    """

    _rule: UpdateRule
    _checksummed = False  # Whether pieces carry checksums: see `kernels.checksum_mismatches`.
    last_grad_norm: Tensor | None = None
    skip_grad_norm: float | None = None
    _skipped: Tensor | int = 0

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        max_grad_norm: float | None,
        skip_grad_norm: float | None = None,
    ) -> None:
        self._rule.prepare_group({}, defaults)
        for name, limit in zip(LIMITS, (max_grad_norm, skip_grad_norm), strict=True):
            if limit is not None and not number(name, limit) > 0:
                raise ValueError(f"{name} must be above 0, got {limit}. {LIMITS[name]}")
        self.max_grad_norm, self.skip_grad_norm = max_grad_norm, skip_grad_norm
        sharded_model.refresh_all()
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._begin()
        self._refresh()

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_grad_norm` has skipped. Reading it waits for the GPU."""
        return int(self._skipped)

    @property
    def _algorithm(self) -> str:
        return self._rule.algorithm

    def _begin(self) -> None:
        """The groups are there, and no state has been allocated."""
        self._detector = ChangeDetector()
        self._grouping: list[list[int]] | None = None
        self._resting: list[Tensor] = []  # The parameters that have no slot.
        self._set_slots([])

    def add_param_group(self, param_group: Group) -> None:
        """Add `param_group`, as in torch. For a sharded optimizer this is a collective."""
        if isinstance(param_group, dict):  # torch has the message for anything else.
            for name in LIMITS:
                if param_group.get(name, limit := getattr(self, name)) != limit:
                    raise ValueError(
                        f"{name} cannot be set for one group: the norm spans all of them. "
                        "Pass it to the optimizer."
                    )
            self._rule.prepare_group(param_group, self.defaults)
        super().add_param_group(param_group)
        if hasattr(self, "_slots"):
            try:
                self._group_added()
            except (TypeError, ValueError):
                self.param_groups.pop()
                self._refresh()
                raise

    # What subclasses change.

    def _group_added(self) -> None:
        self._refresh()

    def _owned(self, param: Tensor) -> range:
        """The elements that this rank steps, in memory order, cut at multiples of GRANULE."""
        return range(_torch.local(param).numel())

    def _slots_changed(self) -> None:
        """Called when `_slots`, or any piece in it, has been replaced: drop cached plans."""
        self._plan: StepPlan | None = None

    def _prepare_step(self) -> None:
        """Bring the slots and the gradients up to date."""
        self._refresh()

    def _gradients(self) -> Gradients:
        """Each slot's gradient as `StepPlan.run` takes it, or None to skip the slot."""
        return list(map(StateSlot.gradient, self._slots))

    def _squared_norms(self, grads: Gradients) -> Tensor:
        """Each parameter's whole squared gradient norm, in fp64, with equal bits on all ranks."""
        pairs = zip(self._slots, grads, strict=True)
        squares = kernels.squared_norms([s.piece.weight[:0] if g is None else g for s, g in pairs])
        return self._grid.sum_over_shards(squares)

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        """Run the kernels; the weights must be current afterwards."""
        self._plan = self._plan or self._rule.plan(self._slots)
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
            self._prepare_step()
            if self._slots:
                self._step_slots()
            elif self._needs_norm:  # Other pipeline stages wait for this one's part.
                self._grid.sum_over_stages(torch.zeros(1, dtype=torch.float64, device="cpu"))
        return loss

    def _step_slots(self) -> None:
        groups = list(map(self._rule.hyperparameters, self.param_groups))
        grads = self._gradients()
        multiplier = overflow = norms = None
        if self._needs_norm or self._scaler is not None:
            with _torch.profiled("lockstep::gradient_norm"):
                multiplier, overflow, norms = self._measure(grads)
        skip = overflow
        if self.skip_grad_norm is not None and self.last_grad_norm is not None:
            too_large = ~(self.last_grad_norm < self.skip_grad_norm)
            self._skipped = too_large + torch.as_tensor(self._skipped).long()
            skip = too_large if overflow is None else too_large | overflow
        self._take_stashes()
        record_update(self, skip)
        with _torch.profiled("lockstep::update_weights"):
            self._update(grads, kernels.StepInputs(groups, multiplier, skip))
        stepped = [slot for slot, grad in zip(self._slots, grads, strict=True) if grad is not None]
        for slot in stepped:
            slot.used = True
        self._weights_written(stepped)
        if self._scaler is not None and overflow is not None and norms is not None:
            self._scaler.after_step(overflow, self._params, norms)

    def _take_stashes(self) -> None:
        if stashed := list(itertools.compress(self._slots, masters.stashed(self._records))):
            for slot in stashed:
                slot.take_stash()
            kernels.reset_checksums([slot.piece for slot in stashed])

    def _weights_written(self, slots: Sequence[StateSlot]) -> None:
        for slot in slots if self._staged else ():
            if slot.staged:
                slot.unstage()
        # The kernels write behind autograd's back; a graph that saved these weights must notice.
        torch.autograd.graph.increment_version([slot.param for slot in slots])

    def _measure(self, grads: Gradients) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients' multiplier and, under a scaler, the overflow flag and unscaled norms."""
        squares = self._squared_norms(grads)
        norm = (self._grid.sum_over_stages(squares) if self._needs_norm else squares.sum()).sqrt()
        multiplier = overflow = norms = None
        if self._scaler is not None:
            overflow = self._scaler.agree(~norm.isfinite())
            multiplier = self._scaler.grad_scale().reshape(()).to(norm).reciprocal()
            norm, norms = norm * multiplier, squares.sqrt() * multiplier
        self.last_grad_norm = norm.float()
        if self.max_grad_norm is not None:
            clip = torch.div(self.max_grad_norm, norm + 1e-6).clamp_(max=1.0)  # As torch clips.
            multiplier = clip if multiplier is None else clip * multiplier
        return multiplier, overflow, norms

    # Keeping slots in line with the parameters.

    def _refresh(self, addresses_only: bool = False) -> None:
        """Follow new, removed, unfrozen, cast and moved parameters, and the choice of kernels."""
        # Slots keep the old memory alive, so an equal address means the same memory.
        moved = self._detector.changed(self._params, addresses_only)
        moved |= self._given_up != backend.given_up
        if moved or self._grouping != self._grouping_now() or self._training(self._resting):
            self._grouping = None  # So that a refusal is repeated.
            self._rebuild()
        for slot in self._staged:
            slot.stage()

    def _grouping_now(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.param_groups]

    def _training(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Those of `params` that need a slot."""
        stateful = {id(param) for param, entry in self.state.items() if entry} if params else ()
        return [p for p in params if p.requires_grad or p.grad is not None or id(p) in stateful]

    def _rebuild(self, entries: Entries | None = None, keep: Collection[Tensor] = ()) -> None:
        """Make new slots, with the state of the old ones or else with just that in `entries`.

        The parameters in `keep` get one even if they are frozen.
        """
        group_of = {p: i for i, group in enumerate(self.param_groups) for p in group["params"]}
        wanted = {*self._training(list(group_of)), *self._slot_of, *(entries or ()), *keep}
        slots = [StateSlot(param, self._owned(param)) for param in group_of if param in wanted]
        bare = []
        for slot in slots:
            old = self._slot_of.get(slot.param)
            entry = None if entries is None else entries.get(slot.param)
            # A load gets new memory, as in torch, because an earlier state dict may share the old.
            if old and slot.fits(old) and (entries is None or (entry and old.holds(entry))):
                weight, group = slot.cut(slot.weight), group_of[slot.param]
                slot.piece = dataclasses.replace(old.piece, weight=weight, group=group)
                slot.used = old.used
            else:
                bare.append(slot)
        weights, groups = [s.cut(s.weight) for s in bare], [group_of[s.param] for s in bare]
        with torch.inference_mode(False):
            pieces = self._rule.make_state(weights, groups, self.param_groups, self._checksummed)
        for slot, piece in zip(bare, pieces, strict=True):
            slot.piece = piece
            if entries is None and slot.param in self._slot_of:
                slot.inherit(self._slot_of[slot.param])
        for slot in slots:
            if entries is not None and entries.get(slot.param):
                slot.load(entries[slot.param])
        kernels.reset_checksums([slot.piece for slot in (bare if entries is None else slots)])
        self._resting = [param for param in group_of if param not in wanted]
        self._grouping = self._grouping_now()
        self._set_slots(slots)

    def _set_slots(self, slots: list[StateSlot]) -> None:
        self._slots, self._slot_of = slots, {slot.param: slot for slot in slots}  # In group order.
        self._params, self._records = list(self._slot_of), [slot.info for slot in slots]
        self._staged = [slot for slot in slots if slot.staged]
        self._grid, self._given_up = GridNorms(self._params), set(backend.given_up)
        self._detector.changed(self._params)
        masters.kept_by(self, self._params)
        self._slots_changed()

    # State

    @_torch.uncompiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the whole `state_dict` of this class, or of torch's or apex's with its formula.

        Nothing is rounded, and nothing is changed unless all of it fits.
        """
        before, after = _torch.optimizer_load_hooks(self)
        state_dict = dict(state_dict)
        for hook in before:
            replaced = hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced
        groups, entries = self._rule.parse(state_dict, self.param_groups)
        self._load_entries(entries)
        self.param_groups = groups
        for hook in after:
            hook(self)

    @torch.no_grad()
    def _load_entries(self, entries: Entries) -> None:
        self._rebuild(entries)

    def _export_slots(self) -> list[StateSlot]:
        self._refresh()
        return self._slots

    def _checked_groups(self, groups: list[Group]) -> list[Group]:
        return self._rule.parse({"state": {}, "param_groups": groups}, self.param_groups)[0]

    def _import_slots(self, params: Collection[Tensor], fill: Callable[[StateSlot], None]) -> None:
        self.state.clear()
        self._set_slots([])  # Let go of the old state first: there may be no room for both.
        self._load_entries({param: {} for param in params})
        for slot in self._slots:
            if slot.param in params:
                slot.used = True
                fill(slot)
        kernels.reset_checksums([slot.piece for slot in self._slots])
