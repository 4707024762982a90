"""Who writes what. Pure arithmetic on what every rank offers, so all ranks reach the same plan.

Nothing is assumed to be replicated. Ranks whose bits are equal share one *variant* of a name, and
split the writing of it; ranks whose bits differ get a variant each.
"""

import collections
import dataclasses
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.checkpoint.parts import Region
from lockstep.checkpoint.values import dtype_name
from lockstep.errors import CheckpointError, ranks_phrase

Key = tuple[str, str]  # An entry's name, and a name within it.

_SPLIT_BYTES = 1 << 16  # Less is not worth splitting over ranks.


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


class Task(NamedTuple):
    """A run of its part of `key` that a rank writes, for the stored tensor `number`."""

    number: int
    key: Key
    run: range


@dataclasses.dataclass
class Plan:
    entries: dict[str, Any]
    tensors: list[dict[str, Any]]
    tasks: list[list[Task]]


def make_plan(offers: Sequence[Offer]) -> Plan:
    plan = Plan({}, [], [[] for _ in offers])
    for name, kinds in _by_key([offer.kinds for offer in offers]).items():
        kind, *others = sorted(set(kinds.values()))
        if others:
            raise CheckpointError(f"{name!r} is a {kind} on some ranks, a {others[0]} on others.")
        plan.entries[name] = {"kind": kind, "values": {}, "tensors": {}}

    for (entry, name), texts in _by_key([offer.values for offer in offers]).items():
        variants = [(json.loads(text), ranks) for text, ranks in _alike(texts).items()]
        plan.entries[entry]["values"][name] = _listing(variants)

    numbers: dict[Hashable, int] = {}
    loads = [0] * len(offers)
    for key, held in _by_key([offer.tensors for offer in offers]).items():
        contents: dict[int, Hashable] = {}
        for family in _families(held):
            content = frozenset(held[rank]._replace(peers=()) for rank in family)
            contents |= dict.fromkeys(family, content)
        variants = []
        for content, ranks in _alike(contents).items():
            if content not in numbers:
                numbers[content] = len(plan.tensors)
                _add_tensor(plan, loads, key, {rank: held[rank] for rank in ranks})
            variants.append((numbers[content], ranks))
        plan.entries[key[0]]["tensors"][key[1]] = _listing(variants)
    return plan


def _add_tensor(plan: Plan, loads: list[int], key: Key, held: Mapping[int, TensorOffer]) -> None:
    forms = {(offer.region.shape, offer.dtype) for offer in held.values()}
    shape, dtype = forms.pop()
    holders = _alike({rank: (offer.region, offer.digest) for rank, offer in held.items()})
    if forms or sum(len(region.span) for region, _ in holders) != math.prod(shape):
        raise CheckpointError(
            f"the shards of {'/'.join(key)!r} on {ranks_phrase(held)} do not add up to one tensor. "
            "Pass a sharded object on all of its ranks, under the same name."
        )
    number = len(plan.tensors)
    plan.tensors.append({"dtype": dtype_name(dtype), "shape": list(shape), "chunks": []})
    for (region, _), ranks in holders.items():
        span = region.span
        count = min(len(ranks), math.ceil(len(span) * dtype.itemsize / _SPLIT_BYTES))
        for index, rank in enumerate(sorted(ranks, key=loads.__getitem__)[:count]):
            run = span[len(span) * index // count : len(span) * (index + 1) // count]
            plan.tasks[rank].append(Task(number, key, run))
            loads[rank] += len(run) * dtype.itemsize


def _families(held: Mapping[int, TensorOffer]) -> list[list[int]]:
    """The sets of ranks that hold one whole tensor between them."""
    left, families = set(held), []
    for first in held:
        if first in left:
            left.remove(first)
            family = [first]
            for rank in family:
                found = left.intersection(held[rank].peers) if left else set()
                left -= found
                family += found
            families.append(sorted(family))
    return families


def _by_key(tables: Sequence[Mapping[Any, Any]]) -> dict[Any, dict[int, Any]]:
    merged: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    for rank, table in enumerate(tables):
        for key, value in table.items():
            merged[key][rank] = value
    return merged


def _alike(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    ranks = collections.defaultdict(list)
    for rank in sorted(values):
        ranks[values[rank]].append(rank)
    return ranks


def _listing(variants: Sequence[tuple[Any, list[int]]]) -> list[dict[str, Any]]:
    if len(variants) == 1:
        return [{"is": variants[0][0]}]
    return [{"is": content, "ranks": ranks} for content, ranks in variants]
