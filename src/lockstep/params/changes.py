"""The one detector of parameters that were cast, moved, reshaped, frozen or given other memory."""

import operator
from collections.abc import Callable, Collection

import torch

from lockstep import _torch

_TRAITS = operator.attrgetter("shape", "dtype", "requires_grad")


class ChangeDetector:
    """Compares tensors with what they were at the last look, at no Python call for each."""

    def __init__(self) -> None:
        self._addresses: list[int] | None = None  # An address implies a device.
        self._grad_dtypes: list[object] = []
        self._traits: list[object] = []
        self._same_traits: Callable[..., bool] = lambda *_: False

    def changed(self, tensors: Collection[torch.Tensor], addresses_only: bool = False) -> bool:
        """Whether any has changed since the last call.

        Pass `addresses_only` if another detector has looked at the rest in this step.
        """
        tensors = list(tensors)
        parts = _torch.plain_list(tensors)
        addresses = list(map(torch.Tensor.data_ptr, parts))
        if addresses_only and addresses == self._addresses:
            return False
        grad_dtypes: list[object] = [(t.is_leaf and t.grad_dtype) or t.dtype for t in tensors]
        changed = addresses != self._addresses or grad_dtypes != self._grad_dtypes
        self._addresses, self._grad_dtypes = addresses, grad_dtypes
        if changed or not self._same_traits(*tensors):
            traits: list[object] = [*map(_TRAITS, tensors), *map(torch.Tensor.stride, parts)]
            changed, self._traits = changed or traits != self._traits, traits
            self._same_traits = _torch.metadata_check(tensors)
        return changed


def grad_dtype(param: torch.Tensor) -> torch.dtype:
    """The dtype of the gradients that autograd gives `param`."""
    return (param.is_leaf and param.grad_dtype) or param.dtype
