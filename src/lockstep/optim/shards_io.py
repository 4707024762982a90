"""Adam's state as `lockstep.save` and `load` see it: the runs that this rank holds, in place."""

import dataclasses
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lockstep import kernels
from lockstep.optim import formats
from lockstep.optim.slots import MOMENTS, Slot
from lockstep.params import masters

if TYPE_CHECKING:
    from lockstep.optim.base import AdamBase


class Runs:
    """One slot's state. Flat tensors count the elements of `span`, in the order of `order`.

    Attributes:
        peers: The ranks that hold the rest of the local tensor.
    """

    def __init__(self, slot: Slot, peers: tuple[int, ...] = ()) -> None:
        self._slot, self._piece = slot, slot.piece
        self.param, self.span, self.peers = slot.param, slot.span, peers
        self.order = tuple(slot._order)
        self.step = slot.piece.step
        self.moments = {name: getattr(slot.piece, name) for name in MOMENTS}
        if slot.weight.is_complex():
            self.moments = {
                k: torch.view_as_complex(v.view(-1, 2)) for k, v in self.moments.items()
            }
        stands_in = masters.model_parameter(slot.param) is not slot.param
        self.has_master = slot.piece.master is not None or stands_in
        self._stash = masters.stash(slot.param)

    def master_sources(self) -> list[Tensor]:
        """The tensors from which `read_master` computes its values."""
        piece, stash = self._piece, self._stash
        planes = [piece.master, piece.high] if stash is None else [stash]
        return [piece.weight, *(plane for plane in planes if plane is not None)]

    def read_master(self, part: slice) -> Tensor:
        """`Slot.master()[part]`, without making the rest of it."""
        piece, stash = self._piece, self._stash
        weight, master, high = piece.weight[part], piece.master, piece.high
        if stash is not None:
            return masters.resolve(self._slot.cut(stash)[part], weight)
        if master is not None:
            master, high = master[part], None if high is None else high[part]
        return dataclasses.replace(piece, weight=weight, master=master, high=high).read_master()

    def write_master(self, values: Tensor) -> None:
        piece = self._piece  # Under amp, its weight may itself be the master.
        piece.weight.copy_(values) if piece.master is None else piece.write_master(values)
        masters.set_stash(self.param, None)
        self._stash = None
        for master in masters.of([masters.model_parameter(self.param)]):
            master.load(master.tensor)


class ShardsIO:
    """The optimizers' side of checkpoints. No method is a collective."""

    def _export_runs(self: Any) -> list[Runs]:
        """The state that this rank holds."""
        self._refresh()
        if not getattr(self, "_state_is_sharded", False):
            return [Runs(slot) for slot in self._slots]
        self._follow_edits()
        peers = _peers(self._sharding)
        slots = (slot for slot in self._slots if slot.param in peers or slot.whole)
        return [Runs(slot, peers.get(slot.param, ())) for slot in slots]

    def _checked_groups(self: Any, groups: list[formats.Group]) -> list[formats.Group]:
        """What `load_state_dict` would make of these saved groups. Changes nothing."""
        return formats.parse({"state": {}, "param_groups": groups}, self.param_groups)[0]

    def _import_runs(self: Any, params: Collection[Tensor], fill: Callable[[Runs], None]) -> None:
        """Replace all state: that of `params` by what `fill` writes, and the rest by zeros."""
        optimizer: AdamBase = self
        # Let go of the old state first: there may be no room for both.
        optimizer._slots, optimizer._slot_of = [], {}
        optimizer.state.clear()
        optimizer._slots_changed()
        optimizer._load_entries({param: {} for param in params})
        for slot in optimizer._slots:
            if slot.param in params:
                slot.used = True
                fill(Runs(slot))
        kernels.reseal([slot.piece for slot in optimizer._slots])


def _peers(sharding: Any) -> dict[Tensor, tuple[int, ...]]:
    """For each sharded parameter, the ranks that it is split over."""
    peers: dict[Tensor, tuple[int, ...]] = {}
    for sheet in sharding.sheets:
        # A sheet that is older than the parameter's wrapper still spans the optimizer's own group.
        channels = (c for c in sharding.channels if sheet.params[0] in set(sharding.params_in(c)))
        channel = next(channels, sharding.own.channel)
        if channel.size != sheet.transport.size:
            channel = sharding.own.channel
        peers |= dict.fromkeys(sheet.params, tuple(channel.ranks))
    return peers
