"""Gradients that are wider than their weights for a while.

torch allows that only if `grad_dtype` is None, and has no way back to its default, which follows
the weight through a cast. So a parameter that has once been widened is `pin`ned to its dtype, and
`follow_cast` does what the default did.
"""

from collections.abc import Callable, Iterable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lockstep import _torch
from lockstep.params import registry

_FOLLOWS = object()
_widened = WeakIdKeyDictionary()  # With the `grad_dtype` to go back to, or `_FOLLOWS`.


def widen(param: torch.Tensor, grad: torch.Tensor, dtype: torch.dtype) -> None:
    """Widen `grad`, a local or whole gradient of `param`. It stays the same tensor."""
    if grad.dtype.itemsize < dtype.itemsize:
        if grad is param.grad and param not in _widened:
            _widened[param] = _FOLLOWS if param.grad_dtype == param.dtype else param.grad_dtype
            param.grad_dtype = None
        _torch.set_data(grad, grad.detach().to(dtype))


def narrow(params: Iterable[torch.Tensor], unless: Callable[[torch.Tensor], bool]) -> None:
    """Undo `widen`, so that stock optimizers get gradients of their weights' dtypes."""
    for param in [param for param in params if param in _widened] if _widened else ():
        own, grad = _widened[param], param.grad
        dtype = param.dtype if own is _FOLLOWS else own
        if grad is not None and dtype not in (None, grad.dtype):
            if unless(param):
                continue
            _torch.set_data(grad, grad.detach().to(dtype))
        if _widened.pop(param) is _FOLLOWS:
            pin(param)
        else:
            param.grad_dtype = own


def pin(param: torch.Tensor) -> None:
    """Have gradients of the weight's dtype again."""
    param.grad_dtype = registry.info(param).pinned = param.dtype


def follow_cast(param: torch.Tensor) -> None:
    """Move the pin, if `param` has been cast since."""
    pinned = registry.info(param).pinned
    if pinned not in (None, param.dtype) and param.grad_dtype == pinned:
        param.grad_dtype = None
        if param.grad is not None and param.grad.dtype != param.dtype:
            param.grad = param.grad.to(param.dtype)
        pin(param)
