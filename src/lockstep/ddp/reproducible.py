"""All that `reproducible=True` needs besides the order of sums, which is in `SumInOrder`."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lockstep import _torch
from lockstep._generators import kept
from lockstep.comm.channel import checksum
from lockstep.errors import LockstepError, notice
from lockstep.guard.compare import Sample
from lockstep.params.module_parameters import ModuleParameters

THREADS_VARIABLE = "LOCKSTEP_REPRODUCIBLE_THREADS"


class RngState:
    """Gives each micro-batch random numbers that depend on the seed, the step and its index."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.step = 0  # Calls of accumulate().

    @contextlib.contextmanager
    def of(self, index: object, devices: set[torch.device]) -> Iterator[None]:
        """Seed the global generators, and put them back afterwards: ranks run different shares."""
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[d.index] for d in devices if d.type == "cuda"]
        with kept(generators):
            seed = checksum(self.seed, self.step, index)
            for generator in generators:
                generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
            yield

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed, "step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seed, self.step = state["seed"], state["step"]


def prepare(module: nn.Module, ignored: set[str]) -> None:
    """Refuse what cannot give the same bits on any number of ranks, and fix what can be."""
    if ignored & dict(module.named_parameters()).keys():
        raise ValueError(
            "reproducible=True cannot train ignored parameters: each rank would step its own. "
            "Take them out of _ddp_params_and_buffers_to_ignore."
        )
    check_module(module)
    if any(param.device.type == "cpu" for param in module.parameters()):
        _pin_threads()


def check_module(module: nn.Module) -> None:
    """Refuse layers whose result depends on which micro-batches a rank has seen."""
    for name, layer in module.named_modules():
        if not (isinstance(layer, _torch.NormWithStatistics) and layer.training):
            continue
        if layer.track_running_stats or "Sync" in type(layer).__name__:
            raise ValueError(
                f"reproducible=True cannot train the {type(layer).__name__} {name!r}: its running "
                "statistics would depend on the number of ranks. Put it in eval mode, use a plain "
                "BatchNorm with track_running_stats=False, or use GroupNorm or LayerNorm."
            )


def _pin_threads() -> None:
    """CPU kernels split their sums by thread, and launchers choose threads by the world size."""
    if torch.get_num_threads() != _threads():
        notice(
            f"reproducible=True uses {_threads()} CPU thread(s) on each rank, because results "
            f"depend on that number. Until now it was {torch.get_num_threads()}, which can change "
            f"initial weights: start every run with OMP_NUM_THREADS={_threads()}. To use more, set "
            f"both that and {THREADS_VARIABLE}."
        )
        torch.set_num_threads(_threads())


def check_threads() -> None:
    """Refuse a thread count that was changed after wrapping."""
    if torch.get_num_threads() != _threads():
        raise LockstepError(
            f"the number of CPU threads is now {torch.get_num_threads()}, but reproducible=True "
            f"needs it to stay {_threads()}. Set {THREADS_VARIABLE} in place of calling "
            "torch.set_num_threads()."
        )


def _threads() -> int:
    value = os.environ.get(THREADS_VARIABLE, "1")
    if not value.isdigit() or not int(value):
        raise ValueError(f"{THREADS_VARIABLE} must be a positive whole number, not {value!r}.")
    return int(value)


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Have torch choose deterministic kernels, and raise by name where it has none."""
    settings: Any = torch.utils.deterministic
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark, fill = torch.backends.cudnn.benchmark, settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    settings.fill_uninitialized_memory = fill and mode
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
        torch.backends.cudnn.benchmark, settings.fill_uninitialized_memory = benchmark, fill


@contextlib.contextmanager
def constant_buffers(params: ModuleParameters) -> Iterator[None]:
    """Refuse forwards that update a buffer. One that is new, or has grown, is taken for a cache."""
    before = _readings(params)
    yield
    for name, now in _readings(params).items():
        old = before.get(name)
        if old is None or old.shape != now.shape:
            notice(
                f"a micro-batch made the buffer {name!r}. If its values come from the data, "
                "results depend on the number of ranks, even with reproducible=True."
            )
        # Only the version shows an edit that the first rank's buffer has overwritten since.
        elif old.digest != now.digest or _torch.version(old.buffer) != old.version:
            raise LockstepError(
                f"a micro-batch changed the buffer {name!r}, so with reproducible=True its value "
                "would depend on the number of ranks. Update it outside accumulate()."
            )


class _Reading(NamedTuple):
    buffer: torch.Tensor
    shape: torch.Size
    version: int
    digest: int | None


def _readings(params: ModuleParameters) -> dict[str, _Reading]:
    buffers = params.buffers()
    digests = Sample({n: b for n, b in buffers.items() if b.layout is torch.strided}).digests()
    return {n: _Reading(b, b.shape, _torch.version(b), digests.get(n)) for n, b in buffers.items()}


RandomStreams = RngState  # Under this name it is in wrappers that version 0.1.0 pickled.
