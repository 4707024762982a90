"""Choosing a transport, and the collectives on whole lists of tensors that are built on one."""

import collections
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.comm import hosts
from lockstep.comm.channel import Channel, minority
from lockstep.comm.gloo import GlooTransport
from lockstep.comm.nccl import NcclTransport
from lockstep.comm.transport import Transport
from lockstep.errors import LockstepError, OutOfStepError, notice, ranks_phrase

SWITCH = "LOCKSTEP_TRANSPORT"
BROADCAST_BYTES = 64 << 20


def open_transport(channel: Channel, device: torch.device) -> Transport:
    """A new transport for tensors on `device`. Only after a control all-reduce."""
    if channel.alone:
        return Transport(channel.rank, channel.size, device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"lockstep trains on CPUs and CUDA GPUs, but a tensor is on '{device}'. "
            "Move the model to its device first."
        )
    if device.type == "cuda" and "nccl" in dist.get_backend_config(channel.group()):
        return NcclTransport(channel, device)
    shared = _shared_memory(channel) if device.type == "cpu" else None
    return shared or GlooTransport(channel, device)


def _shared_memory(channel: Channel) -> Transport | None:
    """The shared-memory transport, unless the switch or the ranks' hosts rule it out."""
    choice = _agreed_choice(channel)
    if choice == "gloo":
        return None
    outcome: Transport | str
    if not hosts.are_one_machine(channel.hosts):
        outcome = "the ranks are on several hosts, or in several containers"
        if not choice and len({host.host for host in channel.hosts}) == channel.size:
            return None  # No two ranks have anything to share, so nothing is lost.
    elif sys.platform != "linux":
        outcome = "shared memory needs Linux"
    else:
        from lockstep.comm.shm import open_shm

        outcome = open_shm(channel)
    if isinstance(outcome, Transport):
        return outcome
    if choice:
        raise LockstepError(f"{SWITCH} is 'shm', but {outcome}. Unset it, or set it to 'gloo'.")
    notice(
        f"CPU tensors are sent over Gloo, which is slower than shared memory: {outcome}. "
        f"Set {SWITCH}=gloo to choose that yourself."
    )
    return None


def _agreed_choice(channel: Channel) -> str:
    choices = channel.all_gather(os.environ.get(SWITCH, ""))
    if len(set(choices)) > 1:
        holders = collections.defaultdict(list)
        for rank, choice in zip(channel.ranks, choices, strict=True):
            holders[repr(choice) if choice else "unset"].append(rank)
        found = " and ".join(f"{text} on {ranks_phrase(ranks)}" for text, ranks in holders.items())
        raise OutOfStepError(
            f"{SWITCH} is {found}. Give it the same value on every rank.",
            channel.named(minority(choices)),
        )
    if choices[0] not in ("", "gloo", "shm"):
        raise ValueError(f"{SWITCH} must be 'gloo', 'shm' or unset, not {choices[0]!r}")
    return choices[0]


class Transports(dict[torch.device, Transport]):
    """One user's transports, opened as devices are first looked up, on all ranks together."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __missing__(self, device: torch.device) -> Transport:
        transport = self[device] = open_transport(self._channel, device)
        return transport


def broadcast(
    transports: Mapping[torch.device, Transport], tensors: Iterable[torch.Tensor], source: int
) -> None:
    """Copy `tensors` from the group rank `source`, many to a message."""
    broadcast_batches(transports, batches_of(tensors), source)


@torch.no_grad()
def broadcast_batches(
    transports: Mapping[torch.device, Transport], batches: Iterable[list[torch.Tensor]], source: int
) -> None:
    """`broadcast`, for what `batches_of` has grouped."""
    for batch in batches:
        transport = transports[batch[0].device]
        # Through `.data`, which leaves versions alone: a retained graph may have saved a tensor.
        if len(batch) == 1 and batch[0].is_contiguous():
            transport.broadcast(batch[0].data, source).wait()
        elif transport.rank == source:
            transport.broadcast(_torch.flatten(batch), source).wait()
        else:
            flat = batch[0].new_empty(sum(map(torch.Tensor.numel, batch)))
            transport.broadcast(flat, source).wait()
            targets, parts = [tensor.data for tensor in batch], _torch.unflatten(flat, batch)
            if 0 in itertools.chain.from_iterable(map(torch.Tensor.stride, targets)):
                targets, parts = map(list, zip(*map(_without_repeats, targets, parts), strict=True))
            _torch.copy_all(targets, parts)


def _without_repeats(target: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Both, less the copies that `expand` made of `target`: torch refuses to write to those."""
    if 0 not in target.stride():
        return target, source
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    return target[once], source[once]


def batches_of(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """`tensors` in groups that can be one message."""
    batches: dict[object, list[torch.Tensor]] = collections.defaultdict(list)
    sizes: dict[object, int] = collections.Counter()
    for tensor in _torch.plain_list(tensors):
        if tensor.numel():
            key = tensor.device, tensor.dtype
            if sizes[key] and sizes[key] + tensor.nbytes > BROADCAST_BYTES:
                del sizes[key]
                yield batches.pop(key)
            batches[key].append(tensor)
            sizes[key] += tensor.nbytes
    yield from batches.values()


def all_gather_uneven(channel: Channel, transport: Transport, rows: torch.Tensor) -> torch.Tensor:
    """Every rank's `rows`, joined in rank order along the first dimension."""
    counts = channel.all_gather(len(rows))
    padded = rows.new_zeros(channel.size, max(*counts, 1), *rows.shape[1:])
    padded[channel.rank, : len(rows)] = rows
    transport.all_gather(padded).wait()
    return torch.cat([part[:count] for part, count in zip(padded, counts, strict=True)])


def all_gather_nests(channel: Channel, transport: Transport, nest: object) -> list[Any]:
    """Every rank's `nest`. Plain tensors on the transport's device go over it."""

    def travels(tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        return is_plain and tensor.device == transport.device

    outline = _torch.map_tensors(lambda t: t.to("meta") if travels(t) else t.cpu(), nest)
    nests = channel.all_gather(outline)
    for source, theirs in enumerate(nests):
        if source == channel.rank:
            tensors = [t for t in _torch.leaves(nest) if torch.is_tensor(t) and travels(t)]
        else:
            tensors = []

            def make_room(tensor: torch.Tensor, made: list[torch.Tensor] = tensors) -> torch.Tensor:
                if tensor.is_meta:
                    made.append(tensor := torch.empty_like(tensor, device=transport.device))
                return tensor

            nests[source] = _torch.map_tensors(make_room, theirs)
        broadcast({transport.device: transport}, tensors, source)
    nests[channel.rank] = nest
    return nests
