"""`nanotron.parallel.context`."""

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lockstep.comm import environment
from lockstep.comm.grid import init
from lockstep.compat.nanotron import distributed

_AXES = ("ep", "pp", "dp", "cp", "tp")


class ParallelContext:
    """nanotron's grid of ranks, in which tp varies fastest, with a group for each direction.

    It also makes lockstep's grid, so a wrapper that is given no group averages over `dp_cp_pg`.
    """

    def __init__(
        self,
        tensor_parallel_size: int,
        pipeline_parallel_size: int,
        data_parallel_size: int,
        context_parallel_size: int = 1,
        expert_parallel_size: int = 1,
        backend: str = "nccl",
    ) -> None:
        if expert_parallel_size != 1:
            raise NotImplementedError(
                f"expert_parallel_size={expert_parallel_size}: lockstep has no expert parallelism."
            )
        tp, pp = tensor_parallel_size, pipeline_parallel_size
        shape = 1, pp, data_parallel_size, context_parallel_size, tp
        launched = environment.world_size()
        self.world_size = dist.get_world_size() if dist.is_initialized() else launched
        if math.prod(shape) != self.world_size:
            raise AssertionError(  # The type that nanotron's callers catch.
                f"tp={tp} x pp={pp} x dp={data_parallel_size} x cp={context_parallel_size} makes "
                f"{math.prod(shape)} ranks, but the world size is {self.world_size}."
            )
        if backend != "nccl":
            raise AssertionError(
                f"backend={backend!r}: only 'nccl' is taken. Without a GPU it means Gloo."
            )
        self.tensor_parallel_size, self.pipeline_parallel_size = tp, pp
        self.data_parallel_size = data_parallel_size
        self.context_parallel_size = context_parallel_size
        self.expert_parallel_size = expert_parallel_size
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size))
        self.parallel_order = list(_AXES)

        timeout = None if dist.is_initialized() else distributed.default_pg_timeout
        self._grid = grid = init(tp=tp, pp=pp, timeout=timeout)
        self.set_device()
        self.world_rank_matrix = ranks = np.arange(self.world_size).reshape(shape)
        self.world_pg: Any = dist.group.WORLD
        self.world_ranks_to_pg: dict[tuple[int, ...], Any] = {}
        # Every rank must agree on which groups exist, so it learns of those that it is not in too.
        for group, axes in (
            (self.world_pg, _AXES),
            (grid.tp_pg, ("tp",)),
            (grid.pp_pg, ("pp",)),
            (grid.dp_pg, ("dp", "cp")),
        ):
            for members in map(tuple, self._along(*axes).tolist()):
                known = group if grid.rank in members else dist.GroupMember.NON_GROUP_MEMBER
                self.world_ranks_to_pg.setdefault(members, known)
        self.tp_pg = self.tp_and_ep_pg = self.create_new_group(self._along("tp"))
        self.pp_pg = self.create_new_group(self._along("pp"))
        self.dp_pg = self.create_new_group(self._along("dp"))
        self.cp_pg = self.create_new_group(self._along("cp"))
        self.ep_pg = self.create_new_group(self._along("ep"))
        self.dp_cp_pg = self.create_new_group(self._along("dp", "cp"))
        self.mp_pg = self.create_new_group(self._along("ep", "pp", "cp", "tp"))
        hosts = range(self.local_world_size, self.world_size, self.local_world_size)
        self.local_pg = self.create_new_group(np.split(ranks.ravel(), hosts))

    def _along(self, *axes: str) -> np.ndarray:
        """One row for each set of ranks that differ only in `axes`."""
        ranks, dims = self.world_rank_matrix, [_AXES.index(axis) for axis in axes]
        size = math.prod(ranks.shape[dim] for dim in dims)
        return np.moveaxis(ranks, dims, range(-len(dims), 0)).reshape(-1, size)

    def create_new_group(self, all_groups_ranks: Iterable[Iterable[int]]) -> Any:
        """Make the groups that do not exist yet, and return this rank's. A collective."""
        mine = None
        for ranks in all_groups_ranks:
            members = tuple(sorted(int(rank) for rank in ranks))
            if members not in self.world_ranks_to_pg:
                self.world_ranks_to_pg[members] = distributed.new_group(members)
            if self._grid.rank in members:
                mine = self.world_ranks_to_pg[members]
        return mine

    def set_device(self) -> None:
        """Select this rank's GPU, if there is any."""
        if torch.cuda.is_available():
            local_rank = int(os.environ.get("LOCAL_RANK", self._grid.rank))
            torch.cuda.set_device(local_rank % torch.cuda.device_count())

    def get_global_rank(
        self, ep_rank: int, pp_rank: int, dp_rank: int, cp_rank: int, tp_rank: int
    ) -> np.int64:
        """The rank at that place in the grid."""
        return np.int64(self.world_rank_matrix[ep_rank, pp_rank, dp_rank, cp_rank, tp_rank])

    def get_local_ranks(self, world_rank: int) -> dict[str, int]:
        """A rank's place in the grid, by the name of each axis."""
        place = np.unravel_index(world_rank, self.world_rank_matrix.shape)
        return {axis: int(index) for axis, index in zip(_AXES, place, strict=True)}

    def destroy(self) -> None:
        """Wait for the other ranks, then shut down every group, the default one too."""
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
