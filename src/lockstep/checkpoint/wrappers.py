"""Objects whose state dict has that of a sharded optimizer in it, as a Lookahead's has.

No rank has that whole. So the inner optimizer is saved as if it had been passed itself, and the
wrapper's own methods run while the inner one seems to have no state.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lockstep._attributes import shadowed
from lockstep._nests import items_of
from lockstep.params.protocols import Fused, Sharded

_DEPTH = 4
_MOST_ITEMS = 64  # A larger container is data, such as a loader's dataset.


class Wrapper:
    """Stands for what `outer` adds to the state of the optimizers inside it."""

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        self._candidates = _optimizers(_held_by(outer))
        self.has_sharded = any(isinstance(each, Sharded) for each in self._candidates)

    def inner(self) -> list[Optimizer]:
        """The optimizers that its state dict draws on. A scheduler has one, but does not."""
        if not self._candidates:
            return []
        with self._without_inner_state() as asked:
            self.outer.state_dict()
        return [optimizer for optimizer in self._candidates if optimizer in asked]

    def state_dict(self) -> Any:
        with self._without_inner_state():
            return self.outer.state_dict()

    def load_state_dict(self, state: Any) -> None:
        with self._without_inner_state():
            self.outer.load_state_dict(state)

    @contextlib.contextmanager
    def _without_inner_state(self) -> Iterator[set[Optimizer]]:
        asked: set[Optimizer] = set()
        with contextlib.ExitStack() as stack:
            for optimizer in self._candidates:

                def empty(optimizer: Optimizer = optimizer) -> dict[str, Any]:
                    asked.add(optimizer)
                    return {"state": {}, "param_groups": _packed_groups(optimizer)}

                methods = {"state_dict": empty, "load_state_dict": lambda state_dict: None}
                stack.enter_context(shadowed(optimizer, **methods))
            yield asked


def modules_in(value: Any) -> list[nn.Module]:
    """The outermost modules that an object holds, as a class for a run's whole state does."""
    holder = value.outer if isinstance(value, Wrapper) else value
    return [item for item in _held_by(holder) if isinstance(item, nn.Module)]


def _held_by(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Its modules and innermost optimizers, through small containers and objects with state."""
    if depth == 0 or isinstance(value, (Fused, nn.Module)):
        return
    if hasattr(value, "state_dict") and hasattr(value, "__dict__"):
        items = vars(value)
    elif isinstance(value, (dict, list, tuple)) and len(value) <= _MOST_ITEMS:
        items = items_of(value) or {}
    else:
        return
    for item in (item for key, item in items.items() if key not in ("state", "param_groups")):
        deeper = list(_held_by(item, depth - 1))
        yield from deeper
        if isinstance(item, (Optimizer, nn.Module)) and not _optimizers(deeper):
            yield item


def _optimizers(items: Iterable[Any]) -> list[Optimizer]:
    return list(dict.fromkeys(item for item in items if isinstance(item, Optimizer)))


def _packed_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups, count = [], 0
    for group in optimizer.param_groups:
        size = len(group["params"])
        groups.append(dict(sorted(group.items())) | {"params": list(range(count, count + size))})
        count += size
    return groups
