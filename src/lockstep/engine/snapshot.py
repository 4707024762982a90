"""Telling which gradients have been written since some moment."""

import weakref
from collections.abc import Iterable

import torch

from lockstep import _torch


class Snapshot:
    """Which tensor each `.grad` is now, and at which version. It keeps none of them alive."""

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        grads = ((id(param), param.grad) for param in params)
        self._grads = {
            key: (weakref.ref(g), _torch.version(g)) for key, g in grads if g is not None
        }

    def had_none(self, param: torch.Tensor) -> bool:
        """Whether `param` had no gradient."""
        return id(param) not in self._grads

    def is_intact(self, param: torch.Tensor) -> bool:
        """Whether `param` still has the gradient that it had, unwritten."""
        ref, version = self._grads.get(id(param), (lambda: None, 0))
        return (
            (grad := ref()) is not None and grad is param.grad and _torch.version(grad) == version
        )
