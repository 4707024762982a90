"""Choosing this rank's device, and what NCCL needs when ranks share one."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from lockstep.comm import environment
from lockstep.comm.hosts import Host
from lockstep.errors import LockstepError, notice


def default_type() -> str:
    """CUDA where NCCL can be had; else the CPU, with a notice if that leaves a device unused."""
    if torch.cuda.is_available():
        if dist.is_nccl_available():
            return "cuda"
        notice("this build of torch has no NCCL, so the ranks run on the CPU, over Gloo.")
    elif (other := _other_accelerator()) is not None:
        notice(
            f"this machine has a device of type {other!r}, which lockstep does not support, so the "
            "ranks run on the CPU."
        )
    return "cpu"


def _other_accelerator() -> str | None:
    known = {"xpu": torch.xpu, "mps": torch.backends.mps}
    found = torch.accelerator.current_accelerator(check_available=True)
    return (
        found.type if found else next((n for n, kind in known.items() if kind.is_available()), None)
    )


def take_gpu(rank: int, world_size: int) -> torch.device:
    """Make this rank's turn of the host's GPUs the current device."""
    torch.cuda.init()  # Until then torch counts whole GPUs, where CUDA may offer one MIG instance.
    torch.cuda.set_device(
        index := environment.local_rank(rank, world_size) % torch.cuda.device_count()
    )
    return torch.device("cuda", index)


def of_group(world: dist.ProcessGroup) -> torch.device:
    """The device that the default group serves, made current if it is a GPU."""
    backend = dist.get_backend_config()
    if not (("nccl" in backend or "fake" in backend) and torch.cuda.is_available()):
        if not any(name in backend for name in ("cpu:", "nccl")):
            raise LockstepError(
                f"the default process group is for {backend!r}, but lockstep trains only on CPUs "
                "and CUDA GPUs. Make the group with Gloo or NCCL."
            )
        return torch.device("cpu")
    # An adopted group's owner may have chosen already; device 0 is also what no choice looks like.
    bound = world.bound_device_id
    index = bound.index if bound is not None else torch.cuda.current_device()
    if bound is None and index == 0:
        return take_gpu(world.rank(), world.size())
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def current_gpu() -> str:
    """Its PCI address, which is what NCCL compares. A GPU's MIG instances differ only in UUID."""
    gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"


def allow_sharing(hosts: Sequence[Host], rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless each has a host id of its own."""
    local = [peer for peer, host in enumerate(hosts) if host.kernel == hosts[rank].kernel]
    gpus, is_first = len({hosts[peer].gpu for peer in local}), rank == local[0]
    if is_first and len(hosts) > 1 and " MIG " in (name := torch.cuda.get_device_name()):
        notice(f"{name} is a MIG instance, and NVIDIA does not support NCCL on those.")
    if gpus == len(local):
        return
    os.environ["NCCL_HOSTID"] = f"lockstep-rank-{rank}"
    if is_first:
        notice(
            f"{len(local)} ranks share {gpus} GPU{'s' * (gpus != 1)}, so NCCL runs over sockets. "
            "Results are right, but slow: start one rank a GPU for speed."
        )
