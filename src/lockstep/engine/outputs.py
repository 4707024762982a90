"""Finding the tensors in whatever a forward returns."""

import gc
from collections.abc import Iterator
from types import FunctionType, GeneratorType, MethodType, ModuleType

import torch
from torch import nn

_OPAQUE = (torch.Tensor, type, nn.Module, ModuleType, FunctionType, MethodType, GeneratorType)
_MAX_DEPTH = 32


def tensors_in(output: object) -> Iterator[torch.Tensor]:
    """The tensors in containers, dataclasses, distributions, or any other plain object."""
    level, seen = [output], set[int]()
    for _ in range(_MAX_DEPTH):
        yield from (value for value in level if isinstance(value, torch.Tensor))
        new = {id(v): v for v in level if not (id(v) in seen or isinstance(v, _OPAQUE))}
        if not (level := gc.get_referents(*new.values())):
            return
        seen.update(new)
