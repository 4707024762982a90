"""The weights of a sharded optimizer, laid out like the buckets of their gradients."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel
from lockstep.comm.connect import all_gather_nests
from lockstep.comm.transport import Pending, as_real
from lockstep.engine.partition import Layout, Slot
from lockstep.optim.slots import StateSlot
from lockstep.params import registry


class FlatParams:
    """One bucket's weights in one flat tensor, of which each rank steps a part.

    The parameters are views of it, so an all-gather is all it takes to update them.
    """

    def __init__(self, layout: Layout, channel: Channel) -> None:
        self.slots, self.numel, self.transport, self.sizes = layout
        self.params = [slot.param for slot in self.slots]
        self._channel, self.ranks = channel, tuple(channel.ranks)  # Those that it is split over.
        self.weights: Tensor | None = None  # Until the parameters have moved in.

    def strays(self) -> list[tuple[Tensor, Tensor]]:
        """The place and the weight of each parameter that lies elsewhere."""
        if self.weights is None:
            # Not the transport's memory: a forked child must get weights of its own.
            dtype, device = self.params[0].dtype, self.transport.device
            self.weights = torch.zeros(self.numel, dtype=dtype, device=device)
        pairs = [(slot.view_in(self.weights), _torch.local(slot.param)) for slot in self.slots]
        return [(view, weight) for view, weight in pairs if view.data_ptr() != weight.data_ptr()]

    def all_gather(self) -> Pending:
        """Start fetching the parts that other ranks have stepped."""
        assert self.weights is not None
        return self.transport.all_gather(self.weights, self.sizes)

    def whole_state(
        self, state: Mapping[Tensor, StateSlot]
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Each parameter's state from all the ranks, shaped like it. A collective."""
        slots = [slot for slot in self.slots if slot.param in state]  # Not all frozen ones.
        members = [state[slot.param] for slot in slots]
        if not members:
            return
        parts = {name: [m.piece.moments[name] for m in members] for name in members[0].moments}
        planes = {name: self._all_gather_runs(slots, runs) for name, runs in parts.items()}
        if any(member.piece.master is not None for member in members):  # A cast may leave a mix.
            planes["master"] = self._all_gather_runs(slots, list(map(StateSlot.master, members)))
        extras: dict[int, dict[Any, Any]] = {}
        if members[0].piece.extra is not None:
            own = {index: member.piece.extra for index, member in enumerate(members) if member.span}
            for theirs in all_gather_nests(self._channel, self.transport, own):
                extras |= theirs
        for index, member in enumerate(members):
            entry = {name: member.shaped(runs[index]) for name, runs in planes.items()}
            if member.piece.master is None:
                entry.pop("master", None)
            yield member.param, member.piece.counts | extras.get(index, {}) | entry

    def _all_gather_runs(self, slots: Sequence[Slot], parts: Sequence[Tensor]) -> list[Tensor]:
        dtype = parts[0].dtype.to_complex() if slots[0].param.is_complex() else parts[0].dtype
        flat = torch.zeros(self.numel, dtype=dtype, device=self.transport.device)
        runs = [flat[slot.offset : slot.offset + slot.numel] for slot in slots]
        for slot, run, part in zip(slots, runs, parts, strict=True):
            as_real(run[slot.owned.start : slot.owned.stop]).copy_(part)
        self.transport.all_gather(flat, self.sizes).wait()
        return [as_real(run) for run in runs]


def move_in(flats: Sequence[FlatParams]) -> None:
    """Move parameters into their flat buffers: at first, and after `p.data = ...`."""
    settled = [flat for flat in flats if flat.weights is not None]
    # One may lie in another's place, after a swap: copy all of those out before any goes in.
    for _, weight in (stray for flat in settled for stray in flat.strays()):
        weight.data = weight.detach().clone()
    for flat in flats:
        for view, weight in flat.strays():
            # A storage for each: accelerate saves only one of the tensors that share a storage.
            own = view.untyped_storage()[view.storage_offset() * view.itemsize :][: view.nbytes]
            weight.data = view.copy_(weight).set_(own, 0, view.shape, view.stride())


def check_separate(params: Sequence[Tensor]) -> None:
    """Refuse parameters that share memory: a move into flat buffers would silently untie them."""
    params = [p for p in params if not _torch.is_wrapper(p) and kernels.is_dense(_torch.local(p))]
    for first, second in kernels.overlapping(_torch.local_all(params)):
        raise ValueError(
            f"{registry.describe(params[first])} and {registry.describe(params[second])} are two "
            "parameters on the same memory, which cannot be sharded. Tie them by assigning the "
            "parameter itself (`a.weight = b.weight`), or use FusedAdam. If one has replaced the "
            "other, as under weight_norm, build a new optimizer."
        )
