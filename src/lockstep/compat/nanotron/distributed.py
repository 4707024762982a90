"""`nanotron.distributed`: all of `torch.distributed`, and nanotron's variations on it."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as _dist

from lockstep.comm import grid as _grid

ProcessGroup = _dist.ProcessGroup
default_pg_timeout = timedelta(minutes=20)


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(_dist, name):
        raise AttributeError(f"neither {__name__} nor torch.distributed has {name!r}")
    return getattr(_dist, name)


def initialize_torch_distributed() -> bool:
    """Join the launcher's ranks: over NCCL where there is a GPU, and otherwise over Gloo."""
    _grid.init(timeout=default_pg_timeout)
    return True


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta = default_pg_timeout,
    backend: str | None = None,
    pg_options: Any = None,
) -> Any:
    """torch's `new_group`, which here refuses an empty group."""
    members = None if ranks is None else [int(rank) for rank in ranks]
    if members == []:
        raise ValueError("a process group needs at least one rank, but `ranks` is empty.")
    return _dist.new_group(members, timeout, backend, pg_options)


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's number in `group`. Where torch returns -1, this raises."""
    rank = _dist.get_rank(group)
    if rank < 0:
        raise RuntimeError(f"rank {_dist.get_rank()} is no member of this group.")
    return rank


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    """The number among all ranks of one member of `group`."""
    return group_rank if group is None else _dist.get_global_rank(group, group_rank)


def get_global_ranks(group: ProcessGroup) -> tuple[int, ...]:
    """The members of `group`, in order."""
    return tuple(sorted(_dist.get_process_group_ranks(group)))


def all_reduce_coalesced(
    tensors: Sequence[torch.Tensor],
    op: Any = _dist.ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Reduce each tensor in place."""
    works = [_dist.all_reduce(tensor, op, group, async_op=True) for tensor in tensors]
    return _finish(works, async_op)


def reduce_scatter_coalesced(
    output_tensor_list: Sequence[torch.Tensor],
    input_tensor_lists: Sequence[Sequence[torch.Tensor]],
    op: Any = _dist.ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Reduce `input_tensor_lists[i][r]` into rank r's `output_tensor_list[i]`; sizes may differ."""
    works = []
    for output, parts in zip(output_tensor_list, input_tensor_lists, strict=True):
        for rank, part in _by_rank(parts, group):
            mine = rank == _dist.get_rank()
            buffer = output.detach().copy_(part.detach()) if mine else part.detach().clone()
            works.append(_dist.reduce(buffer, rank, op, group, async_op=True))
    return _finish(works, async_op)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Sequence[torch.Tensor]],
    input_tensor_list: Sequence[torch.Tensor],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Copy rank r's `input_tensor_list[i]` to `output_tensor_lists[i][r]`; sizes may differ."""
    works = []
    for parts, mine in zip(output_tensor_lists, input_tensor_list, strict=True):
        for rank, part in _by_rank(parts, group):
            if rank == _dist.get_rank():
                part.detach().copy_(mine.detach())
            works.append(_dist.broadcast(part.detach(), rank, group, async_op=True))
    return _finish(works, async_op)


def _by_rank(parts: Sequence[torch.Tensor], group: ProcessGroup | None) -> list[tuple[int, Any]]:
    if len(parts) != (size := _dist.get_world_size(group)):
        raise ValueError(f"the group has {size} ranks, but a list has {len(parts)} tensors.")
    return [(get_global_rank(group, rank), part) for rank, part in enumerate(parts)]


def _finish(works: list[Any], async_op: bool) -> Any:
    if async_op:
        return _Works(works)
    _Works(works).wait()
    return None


class _Works:
    """One handle for several collectives."""

    def __init__(self, works: list[Any]) -> None:
        self._works = works

    def wait(self) -> bool:
        for work in self._works:
            work.wait()
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> "torch.futures.Future[Any]":
        futures = [work.get_future() for work in self._works]
        done = torch.futures.collect_all(futures)
        return done.then(lambda _: [future.wait()[0] for future in futures])
