"""An optimizer's state as checkpoints see it: the runs that this rank holds, in place."""

import dataclasses

import torch
from torch import Tensor

from lockstep.optim.slots import StateSlot
from lockstep.params import masters


class Runs:
    """One slot's state. Flat tensors count the elements of `span`, in the order of `order`.

    Attributes:
        peers: The ranks that hold the rest of the local tensor.
    """

    def __init__(self, slot: StateSlot, peers: tuple[int, ...] = ()) -> None:
        self._slot, self._piece = slot, slot.piece
        self.param, self.span, self.peers = slot.param, slot.span, peers
        self.order = tuple(slot.order)
        self.step = slot.piece.step
        self.moments = slot.piece.moments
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
        """`StateSlot.master()[part]`, without making the rest of it."""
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
