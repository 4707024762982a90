"""An optimizer's state when each rank has a part: edits, new layouts, and making it whole."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel
from lockstep.errors import LockstepError
from lockstep.optim.base import Entries, OptimizerBase
from lockstep.optim.flat_params import FlatParams, move_in
from lockstep.optim.partition import Partition
from lockstep.optim.slots import StateSlot
from lockstep.params import masters, registry


class WatchedState(Tensor):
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


class ShardedState(OptimizerBase):
    """Every rank has a slot for every parameter, with the elements that it owns: maybe none."""

    _partition: Partition
    _consolidated: Entries | None = None
    _loading = False  # Then a parameter that has no place yet gets its whole state.
    _replaced: Sequence[Tensor] = ()  # Whose state was loaded or cleared since the last step.
    _edited: frozenset[Tensor] = frozenset()  # Whose state was edited in place, on this rank.
    _exposed = False  # Until someone has asked for `state`, nobody can have edited it.
    _looked = False  # Whether someone has since the last step.

    @property
    def state(self) -> Any:
        """For each parameter, this rank's flat part of its state."""
        self._exposed = self._looked = True
        return self._state

    @state.setter
    def state(self, value: Any) -> None:
        self._exposed, self._state = "_state" in vars(self), value

    def _refresh(self, addresses_only: bool = False) -> None:
        registry.wait_for_weights()
        if self._exposed:
            self._follow_edits()
        super()._refresh(addresses_only)

    def _training(self, params: Sequence[Tensor]) -> list[Tensor]:
        return [param for param in params if param.requires_grad or param.grad is not None]

    def _owned(self, param: Tensor) -> range:
        if (slot := self._partition.slots.get(param)) is not None:
            return slot.owned
        if self._loading or self._partition.is_local(param):
            return super()._owned(param)
        # It is frozen, or waits for a layout that has it.
        return self._slot_of[param].span if param in self._slot_of else range(0)

    def _slots_changed(self) -> None:
        super()._slots_changed()
        self._moved_in = False
        peers = {param: flat.ranks for flat in self._partition.flats for param in flat.params}
        for slot in self._slots:
            slot.peers = peers.get(slot.param, ())
        # Through `.data`, so that the optimizer's own writes leave the versions alone.
        aliases = [{key: part.data for key, part in slot.state().items()} for slot in self._slots]
        self._aliases = [alias for entry in aliases for alias in entry.values()]
        self._given = [{k: a.as_subclass(WatchedState) for k, a in e.items()} for e in aliases]
        self._state.clear()
        self._state.update(zip(self._params, map(dict, self._given), strict=True))
        self._shown, self._versions = self._contents(), _torch.versions(self._aliases)

    def _contents(self) -> list[object]:
        entries = map(dict.values, filter(None, self._state.values()))
        return [*self._state, *itertools.chain.from_iterable(entries)]

    @torch.no_grad()
    def _follow_edits(self) -> None:
        """Take what the user has edited, replaced or cleared in `state`, as torch would.

        The next step checks that all ranks have done so for the same parameters. Until then, an
        edit in place counts as damage.
        """
        now = self._contents()
        same = len(now) == len(self._shown) and all(map(operator.is_, now, self._shown))
        if same and _torch.versions(self._aliases) == self._versions:
            return
        replaced, versions = [], iter(self._versions)
        for slot, given in zip(self._slots, self._given, strict=True):
            entry = self.state.setdefault(slot.param, {})
            edited = {key for key, part in given.items() if _torch.version(part) != next(versions)}
            swapped = [key for key, part in given.items() if entry.get(key) is not part]
            for key in swapped:
                given[key].copy_(_own_part(slot, key, entry) if entry else torch.zeros(()))
            if swapped or "step" in edited:  # A step count has no part in the checksums.
                replaced.append(slot)
                slot.used |= bool(entry)
            elif edited:
                self._edited |= {slot.param}
            entry.update(given)
        kernels.reset_checksums([slot.piece for slot in replaced])
        self._replaced = [*self._replaced, *(slot.param for slot in replaced if slot.used)]
        self._consolidated = None if replaced or self._edited else self._consolidated
        self._shown, self._versions = self._contents(), _torch.versions(self._aliases)

    def _vouches_for(self, param: Tensor) -> bool:
        """Whether this rank has taken part in an edit of the state of `param`."""
        return param in self._edited

    def _accept_edits(self, channel: Channel) -> None:
        """Take the edits in place that every rank has made for intended. A collective."""
        owned = list(self._partition.owned_in(channel).values())
        spared = channel.all_reduce_bytes(bytes(not self._vouches_for(param) for param in owned))
        seen = self._edited & {*owned, *filter(self._partition.is_local, self._edited)}
        accepted = seen.difference(itertools.compress(owned, spared))
        kernels.reset_checksums([slot.piece for slot in self._slots if slot.param in accepted])
        self._edited -= seen

    @torch.no_grad()
    def _follow_layout(self) -> None:
        """Bring weights and state in line with the reducers' plans. A collective."""
        if not self._partition.is_current():
            if self._slots:  # Otherwise state would be allocated, only to be laid out again.
                self._refresh()
            old_slots, old_flats = self._slot_of, self._partition.adopt_plans()
            if not any(slot.used for slot in old_slots.values()):
                old_slots, old_flats = {}, []
            self._set_slots([])  # Drop all that is not needed before allocating the new state.
            move_in(self._partition.flats)
            self._loading = bool(old_slots)
            try:
                self._rebuild(keep=old_slots)
            finally:
                self._loading = False
            for param, entry in self._whole(old_flats, old_slots):
                self._slot_of[param].load(entry)
            kernels.reset_checksums([slot.piece for slot in self._slots])
        elif not self._moved_in:
            move_in(self._partition.flats)
            self._refresh()
        self._moved_in = True

    def _whole(
        self, flats: list[FlatParams], slots: Mapping[Tensor, StateSlot]
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Each parameter's whole state, one flat buffer at a time. A collective."""
        for flat in flats:
            yield from flat.whole_state(slots)
        placed = {param for flat in flats for param in flat.params}
        yield from ((p, s.entry()) for p, s in slots.items() if p not in placed and s.whole)

    @torch.no_grad()
    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gather the whole state into host memory, for `state_dict()`. A collective.

        Args:
            to: The only rank that keeps it, as the default group numbers them. By default, all do.
        """
        self._refresh()
        for channel in self._partition.channels:
            channel.control_all_reduce(f"consolidate_state_dict() of {self._partition.own.label}")
        keep, self._consolidated = to is None or to == channel.ranks[channel.rank], None
        entries = {
            param: _torch.map_tensors(lambda tensor: tensor.to("cpu", copy=True), entry)
            for param, entry in self._whole(self._partition.flats, self._slot_of)
            if keep
        }
        for channel in self._partition.channels:
            channel.check()
        self._consolidated = entries if keep else None

    @_torch.uncompiled
    def state_dict(self) -> dict[str, Any]:
        """The whole state, in the format of the unsharded optimizer. Never a collective.

        With several ranks, call `consolidate_state_dict()` on all of them after the last step.
        """
        with torch.no_grad():
            self._refresh()
            entries = self._whole_here()

        def complete(_: object, packed: dict[str, Any]) -> None:
            keys = (key for group in packed["param_groups"] for key in group["params"])
            params = (param for group in self.param_groups for param in group["params"])
            pairs = zip(keys, params, strict=True)
            packed["state"] = {key: dict(entries[p]) for key, p in pairs if entries.get(p)}
            self._finish_state_dict(packed)

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def _finish_state_dict(self, packed: dict[str, Any]) -> None:
        """Called before the user's hooks."""

    def _whole_here(self) -> Entries:
        if all(len(flat.ranks) == 1 for flat in self._partition.flats):
            return {slot.param: slot.entry() for slot in self._slots if slot.whole}
        if self._consolidated is not None:
            return self._consolidated
        if not any(slot.used for slot in self._slots):
            return {slot.param: _unused_entry(slot) for slot in self._slots}
        raise LockstepError(
            "this rank has only a part of the optimizer's state. Use lockstep.save(), or call "
            "consolidate_state_dict() on every rank after the last step and before state_dict()."
        )

    def _load_entries(self, entries: Entries) -> None:
        self._loading, self._consolidated, before = True, None, self._slots
        try:
            super()._load_entries(entries)
            self._replaced = [slot.param for slot in (*before, *self._slots) if slot.used]
        finally:
            self._loading = False

    def _export_slots(self) -> list[StateSlot]:
        return [slot for slot in super()._export_slots() if slot.peers or slot.whole]


def _own_part(slot: StateSlot, key: str, entry: Mapping[str, Any]) -> Tensor:
    """This rank's part of what the user has put under `key`: that part already, or the whole."""
    own = slot.state()[key]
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


def _unused_entry(slot: StateSlot) -> dict[str, Tensor]:
    """State that has never been stepped, which any rank can write down alone."""
    weight = slot.param.detach()
    dtype = torch.promote_types(weight.dtype, torch.float32)
    entry = {name: torch.zeros_like(weight, dtype=dtype, device="cpu") for name in slot.moments}
    if slot.piece.master is not None:
        stash = masters.stash(slot.param)
        entry["master"] = (weight if stash is None else stash).to("cpu", dtype, copy=True)
    return {name: torch.zeros((), device="cpu") for name in slot.piece.counts} | entry
