"""Adam's state when each rank has a part: moving it between layouts, and making it whole."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.errors import LockstepError
from lockstep.optim import formats
from lockstep.optim.base import AdamBase
from lockstep.optim.sharding import Sharding
from lockstep.optim.sheets import Sheet, capture
from lockstep.optim.slots import MOMENTS, Slot
from lockstep.params import registry

_KEYS = ("step", *MOMENTS)

Entries = dict[Tensor, dict[str, Tensor]]


class ShardedState(AdamBase):
    """Every rank has a slot for every parameter, with the elements that it owns: maybe none."""

    _state_is_sharded = True
    _sharding: Sharding
    _consolidated: Entries | None = None
    _loading = False
    _replaced: Sequence[Tensor] = ()  # Whose state was loaded or cleared since the last step.

    def _owned(self, param: Tensor) -> range:
        if (place := self._sharding.places.get(param)) is not None:
            return place.owned
        if self._loading or self._sharding.is_local(param):
            return super()._owned(param)
        # It is frozen, or waits for a layout that has it.
        return self._slot_of[param].span if param in self._slot_of else range(0)

    def _slots_changed(self) -> None:
        super()._slots_changed()
        self._captured = False
        self.state.clear()
        for slot in self._slots:
            self.state[slot.param] = {key: getattr(slot.piece, key) for key in _KEYS}
        self._shown = self._contents()

    def _contents(self) -> list[object]:
        entries = self.state.values()
        return [*self.state, *itertools.chain.from_iterable(e.values() for e in entries if e)]

    def _follow_edits(self) -> None:
        """Start afresh where the user has emptied `state`, as torch would."""
        contents = self._contents()
        if len(contents) == len(self._shown) and all(map(operator.is_, contents, self._shown)):
            return
        cleared = []
        for slot in self._slots:
            entry, piece = self.state.get(slot.param), slot.piece
            if not entry:
                cleared.append(slot)
            elif not (
                entry.get("exp_avg") is piece.exp_avg
                and entry.get("exp_avg_sq") is piece.exp_avg_sq
                and entry.get("step") is piece.step
            ):
                raise LockstepError(
                    f"the state of {registry.describe(slot.param)} was replaced in "
                    "`optimizer.state`, where each rank has only its part. Use load_state_dict()."
                )
        if cleared:
            _torch.zero_all([getattr(slot.piece, key) for slot in cleared for key in _KEYS])
            kernels.reseal([slot.piece for slot in cleared])
            self._replaced = [*self._replaced, *(slot.param for slot in cleared if slot.used)]
            self._slots_changed()

    @torch.no_grad()
    def _follow_layout(self) -> None:
        """Bring weights and state in line with the reducers' plans. A collective."""
        if not self._sharding.is_current():
            self._refresh()
            old_slots, old_sheets = self._slot_of, self._sharding.adopt_plans()
            if not any(slot.used for slot in old_slots.values()):
                old_slots, old_sheets = {}, []
            # Drop all that is not needed before allocating the new state.
            self._slots, self._slot_of = [], {}
            self._slots_changed()
            capture(self._sharding.sheets)
            self._rebuild_with(old_slots)
            for param, entry in self._whole(old_sheets, old_slots):
                self._slot_of[param].load(entry)
            kernels.reseal([slot.piece for slot in self._slots])
        elif not self._captured:
            capture(self._sharding.sheets)
            self._refresh()
        self._captured = True

    def _rebuild_with(self, kept: Mapping[Tensor, Slot]) -> None:
        """Make empty slots, also for the frozen parameters in `kept`."""
        for param in kept:
            self.state[param] = {"step": None}
        self._loading = bool(kept)
        try:
            self._rebuild()
        finally:
            self._loading = False

    def _whole(
        self, sheets: list[Sheet], slots: Mapping[Tensor, Slot]
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Each parameter's whole state, one sheet at a time. A collective."""
        for sheet in sheets:
            yield from sheet.whole_state(slots)
        placed = {param for sheet in sheets for param in sheet.params}
        for param, slot in slots.items():
            if param not in placed and slot.whole:
                yield param, _entry_of(slot)

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gather the whole state into host memory, for `state_dict()`. A collective.

        Args:
            to: The only rank that keeps it, as the default group numbers them. By default, all do.
        """
        with torch.no_grad():
            self._refresh()
            for channel in self._sharding.channels:
                channel.meet(f"consolidate_state_dict() of {self._sharding.own.label}")
            keep = to is None or to == channel.ranks[channel.rank]
            self._consolidated = None
            entries = {
                param: {key: value.to("cpu", copy=True) for key, value in entry.items()}
                for param, entry in self._whole(self._sharding.sheets, self._slot_of)
                if keep
            }
        for channel in self._sharding.channels:
            channel.check()
        self._consolidated = entries if keep else None

    @_torch.uncompiled
    def state_dict(self) -> dict[str, Any]:
        """The whole state, in the format of `FusedAdam`. Never a collective.

        With several ranks, call `consolidate_state_dict()` on all of them after the last step.
        """
        with torch.no_grad():
            self._refresh()
            entries = self._whole_here()

        def complete(_: object, packed: dict[str, Any]) -> None:
            keys = (key for group in packed["param_groups"] for key in group["params"])
            params = (param for group in self.param_groups for param in group["params"])
            pairs = zip(keys, params, strict=True)
            packed["state"] = {key: dict(entries[p]) for key, p in pairs if p in entries}

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def _whole_here(self) -> Entries:
        if all(sheet.transport.size == 1 for sheet in self._sharding.sheets):
            return {slot.param: _entry_of(slot) for slot in self._slots if slot.whole}
        if self._consolidated is not None:
            return self._consolidated
        if not any(slot.used for slot in self._slots):
            return {slot.param: _unused_entry(slot) for slot in self._slots}
        raise LockstepError(
            "this rank has only a part of the optimizer's state. Use lockstep.save(), or call "
            "consolidate_state_dict() on every rank after the last step and before state_dict()."
        )

    def _load_entries(self, entries: Mapping[Tensor, formats.Entry]) -> None:
        self._loading, self._consolidated = True, None
        before = self._slots
        try:
            super()._load_entries(entries)
            self._replaced = [slot.param for slot in (*before, *self._slots) if slot.used]
        finally:
            self._loading = False


def _entry_of(slot: Slot) -> dict[str, Tensor]:
    entry = {name: slot.shaped(getattr(slot.piece, name)) for name in MOMENTS}
    if slot.piece.master is not None:
        entry["master"] = slot.shaped(slot.master())
    return {"step": slot.piece.step.cpu(), **entry}


def _unused_entry(slot: Slot) -> dict[str, Tensor]:
    """State that has never been stepped, which any rank can write down alone."""
    weight = slot.param.detach()
    dtype = torch.promote_types(weight.dtype, torch.float32)
    entry = {name: torch.zeros_like(weight, dtype=dtype, device="cpu") for name in MOMENTS}
    if slot.piece.master is not None:
        master = weight if slot.info.master is None else slot.info.master
        entry["master"] = master.detach().to("cpu", dtype, copy=True)
    return {"step": torch.zeros((), device="cpu"), **entry}
