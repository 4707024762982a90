"""`lockstep.save`."""

import contextlib
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep.checkpoint import directory, entries, manifest, modules, optimizers
from lockstep.checkpoint.contents import Outbox
from lockstep.checkpoint.coordinator import Coordinator
from lockstep.checkpoint.directory import Draft
from lockstep.checkpoint.manifest import Chunk
from lockstep.checkpoint.parts import Part
from lockstep.checkpoint.plan import Key, Offer, Plan, Task, TensorOffer, make_plan
from lockstep.comm.channel import Channel, minority
from lockstep.engine import weights
from lockstep.errors import CheckpointError, DivergenceError, LockstepError, ranks_phrase
from lockstep.guard.compare import Sample
from lockstep.params import registry
from lockstep.params.protocols import Sharded

# Writing a chunk takes a few temporaries of its size, so it is a small share of what a rank holds.
_CHUNKS_A_RANK = 256
_CHUNK_BYTES = range(1 << 16, 1 << 23)
_SYNC_BYTES = 1 << 28  # One long fsync at the end would look like a stuck rank.
_UNCHANGED = "Any earlier checkpoint there is unchanged."


def save(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """Write `state` to the directory `path`, replacing any checkpoint there in one step.

    Every rank calls it, and writes only its share. The random generators and the loss scale are
    saved too.

    Args:
        path: A directory that all ranks can reach.
        state: Names, each with an object that has `state_dict()`, or with a plain value.

    Raises:
        CheckpointError: On every rank, if any could not do its part.
        DivergenceError: If the replicas differ. Nothing is written.
    """
    path = Path(path).absolute()
    registry.wait_for_weights()
    coordinator = Coordinator("save", path)
    with coordinator.stage(_UNCHANGED):
        table = entries.flatten(state)
    with coordinator.stage(_UNCHANGED):
        channels = _verify(table)
        tied = Sample(entries.tied_weights(table)).digests()
    _verify_ties(tied, coordinator)
    with coordinator.disk_stage(_UNCHANGED), torch.no_grad():
        offer, parts = _collect(table)
    offers = coordinator.channel.all_gather(offer)
    with coordinator.stage(_UNCHANGED):
        plan = make_plan(offers)
    try:
        with coordinator.disk_stage(_UNCHANGED):
            mine = Draft.begin(path) if coordinator.rank == 0 else None
        draft = coordinator.channel.all_gather(mine)[0]
        assert draft is not None
        with coordinator.disk_stage(_UNCHANGED), torch.no_grad():
            written = _write(draft, plan.tasks[coordinator.rank], parts, coordinator)
            for channel in channels:
                channel.check()
        reports = coordinator.channel.all_gather(written)
        with coordinator.disk_stage("The earlier checkpoint or this one is there, whole."):
            if coordinator.rank == 0:
                draft.commit(_manifest(plan, reports, draft, coordinator))
                directory.tidy(draft.target)
    except CheckpointError:  # Every rank has stopped writing, so the space can be given back.
        with contextlib.suppress(LockstepError), coordinator.disk_stage():
            if coordinator.rank == 0:
                directory.tidy(Path(os.path.realpath(path)))
        raise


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
                f"so nothing was saved. Load or edit it on every stage alike. {_UNCHANGED}",
                tensors=[name],
                ranks=ranks,
            )


def _collect(table: entries.Entries) -> tuple[Offer, dict[Key, Part]]:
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

    witnesses = [tensor for part in parts.values() for tensor in part.witnesses]
    digests = iter(Sample({str(i): t for i, t in enumerate(witnesses)}).digests().values())
    first_keys: dict[Hashable, Key] = {}
    for key, part in parts.items():
        memory = [(t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in part.witnesses]
        # Shards are never taken as tied: an empty one has no address to tell it from others.
        first = key if part.peers else first_keys.setdefault(tuple(memory), key)
        digest = tuple(next(digests) for _ in part.witnesses)
        offer.tensors[key] = TensorOffer(part.region, part.dtype, digest, part.peers, first)
    return offer, parts


def _write(
    draft: Draft, tasks: Sequence[Task], parts: Mapping[Key, Part], coordinator: Coordinator
) -> tuple[int, list[tuple[int, Chunk]]]:
    """Write this rank's file. Returns its size, and each chunk with its tensor's number."""
    if not tasks:
        return 0, []
    held = sum(len(part.region.span) * part.dtype.itemsize for part in parts.values())
    most = min(max(held // _CHUNKS_A_RANK, _CHUNK_BYTES.start), _CHUNK_BYTES.stop)
    buffer = torch.empty(most, dtype=torch.uint8, device="cpu")
    chunks, size, synced = [], 0, 0
    file = draft.folder / directory.data_name(draft.token, coordinator.rank)
    try:
        with file.open("xb") as out:
            for number, key, run in tasks:
                part = parts[key]
                for box in part.region.boxes(run, most // part.dtype.itemsize):
                    coordinator.tick()
                    raw = buffer[: len(box.run) * part.dtype.itemsize]
                    raw.view(part.dtype).view(box.sizes).copy_(part.read(box))
                    out.write(raw.numpy().data)
                    offsets, checksum = part.region.place(box), manifest.checksum(raw.numpy())
                    chunks.append(
                        (number, Chunk([*offsets], [*box.sizes], coordinator.rank, size, checksum))
                    )
                    size += len(raw)
                    if size - synced >= _SYNC_BYTES:
                        os.fsync(out.fileno())
                        synced = size
            out.flush()
            os.fsync(out.fileno())
    except OSError as error:
        shared = isinstance(error, FileNotFoundError)
        cure = "Save to a file system that all ranks share." if shared else ""
        raise CheckpointError(f"writing {file} failed: {error.strerror}. {cure}".strip()) from error
    return size, chunks


def _manifest(
    plan: Plan,
    reports: Sequence[tuple[int, list[tuple[int, Chunk]]]],
    draft: Draft,
    coordinator: Coordinator,
) -> manifest.Manifest:
    for _, chunks in reports:
        for number, chunk in chunks:
            plan.tensors[number]["chunks"].append(chunk)
    return {
        "token": draft.token,
        "grid": coordinator.grid,
        "files": {str(rank): size for rank, (size, _) in enumerate(reports) if size},
        "entries": plan.entries,
        "tensors": plan.tensors,
    }
