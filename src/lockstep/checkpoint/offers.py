"""What a rank has to save, and its way to the first rank, which plans.

An offer travels as lines of JSON. Most lines are the same on many ranks, so the first rank keeps
and parses each of them once, with the list of the ranks that sent it.
"""

import collections
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lockstep._values import dtype_name, dtype_named
from lockstep.checkpoint.parts import Region

Key = tuple[str, str]  # An entry's name, and a name within it.


class TensorOffer(NamedTuple):
    region: Region
    dtype: torch.dtype
    digest: tuple[int, ...]
    peers: tuple[int, ...]
    first_key: Key  # Tied tensors have the same.


class Offer(NamedTuple):
    """What one rank has to save."""

    kinds: dict[str, str]
    values: dict[Key, str]
    tensors: dict[Key, TensorOffer]


class Offers(NamedTuple):
    """What all ranks have to save: for each name, the ranks that offer each thing."""

    ranks: int
    kinds: dict[str, dict[str, list[int]]]
    values: dict[Key, dict[str, list[int]]]
    tensors: dict[Key, list[tuple[TensorOffer, list[int]]]]


def dumps(offer: Offer) -> bytes:
    return zlib.compress("\n".join(map(json.dumps, _lines(offer))).encode(), 1)


def _lines(offer: Offer) -> Iterator[list[Any]]:
    yield from (["kind", *item] for item in offer.kinds.items())
    yield from (["value", *item] for item in offer.values.items())
    runs: dict[tuple[int, ...], list[list[int]]] = {}
    for key, (region, dtype, digest, peers, first_key) in offer.tensors.items():
        if peers not in runs:
            runs[peers] = _runs(peers)
        span = [region.span.start, region.span.stop] if region.span else [0, 0]
        yield ["tensor", key, region[:-1], span, dtype_name(dtype), digest, runs[peers], first_key]


def _runs(ranks: Iterable[int]) -> list[list[int]]:
    """`ranks` as the arguments of ranges. A group of a grid takes one, whatever its size."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == runs[-1][0] + 1:
            runs[-1][1:] = rank + 1, rank - runs[-1][0]
        elif runs and rank == runs[-1][1] - 1 + runs[-1][2]:
            runs[-1][1] = rank + 1
        else:
            runs.append([rank, rank + 1, 1])
    return runs


def merge(messages: list[bytes]) -> Offers:
    """The `dumps` of each rank's offer, in rank order, as one table."""
    senders = collections.defaultdict(list)
    for rank, message in enumerate(messages):
        for line in zlib.decompress(message).splitlines():
            senders[line].append(rank)
    offers = Offers(len(messages), {}, {}, {})
    groups: dict[str, tuple[int, ...]] = {}
    for line, ranks in senders.items():
        table, key, *rest = json.loads(line)
        if table == "kind":
            offers.kinds.setdefault(key, {})[rest[0]] = ranks
        elif table == "value":
            offers.values.setdefault(tuple(key), {})[rest[0]] = ranks
        else:
            box, span, dtype, digest, runs, first_key = rest
            if (name := str(runs)) not in groups:
                groups[name] = tuple(rank for run in runs for rank in range(*run))
            region = Region._make([*map(tuple, box), range(*span)])
            offer = TensorOffer(region, dtype_named(dtype), (*digest,), groups[name], (*first_key,))
            offers.tensors.setdefault(tuple(key), []).append((offer, ranks))
    return offers
