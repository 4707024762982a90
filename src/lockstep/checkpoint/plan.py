"""Who writes what. Pure arithmetic on what every rank offers, which the first rank does for all.

Nothing is assumed to be replicated. Ranks whose bits are equal share one *variant* of a name, and
split the writing of it; ranks whose bits differ get a variant each.
"""

import collections
import dataclasses
import heapq
import json
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from lockstep._values import dtype_name
from lockstep.checkpoint.offers import Key, Offers, TensorOffer
from lockstep.errors import CheckpointError, ranks_phrase

Held = Sequence[tuple[TensorOffer, list[int]]]  # The offers for one name, each with its ranks.

_SPLIT_BYTES = 1 << 16  # Less is not worth splitting over ranks.


class Task(NamedTuple):
    """A run of its part of `key` that a rank writes, for the stored tensor `number`."""

    number: int
    key: Key
    run: range


def dump_tasks(tasks: Sequence[Task]) -> bytes:
    return json.dumps([[number, key, run.start, run.stop] for number, key, run in tasks]).encode()


def load_tasks(message: bytes) -> list[Task]:
    return [Task(number, (*key,), range(*run)) for number, key, *run in json.loads(message)]


@dataclasses.dataclass
class Plan:
    entries: dict[str, Any]
    tensors: list[dict[str, Any]]
    tasks: list[list[Task]]


def make_plan(offers: Offers) -> Plan:
    plan = Plan({}, [], [[] for _ in range(offers.ranks)])
    for name, kinds in offers.kinds.items():
        kind, *others = sorted(kinds)
        if others:
            raise CheckpointError(f"{name!r} is a {kind} on some ranks, a {others[0]} on others.")
        plan.entries[name] = {"kind": kind, "values": {}, "tensors": {}}

    for (entry, name), texts in offers.values.items():
        variants = [(json.loads(text), ranks) for text, ranks in texts.items()]
        plan.entries[entry]["values"][name] = _listing(variants)

    numbers: dict[Hashable, int] = {}
    known: dict[Hashable, dict[int, int]] = {}
    loads = [0] * offers.ranks
    for key, held in offers.tensors.items():
        alike: dict[Hashable, list[Any]] = collections.defaultdict(list)
        for family in _families(held, known):
            alike[frozenset(offer._replace(peers=()) for offer, _ in family)] += family
        variants = []
        for content, holders in alike.items():
            if content not in numbers:
                numbers[content] = len(plan.tensors)
                _add_tensor(plan, loads, key, holders)
            variants.append((numbers[content], _ranks(holders) if len(alike) > 1 else []))
        plan.entries[key[0]]["tensors"][key[1]] = _listing(variants)
    return plan


def _add_tensor(plan: Plan, loads: list[int], key: Key, held: Held) -> None:
    forms = {(offer.region.shape, offer.dtype) for offer, _ in held}
    shape, dtype = forms.pop()
    holders: dict[Any, list[int]] = collections.defaultdict(list)
    for offer, ranks in held:
        holders[offer.region, offer.digest] += ranks
    if forms or sum(len(region.span) for region, _ in holders) != math.prod(shape):
        raise CheckpointError(
            f"the shards of {'/'.join(key)!r} on {ranks_phrase(_ranks(held))} do not add up to one "
            "tensor. Pass a sharded object on all of its ranks, under the same name."
        )
    number, any_shards = len(plan.tensors), any(offer.peers for offer, _ in held)
    plan.tensors.append({"dtype": dtype_name(dtype), "shape": list(shape), "chunks": []})
    for (region, _), ranks in holders.items():
        span = region.span
        # A shard is not split again: a background save has copied it before there is a plan.
        most = 1 if any_shards else len(ranks)
        count = min(most, math.ceil(len(span) * dtype.itemsize / _SPLIT_BYTES))
        for index, rank in enumerate(heapq.nsmallest(count, ranks, key=loads.__getitem__)):
            run = span[len(span) * index // count : len(span) * (index + 1) // count]
            plan.tasks[rank].append(Task(number, key, run))
            loads[rank] += len(run) * dtype.itemsize


def _families(held: Held, known: dict[Hashable, dict[int, int]]) -> list[Held]:
    """The offers in sets whose ranks hold one whole tensor between them."""
    groups = {id(offer.peers): offer.peers for offer, _ in held}  # Equal ones are one object.
    if (name := frozenset(groups)) not in known:
        known[name] = _joined(groups.values())
    families = collections.defaultdict(list)
    for offer, ranks in held:
        families[known[name][offer.peers[0]] if offer.peers else offer].append((offer, ranks))
    return list(families.values())


def _joined(groups: Iterable[Sequence[int]]) -> dict[int, int]:
    """For each rank, the first that is linked to it by groups, such as rows and columns."""
    family_of: dict[int, set[int]] = {}
    for peers in groups:
        linked = {id(family_of[rank]): family_of[rank] for rank in peers if rank in family_of}
        family = set(peers).union(*linked.values())
        family_of |= dict.fromkeys(family, family)
    firsts = {key: min(family) for key, family in {id(f): f for f in family_of.values()}.items()}
    return {rank: firsts[id(family)] for rank, family in family_of.items()}


def _ranks(held: Held) -> list[int]:
    return sorted(rank for _, ranks in held for rank in ranks)


def _listing(variants: Sequence[tuple[Any, list[int]]]) -> list[dict[str, Any]]:
    if len(variants) == 1:
        return [{"is": variants[0][0]}]
    return [{"is": content, "ranks": ranks} for content, ranks in variants]
