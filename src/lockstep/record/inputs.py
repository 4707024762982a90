"""Digests of what a model is called with."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from lockstep import _torch
from lockstep._attributes import replaced
from lockstep._nests import items_of
from lockstep.comm.channel import checksum
from lockstep.comm.clock import is_capturing
from lockstep.kernels.hashing import host_bytes
from lockstep.record.digests import Digests, HostCopy
from lockstep.record.words import to_word

# The argument, the path in it, the shape, whether it is channels last, and an array's digest.
_Leaf = tuple[object, str, Sequence[int], bool, int | None]
_Generators = tuple[torch.Generator, int, int]  # A copy of the host's; a GPU's seed and offset.

_hash = xxhash.xxh3_64_intdigest
_SCALARS = {int, float, bool, str, type(None)}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # By dimensions.
_MAX_DEPTH = 8
_MOST_NAMES = 16  # In a line. Detection models take several tensors for each sample.


class Batch:
    """The tensors and arrays among the arguments of one call, hashed before it can change them."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], captured: bool) -> None:
        self.captured = captured
        self._leaves: list[_Leaf] = []
        tensors: list[Tensor] = []
        with _torch.profiled("lockstep::record"), _torch.unobserved():
            for key, value in (*enumerate(args), *kwargs.items()):
                self._add(value, key, "", _MAX_DEPTH, tensors)
            self._digests = Digests(tensors)
        self.vectors, self.generators = self._digests.vectors, _generators()

    def _add(self, value: Any, key: object, path: str, depth: int, found: list[Tensor]) -> None:
        if isinstance(value, Tensor):
            if _torch.is_readable(value := _torch.local(value)):
                read, is_channels_last = (value, False) if value.is_contiguous() else _dense(value)
                self._leaves.append((key, path, value.shape, is_channels_last, None))
                found.append(read)
        elif isinstance(value, np.ndarray):
            if not value.dtype.hasobject:
                self._leaves.append((key, path, value.shape, False, _hash(value.tobytes())))
        elif depth and type(value) not in _SCALARS and not _is_opaque(value):
            inner = items_of(value.data if isinstance(value, collections.UserDict) else value) or {}
            for index, (name, item) in enumerate(inner.items()):
                step = f".{name}" if _is_field(name) else f"[{index}]"  # Other keys may be data.
                self._add(item, key, path + step, depth - 1, found)

    def digests(self, copy: HostCopy) -> Iterator[tuple[str, int, bool]]:
        """Each leaf's name, a digest of its place, shape and bits, and if it is channels last."""
        of_tensors = iter(self._digests.get(copy).tolist())
        for key, path, shape, is_channels_last, of_array in self._leaves:
            name = key if isinstance(key, str) else f"args[{key}]"
            bits = next(of_tensors) if of_array is None else of_array
            # The name is not hashed, as a script may pass an argument by position or by keyword.
            yield name + path, checksum(path, *shape, bits), is_channels_last


def _dense(tensor: Tensor) -> tuple[Tensor, bool]:
    """A row-major copy without the repeats that `expand` made, and False.

    Images that are channels last on a GPU are read where they lie, which gives True.
    """
    layout = _CHANNELS_LAST.get(tensor.dim())
    if layout and tensor.is_cuda and tensor.is_contiguous(memory_format=layout):
        return tensor, True
    tensor, strides = tensor.detach(), tensor.stride()
    if not all(strides):
        tensor = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.contiguous(), False


def _is_opaque(value: Any) -> bool:
    """A list of tokens is not worth a look, and another mapping may compute its items."""
    if isinstance(value, (list, tuple)):
        return _SCALARS.issuperset(map(type, value))
    return isinstance(value, Mapping) and not isinstance(value, (dict, collections.UserDict))


def _is_field(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier()


def _generators() -> _Generators:
    """Of the host and the current GPU, as they are now."""
    host = torch.default_generator.clone_state()
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return host, 0, 0
    gpu = torch.cuda.default_generators[torch.cuda.current_device()]
    return host, gpu.initial_seed(), gpu.get_offset()


def _state_of(generators: _Generators) -> tuple[int, int, int]:
    host, seed, offset = generators
    state = host.get_state()
    return _hash(host_bytes(state)), seed, offset


class _Thread(threading.local):
    captured: Batch | None = None


_thread = _Thread()


def captured_call(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """Have these arguments stand for those of the forwards inside, which a replay does not run."""
    return replaced(_thread, "captured", Batch(args, kwargs, captured=True))


def of_replay() -> Batch | None:
    """The arguments of the `captured_call` that is running, if any."""
    return _thread.captured


def of_forward(
    args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> Batch | None:
    """The batch of a forward with gradients enabled. None in `torch.func` or a user's graph."""
    if _torch.inside_torch_func():
        return None
    return _thread.captured or (None if is_capturing(device) else Batch(args, kwargs, False))


class StepInputs:
    """The batches whose backwards have added to a step's gradients on this rank.

    Attributes:
        vectors: What `fields` needs a copy of.
    """

    def __init__(self) -> None:
        self.batches: dict[Batch, int | None] = {}  # With the micro-batch's index.
        self.vectors: list[Tensor] = []
        self.are_captured = False
        self._generators: list[tuple[_Generators, _Generators]] = []  # Before and after each.

    def add(self, batches: Sequence[Batch], microbatch: int | None) -> None:
        """A backward through them has ended."""
        now = _generators()
        for batch in batches:
            self.batches[batch] = microbatch
            self.vectors += batch.vectors
            self.are_captured |= batch.captured
            self._generators.append((batch.generators, now))

    def fields(self, copy: HostCopy) -> dict[str, Any]:
        """Their part of a step's line. All digests are sums, which add up over ranks too."""
        by_name: dict[str, int] = collections.defaultdict(int)
        by_index: dict[int | None, int] = collections.defaultdict(int)
        channels_last, rng = set(), 0
        for order, (batch, index) in enumerate(self.batches.items()):
            for name, value, is_channels_last in batch.digests(copy):
                name = name if name in by_name or len(by_name) < _MOST_NAMES else "..."
                by_name[name] += (term := checksum(order if index is None else index, value))
                by_index[index] += term
                if is_channels_last:
                    channels_last.add(name)
        by_index.pop(None, None)
        for before, after in self._generators:
            if (state := _state_of(before)) != _state_of(after):  # Otherwise none was drawn.
                rng += checksum(*state)
        fields: dict[str, Any] = {"inputs": {name: to_word(n) for name, n in by_name.items()}}
        if by_index:
            fields["microbatches"] = {str(index): to_word(n) for index, n in by_index.items()}
        if channels_last:
            fields["channels_last"] = sorted(channels_last)
        if self.are_captured:
            fields["captured"] = True
        if rng:
            fields["rng"] = to_word(rng)
        return fields
