"""The gradient norm of a model that is split over tensor-parallel ranks and pipeline stages."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.comm import grid
from lockstep.comm.channel import channel_of
from lockstep.kernels.backend import upload
from lockstep.optim.slots import Slot


def sum_over_shards(squares: Tensor, slots: Sequence[Slot]) -> Tensor:
    """Each parameter's whole squared norm, given that of this rank's part of it."""
    split = defaultdict(list)
    for index, slot in enumerate(slots):
        marked = slot.info.split_over
        for group in slot.shard_groups if marked is None else [marked]:
            split[group].append(index)
    for group, members in split.items():
        where = upload(members, torch.int64, squares.device)
        squares = squares.index_copy(0, where, _add(squares[where], group))
    return squares


def sum_over_stages(squares: Tensor, slots: Sequence[Slot]) -> Tensor:
    """The squared norm of the whole model, in which a tied weight counts once."""
    context = grid.current()
    if context is None or context.pp_pg.size() == 1:
        return squares.sum()
    if copies := [i for i, s in enumerate(slots) if s.info.tie and not s.info.tie.counts_here]:
        squares = squares.index_fill(0, upload(copies, torch.int64, squares.device), 0)
    return _add(squares.sum(), context.pp_pg)


def join_sum_over_stages() -> None:
    """Take part in `sum_over_stages` on a stage that has nothing to train."""
    if (context := grid.current()) is not None:
        sum_over_stages(torch.zeros(1, dtype=torch.float64, device=context.device), [])


def _add(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    what = f"the sum of {values.numel()} gradient norms, for max_grad_norm"
    channel_of(group, what).meet(what)
    dist.all_reduce(values, group=group)
    return values
