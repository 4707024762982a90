"""Tensors that pass for CUDA tensors while they live on the CPU.

Operators are not followed. A tensor counts as the host's if its memory came from a factory that
was given no device, from numpy, or from `.cpu()`; any other counts as a GPU's. That is enough for
`is_cuda`, and for moves to copy where a program relies on getting a copy.
"""

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from lockstep.launch.emulation import placement
from lockstep.launch.emulation.machine import Machine, is_gpu
from lockstep.launch.emulation.patching import (
    Function,
    answer_scripts,
    called_by_script,
    replace,
    wrap,
)

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_really_cuda: Any = torch.Tensor.is_cuda


class _Host:
    """The memory that the script believes to be the host's."""

    def __init__(self) -> None:
        self.is_default = True  # Until the script makes a CUDA type the default.
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def holds(self, tensor: torch.Tensor) -> bool:
        storage = _storage(tensor)
        return storage is not None and storage in self._storages

    def take(self, tensor: Any) -> Any:
        if (storage := _storage(tensor)) is not None:
            self._storages.add(storage)
        return tensor

    def release(self, tensor: torch.Tensor) -> None:
        if (storage := _storage(tensor)) is not None:
            self._storages.discard(storage)


_host = _Host()


def _storage(tensor: Any) -> Any:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
        # Sparse tensors and those inside vmap have none.
        with suppress(RuntimeError), torch._C.DisableTorchFunction():
            return tensor.untyped_storage()
    return None


def _seems_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not _host.holds(tensor)


def _is_cuda(tensor: torch.Tensor) -> bool:
    return _seems_on_gpu(tensor) if called_by_script() else _really_cuda.__get__(tensor)


def _is_host(device: Any) -> bool:
    return device is placement.HOST or (isinstance(device, str) and device == "cpu")


def _make(original: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    made, device = original(*args, **kwargs), kwargs.get("device")
    if device is None:
        has_model = any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
        has_default = torch._C._len_torch_function_stack() > 0 or not _host.is_default
        return made if has_model or has_default else _host.take(made)
    if is_gpu(device) and args and made is args[0] and _host.holds(made):  # From `as_tensor`.
        return made.clone()
    if _is_host(device) and args and made is args[0]:
        return _to_host(made, made) if called_by_script() else made
    return _host.take(made) if _is_host(device) else made


def _to(original: Function, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    target = args[0] if args else kwargs.get("device")
    moved = original(self, *args, **kwargs)
    if is_gpu(target):
        return moved.clone() if moved is self and _host.holds(self) else moved
    if _is_host(target):
        return _to_host(self, moved) if called_by_script() else moved
    if isinstance(target, torch.device | torch.Tensor) and _host.holds(moved):
        if isinstance(target, torch.Tensor) and _host.holds(target):
            return moved
        # It may be `other.device`, where `other` passes for a CUDA tensor.
        if called_by_script():
            return moved.clone()
        _host.release(moved)
    return moved


def _module_to(original: Function, self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not (_is_host(args[0] if args else kwargs.get("device")) and called_by_script()):
        return original(self, *args, **kwargs)
    self._apply(_module_tensor_to_host)
    if args:
        return original(self, None, *args[1:], **kwargs)
    return original(self, **kwargs | {"device": None})


def _module_cpu(original: Function, self: torch.nn.Module) -> Any:
    return self._apply(_module_tensor_to_host) if called_by_script() else original(self)


def _module_tensor_to_host(tensor: torch.Tensor) -> Any:
    moved = tensor.cpu()
    # A model that processes share has to stay shared.
    return moved if _storage(moved) is None or moved.is_shared() else _to_host(tensor, moved)


def _cpu(original: Function, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    moved = original(self, *args, **kwargs)
    return _to_host(self, moved) if called_by_script() else moved


def _to_host(source: torch.Tensor, moved: torch.Tensor) -> Any:
    return _host.take(moved.clone() if moved is source and not _host.holds(source) else moved)


def _cuda(
    self: torch.Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    # The CPU can only be what `other.device` said of a tensor that passes for a CUDA tensor.
    return self.to(device if is_gpu(device) else "cuda", memory_format=memory_format)


class _TensorType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        return cls.on_cpu(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.on_cpu) and _seems_on_gpu(value)


def _cpu_type(kind: Any) -> Any:
    if isinstance(kind, str):
        return kind.replace("torch.cuda.", "torch.")
    return kind.on_cpu if isinstance(kind, _TensorType) else kind


def _type(original: Function, self: torch.Tensor, dtype: Any = None, *args: Any, **kw: Any) -> Any:
    if dtype is None:
        deceive = called_by_script() and _seems_on_gpu(self)
        return original(self).replace("torch.", "torch.cuda.") if deceive else original(self)
    cast = original(self, _cpu_type(dtype), *args, **kw)
    if _cpu_type(dtype) != dtype:
        return cast.cuda()
    names_host = not isinstance(dtype, torch.dtype) and called_by_script()
    return _to_host(self, cast) if names_host else cast


def _set_default_type(original: Function, kind: Any) -> None:
    original(_cpu_type(kind))
    _host.is_default = _cpu_type(kind) == kind


def install(machine: Machine) -> None:
    """Patch what tensors say and do about CUDA. `placement` has been installed."""
    for owner, name in dict.fromkeys(placement.factories()):
        wrap(owner, name, _make)
    wrap(torch, "from_numpy", lambda original, array: _host.take(original(array)))
    wrap(torch, "set_default_tensor_type", _set_default_type)
    wrap(torch.nn.Module, "to", _module_to)
    wrap(torch.nn.Module, "cpu", _module_cpu)

    tensor: Any = torch.Tensor
    wrap(tensor, "to", _to)
    wrap(tensor, "cpu", _cpu)
    wrap(tensor, "type", _type)
    replace(tensor, "cuda", _cuda)
    replace(FunctionalTensor, "cuda", _cuda)  # `torch.compile` traces with this class.
    replace(tensor, "record_stream", lambda self, stream: None)
    replace(tensor, "pin_memory", lambda self, *_, **__: _to_host(self, self))
    answer_scripts(tensor, "is_pinned", lambda self, *_, **__: _host.holds(self))
    answer_scripts(tensor, "get_device", lambda t: machine.current if _seems_on_gpu(t) else -1)
    tensor.is_cuda = property(_is_cuda)
    for kind in _KINDS:
        on_cpu = getattr(torch, name := f"{kind}Tensor")
        facts = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True}
        setattr(torch.cuda, name, _TensorType(name, (), facts | {"__module__": "torch.cuda"}))
