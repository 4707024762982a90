"""A call's arguments and results: nests of tensors and plain values."""

import dataclasses
import enum
import itertools
import numbers
import pathlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import _torch
from lockstep._nests import items_of, rebuilt

_EXACT = (str, bytes, int, type(None), type(...), range, enum.Enum, pathlib.PurePath)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_BY_TEXT = (numbers.Number, np.generic, slice)  # Text tells -0.0 from 0.0, and equates NaNs.
PLAIN = (*_EXACT, *_OF_TORCH, *_BY_TEXT)
_ALIGNMENT = 16  # Bytes. Kernels, and so their rounding, are chosen by it.
_FEW = 64
_SPARSEST = 16  # An input that is a thinner slice of its storage than this is copied compactly.


def plain_key(value: object) -> Any:
    """Equal only for `PLAIN` values that act alike."""
    return type(value), value if isinstance(value, _EXACT + _OF_TORCH) else repr(value)


def leaves(nest: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """The type of each container in `nest` and each value in those, with how to index it."""
    if (items := _items(nest)) is None:
        yield path, nest
        return
    yield path, type(nest)
    for key, value in items.items():
        yield from leaves(value, f"{path}[{key!r}]")


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """A copy of `nest` with `function` applied to each tensor."""
    if (items := _items(nest)) is None:
        return function(nest) if isinstance(nest, Tensor) else nest
    return rebuilt(nest, {key: map_tensors(function, value) for key, value in items.items()})


def _containers(nest: object, path: str) -> Iterator[tuple[str, Any, list[Any]]]:
    if (items := _items(nest)) is not None:
        yield path, nest, list(items)
        for key, value in items.items():
            yield from _containers(value, f"{path}[{key!r}]")


def _items(nest: object) -> dict[Any, Any] | None:
    items = None if isinstance(nest, (Tensor, nn.Module)) else items_of(nest)
    if items is not None and dataclasses.is_dataclass(nest) and not isinstance(nest, Mapping):
        # One that holds a model, or more than its fields, is a trainer rather than a batch.
        has_more = not items.keys() >= getattr(nest, "__dict__", {}).keys()
        return None if has_more or any(isinstance(v, nn.Module) for v in items.values()) else items
    return items


class Arguments:
    """Those of one call.

    Attributes:
        inputs: The distinct tensors whose values may change from one replay to the next.
        objects: What is neither such a tensor nor plain, by name. It is watched like a closure.
        key: Everything else about them.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], device_type: str) -> None:
        self.args, self.kwargs, self._device_type = args, kwargs, device_type
        self.inputs: list[Tensor] = []
        self.objects: dict[str, object] = {}
        self._leaves = self._walk()
        self._containers = [*_containers(args, "args"), *_containers(kwargs, "kwargs")]
        self._positions: dict[int, int] = {}
        key: list[tuple[Any, ...]] = []
        for path, value in self._leaves.items():
            if isinstance(value, type):
                key.append((path, value))
                if value.__module__ != "builtins":  # Its methods may read more.
                    self.objects[path] = value
            elif isinstance(value, PLAIN):
                key.append((path, plain_key(value)))
            elif _is_input(value, device_type):
                if id(value) not in self._positions:
                    self._positions[id(value)] = len(self.inputs)
                    self.inputs.append(value)
                key.append((path, self._positions[id(value)], value.device, *_layout(value)))
            else:
                self.objects[path] = value
                key.append((path,))
        self.key = tuple(key)
        self._traits = list(map(_traits, self.inputs))

    def with_inputs(self, inputs: Sequence[Tensor]) -> tuple[Any, Any]:
        """`args` and `kwargs`, with other tensors for `inputs`."""
        given = {key: inputs[position] for key, position in self._positions.items()}
        return map_tensors(lambda tensor: given.get(id(tensor), tensor), (self.args, self.kwargs))

    def written(self) -> str | None:
        """What has been put into a container since, or an input that is no longer of its kind."""
        pairs = zip(self.inputs, self._traits, strict=True)
        altered = {id(tensor) for tensor, traits in pairs if _traits(tensor) != traits}
        now, before = self._walk(), self._leaves
        lists = (each for each in self._containers if isinstance(each[1], list))
        shrunk = (path for path, nest, keys in lists if len(nest) < len(keys))
        new = (p for p, v in now.items() if before.get(p, self) is not v or id(v) in altered)
        return next(itertools.chain(new, shrunk), None)

    def popped(self) -> set[tuple[str, Any]]:
        """The keys that have been taken out of mappings since, each with the mapping's path."""
        mappings = (each for each in self._containers if isinstance(each[1], Mapping))
        return {(path, key) for path, nest, keys in mappings for key in keys if key not in nest}

    def pop(self, popped: set[tuple[str, Any]]) -> None:
        """Take those out, as the function would have."""
        for path, nest, keys in self._containers if popped else ():
            for key in [key for key in keys if (path, key) in popped and key in nest]:
                del nest[key]

    def on_the_host(self) -> str | None:
        """A tensor that is not on the GPU, and too large to be a setting."""
        tensors = ((path, v) for path, v in self.objects.items() if isinstance(v, Tensor))
        elsewhere = ((path, t) for path, t in tensors if t.device.type != self._device_type)
        return next((path for path, tensor in elsewhere if tensor.numel() > _FEW), None)

    def share_memory(self, others: Collection[int]) -> bool:
        """Whether an input lies in the storage of another, or in one at these addresses."""
        addresses = set(self.addresses())
        return len(addresses) < len(self.inputs) or not addresses.isdisjoint(others)

    def addresses(self) -> Iterator[int]:
        """Those of the inputs' storages."""
        return map(_torch.storage_address, self.inputs)

    def _walk(self) -> dict[str, Any]:
        return dict([*leaves(self.args, "args"), *leaves(self.kwargs, "kwargs")])


class InputCopies:
    """Tensors at fixed addresses that stand for the inputs, and are laid out like them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors = [_allocate(tensor, *_layout(tensor)) for tensor in inputs]

    def load(self, inputs: Sequence[Tensor]) -> None:
        for copy, tensor in zip(self.tensors, inputs, strict=True):
            if 0 in copy.stride():  # It is expanded, and `copy_` refuses to write an element twice.
                first = tuple(slice(None if stride else 1) for stride in copy.stride())
                copy, tensor = copy[first], tensor[first]
            copy.copy_(tensor)

    def written_since(self, versions: Sequence[int]) -> list[int]:
        """The positions of those that no longer have these versions."""
        return [i for i, now in enumerate(_torch.versions(self.tensors)) if now != versions[i]]

    def unlike(self, inputs: Sequence[Tensor]) -> list[int]:
        """The positions of those that no longer hold the inputs' values. Waits for the GPU."""
        pairs = enumerate(zip(self.tensors, inputs, strict=True))
        return [i for i, (a, b) in pairs if not ((a == b) | (a.isnan() & b.isnan())).all()]

    def write_back(self, inputs: Sequence[Tensor], positions: Collection[int]) -> None:
        """Give the caller's tensors what the function has written to their copies."""
        for position in positions:
            inputs[position].copy_(self.tensors[position])


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its memory, shape and strides say all about its values."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj())


def _is_input(value: object, device_type: str) -> bool:
    if type(value) is not Tensor or value.device.type != device_type:
        return False
    return is_ordinary(value) and not value.requires_grad


def _layout(tensor: Tensor) -> tuple[torch.dtype, torch.Size, tuple[int, ...], int]:
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize if tensor.is_floating_point() else 0
    return tensor.dtype, tensor.shape, tensor.stride(), offset


def _traits(tensor: Tensor) -> tuple[object, ...]:
    return tensor.requires_grad, tensor.data_ptr(), tensor.shape, tensor.stride()


def _allocate(
    like: Tensor, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], offset: int
) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with torch.inference_mode(False):  # An inference tensor has no version to show a write.
        if not like.numel() or span > max(_SPARSEST * like.numel(), 1 << 20):
            return torch.empty_like(like)
        storage = torch.empty(offset + span, dtype=dtype, device=like.device).untyped_storage()
        return torch.empty(0, dtype=dtype, device=like.device).set_(storage, offset, shape, strides)
