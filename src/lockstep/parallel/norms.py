"""The gradient norm of a model that is split over ranks, in any of the ways."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.comm import grid
from lockstep.comm.channel import channel_of
from lockstep.kernels.backend import upload
from lockstep.params import masters, ownership, registry
from lockstep.params.placement import Placement, ranks_of


class GridNorms:
    """Adds up squared norms, which come in the order of `params`."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self._epoch = params, -1
        self._split: dict[dist.ProcessGroup, list[int]] = {}
        self._over_replicas: dict[Any, tuple[list[int], list[int]]] = {}  # By the wrapper.

    def sum_over_shards(self, squares: Tensor) -> Tensor:
        """Each parameter's whole squared norm, given that of this rank's part of it."""
        self._refresh()
        for reference, (rows, copies) in self._over_replicas.items():
            if (wrapper := reference()) is not None:
                squares = _sum_over_ranks(squares, rows, copies, wrapper)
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
            self._epoch, self._split, self._over_replicas = ownership.epoch.number, {}, {}
            for row, param in enumerate(self._params):
                self._place(row, param)
            ties = (registry.info(masters.model_parameter(param)).tie for param in self._params)
            self._copies = [row for row, tie in enumerate(ties) if tie and not tie.counts_here]

    def _place(self, row: int, param: Tensor) -> None:
        groups, record = (
            Placement.of(param).shard_groups,
            registry.info(masters.model_parameter(param)),
        )
        wrapper = record.wrapper and record.wrapper()
        ranks = set(wrapper.channel.ranks) if wrapper else set()
        # One sum over the wrapper's ranks serves every way of sharding among them.
        among = [group for group in groups if len(ranks_of(group) & ranks) > 1]
        if among and all(ranks_of(group) <= ranks for group in among):
            rows, copies = self._over_replicas.setdefault(record.wrapper, ([], []))
            copies += [] if record.is_first_copy else [len(rows)]
            rows.append(row)
            groups = tuple(group for group in groups if group not in among)
        for group in groups:
            self._split.setdefault(group, []).append(row)


def _sum_over_ranks(squares: Tensor, rows: list[int], copies: list[int], wrapper: Any) -> Tensor:
    """Add up `rows`, less this rank's `copies` among them, which another rank counts."""
    wrapper.channel.control_all_reduce(f"the sum of {len(rows)} gradient norms of {wrapper.label}")
    where = upload(rows, torch.int64, squares.device)
    part = squares.index_select(0, where)
    if copies:
        part.index_fill_(0, upload(copies, torch.int64, squares.device), 0)
    wrapper.transports[part.device].all_reduce(part).wait()
    return squares.index_copy(0, where, part)


def _all_reduce(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    what = f"the sum of {values.numel()} gradient norms, for max_grad_norm"
    channel_of(group, what).control_all_reduce(what)
    dist.all_reduce(values, group=group)
    return values
