"""Whether a backward syncs."""

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from lockstep import _torch

_OPAQUE = (
    str,
    bytes,
    int,
    float,
    type(None),
    type,
    nn.Module,
    types.ModuleType,
    types.FunctionType,
)
_MAX_DEPTH = 16


class Gate:
    """The switches of one reducer, and the marks that its forwards leave on their outputs."""

    def __init__(self) -> None:
        self.enabled = True  # Off inside no_sync().
        self.forced = False  # On inside force_sync().
        self.forced_once = False  # On until the next backward has synced.
        self._leaf_hooks = WeakIdKeyDictionary()
        self._local_marks: weakref.WeakSet[_Mark] = weakref.WeakSet()
        # Those whose graphs may still go backward. An optimizer's step makes them all useless.
        self.pending: weakref.WeakSet[_Mark] = weakref.WeakSet()

    @contextlib.contextmanager
    def setting(self, switch: str, value: bool) -> Iterator[None]:
        """Hold a switch at `value` for a while."""
        before = getattr(self, switch)
        setattr(self, switch, value)
        try:
            yield
        finally:
            setattr(self, switch, before)

    def mark(self, output: object, reached: Callable[[bool], None]) -> None:
        """Have a backward through `output` call the method `reached(made_outside_no_sync)`."""
        mark = _Mark(weakref.WeakMethod(reached), self.enabled or self.forced, self.pending)
        if not mark.syncs:
            self._local_marks.add(mark)
        nodes: set[Node | None] = set()
        for tensor in _tensors_in(output, set(), _MAX_DEPTH):
            loose = tensor.is_leaf and tensor.requires_grad and not isinstance(tensor, nn.Parameter)
            if loose and tensor.numel() <= 1:  # A larger one is an input that was passed through.
                self._mark_leaf(tensor, mark)
            # Writing to a view in place cuts its node out of the graph, but not its base's.
            base = _torch.base_of(tensor)
            nodes.update((tensor.grad_fn, None if base is None else base.grad_fn))
        for node in nodes:
            if node is not None:
                node.register_prehook(mark)

    def _mark_leaf(self, leaf: torch.Tensor, mark: "_Mark") -> None:
        """Such as the zero returned for an empty batch. A leaf outlives graphs, so only once."""

        @unserializable_hook
        @_torch.hidden_from_compile
        def once(grad: torch.Tensor) -> None:
            handle.remove()
            mark(grad)

        if (earlier := self._leaf_hooks.get(leaf)) is not None:
            earlier.remove()
        handle = self._leaf_hooks[leaf] = leaf.register_hook(once)

    def verdict(self, reached: set[bool], final: bool) -> bool:
        """Whether a backward that has reached these kinds of marks is certain to sync."""
        if self.forced or self.forced_once:
            return True
        if not self.enabled:
            return False
        if reached:
            return True in reached
        return final or not self._local_marks


class _Mark:
    def __init__(
        self, reached: weakref.WeakMethod, syncs: bool, pending: "weakref.WeakSet[_Mark]"
    ) -> None:
        self._pending = pending
        pending.add(self)
        self._reached = reached
        self.syncs = syncs

    @_torch.hidden_from_compile
    def __call__(self, grads: object) -> None:
        if _torch.inside_compiled_autograd():
            return
        if not _torch.backward_retains_graph():
            self._pending.discard(self)
        if (reached := self._reached()) is not None:
            reached(self.syncs)


def _tensors_in(value: Any, seen: set[int], depth: int) -> Iterator[torch.Tensor]:
    """The tensors in containers, dataclasses, distributions, or any other plain object."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, _OPAQUE) and id(value) not in seen:
        seen.add(id(value))
        for part in _parts(value):
            yield from _tensors_in(part, seen, depth - 1)


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        yield from value
    yield from getattr(value, "__dict__", {}).values()
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            yield getattr(value, name, None)
