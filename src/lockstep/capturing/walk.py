"""Finding the Python state that a function can reach, and might read.

Note [Watched state]
A walk starts at the function and follows closures, globals, containers and attributes. It takes all
attributes of modules and of the objects that they hold, such as a configuration. Of other objects
it takes only those that some code of the user's names, or else a trainer's step count would forbid
every replay. The result is a key, which is equal whenever a graph can be used again.

A walk is slow. So it also lists the containers that it has read, and the next call only checks that
those hold the same objects, at no Python call for each.
"""

import argparse
import collections
import contextvars
import dataclasses
import functools
import inspect
import io
import itertools
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import _torch
from lockstep.capturing import names as code_names
from lockstep.capturing import source
from lockstep.capturing.arguments import PLAIN, is_ordinary, plain_key
from lockstep.params import masters

TRAITS = operator.attrgetter("shape", "dtype", "requires_grad")

_MOST_ITEMS = 10_000  # A longer container is taken for data, and only its length is watched.
_MOST_ELEMENTS = 1024  # Likewise, for arrays and tensors on the host.
_MAX_DEPTH = 100
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_ABSENT = ...


class _Identity:
    """Stands for one object in a key. It keeps that alive only if it has no weak references."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._id == other._id and self._is(other)

    def _is(self, other: "_Identity") -> bool:
        return self._get() is other._get() is not None


class Walk:
    """See Note [Watched state].

    Args:
        names: The attributes that the user's code is known to name. The walk adds to it.
        function: The captured one. Its package is the user's code, even if that is installed.

    Attributes:
        parts: The key, with `paths` to name each part.
        containers: Live views, whose items are compared by identity, as the results of `getters`
            are. Those of `readers` are compared by value.
        undo: What puts all that can be written back as it is now.
        tensors: Those on a device of `device_type`.
        generators: Of random numbers on the host, by name.
        obstacle: Why no graph could follow this state, if there is a reason.
    """

    def __init__(self, names: set[str], device_type: str, function: Any) -> None:
        self._names, self._device_type = names, device_type
        self._seen: dict[int, tuple[int, bool, object]] = {}
        self._classes: set[type] = set()
        self._depth = 0
        root = inspect.unwrap(getattr(function, "func", function))
        self._root = getattr(root, "__func__", root)
        package = _package_of(self._root)
        self._package = None if package in ("torch", "lockstep") else package
        self.parts: list[Hashable] = []
        self.paths: list[str] = []
        self.containers: list[Collection[Any]] = []
        self.getters: list[Callable[[], object]] = []
        self.readers: list[Callable[[], object]] = []
        self.undo: list[Callable[[], object]] = []
        self.tensors: list[Tensor] = []
        self.generators: dict[str, Any] = {}
        self.obstacle: str | None = None

    def visit(self, value: Any, path: str, whole: bool = False) -> None:
        """With `whole`, take all of an object's attributes."""
        if isinstance(value, PLAIN):
            return self.add(plain_key(value), path)
        if (seen := self._seen.get(id(value))) is not None and (seen[1] or not whole):
            return self.add(("as", seen[0]), path)
        is_complete = whole or isinstance(value, (Tensor, nn.Module, types.FunctionType))
        self._seen[id(value)] = len(self.parts), is_complete, value
        self.add(type(value), path)
        self._depth += 1
        if self._depth > _MAX_DEPTH or nn.parameter.is_lazy(value):
            self.add(_Identity(value), path)
        elif isinstance(value, np.ndarray):
            self._read(functools.partial(_array_key, value), path)
        elif type(value) in _WRAPPERS:
            for name in _WRAPPERS[type(value)]:
                self.visit(getattr(value, name), path or name.strip("_"))
        elif isinstance(value, (Tensor, types.FunctionType, *_CONTAINERS)):
            self._contents(value, path, whole)
            if type(value) not in _CONTAINERS:
                self._methods(type(value), self._names)
                self._attributes(_attributes_of(value), self._names, path)
        else:
            self._object(value, path, whole)
        self._depth -= 1

    def add(self, part: Any, path: str) -> None:
        self.parts.append(part)
        self.paths.append(path)

    def _read(self, reader: Callable[[], Hashable], path: str) -> None:
        self.readers.append(reader)
        self.add(reader(), path)

    def _follow(self, getter: Callable[[], object], path: str) -> None:
        self.getters.append(getter)
        self.visit(getter(), path)

    def _follow_attribute(self, owner: object, name: str, path: str) -> None:
        self._follow(getter := functools.partial(_attribute, owner, name), path)
        self.undo.append(functools.partial(_put_back, owner, name, getter()))

    def _contents(self, value: Any, path: str, whole: bool) -> None:
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        self.add(len(value), path)
        if len(value) > _MOST_ITEMS:
            self.add(_Identity(value), path)
            return self.readers.append(value.__len__)
        self._watch(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            self.visit(key, path)
            is_member = path.endswith(("._modules", "._parameters", "._buffers"))
            inner = f"{path.rpartition('.')[0]}.{key}" if is_member else f"{path}[{key!r}]"
            self.visit(item, inner, whole)

    def _watch(self, container: Any) -> None:
        is_dict = isinstance(container, dict)
        self.containers += [container, container.values()] if is_dict and container else [container]
        items = list(container.items() if is_dict else container)
        self.undo.append(functools.partial(_refill, container, items))

    def _tensor(self, tensor: Tensor, path: str) -> None:
        if tensor.device.type != self._device_type:
            return self._read(functools.partial(_host_tensor_key, tensor), path)
        self.tensors.append(tensor)
        if tensor.requires_grad and not tensor.is_leaf:
            self.obstacle = f"it can reach `{path}`, a result of an earlier forward, with its graph"
        elif tensor.requires_grad and not is_ordinary(tensor):
            self.obstacle = f"it trains `{path}`, which is a {type(tensor).__name__}"
        for part in _torch.plain_list([tensor]):
            if part.layout is torch.strided:
                self.add((_torch.storage_address(part), part.storage_offset(), part.stride()), path)
            else:
                self.add(_Identity(part), path)
        self.add(TRAITS(tensor), path)
        trains = tensor.requires_grad
        self.undo.append(functools.partial(_put_back, tensor, "requires_grad", trains))
        for index, hooks in enumerate(_torch.tensor_hooks(tensor)):
            if hooks is None:
                self.undo.append(functools.partial(_clear_hooks, tensor, index))
                continue
            self._watch(hooks)
            for hook in hooks.values():
                self.visit(hook, f"a hook of {path}")

    def _function(self, function: types.FunctionType, path: str) -> None:
        code = function.__code__
        self.add(code, path)
        if source.is_ours(code.co_filename):
            self.add(_Identity(function), path)
            return self.visit(getattr(function, "__wrapped__", None), path)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow_attribute(cell, "cell_contents", name)
        if function is self._root or self._is_users(function, code.co_filename):
            used = code_names.used_by(code)
            self._names.update(used.attributes)
            for name in ("__defaults__", "__kwdefaults__"):
                self._follow_attribute(function, name, f"{path}.{name}")
            for name in used.globals:
                self._entry(function.__globals__, name, name)
            for name in used.imports:
                self._follow(functools.partial(sys.modules.get, name), name)

    def _entry(self, table: Mapping[str, Any], name: str, path: str) -> None:
        self._follow(getter := functools.partial(table.get, name, _ABSENT), path)
        if isinstance(table, dict) and (value := getter()) is not _ABSENT:
            self.undo.append(functools.partial(table.__setitem__, name, value))

    def _object(self, value: Any, path: str, whole: bool) -> None:
        self.add(_Identity(value), path)
        own = _attributes_of(value)
        if isinstance(value, nn.Module):
            self._methods(type(value), self._names)
            self._all_attributes(own, path, whole=True)
            if "training" not in own:  # TorchScript keeps it elsewhere.
                self._follow_attribute(value, "training", f"{path}.training")
        elif isinstance(value, _GENERATORS):
            self.generators[path] = value
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            if code_names.ITERATES in self._names:
                self.obstacle = f"it can reach the iterator `{path}`. Pass its items as arguments"
        elif isinstance(value, torch.optim.Optimizer):
            self._optimizer(value, path)
        elif isinstance(value, type):
            self._methods(value, self._names)
        elif isinstance(value, types.ModuleType):
            if self._is_users(value, own.get("__file__")):
                self._attributes(own, self._names, path)
        elif isinstance(value, weakref.ref):
            self._follow(value, path)
        elif isinstance(value, contextvars.ContextVar):
            self._follow(functools.partial(value.get, _ABSENT), path)
        elif isinstance(value, threading.local):
            self._attributes(vars(value), self._names, path)
        elif source.is_ours(_file_of(type(value))):  # Its counters are no business of a graph's.
            self.visit(own.get("__wrapped__"), path)
        else:
            self._instance(value, own, path, whole)

    def _instance(self, value: Any, own: Mapping[str, Any], path: str, whole: bool) -> None:
        kind = type(value)
        names = self._names | code_names.used_by_methods(kind, self._names) | {"__wrapped__"}
        self._methods(kind, names)
        # Where attributes are looked up by computed names, any of them may be read.
        is_table = hasattr(kind, "__getattr__") and "__dict__" in names
        is_record = isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(value)
        if whole or is_table or (is_record and code_names.COMPUTES_NAMES in names):
            self._all_attributes(own, path, whole=is_table)
        else:
            self._attributes(own, names, path)
        for name in sorted(names.intersection(getattr(kind, "__slots__", ()))):
            self._follow_attribute(value, name, f"{path}.{name}")

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: str) -> None:
        """Its learning rate changes at each step, and hardly any function reads that."""
        if "param_groups" in self._names:
            self._follow_attribute(optimizer, "param_groups", f"{path}.param_groups")
        elif "zero_grad" in self._names:
            self._read(lambda: sum(len(group["params"]) for group in optimizer.param_groups), path)
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                self.visit(masters.model_parameter(param), f"a parameter of {path}")

    def _all_attributes(self, own: Mapping[str, Any], path: str, whole: bool) -> None:
        self._watch(own)
        for name, value in list(own.items()):
            self.add(name, f"{path}.{name}")
            self.visit(value, f"{path}.{name}", whole)

    def _attributes(self, own: Mapping[str, Any], names: Collection[str], path: str) -> None:
        self.containers.append(own)
        for name in [name for name in own if name in names]:
            self.add(name, f"{path}.{name}")
            self._entry(own, name, f"{path}.{name}")

    def _methods(self, kind: type, names: set[str]) -> None:
        """The methods and class attributes that the user has written."""
        for base in kind.__mro__:
            if base not in self._classes and self._is_users(base, _file_of(base)):
                self._classes.add(base)
                self._attributes(vars(base), names | code_names.IMPLICIT, base.__name__)

    def _is_users(self, value: object, file: str | None) -> bool:
        return bool(file and not source.is_library(file)) or _package_of(value) == self._package


def _package_of(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # A decorator's wrapper borrows `__module__`.
        return value.__globals__.get("__name__", "").partition(".")[0]
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return name.partition(".")[0]


def _file_of(kind: type) -> str:
    """Where a class was written. A notebook has no file."""
    default = "<notebook>" if kind.__module__ == "__main__" else "<frozen>"
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or default


def _attributes_of(value: object) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")  # Past any `__getattr__`.
    except AttributeError:
        return {}


def _attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name, _ABSENT)
    except ValueError:  # A closure's variable that has no value yet.
        return _ABSENT


def _put_back(owner: object, name: str, value: object) -> None:
    if _attribute(owner, name) is not value:
        setattr(owner, name, value)


def _clear_hooks(tensor: Tensor, index: int) -> None:
    (_torch.tensor_hooks(tensor)[index] or {}).clear()


def _refill(container: Any, items: list[Any]) -> None:
    now = container.items() if isinstance(container, dict) else container
    flatten = itertools.chain.from_iterable if isinstance(container, dict) else iter
    if list(map(id, flatten(now))) != list(map(id, flatten(items))):
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(items)


def _array_key(array: np.ndarray) -> Hashable:
    small = array.size <= _MOST_ELEMENTS
    return array.shape, array.dtype, array.tobytes() if small else array.ctypes.data


def _host_tensor_key(tensor: Tensor) -> Hashable:
    if is_ordinary(tensor) and tensor.numel() <= _MOST_ELEMENTS and not tensor.is_meta:
        return tensor.shape, tensor.dtype, repr(tensor.tolist())
    return id(tensor), _torch.version(tensor)
