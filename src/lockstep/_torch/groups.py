"""Process groups and their back ends."""

import ctypes
import os
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def _backends(group: dist.ProcessGroup) -> list[Any]:
    """The group's NCCL and Gloo back ends. NCCL's is named "nccl2" from torch 2.15 on."""
    found = (group._get_backend(device) for device in group._device_types)
    inner: Any = (getattr(backend, "wrapped_pg", backend) for backend in found)  # When debugging.
    return [backend for backend in inner if backend.name().startswith(("nccl", "gloo"))]


def backend_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """How long collectives on `group` may wait, or None if it is of neither NCCL nor Gloo."""
    return next((backend.options._timeout for backend in _backends(group)), None)


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Change how long collectives on `group` may wait."""
    for backend in _backends(group):
        (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)


def nccl_backends(group: dist.ProcessGroup) -> list[Any]:
    """Their `abort()` ends the kernels that wait for a peer."""
    return [backend for backend in _backends(group) if backend.name().startswith("nccl")]


def group_timeout(group: dist.ProcessGroup) -> float:
    """`backend_timeout` in seconds, with torch's default where the back end does not say."""
    return (backend_timeout(group) or dist.constants.default_pg_timeout).total_seconds()


def group_is_open(group: dist.ProcessGroup) -> bool:
    """Whether `group` has not been destroyed."""
    return group in dist.distributed_c10d._world.pg_map


def open_gloo(store: dist.Store, rank: int, size: int, seconds: float, address: str | None) -> Any:
    """A Gloo group that torch's tables do not know, so only its members need to make it.

    It listens at `address`, or else where torch's own would.
    """
    gloo: Any = dist.ProcessGroupGloo
    if address is None:
        return gloo(store, rank, size, timedelta(seconds=seconds))
    options = gloo._Options()
    options._timeout, options._threads = timedelta(seconds=seconds), 1
    options._devices = [gloo.create_device(hostname=address)]
    return gloo(store, rank, size, options)


def open_nccl(
    store: dist.Store, rank: int, ranks: list[int], device: torch.device, seconds: float
) -> Any:
    """A NCCL communicator over the job's `ranks`, whose errors are the caller's."""
    # The class of torch 2.16 connects now, and would guess its device from the rank.
    is_eager = dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)
    where: Any = {"device_id": device} if is_eager else {}
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timedelta(seconds=seconds)
    options.global_ranks_in_group = ranks
    # By default torch ends the process when a peer dies, before anyone can say which peer.
    switch = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before = os.environ.get(switch)
    os.environ[switch] = "0"
    try:
        return dist.ProcessGroupNCCL(store, rank, len(ranks), options, **where)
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


def has_failed(backend: Any) -> bool:
    """Whether a NCCL back end's own thread has seen an error. It makes no call to CUDA."""
    return bool(int(backend.get_error()))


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
            counters[:] = (b._get_sequence_number_for_group for g in shared for b in _backends(g))
        return sum(counter() for counter in counters)

    return count
