"""The grid of ranks: this process's device, the default group, and one group a dimension."""

import atexit
import functools
import math
import os
import sys
import time
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep import _torch
from lockstep.comm import (
    descriptors,
    devices,
    environment,
    hosts,
    kernel_choice,
    loopback,
    rendezvous,
)

_DIMENSIONS = ("pp", "dp", "tp")
_WHAT = "lockstep.init()"


@dataclass(frozen=True, eq=False)
class ParallelContext:
    """This rank's place in a pp x dp x tp grid, in which tp varies fastest. Made by `init`.

    Attributes:
        device: Where this rank computes.
        rank: Its number among all ranks.
        world_size: The number of ranks.
        dp_pg: The ranks that hold the same part of the model as this one. If those are all ranks,
            it is the default group.
        tp_pg: The ranks that split this one's layers with it.
        pp_pg: The stages of this one's pipeline.
        mesh: The same grid as a `DeviceMesh`, with dimensions "pp", "dp" and "tp".
    """

    device: torch.device
    rank: int
    world_size: int
    dp_pg: dist.ProcessGroup = field(repr=False)
    tp_pg: dist.ProcessGroup = field(repr=False)
    pp_pg: dist.ProcessGroup = field(repr=False)
    mesh: DeviceMesh

    def destroy(self) -> None:
        """Shut down the groups that `init` made, as at exit. One that it adopted stays up."""
        if self not in _live_contexts():
            return
        if _state.owner == os.getpid():
            dist.destroy_process_group()
            _state.reset()
            return
        _state.contexts.remove(self)
        for group in _groups(self):
            if group is not _state.world and group not in _groups_in_use():
                dist.destroy_process_group(group)


@dataclass
class _State:
    """What has been built on one default group."""

    world: dist.ProcessGroup | None = None
    owner: int | None = None  # The process that made `world`; None if it was adopted.
    contexts: list[ParallelContext] = field(default_factory=list)  # The current one is last.

    def reset(self, world: dist.ProcessGroup | None = None, owner: int | None = None) -> None:
        self.world, self.owner, self.contexts = world, owner, []


_state = _State()


def init(tp: int = 1, pp: int = 1, timeout: float | timedelta | None = None) -> ParallelContext:
    """Choose this rank's device, join the other ranks, and arrange them in a grid.

    Under `lockstep run`, `torchrun`, `srun` or `mpirun` this joins the other ranks, over NCCL where
    there is a GPU and over Gloo elsewhere. Otherwise there is one rank. A GPU is made the current
    device.

    A default process group that exists already is adopted. A Gloo group means CPU ranks, and with
    torch's `fake` back end one process can try a large grid. A second call with the same sizes
    returns the same context; other sizes give a second grid over the same ranks.

    Args:
        tp: Ranks that split each layer.
        pp: Pipeline stages. The remaining factor of the world size is data-parallel.
        timeout: How long a collective may wait, in seconds or as a `timedelta`, on the default
            group and the grid's groups. None keeps the adopted group's own, or torch's default of
            10 minutes on NCCL and 30 on Gloo.
    """
    limit = _as_timedelta(timeout)
    if dist.is_initialized():
        shape = grid_shape(dist.get_world_size(), tp, pp)
    else:
        rank, world_size = environment.place()
        shape = grid_shape(world_size, tp, pp)
        device_type = devices.default_type()
        _reserve_descriptors(rank, world_size, device_type)
        connect(_launcher_store(rank, world_size, limit), rank, world_size, device_type, limit)

    contexts = _live_contexts()
    context = next((known for known in contexts if known.mesh.shape == shape), None)
    if context is None:
        context = _build(shape, limit)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
    else:
        contexts.remove(context)
    contexts.append(context)
    if limit is not None:
        for group in dict.fromkeys([_world(), *_groups(context)]):
            _torch.set_group_timeout(group, limit)
    return context


def current() -> ParallelContext | None:
    """The context that `init` last returned, or None if there is none or it has been destroyed."""
    contexts = _live_contexts()
    return contexts[-1] if contexts else None


def grid_shape(world_size: int, tp: int, pp: int) -> tuple[int, int, int]:
    """The sizes (pp, dp, tp) of a grid of `world_size` ranks."""
    for name, size in (("tp", tp), ("pp", pp)):
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name} is a number of ranks, 1 or more, but got {name}={size!r}.")
    if world_size % (tp * pp):
        raise ValueError(
            f"tp={tp} x pp={pp} needs a multiple of {tp * pp} ranks, but the world size is "
            f"{world_size}. Change tp or pp, or start with `lockstep run -n {tp * pp}`."
        )
    return pp, world_size // (tp * pp), tp


def connect(
    store: dist.Store, rank: int, world_size: int, device_type: str, timeout: timedelta | None
) -> None:
    """Make the default process group, which the next `init` then owns."""
    if device_type == "cuda":
        devices.take_gpu(rank, world_size)
    patience = (timeout or dist.default_pg_timeout).total_seconds()
    store = _prepare_network(store, rank, world_size, device_type, patience)
    # No device_id: with it, each later group would cost every rank an NCCL split, used or not.
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    _state.reset(_world(), os.getpid())


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _groups(context: ParallelContext) -> list[dist.ProcessGroup]:
    """The distinct groups of `context`, in the same order on every rank."""
    return list(dict.fromkeys([context.pp_pg, context.dp_pg, context.tp_pg]))


def _groups_in_use() -> list[dist.ProcessGroup]:
    return [group for context in _state.contexts for group in _groups(context)]


def _live_contexts() -> list[ParallelContext]:
    if _state.world is not dist.group.WORLD:
        _state.reset(dist.group.WORLD)
    return _state.contexts


def _as_timedelta(timeout: float | timedelta | None) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(
            f"timeout must be a positive number of seconds or a timedelta, but got {timeout!r}."
        )
    return timedelta(seconds=seconds)


def _reserve_descriptors(rank: int, world_size: int, device_type: str) -> None:
    """Find out now, and not at the first save, whether there is room for the job's sockets."""
    # For each peer: the control channel's, and on CPUs the transports' and the default group's.
    own = 1 if device_type == "cuda" else 3
    store = 2 * (rank == 0)  # From each peer: its own, and its heartbeat's.
    is_apart = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # Under the same limit.
    descriptors.reserve(world_size * (max(own, store) if is_apart else own + store), world_size)


def _launcher_store(rank: int, world_size: int, timeout: timedelta | None) -> dist.Store:
    if world_size == 1:
        return dist.HashStore()
    timeout = timeout or dist.default_pg_timeout
    if environment.tasks_share_one_host():
        port = environment.master_port()
        if rank == 0:
            _loopback_store(port)
        return dist.TCPStore(loopback.ADDRESS, port, timeout=timeout)
    return next(dist.rendezvous("env://", rank, world_size, timeout=timeout))[0]


_loopback_store = functools.cache(loopback.serve_store)  # It serves for as long as the process.


def _prepare_network(
    store: dist.Store, rank: int, world_size: int, device_type: str, patience: float
) -> dist.Store:
    """Wait for all ranks, and tell Gloo and NCCL how to reach them. Returns an empty store."""
    gpu = devices.current_gpu() if device_type == "cuda" else ""
    store, found = hosts.introduce(store, rank, range(world_size), _WHAT, patience, gpu)
    os.environ.update(hosts.interface_settings(found, rank))
    if gpu:
        devices.allow_sharing(found, rank)
    return store


def _build(shape: tuple[int, int, int], timeout: timedelta | None) -> ParallelContext:
    world = _world()
    device = devices.of_group(world)
    if dist.get_backend() != "fake":
        store, rank, everyone = world.get_group_store(), world.rank(), range(world.size())
        patience = timeout.total_seconds() if timeout else _torch.group_timeout(world)
        if _state.owner is None and not _state.contexts:
            # In time if the adopted group has not run a collective yet; if it has, not needed.
            _prepare_network(store, rank, world.size(), device.type, patience)
        if world.size() > 1 and not _state.contexts:
            gather = functools.partial(
                rendezvous.all_gather, store, rank, everyone, _WHAT, patience
            )
            kernel_choice.agree([device], everyone, lambda value: gather(value)[1])
    timeout = timeout or _torch.backend_timeout(world)
    ranks = torch.arange(world.size(), device="cpu").view(shape)
    groups: list[dist.ProcessGroup] = []
    for dim, size in enumerate(shape):
        if size == world.size():
            groups.append(world)
        elif size == 1 and (alone := [g for g in (*groups, *_groups_in_use()) if g.size() == 1]):
            groups.append(alone[0])  # torch might give a second one the same name.
        elif size == 1:  # Listing all ranks' groups would cost each an NCCL split for every other.
            groups.append(dist.new_group([world.rank()], timeout, use_local_synchronization=True))
        else:
            members = ranks.movedim(dim, -1).reshape(-1, size).tolist()
            groups.append(dist.new_subgroups_by_enumeration(members, timeout=timeout)[0])
    mesh = DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=_DIMENSIONS)
    pp_pg, dp_pg, tp_pg = groups
    return ParallelContext(device, world.rank(), world.size(), dp_pg, tp_pg, pp_pg, mesh)


def _at_exit() -> None:
    # After an uncaught exception, an orderly shutdown would wait for collectives that never end.
    failed = hasattr(sys, "last_value")
    if not failed and (context := current()) is not None and _state.owner == os.getpid():
        context.destroy()
    # A Gloo thread needs the GIL to drop its last collective's tensors. If it is still waiting
    # when the interpreter shuts down, the process aborts. Nothing joins it, so let it have a turn.
    time.sleep(0.05)
