"""Finding the tensors in whatever a forward returns."""

from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, ModuleType, FunctionType)
_MAX_DEPTH = 16


def tensors_in(output: object) -> Iterator[torch.Tensor]:
    """The tensors in containers, dataclasses, distributions, or any other plain object."""
    return _walk(output, set(), _MAX_DEPTH)


def _walk(value: Any, seen: set[int], depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, _OPAQUE) and id(value) not in seen:
        seen.add(id(value))
        for part in _parts(value):
            yield from _walk(part, seen, depth - 1)


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        yield from value
    yield from getattr(value, "__dict__", {}).values()
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            yield getattr(value, name, None)
