"""Process groups and their back ends."""

import ctypes
import os
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def backend_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """How long collectives on `group` may wait, or None if its back end does not say."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if hasattr(options, "_timeout"):
            return options._timeout  # type: ignore[union-attr]
    return None


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Change how long collectives on `group` may wait, if its back end ever waits."""
    for device in group._device_types:
        backend = group._get_backend(device)
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)


def group_timeout(group: dist.ProcessGroup) -> float:
    """`backend_timeout` in seconds, with torch's default where the back end does not say."""
    return (backend_timeout(group) or dist.constants.default_pg_timeout).total_seconds()


def group_is_open(group: dist.ProcessGroup) -> bool:
    """Whether `group` has not been destroyed."""
    return group in dist.distributed_c10d._world.pg_map


def open_gloo(store: dist.Store, rank: int, size: int, seconds: float) -> Any:
    """A Gloo group that torch's tables do not know, so only its members need to make it."""
    return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=seconds))


def open_nccl(store: dist.Store, like: Any, seconds: float) -> Any:
    """A NCCL communicator over the ranks of the group `like`, whose errors are the caller's."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timedelta(seconds=seconds)
    options.global_ranks_in_group = dist.get_process_group_ranks(like)
    # By default torch ends the process when a peer dies, before anyone can say which peer.
    switch = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before = os.environ.get(switch)
    os.environ[switch] = "0"
    try:
        return dist.ProcessGroupNCCL(store, like.rank(), like.size(), options)
    finally:
        del os.environ[switch]
        if before is not None:
            os.environ[switch] = before


def reduce_scatter(backend: Any, out: torch.Tensor, flat: Any) -> dist.Work:
    """Start a reduce-scatter of the mean on a bare back end, of a tensor or a list of parts."""
    options = dist.ReduceScatterOptions()
    options.reduceOp = dist.ReduceOp.AVG  # type: ignore[assignment]
    if isinstance(flat, list):
        return backend.reduce_scatter([out], [flat], options)
    start = getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base
    return start(out, flat, options)


def all_gather(backend: Any, flat: torch.Tensor, part: torch.Tensor) -> dist.Work:
    """Start an all-gather into one tensor on a bare back end."""
    return (getattr(backend, "all_gather_single", None) or backend._allgather_base)(flat, part)


def work_result(work: Any) -> torch.futures.Future:
    """A future that NCCL's watchdog sets to 0 when `work` has succeeded, or to an error's code."""
    return work.get_future_result()


def leak(backend: object) -> None:
    """Never destroy a failed Gloo group: its destructor waits for its unfinished operations."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def is_future(value: object) -> bool:
    """Also true for the futures of collectives, which are not `torch.futures.Future`s."""
    return isinstance(value, torch._C.Future)


def collectives_so_far(ranks: Collection[int]) -> Callable[[], int]:
    """What counts the collectives of the user's groups that have two or more of `ranks`."""
    tables, wanted = dist.distributed_c10d._world.pg_group_ranks, set(ranks)
    known: list[Any] = []
    counters: list[Callable[[], int]] = []

    def count() -> int:
        if known != (groups := list(map(id, tables))):
            known[:] = groups
            # A group that this rank is not in stands there as a number.
            own = [group for group in tables if isinstance(group, dist.ProcessGroup)]
            shared = (group for group in own if len(wanted.intersection(tables[group])) > 1)
            backends: Any = (g._get_backend(device) for g in shared for device in g._device_types)
            counters[:] = (
                b._get_sequence_number_for_group for b in backends if b.name() in ("nccl", "gloo")
            )
        return sum(counter() for counter in counters)

    return count
