"""Muon for matrices that FSDP2 has sharded.

Momentum and the update are elementwise, and stay on the shards. For the orthogonalization, each
matrix has one owner in its mesh. An all-to-all brings it the shards, and a second returns them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.channel import channel_of
from lockstep.comm.foreign import ForeignCollectives
from lockstep.engine.partition import owners
from lockstep.kernels import muon, state_digests
from lockstep.optim.base import Gradients
from lockstep.optim.slots import StateSlot
from lockstep.params import ownership
from lockstep.params.placement import ranks_of

_ROUND_ELEMENTS = 1 << 26  # What one owner gets at a time, unless one matrix has more.
Box = tuple[slice, ...]


def group_of(param: Any) -> dist.ProcessGroup | None:
    """A group that has just the ranks of the matrix's mesh, if there is one."""
    mesh = param.device_mesh
    candidates = ownership.owner(param).settings.group, dist.group.WORLD, *mesh.get_all_groups()
    ranks = set(mesh.mesh.flatten().tolist())
    return next((group for group in candidates if ranks_of(group) == ranks), None)


class _Layout:
    """For each rank of `group`: its part of a matrix, and a name for its replica."""

    def __init__(self, param: Any, group: dist.ProcessGroup) -> None:
        places = {
            int(rank): place for place, rank in np.ndenumerate(param.device_mesh.mesh.numpy())
        }
        coordinates = [list(places[rank]) for rank in dist.get_process_group_ranks(group)]
        copied = [dim for dim, each in enumerate(param.placements) if each.is_replicate()]
        self.boxes = [_torch.shard_box(param, coordinate) for coordinate in coordinates]
        self.sizes = [math.prod(side.stop - side.start for side in box) for box in self.boxes]
        self.replicas = [[coordinate[dim] for dim in copied] for coordinate in coordinates]


class ShardedMuonPlan:
    """Steps the matrices of one `group`. Every rank of it has gradients for the same ones."""

    def __init__(self, slots: Sequence[StateSlot], group: dist.ProcessGroup) -> None:
        self._slots, self._group, self._rank, self._size = slots, group, group.rank(), group.size()
        self._shapes = [(slot.param.shape[0], slot.param.shape[1]) for slot in slots]
        self._owners = owners([muon.cost(shape) for shape in self._shapes], self._size)
        known: dict[object, _Layout] = {}
        self._layouts = []
        for param in (slot.param for slot in slots):
            key = param.shape, param.device_mesh, param.placements  # type: ignore[attr-defined]
            self._layouts.append(known.get(key) or known.setdefault(key, _Layout(param, group)))
        self._collectives: ForeignCollectives | None = None

    def run(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        rows = [row for row, grad in enumerate(grads) if grad is not None]
        what = f"Muon's exchange of {len(rows)} sharded matrices"
        (channel := channel_of(self._group, what)).control_all_reduce(what)
        self._collectives = self._collectives or ForeignCollectives(channel)
        with state_digests.checksummed([slot.piece for slot in self._slots if slot.span]):
            for owned in self._rounds(rows):
                self._step(owned, grads, inputs)

    def _rounds(self, rows: list[int]) -> list[list[list[int]]]:
        """For each round, the rows that each rank owns."""
        rounds: list[list[list[int]]] = []
        places = [(0, 0)] * self._size  # Each owner's round, and its elements in that.
        for row in rows:
            (index, used), size = places[owner := self._owners[row]], math.prod(self._shapes[row])
            index, used = (
                (index + 1, 0) if used and used + size > _ROUND_ELEMENTS else (index, used)
            )
            rounds += [[[] for _ in range(self._size)] for _ in range(index + 1 - len(rounds))]
            rounds[index][owner].append(row)
            places[owner] = index, used + size
        return rounds

    def _step(self, owned: list[list[int]], grads: Any, inputs: kernels.StepInputs) -> None:
        me, layouts, slots, mine = self._rank, self._layouts, self._slots, owned[self._rank]
        rows = list(itertools.chain.from_iterable(owned))
        shards = {row: muon.advance(slots[row].piece, grads[row], inputs) for row in rows}

        def are_one_replica(row: int, rank: int) -> bool:
            return layouts[row].replicas[rank] == layouts[row].replicas[me]

        sent = [[shards[r] for r in own if are_one_replica(r, o)] for o, own in enumerate(owned)]
        sources = [[row for row in mine if are_one_replica(row, r)] for r in range(self._size)]
        sizes = [[layouts[row].sizes[rank] for row in each] for rank, each in enumerate(sources)]
        parts = iter(self._all_to_all(sent, sizes))
        wholes = {row: shards[row].new_empty(self._shapes[row]) for row in mine}
        for rank, each in enumerate(sources):
            for row in each:
                target = wholes[row][layouts[row].boxes[rank]]
                target.copy_(next(parts).view(target.shape))
        for row in mine:
            wholes[row] = muon.orthogonalize(wholes[row], inputs.groups[slots[row].piece.group])
        sent = [
            [wholes[r][layouts[r].boxes[to]].flatten() for r in mine] for to in range(self._size)
        ]
        updates = self._all_to_all(sent, [[layouts[row].sizes[me] for row in own] for own in owned])
        for row, update in zip(rows, updates, strict=True):
            muon.apply(slots[row].piece, update, self._shapes[row], inputs)

    def _all_to_all(self, sent: list[list[Tensor]], sizes: list[list[int]]) -> Sequence[Tensor]:
        """Send each rank its runs. Returns those that arrive, which have these `sizes`."""
        assert self._collectives is not None
        nothing = self._slots[0].weight.new_empty(0, dtype=torch.bfloat16)
        outbox = torch.cat([nothing, *itertools.chain.from_iterable(sent)])
        inbox = nothing.new_empty(sum(map(sum, sizes)))
        splits = [sum(each) for each in sizes], [sum(map(len, runs)) for runs in sent]
        self._collectives.run(
            lambda: dist.all_to_all_single(inbox, outbox, *splits, group=self._group),
            [self._group],
            on_host=inbox.is_cpu,
        )
        return inbox.split(list(itertools.chain.from_iterable(sizes)))
