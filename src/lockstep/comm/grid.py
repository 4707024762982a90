"""The grid of ranks: this process's device, the default group, and one group a dimension."""

import atexit
import itertools
import math
import os
import socket
import sys
import time
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep import _torch
from lockstep.comm import loopback
from lockstep.errors import LockstepError, notice

_DIMENSIONS = ("pp", "dp", "tp")


@dataclass(frozen=True, eq=False)
class ParallelContext:
    """This rank's place in a pp x dp x tp grid, in which tp varies fastest. Made by `init`.

    Attributes:
        device: Where this rank computes.
        rank: Its number among all ranks.
        world_size: The number of ranks.
        dp_pg: The ranks that hold the same part of the model as this one.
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
        """Shut down the groups that `init` made. A default group that it adopted stays up."""
        if self not in _live_contexts():
            return
        if _state.owner == os.getpid():
            dist.destroy_process_group()
            _state.reset()
            return
        _state.contexts.remove(self)
        for group in _groups(self):
            if group is not _state.world:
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
_connections = itertools.count()


def init(tp: int = 1, pp: int = 1, timeout: float | timedelta | None = None) -> ParallelContext:
    """Choose this rank's device, join the other ranks, and arrange them in a grid.

    Under `lockstep run` or `torchrun` this joins the launcher's ranks, over NCCL where there is a
    GPU and over Gloo elsewhere. Without a launcher there is one rank. A default process group
    that exists already is adopted. A second call with the same sizes returns the same context.

    Args:
        tp: Ranks that split each layer.
        pp: Pipeline stages. The remaining factor of the world size is data-parallel.
        timeout: How long a collective may wait, in seconds or as a `timedelta`, on the default
            group and the grid's groups. None keeps torch's default, or the adopted group's own.
    """
    limit = _as_timedelta(timeout)
    if dist.is_initialized():
        shape = grid_shape(dist.get_world_size(), tp, pp)
    else:
        rank, world_size = _place_from_launcher()
        shape = grid_shape(world_size, tp, pp)
        store = _launcher_store(rank, world_size, limit)
        use_gpu = torch.cuda.is_available() and dist.is_nccl_available()
        if torch.cuda.is_available() and not use_gpu:
            notice("this build of torch has no NCCL, so the ranks run on the CPU, over Gloo.")
        connect(store, rank, world_size, "cuda" if use_gpu else "cpu", limit)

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
    _stay_on_loopback(world_size)
    if device_type == "cuda":
        torch.cuda.set_device(_local_rank(rank) % torch.cuda.device_count())
        _allow_shared_gpus(store, rank, world_size)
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


def _place_from_launcher() -> tuple[int, int]:
    """This process's rank and the world size."""
    world_size = int(os.environ.get("WORLD_SIZE") or 1)
    if world_size > 1:
        needed = ("RANK", "MASTER_ADDR", "MASTER_PORT")
        if missing := [name for name in needed if not os.environ.get(name)]:
            raise LockstepError(
                f"WORLD_SIZE is {world_size} but {', '.join(missing)} not set. Start the script "
                "with `lockstep run` or `torchrun`, or unset WORLD_SIZE to run on one rank."
            )
        return int(os.environ["RANK"]), world_size
    if "WORLD_SIZE" not in os.environ:
        for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
            if os.environ.get(name, "1") != "1":
                notice(
                    f"{name} is {os.environ[name]} but WORLD_SIZE is not set, so each task trains "
                    "alone. To train together, start one `lockstep run` on each host."
                )
    return 0, 1


def _launcher_store(rank: int, world_size: int, timeout: timedelta | None) -> dist.Store:
    if world_size == 1:
        return dist.HashStore()
    timeout = timeout or dist.default_pg_timeout
    store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=timeout))
    # The launcher's store outlives destroy(), and still holds the last group's addresses.
    return dist.PrefixStore(f"lockstep/{next(_connections)}", store)


def _local_rank(rank: int) -> int:
    return int(os.environ.get("LOCAL_RANK", rank))


def _local_world_size(world_size: int) -> int:
    """The number of ranks on this host, or 1 if nothing tells."""
    on_loopback = os.environ.get("MASTER_ADDR") in ("localhost", "::1", loopback.ADDRESS)
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size if on_loopback else 1))


def _stay_on_loopback(world_size: int) -> None:
    if _local_world_size(world_size) >= world_size:
        os.environ.update(loopback.interface_settings())


def _allow_shared_gpus(store: dist.Store, rank: int, world_size: int) -> None:
    """NCCL refuses two ranks on one GPU, unless each has a host id of its own."""
    local_size = min(_local_world_size(world_size), world_size)
    if local_size <= torch.cuda.device_count():
        return
    # Counting is not enough: a scheduler may show each rank one GPU, a different one.
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    host = f"gpus/{os.environ.get('GROUP_RANK') or socket.gethostname()}"
    arrival = store.add(host, 1) - 1  # Not LOCAL_RANK: --virtual-local-rank makes it 0 everywhere.
    store.set(f"{host}/{arrival}", str(gpu.uuid))
    gpus = len({store.get(f"{host}/{index}") for index in range(local_size)})
    if gpus == local_size:
        return
    os.environ["NCCL_HOSTID"] = f"lockstep-rank-{rank}"
    if arrival == 0:
        notice(
            f"{local_size} ranks share {gpus} GPU{'s' * (gpus != 1)}, so NCCL runs over sockets. "
            "Results are right, but slow: start one rank a GPU for speed."
        )


def _device() -> torch.device:
    """The device that the default group serves, made current if it is a GPU."""
    backend = dist.get_backend_config()
    if not (("nccl" in backend or "fake" in backend) and torch.cuda.is_available()):
        return torch.device("cpu")
    # An adopted group's owner may have chosen already; device 0 is also what no choice looks like.
    bound = _world().bound_device_id
    index = bound.index if bound is not None else torch.cuda.current_device()
    if bound is None and index == 0:
        index = _local_rank(dist.get_rank()) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _build(shape: tuple[int, int, int], timeout: timedelta | None) -> ParallelContext:
    world, device = _world(), _device()
    if _state.owner is None:
        _stay_on_loopback(world.size())
        if device.type == "cuda" and "nccl" in dist.get_backend_config():
            # In time if the adopted group has not run a collective yet; if it has, not needed.
            _allow_shared_gpus(world.get_group_store(), world.rank(), world.size())
    timeout = timeout or _torch.backend_timeout(world)
    ranks = torch.arange(world.size(), device="cpu").view(shape)
    groups: list[dist.ProcessGroup] = []
    for dim, size in enumerate(shape):
        if size == world.size():
            groups.append(world)
        elif size == 1 and 1 in shape[:dim]:
            groups.append(groups[shape.index(1)])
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
