"""The Python state that a graph bakes in: all that a function can reach, and might read.

Note [Watched state]
A walk starts at the function and follows closures, globals, containers and attributes. It takes all
attributes of modules and of the objects that they hold, such as a configuration. Of other objects
it takes only those that some code of the user's names, or else a trainer's step count would forbid
every replay. The result is a key, which is equal whenever a graph can be used again.

A walk is slow. So it also lists the containers that it has read, and the next call only checks that
those hold the same objects, at no Python call for each.
"""

import collections
import functools
import inspect
import io
import itertools
import operator
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import _torch
from lockstep.capturing import source
from lockstep.capturing.arguments import PLAIN, is_ordinary, plain_key
from lockstep.capturing.names import IMPLICIT, names_in, names_in_methods
from lockstep.params import masters, ownership, registry

_MOST_ITEMS = 10_000  # A longer container is taken for data, and only its length is watched.
_MOST_ELEMENTS = 1024  # Likewise, for arrays and tensors on the host.
_MAX_DEPTH = 100
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_TRAITS = operator.attrgetter("shape", "dtype", "requires_grad")
_ABSENT = ...


class State:
    """A key, which keeps no tensor or module alive, with a name for each part."""

    def __init__(self, parts: list[Hashable], paths: list[str]) -> None:
        self._parts, self._paths, self._hash = parts, paths, hash(tuple(parts))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, State) and self._parts == other._parts)

    def difference(self, other: "State") -> str:
        """The name of the first part that differs from that of an unequal state."""
        pairs = zip(self._parts, other._parts, self._paths, strict=False)
        return next((path for mine, theirs, path in pairs if mine != theirs), self._paths[-1])


class Snapshot:
    """What `roots` lead to now. See Note [Watched state].

    Args:
        names: The attributes that the user's code is known to name. The walk adds to it.

    Attributes:
        tensors: Those on a device of `device_type`.
        leaves: Those of them that can get a gradient.
        generators: Of random numbers on the host, by name.
        obstacle: Why no graph could follow this state, if there is a reason.
    """

    def __init__(self, roots: Mapping[str, object], names: set[str], device_type: str) -> None:
        self._roots, self._epoch = list(roots.values()), ownership.epoch.number
        known = -1
        while known != len(names):  # Code that is found late may name what was passed over.
            known, walk = len(names), _Walk(names, device_type, roots[""])
            for name, root in {**roots, "torch's hooks": _torch.global_module_hooks()}.items():
                walk.visit(root, name)
        records = map(registry.lookup, walk.tensors)
        found = {reducer for record in records for ref in record.reducers if (reducer := ref())}
        reducers = sorted(found, key=lambda reducer: reducer.order)
        self._reducers = list(map(weakref.ref, reducers))
        walk.add(tuple(reducer.order for reducer in reducers), "the model's wrapper")
        self.state = State(walk.parts, walk.paths)
        self.tensors, self.generators, self.obstacle = walk.tensors, walk.generators, walk.obstacle
        self.leaves = [tensor for tensor in walk.tensors if tensor.is_leaf and tensor.requires_grad]
        self._dense = [t for t in _torch.plain_list(walk.tensors) if t.layout is torch.strided]
        self._containers, self._getters, self._readers = walk.containers, walk.getters, walk.readers
        self._lengths = list(map(len, self._containers))
        self._filled = list(filter(None, walk.containers))
        self._objects, self._values = self._objects_now(), self._values_now()

    def reducers(self) -> list[Any]:
        """Those that have any of the tensors, in the order that they sync in."""
        return [reducer for ref in self._reducers if (reducer := ref())]

    def is_current(self, roots: Mapping[str, object]) -> bool:
        """Whether a new walk from `roots` is sure to find the same."""
        if self._epoch != ownership.epoch.number or not _same(list(roots.values()), self._roots):
            return False
        if list(map(len, self._containers)) != self._lengths:
            return False
        return _same(self._objects_now(), self._objects) and self._values_now() == self._values

    def _objects_now(self) -> list[object]:
        hooks = itertools.chain.from_iterable(map(_torch.tensor_hooks, self.tensors))
        named = [get() for get in self._getters]
        return [*itertools.chain.from_iterable(self._filled), *hooks, *named]

    def _values_now(self) -> list[object]:
        dense = self._dense
        places = [*map(_torch.storage_address, dense), *map(Tensor.storage_offset, dense)]
        layouts = [*map(_TRAITS, self.tensors), *map(Tensor.stride, dense)]
        return [places, layouts, [read() for read in self._readers]]


class Watcher:
    """Keeps the latest snapshot of what one function can reach."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._names: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._states: weakref.WeakKeyDictionary[State, weakref.ref[State]]
        self._states = weakref.WeakKeyDictionary()

    def look(self, arguments: Mapping[str, object], device_type: str) -> Snapshot:
        roots = {"": self._function, **arguments}
        if self._snapshot is None or not self._snapshot.is_current(roots):
            self._snapshot = None  # It may be all that keeps an old wrapper alive.
            new = Snapshot(roots, self._names, device_type)
            # Equal states become one object, as comparing two takes long.
            new.state = self._states.setdefault(new.state, weakref.ref(new.state))() or new.state
            self._snapshot = new
        return self._snapshot


def _same(now: list[object], before: list[object]) -> bool:
    """Whether they hold the same objects, or equal plain values."""
    if len(now) != len(before):
        return False
    others = itertools.compress(zip(now, before, strict=True), map(operator.is_not, now, before))
    return all(isinstance(a, PLAIN) and plain_key(a) == plain_key(b) for a, b in others)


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


class _Walk:
    def __init__(self, names: set[str], device_type: str, function: Any) -> None:
        self._names, self._device_type = names, device_type
        self._seen: dict[int, tuple[int, object]] = {}
        self._classes: set[type] = set()
        self._depth = 0
        # The function's package is the user's code, even if it is installed.
        self._root = inspect.unwrap(getattr(function, "func", function))
        self._root = getattr(self._root, "__func__", self._root)
        package = _package_of(self._root)
        self._package = None if package in ("torch", "lockstep") else package
        self.parts: list[Hashable] = []
        self.paths: list[str] = []
        self.containers: list[Collection[Any]] = []  # Live views.
        self.getters: list[Callable[[], object]] = []  # Their results are compared by identity,
        self.readers: list[Callable[[], object]] = []  # and these by value.
        self.tensors: list[Tensor] = []
        self.generators: dict[str, Any] = {}
        self.obstacle: str | None = None

    def visit(self, value: Any, path: str, whole: bool = False) -> None:
        """With `whole`, take all of an object's attributes."""
        if isinstance(value, PLAIN):
            return self.add(plain_key(value), path)
        if id(value) in self._seen:
            return self.add(("as", self._seen[id(value)][0]), path)
        self._seen[id(value)] = len(self._seen), value
        self.add(type(value), path)
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            self.add(_Identity(value), path)
        elif isinstance(value, Tensor):
            self._tensor(value, path)
        elif isinstance(value, np.ndarray):
            self._read(functools.partial(_array_key, value), path)
        elif isinstance(value, (dict, *_SEQUENCES)):
            self._container(value, path, whole)
        elif isinstance(value, types.FunctionType):
            self._function(value, path)
        elif type(value) in _WRAPPERS:
            for name in _WRAPPERS[type(value)]:
                self.visit(getattr(value, name), path or name.strip("_"))
        else:
            self._object(value, path, whole)
        self._depth -= 1

    def add(self, part: Any, path: str) -> None:
        self.parts.append(part)
        self.paths.append(path)

    def _read(self, reader: Callable[[], Hashable], path: str) -> None:
        self.readers.append(reader)
        self.add(reader(), path)

    def _follow(self, getter: Callable[[], object], path: str, whole: bool = False) -> None:
        self.getters.append(getter)
        self.visit(getter(), path, whole)

    def _tensor(self, tensor: Tensor, path: str) -> None:
        if tensor.device.type != self._device_type:
            return self._read(functools.partial(_host_tensor_key, tensor), path)
        self.tensors.append(tensor)
        if tensor.requires_grad and not tensor.is_leaf:
            self.obstacle = f"it can reach `{path}`, which an earlier forward computed. Detach that"
        elif tensor.requires_grad and not is_ordinary(tensor):
            self.obstacle = f"it trains `{path}`, which is a {type(tensor).__name__}"
        for part in _torch.plain_list([tensor]):
            if part.layout is torch.strided:
                self.add((_torch.storage_address(part), part.storage_offset(), part.stride()), path)
            else:
                self.add(_Identity(part), path)
        self.add(_TRAITS(tensor), path)
        for hooks in _torch.tensor_hooks(tensor):
            if hooks is not None:
                self.containers.append(hooks.values())
                for hook in hooks.values():
                    self.visit(hook, f"a hook of {path}")

    def _container(self, value: Any, path: str, whole: bool) -> None:
        self.add(len(value), path)
        if len(value) > _MOST_ITEMS:
            self.add(_Identity(value), path)
            self.readers.append(value.__len__)
        elif isinstance(value, dict):
            self.containers += [value.keys(), value.values()] if value else [value]
            for key, item in value.items():
                self.visit(key, path)
                named = path.endswith(("._modules", "._parameters", "._buffers"))
                inner = f"{path.rpartition('.')[0]}.{key}" if named else f"{path}[{key!r}]"
                self.visit(item, inner, whole)
        else:
            self.containers.append(value)
            for index, item in enumerate(value):
                self.visit(item, f"{path}[{index}]", whole)

    def _function(self, function: types.FunctionType, path: str) -> None:
        code = function.__code__
        self.add(code, path)
        if source.is_ours(code.co_filename):
            self.add(_Identity(function), path)
            return self.visit(getattr(function, "__wrapped__", None), path)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(functools.partial(_contents, cell), name)
        if function is self._root or self._is_users(function, code.co_filename):
            global_names, attributes = names_in(code)
            self._names.update(attributes)
            for name in ("__defaults__", "__kwdefaults__"):
                self._follow(functools.partial(getattr, function, name), f"{path}.{name}")
            for name in global_names:
                self._follow(functools.partial(function.__globals__.get, name, _ABSENT), name)

    def _object(self, value: Any, path: str, whole: bool) -> None:
        self.add(_Identity(value), path)
        own = _attributes_of(value)
        if isinstance(value, nn.Module):
            self._methods(type(value), self._names, path)
            return self._attributes(own, own, path, whole=True)
        if isinstance(value, _GENERATORS):
            self.generators[path] = value
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.obstacle = f"it can reach the iterator `{path}`. Pass its items as arguments"
        elif isinstance(value, torch.optim.Optimizer):
            self._optimizer(value, path)
        elif isinstance(value, type):
            self._methods(value, self._names, path)
        elif isinstance(value, types.ModuleType):
            if self._is_users(value, getattr(value, "__file__", None)):
                self._attributes(own, self._names, path)
        elif source.is_ours(_file_of(type(value))):  # Its counters are no business of a graph's.
            self.visit(own.get("__wrapped__"), path)
        else:
            names = self._names | names_in_methods(type(value), self._names) | {"__wrapped__"}
            self._methods(type(value), names, path)
            self._attributes(own, own if whole else names, path)
            for name in sorted(names.intersection(getattr(type(value), "__slots__", ()))):
                self._follow(functools.partial(getattr, value, name, _ABSENT), f"{path}.{name}")

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: str) -> None:
        """Its learning rate changes at each step, and hardly any function reads that."""
        if "param_groups" in self._names:
            self._follow(lambda: optimizer.param_groups, f"{path}.param_groups")
        elif "zero_grad" in self._names:
            self._read(lambda: sum(len(group["params"]) for group in optimizer.param_groups), path)
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                self.visit(masters.model_parameter(param), f"a parameter of {path}")

    def _attributes(
        self, own: Mapping[str, Any], names: Collection[str], path: str, whole: bool = False
    ) -> None:
        self.containers += [own.keys(), own.values()] if names is own else [own.keys()]
        for name, value in list(own.items()):
            if name in names:
                self.add(name, f"{path}.{name}")
                if names is not own:
                    self.getters.append(functools.partial(own.get, name))
                self.visit(value, f"{path}.{name}", whole)

    def _methods(self, kind: type, names: set[str], path: str) -> None:
        """The methods and class attributes that the user has written."""
        for base in kind.__mro__:
            if self._is_users(base, _file_of(base)) and base not in self._classes:
                self._classes.add(base)
                self._attributes(vars(base), names | IMPLICIT, base.__name__)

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


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _ABSENT


def _array_key(array: np.ndarray) -> Hashable:
    small = array.size <= _MOST_ELEMENTS
    return array.shape, array.dtype, array.tobytes() if small else array.ctypes.data


def _host_tensor_key(tensor: Tensor) -> Hashable:
    if is_ordinary(tensor) and tensor.numel() <= _MOST_ELEMENTS and not tensor.is_meta:
        return tensor.shape, tensor.dtype, repr(tensor.tolist())
    return id(tensor), _torch.version(tensor)
