"""`lockstep.save`."""

import concurrent.futures
import contextlib
import gc
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import torch

from lockstep import _torch
from lockstep.checkpoint import background as threads
from lockstep.checkpoint import directory, entries, modules, offers, optimizers
from lockstep.checkpoint.contents import Outbox, check_depth
from lockstep.checkpoint.coordinator import Coordinator
from lockstep.checkpoint.finite import FiniteCheck
from lockstep.checkpoint.offers import Key, Offer, TensorOffer
from lockstep.checkpoint.parts import Part
from lockstep.checkpoint.plan import Plan, dump_tasks, load_tasks, make_plan
from lockstep.checkpoint.staging import Snapshot, Stream
from lockstep.checkpoint.writing import UNCHANGED, Write
from lockstep.comm.channel import Channel, minority
from lockstep.engine import weights
from lockstep.errors import DivergenceError, listed, notice, ranks_phrase
from lockstep.guard.compare import Sample
from lockstep.params import registry
from lockstep.params.protocols import Sharded

PathLike = str | os.PathLike[str]


@overload
def save(path: PathLike, state: Mapping[str, Any], background: Literal[False] = False) -> None: ...
@overload
def save(
    path: PathLike, state: Mapping[str, Any], background: Literal[True]
) -> concurrent.futures.Future[None]: ...
@overload
def save(
    path: PathLike, state: Mapping[str, Any], background: bool
) -> concurrent.futures.Future[None] | None: ...


def save(
    path: PathLike, state: Mapping[str, Any], background: bool = False
) -> concurrent.futures.Future[None] | None:
    """Write `state` to the directory `path`, replacing any checkpoint there in one step.

    Every rank calls it, and writes only its share. The random generators and the loss scale are
    saved too. It first waits for any background save.

    Args:
        path: A directory that all ranks can reach.
        state: Names, each with an object that has `state_dict()`, or with a plain value.
        background: Return once this rank's share is in host memory, and write it from a thread.

    Returns:
        With `background`, a future. Its `result()` waits for the commit, or raises
        `CheckpointError`. If nobody asks for that error, the next `save` or `load` raises it, or
        else the process exits with 1.

    Raises:
        CheckpointError: On every rank, if any could not do its part.
        DivergenceError: If the replicas differ. Nothing is written.
    """
    return save_then(directory.locate(path), state, bool(background))


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A save makes so many objects that Python would stop for a full garbage collection."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@torch.no_grad()
def save_then(
    path: Path, state: Mapping[str, Any], background: bool, then: Callable[[], None] | None = None
) -> threads.PendingSave | None:
    """`save`, after whose commit the first rank calls `then`."""
    registry.wait_for_weights()
    coordinator = Coordinator("save", path, "background=True" * background)
    # Its many tensors are freed before the writer starts, as each would hand that thread the GIL.
    with _torch.profiled("lockstep::save"):
        write = _prepare(path, state, coordinator, Snapshot if background else Stream, then)
        if not background:
            write.run(coordinator)
            return None
    coordinator.move_aside()
    return threads.start(lambda: write.run(coordinator), f"save {path}")


@_without_collections()
def _prepare(
    path: Path,
    state: Mapping[str, Any],
    coordinator: Coordinator,
    staging: type[Stream],
    then: Callable[[], None] | None,
) -> Write:
    """Check the state, and agree on who writes what."""
    channel = coordinator.channel
    with coordinator.stage(UNCHANGED):
        check_depth(state, "state", outside=1)
        table = entries.flatten(state)
    with coordinator.stage(UNCHANGED):
        channels = _verify(table)
        tied = Sample(entries.tied_weights(table)).digests()
    _verify_ties(tied, coordinator)
    with coordinator.disk_stage(UNCHANGED):
        offer, parts = _collect(table)
        firsts = _first_keys(parts)
        witnesses = [tensor for part in parts.values() for tensor in part.witnesses]
        sample = Sample({str(index): tensor for index, tensor in enumerate(witnesses)})
        source = staging(parts)
        # What no other rank can write for this one is copied while the ranks plan.
        own = (key for key in firsts.values() if parts[key].peers or channel.size == 1)
        source.take((key, parts[key].region.span) for key in own)
        finite, digests = FiniteCheck(table), iter(sample.digests().values())
        for key, part in parts.items():
            digest = tuple(next(digests) for _ in part.witnesses)
            offer.tensors[key] = TensorOffer(
                part.region, part.dtype, digest, part.peers, firsts[key]
            )
    messages = channel.gather(offers.dumps(offer))
    with coordinator.disk_stage(UNCHANGED):
        plan = make_plan(offers.merge(messages)) if messages else Plan({}, [], [])
    tasks = load_tasks(channel.scatter(list(map(dump_tasks, plan.tasks))))
    with coordinator.disk_stage(UNCHANGED):
        source.take((key, run) for _, key, run in tasks)
        source.finish()
        for each in channels:  # After an abort, what the GPU has computed cannot be trusted.
            each.check()
    return Write(path, plan, tasks, source, _are_finite(finite, channel), then)


def _verify(table: entries.Entries) -> list[Channel]:
    """Wait for the guards' verdicts, and return the channels that they came over."""
    reducers = entries.reducers(table)
    written = entries.reducers(
        {k: v for k, v in table.items() if entries.kind_of(v) != "optimizer"}
    )
    for reducer in reducers:
        weights.verify(reducer, "save()", insist=reducer in written)
    for value in table.values():
        if isinstance(value, Sharded):
            value._audit("save()")
    return [reducer.channel for reducer in reducers]


def _verify_ties(digests: dict[str, int], coordinator: Coordinator) -> None:
    """A step compares tied weights before it changes them, which leaves the last one unchecked."""
    stages = coordinator.grid[0]
    if stages == 1:
        return
    copies: dict[tuple[str, int], dict[int, int]] = {}
    for rank, found in enumerate(coordinator.channel.all_gather(digests)):
        for name, digest in found.items():
            copies.setdefault((name, rank % (coordinator.size // stages)), {})[rank] = digest
    for (name, _), held in copies.items():
        if odd := minority(list(held.values())):
            ranks = [list(held)[index] for index in odd]
            raise DivergenceError(
                f"the stages' copies of the tied weight {name!r} differ on {ranks_phrase(ranks)}, "
                f"so nothing was saved. Load or edit it on every stage alike. {UNCHANGED}",
                tensors=[name],
                ranks=ranks,
            )


def _collect(table: entries.Entries) -> tuple[Offer, dict[Key, Part]]:
    """This rank's offer, as yet without its tensors, and its part of each of those."""
    names = optimizers.name_parameters(table)
    offer = Offer({}, {}, {})
    parts: dict[Key, Part] = {}
    for entry, value in (table | entries.rng_states(table) | entries.surroundings(table)).items():
        out = Outbox(entry)
        kind = offer.kinds[entry] = entries.kind_of(value)
        if kind == "module":
            modules.export(value, out)
        elif kind == "optimizer":
            optimizers.export(value, names, out)
        else:
            out.put("value", value.state_dict() if kind == "object" else value)
        offer.values.update({(entry, name): text for name, text in out.values.items()})
        parts |= {(entry, name): part for name, part in out.parts.items()}
    return offer, parts


def _first_keys(parts: Mapping[Key, Part]) -> dict[Key, Key]:
    """For each key, the first one whose tensor lies in the same memory."""
    firsts: dict[Key, Key] = {}
    seen: dict[Hashable, Key] = {}
    for key, part in parts.items():
        memory = ((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in part.witnesses)
        # Shards are never taken as tied: an empty one has no address to tell it from others.
        firsts[key] = key if part.peers else seen.setdefault(tuple(memory), key)
    return firsts


def _are_finite(check: FiniteCheck, channel: Channel) -> bool:
    """Whether the weights are, on all ranks. A collective."""
    names = dict.fromkeys(name for each in channel.all_gather(check.offenders()) for name in each)
    if names:
        notice(
            f"saving weights that are not finite, with NaN or infinity in {listed(names)}. They "
            "replace any checkpoint at the same path; a Checkpointer keeps the last good one."
        )
    return not names
