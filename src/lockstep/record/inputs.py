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
from lockstep.record.digests import HostCopy, PerTensor, digest
from lockstep.record.words import to_word

_hash = xxhash.xxh3_64_intdigest
_SCALARS = {int, float, bool, str, type(None)}
_MAX_DEPTH = 8
_MOST_NAMES = 16  # In a line. Detection models take several tensors for each sample.


class Batch:
    """The tensors and arrays among the arguments of one call, hashed before it can change them."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], captured: bool) -> None:
        self.captured = captured
        self._leaves: list[tuple[Any, str, Sequence[int], int]] = []
        tensors: list[Tensor | None] = []
        with _torch.unobserved():
            for key, value in (*enumerate(args), *kwargs.items()):
                for path, leaf in _leaves(value, "", _MAX_DEPTH):
                    is_array = isinstance(leaf, np.ndarray)
                    tensors.append(None if is_array else _in_order(leaf))
                    self._leaves.append((key, path, leaf.shape, is_array and _hash(leaf.tobytes())))
            self._digests, self.rng = PerTensor(digest, tensors), rng_checksum()
        self.vectors = self._digests.vectors

    def digests(self, copy: HostCopy) -> Iterator[tuple[str, int]]:
        """Each leaf's name, and a digest of its place, shape and bits."""
        found = self._digests.get(copy).tolist()
        for (key, path, shape, of_array), of_tensor in zip(self._leaves, found, strict=True):
            name = key if isinstance(key, str) else f"args[{key}]"
            # The name is not hashed, as a script may pass an argument by position or by keyword.
            yield name + path, checksum(path, tuple(shape), int(of_array), of_tensor)


def _in_order(tensor: Tensor) -> Tensor:
    """Row-major, and without the repeats that `expand` made."""
    if tensor.is_contiguous():
        return tensor
    tensor, strides = tensor.detach(), tensor.stride()
    if not all(strides):
        tensor = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.contiguous()


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        if _torch.is_readable(value := _torch.local(value)):
            yield path, value
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield path, value
    elif depth and not _is_opaque(value):
        inner = items_of(value.data if isinstance(value, collections.UserDict) else value) or {}
        for index, (key, item) in enumerate(inner.items()):
            step = f".{key}" if _is_field(key) else f"[{index}]"  # Other keys may be data.
            yield from _leaves(item, path + step, depth - 1)


def _is_opaque(value: Any) -> bool:
    """A list of tokens is not worth a look, and another mapping may compute its items."""
    if isinstance(value, (list, tuple)):
        return _SCALARS.issuperset(map(type, value))
    return isinstance(value, Mapping) and not isinstance(value, (dict, collections.UserDict))


def _is_field(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier()


def rng_checksum() -> int:
    """Of torch's generators: the host's and the current GPU's."""
    state, of_gpu = torch.default_generator.get_state(), 0
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        of_gpu = checksum(generator.initial_seed(), generator.get_offset())
    return _hash(host_bytes(state), of_gpu)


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
    """None for a forward that can add nothing to a gradient."""
    if not torch.is_grad_enabled() or _torch.inside_torch_func():
        return None
    return _thread.captured or (None if is_capturing(device) else Batch(args, kwargs, False))


class StepInputs:
    """The batches whose backwards have added to a step's gradients on this rank."""

    def __init__(self) -> None:
        self._batches: dict[Batch, int | None] = {}  # With the micro-batch's index.
        self._rng = 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    def add(self, batches: Sequence[Batch], microbatch: int | None) -> None:
        """A backward through them has ended."""
        with _torch.unobserved():
            now = rng_checksum()
        for batch in batches:
            self._batches[batch] = microbatch
            self._rng += batch.rng * (batch.rng != now)  # Otherwise no number was drawn.

    @property
    def are_captured(self) -> bool:
        return any(batch.captured for batch in self._batches)

    @property
    def vectors(self) -> list[Tensor]:
        """What `fields` needs a copy of."""
        return [vector for batch in self._batches for vector in batch.vectors]

    def fields(self, copy: HostCopy) -> dict[str, Any]:
        """Their part of a step's line. All are sums, which add up over ranks too."""
        by_name, by_index = collections.Counter[str](), collections.Counter[str]()
        for order, (batch, index) in enumerate(self._batches.items()):
            for name, value in batch.digests(copy):
                term = checksum(order if index is None else index, value)
                by_name[name if name in by_name or len(by_name) < _MOST_NAMES else "..."] += term
                by_index["" if index is None else str(index)] += term
        fields: dict[str, Any] = {"inputs": {name: to_word(n) for name, n in by_name.items()}}
        if by_index.keys() - {""}:
            fields["microbatches"] = {index: to_word(n) for index, n in by_index.items() if index}
        if self.are_captured:
            fields["captured"] = True
        return fields | ({"rng": to_word(self._rng)} if self._rng else {})
