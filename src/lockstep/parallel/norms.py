"""The gradient norm of a model that is split over tensor-parallel ranks and pipeline stages."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.comm import grid
from lockstep.comm.channel import channel_of
from lockstep.kernels.backend import upload
from lockstep.params import masters, ownership, registry
from lockstep.params.placement import Placement


class GridNorms:
    """Adds up squared norms, which come in the order of `params`."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self._epoch = params, -1

    def sum_over_shards(self, squares: Tensor) -> Tensor:
        """Each parameter's whole squared norm, given that of this rank's part of it."""
        self._refresh()
        for group, rows in self._split.items():
            where = upload(rows, torch.int64, squares.device)
            squares = squares.index_copy(0, where, _all_reduce(squares[where], group))
        return squares

    def sum_over_stages(self, squares: Tensor) -> Tensor:
        """The squared norm of the whole model, in which a tied weight counts once."""
        context = grid.current()
        if context is None or context.pp_pg.size() == 1:
            return squares.sum()
        self._refresh()
        squares = squares if self._params else squares.to(context.device)
        if self._copies:
            squares = squares.index_fill(0, upload(self._copies, torch.int64, squares.device), 0)
        return _all_reduce(squares.sum(), context.pp_pg)

    def _refresh(self) -> None:
        """Parameters may be marked or tied after their optimizer was built."""
        if self._epoch != ownership.epoch.number:
            self._epoch, self._split = ownership.epoch.number, defaultdict(list)
            for row, param in enumerate(self._params):
                for group in Placement.of(param).shard_groups:
                    self._split[group].append(row)
            ties = (registry.info(masters.model_parameter(param)).tie for param in self._params)
            self._copies = [row for row, tie in enumerate(ties) if tie and not tie.counts_here]


def _all_reduce(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    what = f"the sum of {values.numel()} gradient norms, for max_grad_norm"
    channel_of(group, what).control_all_reduce(what)
    dist.all_reduce(values, group=group)
    return values
