"""Knowing when the outermost backward ends, or that it never will."""

import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch.autograd.graph import Node

from lockstep import _torch


class Backward:
    """One outermost backward, with the reentrant ones nested in it.

    Only autograd holds this object, as a callback, and autograd drops the callbacks of a backward
    that raises. So a dead reference to a backward that has not ended means that it was abandoned.
    """

    def __init__(self) -> None:
        self.first_task = _torch.backward_id()
        self._tasks: list[tuple[Any, Callable[[], None]]] = []
        _torch.at_end_of_backward(self)

    def on_end(self, order: tuple[int, ...], task: Callable[[], None]) -> None:
        """Run `task` at the end, sorted by `order`: ranks reach their modules in any order."""
        self._tasks.append((order, task))

    @_torch.hidden_from_compile
    def __call__(self) -> None:
        outer = _torch.running_node()
        if outer is None:
            _forget()
            for _, task in sorted(self._tasks, key=lambda entry: entry[0]):
                task()
            return

        # A nested backward has ended. The node that started it is still part of the outer one.
        def requeue(*_: object) -> None:
            for handle in handles:
                handle.remove()
            if running() is self:
                _torch.at_end_of_backward(self)

        # If one of the node's own hooks started it, a new hook there comes too late.
        following = {node for node, _ in outer.next_functions if node is not None}
        handles = [outer.register_hook(requeue), *(n.register_prehook(requeue) for n in following)]


_running: Callable[[], Backward | None] = lambda: None  # noqa: E731
_lock = threading.Lock()  # Each device has an autograd thread of its own.


def running() -> Backward | None:
    """The backward under way, if lockstep has seen one start."""
    return _running()


def enter() -> Backward:
    """The backward that the calling autograd hook is part of."""
    global _running
    with _lock:
        backward = _running()
        if backward is None:
            backward = Backward()
            _running = weakref.ref(backward)
        return backward


def note_caller() -> None:
    """If the caller is outside any backward, none is under way, whatever holds its callback."""
    if _torch.backward_id() == -1:
        _forget()


def _forget() -> None:
    global _running
    _running = lambda: None  # noqa: E731


def fills_every_leaf(roots: Collection[Node]) -> bool:
    """Whether this is a plain `backward()`, as opposed to one for chosen inputs only."""
    stack = list(roots)
    seen, leaves = set(stack), 0
    while stack:
        node = stack.pop()
        if _torch.is_accumulator(node):
            if not _torch.will_accumulate(node, reached=node in roots):
                return False
            leaves += 1
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    return leaves > 0
