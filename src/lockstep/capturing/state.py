"""The Python state that a graph bakes in, and whether it has changed. See Note [Watched state]."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.capturing.arguments import PLAIN, plain_key
from lockstep.capturing.walk import TRAITS, Walk
from lockstep.params import ownership, registry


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
    """What `roots` lead to now. The one that is called "" is the function.

    Attributes:
        leaves: The `tensors` that can have a gradient. The function may unfreeze some for a while.
        addresses: Those of the tensors' storages.

    The other arguments and attributes are those of `Walk`.
    """

    def __init__(self, roots: Mapping[str, object], names: set[str], device_type: str) -> None:
        self._roots, self._epoch = roots, ownership.epoch.number
        self._again = functools.partial(Snapshot, roots, names, device_type)
        known = -1
        while known != len(names):  # Code that is found late may name what was passed over.
            known, walk = len(names), Walk(names, device_type, roots[""])
            for name, root in {**roots, "torch's hooks": _torch.global_module_hooks()}.items():
                walk.visit(root, name)
        records = map(registry.lookup, walk.tensors)
        found = {reducer for record in records for ref in record.reducers if (reducer := ref())}
        reducers = sorted(found, key=lambda reducer: reducer.order)
        self._reducers = list(map(weakref.ref, reducers))
        walk.add(tuple(reducer.order for reducer in reducers), "the model's wrapper")
        self.state, self._walk = State(walk.parts, walk.paths), walk
        self.tensors, self.generators, self.obstacle = walk.tensors, walk.generators, walk.obstacle
        inexact = (t for t in walk.tensors if t.is_floating_point() or t.is_complex())
        self.leaves = [tensor for tensor in inexact if tensor.is_leaf]
        self._dense = [t for t in _torch.plain_list(walk.tensors) if t.layout is torch.strided]
        self.addresses = set(map(_torch.storage_address, self._dense))
        self._lengths = list(map(len, walk.containers))
        self._filled = list(itertools.compress(walk.containers, self._lengths))
        self._objects, self._values = self._objects_now(), self._values_now()

    def restore(self) -> str | None:
        """Undo any change since. Returns the name of what could not be put back."""
        if self.is_current(self._roots):
            return None
        for undo in self._walk.undo:
            undo()
        state = self._again().state
        return None if state == self.state else state.difference(self.state)

    def reducers(self) -> list[Any]:
        """Those that have any of the tensors, in the order that they sync in."""
        return [reducer for ref in self._reducers if (reducer := ref())]

    def is_current(self, roots: Mapping[str, object]) -> bool:
        """Whether a new walk from `roots` is sure to find the same."""
        if not _same(list(roots.values()), list(self._roots.values())):
            return False
        lengths = list(map(len, self._walk.containers))
        if self._epoch != ownership.epoch.number or lengths != self._lengths:
            return False
        return _same(self._objects_now(), self._objects) and self._values_now() == self._values

    def _objects_now(self) -> list[object]:
        hooks = itertools.chain.from_iterable(map(_torch.tensor_hooks, self.tensors))
        named = [get() for get in self._walk.getters]
        return [*itertools.chain.from_iterable(self._filled), *hooks, *named]

    def _values_now(self) -> list[object]:
        dense = self._dense
        places = [*map(_torch.storage_address, dense), *map(Tensor.storage_offset, dense)]
        layouts = [*map(TRAITS, self.tensors), *map(Tensor.stride, dense)]
        return [places, layouts, [read() for read in self._walk.readers]]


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
