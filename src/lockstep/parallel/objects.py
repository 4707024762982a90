"""Optimizers' own objects, for the control channel, which carries only plain values.

An object travels as what `copy` would rebuild it from. Its class travels as a name, which means
something to the receiver only if its own optimizer has such an object.
"""

import collections
import copy
import copyreg
import enum
import inspect
from typing import Any, NamedTuple

import torch

from lockstep import _values
from lockstep.comm.channel import Channel
from lockstep.errors import LockstepError, ranks_phrase

_CONTAINERS = (
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
    collections.Counter,
)
_KIND = "lockstep: the kind"


class _Recipe(NamedTuple):
    reduced: tuple[Any, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.reduced


class Objects:
    """Takes apart this rank's values, and so learns how to put together those of another."""

    def __init__(self) -> None:
        self._named: dict[str, Any] = {
            _name(each): each for each in (bool, int, float, str, list, dict, set)
        }
        self._makers = {_name(each): each for each in (*_CONTAINERS, vars(copyreg)["__newobj__"])}

    def take_apart(self, value: Any) -> Any:
        """`value` in plain values. What cannot be copied stays, for the channel to refuse."""
        if type(value) is dict:
            return {key: self.take_apart(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.take_apart, value))
        if isinstance(value, enum.Enum):
            return {_KIND: "member", "of": self.take_apart(type(value)), "value": value.value}
        if inspect.isclass(value) or inspect.isroutine(value):
            self._named[name := _name(value)] = value
            return {_KIND: "name", "name": name}
        if torch.is_tensor(value) or (type(value) not in _CONTAINERS and _values.is_plain(value)):
            return value
        try:
            reduced: tuple[Any, ...] = (*value.__reduce_ex__(4), None, None, None)
        except TypeError:
            return value
        make, args, state, items, pairs = reduced[:5]
        self._makers[name := _name(make)] = make
        parts = args, state, items and list(items), pairs and list(pairs)
        return {_KIND: "object", "maker": name, "parts": self.take_apart(parts)}

    def put_together(self, parts: Any, channel: Channel) -> Any:
        """The inverse of another rank's `take_apart`. A collective, so that all ranks raise."""
        value, unknown = None, None
        try:
            value = self._build(parts)
        except KeyError as error:
            unknown = str(error)
        if lacking := {rank: n for rank, n in enumerate(channel.all_gather(unknown)) if n}:
            raise LockstepError(
                f"under Join, the optimizer of {ranks_phrase(channel.named(list(lacking)))} has no "
                f"{next(iter(lacking.values()))} from which to rebuild that of another rank, and "
                "no code is sent between ranks. Keep such state in tensors, numbers and containers."
            )
        return value

    def _build(self, parts: Any) -> Any:
        if type(parts) in (list, tuple):
            return type(parts)(map(self._build, parts))
        if type(parts) is not dict:
            return parts
        match parts.get(_KIND):
            case "member":
                return enum.EnumMeta.__call__(self._build(parts["of"]), parts["value"])
            case "name":
                return self._named[parts["name"]]
            case "object":
                args, state, items, pairs = self._build(parts["parts"])
                rest = (None if each is None else iter(each) for each in (items, pairs))
                return copy.copy(_Recipe((self._makers[parts["maker"]], args, state, *rest)))
        return {key: self._build(item) for key, item in parts.items()}


def _name(value: Any) -> str:
    """Lambdas differ only in their lines."""
    line = f":{value.__code__.co_firstlineno}" if hasattr(value, "__code__") else ""
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}{line}"
