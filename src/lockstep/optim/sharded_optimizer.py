"""Any torch optimizer, with each tensor and its state on one rank."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import _torch, kernels
from lockstep.optim.base import Entries, Gradients
from lockstep.optim.partition import Partition
from lockstep.optim.sharded import ShardedOptimizerBase
from lockstep.optim.slots import StateSlot
from lockstep.optim.torch_rule import TorchRule
from lockstep.params.protocols import Fused


class ShardedOptimizer(ShardedOptimizerBase):
    """Has one rank step each tensor whole, with `optimizer_class`.

    Only that rank has the tensor's entry in `state`. A class whose update of one tensor depends on
    the others is refused. Half-precision weights are stepped through fp32 masters.

    Args:
        optimizer_class: Called with groups of parameters, and with `defaults`.

    The other arguments are those of `DistributedFusedAdam`.
    """

    _rule: TorchRule
    _mode: str | None = None  # The last of `train` and `eval` that was called.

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
        """Likewise. A schedule-free class then puts its averaged weights into the model."""
        self._switch("eval")

    @torch.no_grad()
    def _switch(self, mode: str) -> None:
        if mode == self._mode or not hasattr(self._rule.inner.optimizer, mode):
            return
        self._refresh()
        self._verify(f"{mode}()")
        self._follow_layout()
        self._take_stashes()
        with self._rule.plan(self._slots).serving(self.param_groups) as optimizer:
            getattr(optimizer, mode)()
        for pending in [flat.all_gather() for flat in self._partition.flats]:
            pending.wait()
        self._weights_written(self._slots)
        self._mode, self._consolidated = mode, None
        self._outlines = self._outlines_now()

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        super()._update(grads, inputs)
        self._outlines = self._outlines_now()

    # `state` holds the class's own dicts.

    def _slots_changed(self) -> None:
        super()._slots_changed()
        self._own = [slot for slot in self._slots if slot.span]
        self._show_state()

    def _show_state(self) -> None:
        self._state.clear()
        self._state.update({slot.param: slot.piece.extra for slot in self._own})
        self._outlines = self._outlines_now()

    def _outlines_now(self) -> list[object]:
        return [_outline(slot.piece.extra) for slot in self._own]

    def _follow_edits(self) -> None:
        for slot in self._own:
            slot.piece.extra = self._state[slot.param]
        before, self._outlines = self._outlines, self._outlines_now()
        pairs = zip(self._own, before, self._outlines, strict=True)
        if edited := {slot.param for slot, old, new in pairs if old != new}:
            self._edited, self._consolidated = self._edited | edited, None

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


def _outline(state: object) -> object:
    tensors = list(filter(torch.is_tensor, _torch.leaves(state)))
    return list(map(id, tensors)), _torch.versions(tensors)
