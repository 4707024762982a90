"""`torch.cuda` and `torch.accelerator` on a machine with no GPU."""

import os
import resource
import sys
import uuid
import warnings
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil
import torch
import torch.cuda.nccl

from lockstep.errors import LockstepError
from lockstep.launch.emulation import cpu_streams, in_flight
from lockstep.launch.emulation.machine import Machine, is_index
from lockstep.launch.emulation.patching import answer_scripts, replace

_NAME = "Emulated GPU (CPU)"
_CAPABILITY = (8, 0)  # The first with bfloat16, which scripts test for in this way.
_NCCL_VERSION = (2, 28, 0)
_WITHOUT_EFFECT = (
    "_sleep",
    "empty_cache",
    "init",
    "ipc_collect",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "set_sync_debug_mode",
)


def install(machine: Machine) -> None:
    """Patch the functions that scripts call."""
    cpu_streams.install(machine)
    for module in (torch.cuda, torch.accelerator):
        for name in _WITHOUT_EFFECT:
            replace(module, name, _nothing)
        replace(module, "synchronize", lambda device=None: in_flight.finish())
    _install_devices(machine)
    _install_memory()
    _install_random(machine)
    _install_profiling()
    replace(torch.cuda, "is_current_stream_capturing", lambda: False)
    replace(torch.cuda.CUDAGraph, "__new__", _refuse_graphs)
    replace(torch.cuda, "make_graphed_callables", _refuse_graphs)
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _refuse_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    raise LockstepError("CUDA graphs cannot be emulated on a CPU. Turn them off for this run.")


def _install_devices(machine: Machine) -> None:
    def set_device(device: Any) -> None:
        if not (is_index(device) and device < 0):
            machine.current = machine.index(device)

    def remember(context: Any, device: Any) -> None:
        context.idx = -1 if is_index(device) and device < 0 else machine.index(device)

    def enter(context: Any) -> None:
        context.prev_idx = machine.current
        set_device(context.idx)

    def properties(device: Any = None) -> SimpleNamespace:
        return SimpleNamespace(
            name=_NAME,
            major=_CAPABILITY[0],
            minor=_CAPABILITY[1],
            total_memory=psutil.virtual_memory().total,
            multi_processor_count=os.cpu_count(),
            max_threads_per_multi_processor=2048,
            warp_size=32,
            is_integrated=0,
            is_multi_gpu_board=0,
            uuid=uuid.UUID(int=machine.index(device)),
        )

    cuda, accelerator = torch.cuda, torch.accelerator
    replace(cuda, "set_device", set_device)
    replace(accelerator, "set_device_index", set_device)
    answer_scripts(cuda, "current_device", lambda: machine.current)
    answer_scripts(accelerator, "current_device_index", lambda: machine.current)
    answer_scripts(accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    for context in (cuda.device, accelerator.device_index):
        replace(context, "__init__", remember)
        replace(context, "__enter__", enter)
        replace(context, "__exit__", lambda context, *_: set_device(context.prev_idx))
    answer_scripts(cuda, "get_device_properties", properties)
    answer_scripts(cuda, "get_device_name", lambda device=None: properties(device).name)
    answer_scripts(cuda, "get_device_capability", lambda device=None: _CAPABILITY)
    answer_scripts(cuda, "is_bf16_supported", lambda including_emulation=True: True)
    answer_scripts(cuda, "can_device_access_peer", lambda device, peer_device: True)
    answer_scripts(cuda.nccl, "version", lambda: _NCCL_VERSION)


def _install_memory() -> None:
    """A GPU's memory is reported as that of the process."""

    def now(device: Any = None) -> int:
        return int(psutil.Process().memory_info().rss)

    def peak(device: Any = None) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return max(now(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)

    def free_and_total(device: Any = None) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def stats(device: Any = None) -> dict[str, int]:
        figures: dict[str, int] = defaultdict(int)
        for kind in ("active", "allocated", "requested", "reserved"):
            figures[f"{kind}_bytes.all.current"] = now()
            figures[f"{kind}_bytes.all.peak"] = peak()
        return figures

    for module in (torch.cuda, torch.accelerator):
        for kind in ("allocated", "cached", "reserved"):
            replace(module, f"memory_{kind}", now)
            replace(module, f"max_memory_{kind}", peak)
        replace(module, "memory_stats", stats)
    replace(torch.cuda, "mem_get_info", free_and_total)
    replace(torch.accelerator, "get_memory_info", free_and_total)
    replace(torch.cuda, "memory_summary", lambda *_, **__: f"{_NAME}: {now()} bytes in use")
    replace(torch.cuda, "memory_snapshot", lambda *_, **__: [])
    replace(torch.cuda, "utilization", lambda device=None: 0)


def _install_random(machine: Machine) -> None:
    """Every emulated GPU draws from the CPU's generator, so these functions act on that."""
    cuda, generator = torch.cuda, torch.default_generator

    def manual_seed(seed: int) -> None:
        generator.manual_seed(int(seed))

    def set_state(new_state: torch.Tensor, device: Any = None) -> None:
        generator.set_state(new_state)

    def set_states(new_states: Any) -> None:
        for state in new_states:
            set_state(state)

    def get_states() -> list[torch.Tensor]:
        return [generator.get_state() for _ in range(machine.count())]

    vars(cuda)["default_generators"] = (generator,) * machine.gpus
    for suffix in ("", "_all"):
        answer_scripts(cuda, f"manual_seed{suffix}", manual_seed)
        answer_scripts(cuda, f"seed{suffix}", lambda: manual_seed(generator.seed()))
    replace(cuda, "initial_seed", generator.initial_seed)
    replace(cuda, "get_rng_state", lambda device=None: generator.get_state())
    replace(cuda, "set_rng_state", set_state)
    replace(cuda, "get_rng_state_all", get_states)
    replace(cuda, "set_rng_state_all", set_states)


def _install_profiling() -> None:
    for name in ("mark", "range_push", "range_pop", "range_start", "range_end"):
        replace(torch.cuda.nvtx, name, lambda *_, **__: 0)
    for name in ("start", "stop"):
        replace(torch.cuda.profiler, name, _nothing)
    runtime = SimpleNamespace(cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0)
    answer_scripts(torch.cuda, "cudart", lambda: runtime)
    replace(torch.autograd.profiler, "emit_nvtx", lambda *_, **__: nullcontext())
