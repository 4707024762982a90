"""fp32 masters that stand in for half weights in an optimizer's groups."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _torch, kernels
from lockstep.amp.entry import Entry
from lockstep.engine import claims
from lockstep.errors import LockstepError
from lockstep.params import registry

KEY = "master"


@torch.no_grad()
def make(entry: Entry) -> Tensor:
    """The master of `entry`, made from the bits that wait in the registry if it has none yet."""
    if entry.master is not None:
        return entry.master
    param, record = entry.param, registry.info(entry.param)
    if claims.sharder(record):
        raise LockstepError(
            f"a DistributedFusedAdam steps {registry.describe(param)} and keeps its master. Pass "
            "amp.initialize that optimizer itself, not a wrapper of it or a second optimizer."
        )
    master = nn.Parameter(param.detach().float())
    if record.master is not None:
        bits = _torch.local(record.master)
        if bits.shape == _torch.local(param).shape:
            _torch.local(master).copy_(bits)
    attach(entry, master)
    return master


def attach(entry: Entry, master: Tensor) -> None:
    """Make `master` the master of `entry`."""
    record, link = registry.info(entry.param), registry.info(master)
    entry.master = record.master = master
    link.name, link.master_of = record.name, weakref.ref(entry.param)


def follow_marks(entries: Sequence[Entry]) -> None:
    """Have masters count in `max_grad_norm` as their weights would."""
    for param, master in _pairs(entries):
        record, link = registry.info(param), registry.info(master)
        link.split_over, link.tie = record.split_over, record.tie


@torch.no_grad()
def follow_placement(entries: Sequence[Entry]) -> None:
    """Move and resize masters after their weights."""
    for param, master in _pairs(entries):
        if (param.device, param.shape, param.stride()) != (
            master.device,
            master.shape,
            master.stride(),
        ):
            moved = param.detach().float()
            if master.shape == param.shape:
                moved.copy_(master)
            master.grad = None
            _torch.set_data(master, moved)


@torch.no_grad()
def take_edits(entries: Sequence[Entry]) -> None:
    """Where a master no longer rounds to its weight, keep the one of them that was edited.

    That is the weight, unless the whole of it is as it was last seen.
    """
    for entry, digest in _digests(entries):
        weight, bits = _torch.local(entry.param), _torch.local(entry.stepped_as).data
        keep = bits.to(weight.dtype) == weight
        if entry.digest is not None and entry.digest.device == digest.device:
            keep |= entry.digest == digest
        torch.where(keep, bits, weight, out=bits)
        entry.digest = digest


@torch.no_grad()
def write_weights(entries: Sequence[Entry]) -> None:
    """Round the masters into the model."""
    pairs = list(_pairs(entries))
    _torch.copy_all([_torch.local(p) for p, _ in pairs], [_torch.local(m) for _, m in pairs])
    for entry, digest in _digests(entries):
        entry.digest = digest


@contextlib.contextmanager
def stepping(optimizer: Any, entries: Sequence[Entry]) -> Iterator[None]:
    """Around a step of the masters. Its hooks see current weights, and may edit them."""
    take, write = functools.partial(take_edits, entries), functools.partial(write_weights, entries)
    with _torch.inside_step_hooks(optimizer, take, write) as hooked:
        take()
        yield
    if hooked:
        take()
    write()


@torch.no_grad()
def add_to(packed: dict[str, Any], entries: Sequence[Entry]) -> None:
    """Put the masters into an optimizer's state dict. `entries` are in the order of its groups."""
    for key, entry in zip(keys(packed), entries, strict=True):
        if entry.master is not None:
            value = entry.master.detach()
            weight, bits = _torch.local(entry.param), _torch.local(value)
            intact = bits.to(weight.dtype) == weight
            if not intact.all():
                value = _torch.distributed_like(value, torch.where(intact, bits, weight))
            packed["state"][key] = {**packed["state"].get(key, {}), KEY: value}


def split(packed: dict[str, Any], entries: Sequence[Entry]) -> tuple[dict[str, Any], dict]:
    """A state dict without masters, and the value that it had for each master of `entries`."""
    state, found = dict(packed["state"]), {}
    # If the lengths differ, the optimizer has the message.
    for key, entry in zip(keys(packed), entries, strict=False):
        if KEY not in state.get(key, ()):
            continue
        rest = dict(state.pop(key))
        value = rest.pop(KEY)
        if rest:
            state[key] = rest
        # A torch optimizer without amp rounds a master that passes through it.
        if entry.master is not None and value.dtype in (torch.float32, torch.float64):
            if value.shape != entry.master.shape:
                raise ValueError(
                    f"the state dict has a master of shape {tuple(value.shape)} for "
                    f"{registry.describe(entry.param)}. Is it another model's?"
                )
            found[entry.master] = value
    return {**packed, "state": state}, found


def keys(packed: dict[str, Any]) -> list[Any]:
    """The keys that a state dict gives the parameters, in the order of the groups."""
    return [key for group in packed["param_groups"] for key in group["params"]]


def _digests(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Tensor]]:
    """The entries that have masters, each with the digest of its weight."""
    by_device = collections.defaultdict(list)
    for entry in entries:
        if entry.master is not None and not entry.param.is_meta:
            by_device[entry.param.device].append(entry)
    for members in by_device.values():
        digests = kernels.digest([_torch.local(entry.param).detach() for entry in members])
        yield from zip(members, digests, strict=True)


def _pairs(entries: Sequence[Entry]) -> Iterator[tuple[Tensor, Tensor]]:
    return ((entry.param, entry.master) for entry in entries if entry.master is not None)
