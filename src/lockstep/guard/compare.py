"""Comparing tensors between ranks: cheaply when they agree, in detail when they do not."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import xxhash

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel, checksum, minority
from lockstep.comm.streams import Readback
from lockstep.comm.transport import as_bytes
from lockstep.errors import LockstepError, OutOfStepError, listed, ranks_phrase
from lockstep.kernels.hashing import host_bytes

_DETAILED = 6  # How many tensors a report measures.


class Sampler:
    """Takes samples of `source`, for as long as its tensors keep their memory and layouts."""

    def __init__(self, source: Mapping[str, torch.Tensor]) -> None:
        self.source, self.tensors = source, _torch.plain_tensors(source)
        self.names, self._addresses = list(self.tensors), self._addresses_now()
        by_device: dict[torch.device, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for name, tensor in self.tensors.items():
            by_device[tensor.device][name] = tensor
        self.hashers = [
            (list(part), kernels.Hasher(list(part.values()))) for part in by_device.values()
        ]

    def serves(self, source: Mapping[str, torch.Tensor]) -> bool:
        """Whoever changes a layout in place must pass another mapping."""
        return source is self.source and self._addresses == self._addresses_now()

    def _addresses_now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, _torch.plain_list(self.source.values())))


class Sample:
    """Digests of some tensors as they are now. Taking one does not wait for a GPU."""

    def __init__(self, tensors: Mapping[str, torch.Tensor] | Sampler) -> None:
        sampler = tensors if isinstance(tensors, Sampler) else Sampler(tensors)
        self.names, self.tensors = sampler.names, sampler.tensors
        self._parts = [(names, Readback(hasher())) for names, hasher in sampler.hashers]
        self.lags = any(part.lags for _, part in self._parts)

    def has_arrived(self) -> bool:
        """Whether the other methods would return at once."""
        return all(part.has_arrived() for _, part in self._parts)

    def digests(self) -> dict[str, int]:
        """The digest of each tensor, by name."""
        found = dict.fromkeys(self.tensors, 0)
        for names, part in self._parts:
            found.update(zip(names, part.get().tolist(), strict=True))
        return found

    def vector(self) -> np.ndarray:
        """The same, in the order of `names`."""
        if len(self._parts) == 1:
            return self._parts[0][1].get().numpy()
        return np.fromiter(self.digests().values(), np.int64)

    def checksum(self) -> int:
        """One number for all the digests."""
        return xxhash.xxh3_64_intdigest(b"".join([host_bytes(p.get()) for _, p in self._parts]))


def differences(
    channel: Channel, digests: dict[str, int] | None, shards: Mapping[str, object] | None = None
) -> dict[str, list[int]]:
    """For each tensor that differs, the group ranks in the minority. None abstains.

    A tensor that has an index in `shards` is compared only among ranks with the same index.
    """
    votes: dict[tuple[str, object], dict[int, int]] = collections.defaultdict(dict)
    for rank, (theirs, indices) in enumerate(channel.all_gather((digests or {}, shards or {}))):
        for name, digest in theirs.items():
            votes[name, indices.get(name)][rank] = digest
    found = collections.defaultdict(list)
    for (name, _), held in votes.items():
        for position in minority(list(held.values())):
            found[name].append(list(held)[position])
    return dict(found)


def culprits(odd: Mapping[str, Sequence[int]]) -> list[int]:
    """The group ranks that are in the minority for any tensor."""
    return sorted({rank for ranks in odd.values() for rank in ranks})


def measure(
    channel: Channel, tensors: Mapping[str, torch.Tensor], odd: Mapping[str, list[int]]
) -> list[str]:
    """Lines that name the tensors in `odd`, and measure those in `tensors`. A collective."""
    hosts = [f"rank {channel.ranks[r]} on {channel.hosts[r].host}" for r in culprits(odd)]
    lines = [f"ranks: {listed(hosts)}"]
    tensors = _torch.plain_tensors(tensors)
    detailed = [name for name in odd if name in tensors][:_DETAILED]
    for name in detailed:
        ranks = odd[name]
        source = next((rank for rank in range(channel.size) if rank not in ranks), ranks[0])
        mine = tensors[name].detach().cpu().contiguous()
        gaps = channel.all_gather(_gap(mine, channel.broadcast(mine, source)))
        others = [rank for rank in ranks if rank != source]
        count, largest = max(gaps[rank] for rank in others)
        size = f"{count} of {mine.numel()} elements, by up to {largest:.3g}"
        lines.append(
            f"{name}: {ranks_phrase(channel.named(others))} against rank {channel.ranks[source]}, "
            + (size if count else "overwritten since")
        )
    if rest := [name for name in odd if name not in detailed]:
        lines.append(f"{'also' if detailed else 'in'} {listed(rest)}")
    return lines


def _gap(mine: torch.Tensor, theirs: torch.Tensor) -> tuple[int, float]:
    differs = (as_bytes(mine) != as_bytes(theirs)).view(-1, mine.element_size()).any(1)
    if not differs.any():
        return 0, 0.0
    wide = torch.complex128 if mine.is_complex() else torch.float64
    gap = mine.view(-1)[differs].to(wide) - theirs.view(-1)[differs].to(wide)
    return len(gap), gap.abs().max().item()


def require_same_model(
    channel: Channel, listing: list[tuple[str, str]], label: str, step: int, registered: bool
) -> None:
    """Raise on every rank unless all have the same `listing` for the reducer called `label`."""
    # Until it is registered, its label has the module's class, which may be the very difference.
    what = f"the set-up of {label if registered else 'a wrapper or optimizer'}"
    if not channel.control_all_reduce(what, [checksum(listing)]).agreed[0]:
        _, sentence, ranks = first_mismatch(channel, listing)
        when = f"after step {step}" if step else "before the first step"
        raise OutOfStepError(
            f"the ranks do not have the same model in {label} {when}: {sentence}. Build the same "
            "model on every rank, and make any later change on all of them at one step.",
            ranks,
        )


def first_mismatch(channel: Channel, listing: list[tuple[str, str]]) -> tuple[str, str, list[int]]:
    """Where the ranks' lists of (name, description) first differ. A collective.

    Returns the name at fault, a sentence, and the ranks in the minority.
    """
    listings = channel.all_gather(listing)
    tables = [dict(entries) for entries in listings]
    for name in dict.fromkeys(name for entries in listings for name, _ in entries):
        facts = [table.get(name, "missing") for table in tables]
        if len(set(facts)) > 1:
            return name, f"{name!r} is {_by_rank(channel, facts)}", channel.named(minority(facts))
    for position, row in enumerate(zip(*listings, strict=True)):
        names = [repr(name) for name, _ in row]
        if len(set(names)) > 1:
            sentence = f"the order differs: number {position} is {_by_rank(channel, names)}"
            return row[0][0], sentence, channel.named(minority(names))
    raise LockstepError("the ranks' checksums differ but their lists do not; please report this")


def _by_rank(channel: Channel, facts: list[str]) -> str:
    holders = collections.defaultdict(list)
    for rank, fact in zip(channel.ranks, facts, strict=True):
        holders[fact].append(rank)
    return ", but ".join(f"{fact} on {ranks_phrase(ranks)}" for fact, ranks in holders.items())
