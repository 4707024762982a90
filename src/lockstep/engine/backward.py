"""Knowing when the outermost backward ends, or that it never will."""

import threading
import weakref
from collections.abc import Callable, Collection

from torch.autograd.graph import Node

from lockstep import _torch


class Backward:
    """One call of `backward()`. A reentrant one hands its tasks to the one that it is nested in.

    Only autograd holds this object, as a callback, and autograd drops the callbacks of a backward
    that raises. So a dead reference to a backward that has not ended means that it failed.
    """

    def __init__(self) -> None:
        self.first_task = _torch.backward_id()
        self.ending = self.ended = False
        self._tasks: list[tuple[tuple[int, ...], Callable[[], None]]] = []
        self._nested: list[Backward] = []

    def on_end(self, order: tuple[int, ...], task: Callable[[], None]) -> None:
        """Run `task` at the end, sorted by `order`: ranks reach their modules in any order."""
        self._tasks.append((order, task))

    @_torch.hidden_from_compile
    def __call__(self) -> None:
        outer = _torch.running_node()
        if outer is not None and self._hand_over(outer):
            return
        family = [self, *self._nested]
        for backward in family:
            backward.ending = True
        try:
            for _, task in sorted(self._tasks, key=lambda entry: entry[0]):
                task()
        finally:
            for backward in family:
                backward.ended = True

    def _hand_over(self, outer: Node) -> bool:
        """Join the backward that `outer`, the node that started this one, is part of."""

        def join(*_: object) -> None:
            for handle in handles:
                handle.remove()
            backward = enter()
            backward._tasks += self._tasks
            backward._nested += [self, *self._nested]

        # If one of the node's own hooks started this backward, a new hook there comes too late.
        following = {node for node, _ in outer.next_functions if node is not None}
        handles = [outer.register_hook(join), *(n.register_prehook(join) for n in following)]
        if not following and len(handles[0].hooks_dict_ref() or ()) > 1:
            handles[0].remove()  # Nothing is certain to run later, so this has to be the end.
            return False
        return True


_by_task: weakref.WeakValueDictionary[int, Backward] = weakref.WeakValueDictionary()
_lock = threading.Lock()  # Each device has an autograd thread of its own.


def enter() -> Backward:
    """The backward that the calling autograd hook is part of."""
    with _lock:
        backward = _by_task.get(task := _torch.backward_id())
        if backward is None:
            backward = _by_task[task] = Backward()
            _torch.at_end_of_backward(backward)
        return backward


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
