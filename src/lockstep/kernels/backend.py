"""Whether Triton runs on a device, and the tables through which one launch reaches many tensors."""

import contextlib
import functools
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep import _torch
from lockstep._triton_signals import protect_handlers
from lockstep.errors import notice
from lockstep.kernels.memory import check_addressable

_NO_SWITCH = contextlib.nullcontext()

given_up: set[str] = set()  # Types of device on which another rank cannot run Triton.


def uses_triton(device: torch.device) -> bool:
    """Whether work on `device` goes to Triton: on GPUs, and on CPUs under its interpreter."""
    return _triton_runs(device) and not (given_up and device.type in given_up)


@functools.cache
def _triton_runs(device: torch.device) -> bool:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda":
        return interpreted and device.type == "cpu"
    try:
        if interpreted:
            raise RuntimeError("TRITON_INTERPRET is set")
        from lockstep.kernels import triton_hash

        protect_handlers()
        with launching_on(device):
            triton_hash.probe[(1,)](torch.empty(1, dtype=torch.int64, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No Triton, no C compiler, a GPU that it does not know...
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        notice(f"Triton cannot compile for this GPU ({reason}); using slower ATen kernels.")
        return False
    return True


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    is_current = device.index is None or device.index == torch.cuda.current_device()
    return _NO_SWITCH if is_current else torch.cuda.device(device)


def stream_of(device: torch.device) -> int:
    """Names the current stream. A table is valid only on the stream that uploaded it."""
    return _torch.stream_reader(device)()


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put host numbers on `device` without waiting for it."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        # The pinned allocator keeps the block until the copy has run.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def tiling(sizes: Sequence[int], tile: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cut runs of `sizes` into tiles: the run of each tile, and the first tile of each run."""
    counts = -(-np.asarray(sizes, dtype=np.int64) // tile)
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    return upload(owners, torch.int32, device), upload(firsts, torch.int64, device)


class Launcher:
    """Launches kernels on one stream. After the first time, it skips Triton's costly dispatch."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._compiled: dict[Hashable, Any] = {}

    def __call__(
        self, kernel: Any, variant: Hashable, programs: int, *args: Any, **options: Any
    ) -> None:
        """`variant` must tell apart all that Triton would specialize on."""
        key = id(kernel), variant
        if (compiled := self._compiled.get(key)) is None:  # The interpreter's stays None.
            self._compiled[key] = kernel[(programs,)](*args, **options)
        else:  # As Inductor calls it, but with no launch hooks or metadata for them.
            code = compiled.function, compiled.packed_metadata
            compiled.run(programs, 1, 1, self._stream, *code, None, None, None, *args)


@functools.lru_cache(maxsize=256)
def launcher_for(device: torch.device, stream: int) -> Launcher:
    """The cached one, for kernels that every caller launches in the same variant."""
    return Launcher(stream)


class TensorTable:
    """Where a list of dense tensors lies, kept on their device for a kernel to walk."""

    def __init__(self, sizes: Sequence[int], tile: int, device: torch.device) -> None:
        self.device = device
        self.sizes = upload(sizes, torch.int64, device)
        self.owners, self.firsts = tiling(sizes, tile, device)
        self.tiles = len(self.owners)
        self.launch = Launcher(stream_of(device))
        self._last: tuple[list[int], Tensor] | None = None

    def pointers(self, tensors: Sequence[Tensor]) -> Tensor:
        """The addresses of `tensors`, uploaded again only if one has changed."""
        addresses = list(map(Tensor.data_ptr, tensors))
        last = self._last  # Read once: threads share tables.
        if last is None or last[0] != addresses:
            check_addressable(tensors, self.device)
            last = self._last = addresses, upload(np.array(addresses), torch.int64, self.device)
        return last[1]


@functools.lru_cache(maxsize=256)
def _table(sizes: tuple[int, ...], tile: int, device: torch.device, stream: int) -> TensorTable:
    return TensorTable(sizes, tile, device)


def table_for(sizes: Sequence[int], tile: int, device: torch.device) -> TensorTable:
    """The cached table for tensors of these sizes."""
    return _table(tuple(sizes), tile, device, stream_of(device))
