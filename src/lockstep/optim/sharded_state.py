"""Adam's state when each rank has a part: moving it between layouts, and making it whole."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel
from lockstep.errors import LockstepError
from lockstep.optim import formats
from lockstep.optim.base import AdamBase
from lockstep.optim.sharding import Sharding
from lockstep.optim.sheets import Sheet, capture
from lockstep.optim.slots import MOMENTS, Slot
from lockstep.params import masters, registry

_KEYS = ("step", *MOMENTS)

Entries = dict[Tensor, dict[str, Tensor]]


class _StateShard(Tensor):
    """A tensor in `optimizer.state`. Its version shows every edit, also one through `.data`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_foreach_zero_":  # On a GPU it leaves versions alone.
            torch.autograd.graph.increment_version(args[0])
        return _torch.NO_TORCH_FUNCTION(func, types, args, kwargs or {})

    def _set_data(self, value: Tensor) -> None:
        self.copy_(value)

    data = property(Tensor.detach, _set_data)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class ShardedState(AdamBase):
    """Every rank has a slot for every parameter, with the elements that it owns: maybe none."""

    _state_is_sharded = True
    _sharding: Sharding
    _consolidated: Entries | None = None
    _loading = False
    _replaced: Sequence[Tensor] = ()  # Whose state was loaded or cleared since the last step.
    _edited: frozenset[Tensor] = frozenset()  # Whose state was edited in place, on this rank.
    _given: Sequence[Tensor] = ()  # What was put into `state`, for each slot and key.

    def _refresh(self, respan: bool = False) -> None:
        if self._given and not self._loading:
            self._follow_edits()  # New slots would drop a replaced tensor.
        super()._refresh(respan)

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
            # Through `.data`, so that the optimizer's own writes leave the versions alone.
            parts = {key: getattr(slot.piece, key).data for key in _KEYS}
            self.state[slot.param] = {k: part.as_subclass(_StateShard) for k, part in parts.items()}
        self._given = [entry[key] for entry in self.state.values() for key in _KEYS]
        self._shown, self._versions = self._contents(), _torch.versions(self._given)

    def _contents(self) -> list[object]:
        entries = self.state.values()
        return [*self.state, *itertools.chain.from_iterable(e.values() for e in entries if e)]

    @torch.no_grad()
    def _follow_edits(self) -> None:
        """Take what the user has edited, replaced or cleared in `state`, as torch would.

        The next step checks that all ranks have done so for the same parameters. Until then, an
        edit in place counts as damage.
        """
        contents, versions = self._contents(), _torch.versions(self._given)
        same = len(contents) == len(self._shown) and all(map(operator.is_, contents, self._shown))
        if same and versions == self._versions:
            return
        replaced, given = [], iter(zip(self._given, versions, self._versions, strict=True))
        for slot in self._slots:
            entry, changed = self.state.setdefault(slot.param, {}), False
            cleared = not entry
            for key, (tensor, version, before) in zip(_KEYS, given, strict=False):
                if entry.get(key) is not tensor:
                    tensor.copy_(torch.zeros(()) if cleared else _own_part(slot, key, entry))
                elif version != before:
                    self._edited |= {slot.param}
                changed |= entry.get(key) is not tensor or (key == "step" and version != before)
                entry[key] = tensor
            if changed:
                replaced.append(slot)
                slot.used |= not cleared
        kernels.reseal([slot.piece for slot in replaced])
        self._replaced = [*self._replaced, *(slot.param for slot in replaced if slot.used)]
        self._consolidated = None if replaced or self._edited else self._consolidated
        self._shown, self._versions = self._contents(), _torch.versions(self._given)

    def _accept_edits(self, channel: Channel) -> None:
        """Take the edits in place that every rank has made for intended. A collective."""
        _, members = self._sharding.members_in(channel)
        mine = sum((param not in self._edited) << row for row, param in enumerate(members))
        spared = channel.union(mine, len(members))
        partial = {param for row, param in enumerate(members) if spared >> row & 1}
        private = {param for param in self._edited if self._sharding.is_local(param)}
        seen = self._edited & {*members, *private}
        accepted = seen - partial
        kernels.reseal([slot.piece for slot in self._slots if slot.param in accepted])
        self._edited -= seen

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


def _own_part(slot: Slot, key: str, entry: Mapping[str, Any]) -> Tensor:
    """This rank's part of what the user has put under `key`: that part already, or the whole."""
    own = getattr(slot.piece, key)
    if key in entry:
        value = torch.as_tensor(entry[key])
        if key != "step" and _torch.local(value).shape == slot.shape:
            return slot.cut(value)
        if value.numel() == own.numel() and (key == "step" or value.dim() == 1):
            return value.reshape(own.shape)
    raise LockstepError(
        f"{key!r} of {registry.describe(slot.param)} in `optimizer.state` is missing, or has "
        f"neither the parameter's shape nor that of this rank's part, {tuple(own.shape)}. Edit it "
        "in place, or use load_state_dict()."
    )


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
        stash = masters.stash(slot.param)
        entry["master"] = (weight if stash is None else stash).to("cpu", dtype, copy=True)
    return {"step": torch.zeros((), device="cpu"), **entry}
