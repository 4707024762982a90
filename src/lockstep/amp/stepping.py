"""Masters in an optimizer's groups, its step and its state dict. See Note [Masters]."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.amp.entry import Entry
from lockstep.errors import LockstepError
from lockstep.params import masters, ownership, registry
from lockstep.params.masters import Master

KEY = "master"


def make(entry: Entry) -> Tensor:
    """The master of `entry`, made now if it has none yet."""
    if entry.master is None:
        if ownership.sharder(entry.param):
            raise LockstepError(
                f"a sharded optimizer steps {registry.describe(entry.param)} and keeps its "
                "master. Pass amp.initialize that optimizer itself, not a wrapper of it or a "
                "second optimizer."
            )
        entry.master = Master(entry.param)
    return entry.master.tensor


@contextlib.contextmanager
def around_step(optimizer: Any, own: Sequence[Master]) -> Iterator[None]:
    """Around a step of the masters. Its hooks see current weights, and may edit them."""
    take = functools.partial(masters.take_edits, own)
    write = functools.partial(masters.write_weights, own)
    with _torch.inside_step_hooks(optimizer, take, write) as hooked:
        take()
        yield
    if hooked:
        take()
    write()


def add_to(packed: dict[str, Any], entries: Sequence[Entry]) -> None:
    """Put the masters into an optimizer's state dict. `entries` are in the order of its groups."""
    values = [None if entry.master is None else entry.master.value() for entry in entries]
    if not is_standard(packed):
        packed[KEY] = values
        return
    for key, value in zip(keys(packed), values, strict=True):
        if value is not None:
            packed["state"][key] = {**packed["state"].get(key, {}), KEY: value}


def split(
    packed: dict[str, Any], entries: Sequence[Entry]
) -> tuple[dict[str, Any], dict[Master, Tensor]]:
    """A state dict without masters, and the value that it had for each master of `entries`."""
    rest = dict(packed)
    values = rest.pop(KEY, [])
    if is_standard(packed):
        state = rest["state"] = dict(packed["state"])
        values = [state.get(key, {}).get(KEY) for key in keys(packed)]
        for key in (key for key in keys(packed) if KEY in state.get(key, ())):
            if others := {name: item for name, item in state.pop(key).items() if name != KEY}:
                state[key] = others
    found = {}
    # If the lengths differ, the optimizer has the message.
    for value, entry in zip(values, entries, strict=False):
        if value is None or entry.master is None:
            continue
        # A torch optimizer without amp rounds a master that passes through it.
        if value.dtype in (torch.float32, torch.float64):
            if value.shape != entry.param.shape:
                raise ValueError(
                    f"the state dict has a master of shape {tuple(value.shape)} for "
                    f"{registry.describe(entry.param)}. Is it another model's?"
                )
            found[entry.master] = value
    return rest, found


def is_standard(packed: dict[str, Any]) -> bool:
    """Whether a state dict has torch's form. That of a wrapper may have any."""
    return "state" in packed and "param_groups" in packed


def keys(packed: dict[str, Any]) -> list[Any]:
    """The keys that a state dict gives the parameters, in the order of the groups."""
    return [key for group in packed["param_groups"] for key in group["params"]]
