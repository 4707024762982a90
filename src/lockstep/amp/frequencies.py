"""Position frequencies, such as a rotary embedding's `inv_freq`, which a cast must not round.

Positions multiply their error: in bf16, an angle is off by radians after a thousand tokens.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _torch
from lockstep.params.masters import HALVES

_NAMES = re.compile("freq|timescale|theta", re.IGNORECASE)
# Finished tables lose little by rounding, and fused kernels want them in the activations' dtype.
_TABLES = re.compile("(^|_)(cos|sin)($|_)", re.IGNORECASE)
_WIDE = (torch.float32, torch.float64)
_CASTS = (Tensor.float, Tensor.double)
_WRITES = {
    getattr(Tensor, name)
    for name in dir(Tensor)
    if re.fullmatch(r"[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv)__", name)
}
_LINKS = tuple(torch.overrides.get_default_nowrap_functions())  # Such as `.grad`.
# These do not combine a half argument with the others. The compiler cannot search this set.
_UNMIXED = {
    Tensor.data.__set__,  # type: ignore[attr-defined]
    *(getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")),
}


class Exact(Tensor):
    """A tensor in full precision that a half model can use as if it were half.

    What is computed from it is `Exact` too, until it is cast by name, or is combined with a half
    tensor and rounded to that dtype. So angles are exact, and no fp32 reaches a half layer.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        given += [item for arg in given if isinstance(arg, (list, tuple)) for item in arg]
        others = [a for a in given if isinstance(a, Tensor) and not isinstance(a, Exact)]
        halves = [other.dtype for other in others if other.dtype in HALVES]
        with _torch.as_plain_tensors():
            if func in _LINKS or (not torch.compiler.is_compiling() and func in _UNMIXED):
                return func(*args, **kwargs)
            if halves and func in _WRITES and isinstance(args[0], Exact):
                args = [_widened(arg, args[0]) for arg in args]
            elif halves:
                args = [_rounded(arg, halves[0]) for arg in args]
                kwargs = {k: v if k == "out" else _rounded(v, halves[0]) for k, v in kwargs.items()}
            result = func(*args, **kwargs)
            cast = func in _CASTS or any(isinstance(a, torch.dtype) for a in given)
            return plain(result) if cast else _marked(result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return keep_exact(plain(self).clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return keep_exact, (plain(self).detach(),)


class ExactParameter(Exact, nn.Parameter):
    """The same for frequencies that are kept as a frozen parameter."""

    __deepcopy__ = nn.Parameter.__deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return keep_exact, (nn.Parameter(plain(self).detach(), self.requires_grad),)


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_rounded(item, dtype) for item in value])
    return value.to(dtype) if isinstance(value, Exact) else value


def _widened(value: Any, target: Tensor) -> Any:
    is_other = isinstance(value, Tensor) and not isinstance(value, Exact)
    return value.type_as(target) if is_other and value.dtype in HALVES else value


def _marked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_marked(item) for item in value])
    return value.as_subclass(Exact) if type(value) is Tensor and value.dtype in _WIDE else value


def plain(tensor: Any) -> Any:
    """`tensor` as an ordinary one, on the same memory."""
    return tensor.as_subclass(Tensor) if isinstance(tensor, Exact) else tensor


def are_frequencies(module: nn.Module, name: str, tensor: Tensor) -> bool:
    """Whether `tensor` of `module` is to be kept exact. TorchScript would ignore `Exact`."""
    return (
        bool(_NAMES.search(name) and not _TABLES.search(name))
        and type(tensor) in (Tensor, nn.Parameter, Exact, ExactParameter)
        and tensor.dtype in _WIDE
        and not tensor.requires_grad
        and not isinstance(module, torch.jit.ScriptModule)
    )


def keep_exact(tensor: Tensor) -> Tensor:
    """`tensor` as an `Exact`. A parameter stays the object that optimizers and wrappers hold."""
    _torch.let_subclasses_into_graphs()
    if isinstance(tensor, nn.Parameter):
        tensor.__class__ = ExactParameter
        return tensor
    alias: Tensor = plain(tensor).detach()
    alias.__class__ = Exact
    return alias
