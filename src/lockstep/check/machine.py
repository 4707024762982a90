"""What the report says of the machine: versions, devices and all-reduce bandwidth."""

import platform
import socket
import statistics
import time
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from lockstep._version import __version__
from lockstep.check.trial import Trial
from lockstep.comm.channel import channel_of
from lockstep.comm.connect import open_transport
from lockstep.comm.gloo import GlooTransport

SIZES = (4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)  # Bytes.
REPEATS = 5


def describe(device: torch.device) -> dict[str, Any]:
    """This rank's host, device and software. A collective."""
    versions = {
        "lockstep": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    name = platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        versions["triton"] = _installed("triton")
    return {
        "rank": dist.get_rank(),
        "host": socket.gethostname(),
        "device": str(device),
        "name": name,
        "backend": str(dist.get_backend()),
        "transport": _transport(device),
        "versions": versions,
    }


def _transport(device: torch.device) -> str:
    """The transport of lockstep's own collectives."""
    if device.type == "cuda" or dist.get_world_size() == 1:
        return str(dist.get_backend())
    channel = channel_of(dist.group.WORLD, "the choice of a transport")
    return "gloo" if isinstance(open_transport(channel, device), GlooTransport) else "shared memory"


def bandwidth(trial: Trial) -> list[dict[str, float]]:
    """The median time of torch.distributed's all-reduce at each size. A collective."""
    n, rows = trial.world_size, []
    for size in SIZES:
        data = torch.zeros(size // 4, device=trial.device)
        times = [_time_all_reduce(data) for _ in trial.steps(1 + REPEATS)]
        seconds = statistics.median(times[1:])  # The first sets up connections and buffers.
        rate = size / seconds / 1e9
        bus_rate = rate * 2 * (n - 1) / n
        rows.append({"bytes": size, "seconds": seconds, "gb_per_s": rate, "bus_gb_per_s": bus_rate})
    return rows


def _time_all_reduce(data: torch.Tensor) -> float:
    start = time.perf_counter()
    dist.all_reduce(data)
    if data.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _installed(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"
