"""Any torch optimizer, with each tensor and its state on one rank."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import _torch, kernels
from lockstep.comm.streams import Readback
from lockstep.errors import LockstepError
from lockstep.optim import coupling
from lockstep.optim.base import Entries, Gradients
from lockstep.optim.partition import Partition
from lockstep.optim.sharded import ShardedOptimizerBase
from lockstep.optim.sharded_state import WatchedState
from lockstep.optim.slots import StateSlot
from lockstep.optim.torch_rule import IDLE, TorchRule
from lockstep.params.protocols import Fused


class ShardedOptimizer(ShardedOptimizerBase):
    """Has one rank step each tensor whole, with `optimizer_class`.

    Only that rank has the tensor's entry in `state`. A class whose update of one tensor depends on
    the others is refused. Half-precision weights are stepped through fp32 masters.

    Args:
        params: Parameters, or groups of them, as for any torch optimizer.
        optimizer_class: Called with groups of parameters, and with `defaults`.
        max_grad_norm, skip_grad_norm: As for `FusedAdam`.
        shard_grads, process_group, on_divergence, overlap_param_sync: As for
            `DistributedFusedAdam`.
        **defaults: For the class. To give it an argument with one of the names above, use
            `functools.partial`.
    """

    _rule: TorchRule
    _mode: str | None = None  # The last of `train` and `eval` that was called.
    _moves: Sequence[Readback] = ()  # The placeholders' in the last step, until they are compared.

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        *,
        max_grad_norm: float | None = None,
        skip_grad_norm: float | None = None,
        shard_grads: bool = True,
        process_group: dist.ProcessGroup | None = None,
        on_divergence: str = "raise",
        overlap_param_sync: bool = False,
        **defaults: Any,
    ) -> None:
        if isinstance(optimizer_class, torch.optim.Optimizer) or not callable(optimizer_class):
            raise TypeError(
                "optimizer_class must be a class, such as torch.optim.SGD, and not "
                f"{type(optimizer_class).__name__}. Pass its arguments after it."
            )
        if isinstance(optimizer_class, type) and issubclass(optimizer_class, Fused):
            raise ValueError(
                f"{optimizer_class.__name__} cannot be sharded by ShardedOptimizer. Use "
                "DistributedFusedAdam or DistributedMuon, which shard themselves."
            )
        self._rule = TorchRule(optimizer_class, defaults)
        partition = Partition("ShardedOptimizer", process_group, shard_grads, on_divergence)
        super().__init__(params, {}, max_grad_norm, skip_grad_norm, partition, overlap_param_sync)
        self.defaults.update(self._rule.inner.optimizer.defaults)

    def train(self) -> None:
        """Call the class's `train`, if it has one. A collective when the mode changes."""
        self._switch("train")

    def eval(self) -> None:
        """Call the class's `eval`. A schedule-free one puts its averaged weights in the model."""
        self._switch("eval")

    @torch.no_grad()
    def _switch(self, mode: str) -> None:
        if mode == self._mode or not hasattr(self._rule.inner.optimizer, mode):
            return
        self._refresh()
        self._verify(f"{mode}()")
        self._partition.update_plans()  # The model may have been cast or wrapped since.
        self._follow_layout()
        self._take_stashes()
        with self._rule.plan(self._slots).serving(self.param_groups) as optimizer:
            getattr(optimizer, mode)()
        for pending in [flat.all_gather() for flat in self._partition.flats]:
            pending.wait()
        self._weights_written(self._slots)
        self._mode, self._consolidated = mode, None
        self._show_state()

    def _group_added(self) -> None:
        super()._group_added()
        self._mode = None

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        self._check_placeholders()
        super()._update(grads, inputs)
        self._show_state()
        if self._guard.policy == "raise" and not all(c.alone for c in self._partition.channels):
            self._moves = list(map(Readback, self._rule.inner.placeholder_steps()))
            if not any(move.lags for move in self._moves):
                self._check_placeholders()

    def _audit(self, what: str) -> None:
        super()._audit(what)
        self._check_placeholders()

    def _check_placeholders(self) -> None:
        """Catch coupling that begins later than in the trial, or on larger tensors only."""
        moves, self._moves = self._moves, ()
        for channel in self._partition.channels if moves else ():
            if not coupling.moved_alike(channel, moves, f"a check of {self._partition.own.label}"):
                text = coupling.refusal(self._rule.inner.optimizer, coupling.COUPLED)
                raise LockstepError(f"the last step was wrong, because {text}")

    # `state` shows the class's own state through tensors that notice any edit.

    def _slots_changed(self) -> None:
        super()._slots_changed()
        self._state.clear()
        if isinstance(self._state, defaultdict):
            self._state.default_factory = _Entry
        self._show_state()

    def _follow_layout(self) -> None:
        before = self._slots
        super()._follow_layout()
        if self._slots is not before:
            self._show_state()

    def _show_state(self) -> None:
        self._outlines = {}
        for slot in (slot for slot in self._slots if slot.span):
            entry = self._state.setdefault(slot.param, _Entry())
            entry.clear()
            entry.update(_torch.map_tensors(_watched, slot.piece.extra))
            self._outlines[slot] = _Outline(entry)

    def _follow_edits(self) -> None:
        for slot, outline in self._outlines.items():
            if not outline.fits(entry := self._state.setdefault(slot.param, _Entry())):
                slot.piece.extra = _torch.map_tensors(_unwatched, dict(entry))
                self._outlines[slot] = _Outline(entry)
                self._edited, self._consolidated = self._edited | {slot.param}, None

    def _finish_state_dict(self, packed: dict[str, Any]) -> None:
        entries = packed["state"]
        idle = [key for key, entry in entries.items() if entry.keys() == {"master"}]
        # Unless the class keeps no state at all, as plain SGD.
        if idle and (len(idle) < len(entries) or not any(slot.used for slot in self._slots)):
            packed[IDLE] = {key: entries.pop(key) for key in idle}

    def _vouches_for(self, param: Tensor) -> bool:
        """Only the owner can edit an entry. That is meant if the other ranks went looking too."""
        return self._looked or bool(self._edited)

    def _load_entries(self, entries: Entries) -> None:
        super()._load_entries(entries)
        self._let_the_class_load()

    def _import_slots(self, params: Collection[Tensor], fill: Callable[[StateSlot], None]) -> None:
        super()._import_slots(params, fill)
        self._let_the_class_load()

    @torch.no_grad()
    def _let_the_class_load(self) -> None:
        """It knows on which device, and in which dtype, each part of its state belongs."""
        with self._rule.plan(self._slots).holding(self.param_groups) as optimizer:
            optimizer.load_state_dict(optimizer.state_dict())
        kernels.reset_checksums([slot.piece for slot in self._slots])
        self._mode = None
        self._show_state()


class _Entry(dict[Any, Any]):
    def __missing__(self, key: Any) -> Any:
        raise KeyError(
            f"{key!r} is not in this rank's state for that parameter. One rank has it, once it has "
            "been stepped: go through optimizer.state.items(), or use consolidate_state_dict()."
        )


class _Outline:
    """What an entry holds now."""

    def __init__(self, entry: dict[Any, Any]) -> None:
        self._leaves = [*entry, *_torch.leaves(dict(entry))]
        self._versions = _torch.versions(list(filter(torch.is_tensor, self._leaves)))

    def fits(self, entry: dict[Any, Any]) -> bool:
        now = _Outline(entry)
        same = list(map(id, now._leaves)) == list(map(id, self._leaves))
        return same and now._versions == self._versions


def _watched(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not vars(tensor)
    return tensor.as_subclass(WatchedState) if is_plain else tensor


def _unwatched(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if type(tensor) is WatchedState else tensor
