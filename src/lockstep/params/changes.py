"""The one detector of parameters that were cast, moved, reshaped, frozen or given other memory."""

import operator
from collections.abc import Collection
from typing import Any

import torch

from lockstep import _torch

# An address implies a device.
_LAYOUT: tuple[Any, ...] = (torch.Tensor.stride, *map(operator.attrgetter, ("shape", "dtype")))
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class ChangeDetector:
    """Compares tensors with what they were at the last look, at no Python call for each."""

    def __init__(self) -> None:
        self._addresses: list[int] | None = None
        self._traits: list[list[object]] = []

    def changed(self, tensors: Collection[torch.Tensor], addresses_only: bool = False) -> bool:
        """Whether any has changed since the last call.

        Pass `addresses_only` if another detector has looked at the rest in this step.
        """
        parts = _torch.plain_list(tensors)
        addresses = list(map(torch.Tensor.data_ptr, parts))
        if addresses_only and addresses == self._addresses:
            return False
        traits: list[list[object]] = [list(map(trait, parts)) for trait in _LAYOUT]
        traits.append(list(map(_REQUIRES_GRAD, tensors)))
        traits.append([(t.is_leaf and t.grad_dtype) or t.dtype for t in tensors])
        changed = addresses != self._addresses or traits != self._traits
        self._addresses, self._traits = addresses, traits
        return changed


def grad_dtype(param: torch.Tensor) -> torch.dtype:
    """The dtype of the gradients that autograd gives `param`."""
    return (param.is_leaf and param.grad_dtype) or param.dtype
