"""From the ranks' reports on a backward to what each must do. Pure: it never communicates.

Ranks launch buckets without waiting for each other, so some get further than others. But all
launch a prefix of the same order, so those that are behind can catch up. Everything after that
follows from the OR of their reports, and so is the same collectives on every rank.
"""

import enum
import functools
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# What became of a bucket on a rank.
LIVE = 1  # Launched by this backward.
STALE = 2  # Launched by one that failed.
LATE = 4  # A gradient was written after the launch.
BLANK = 8  # Launched with zeros, by a rank whose parameters no longer fit the plan.

# What a rank holds for a parameter.
DENSE = 1
SPARSE = 2
CARRIED = 4  # A shard of an earlier mean, to be added to.
CLEARED = 8  # No such shard.
BROKEN = 16  # A shard of which a part was lost with a failed backward.


class Report(NamedTuple):
    """The bits above: a byte for each bucket, and for each bucket a byte for each parameter."""

    fates: bytes
    holdings: tuple[bytes, ...]

    def to_bytes(self) -> bytes:
        return b"".join((self.fates, *self.holdings))

    def like(self, data: bytes) -> "Report":
        """The inverse of `to_bytes`, for a report on the same buckets."""
        read = io.BytesIO(data).read
        return Report(read(len(self.fates)), tuple(read(len(held)) for held in self.holdings))


class Traits(NamedTuple):
    """What has to be known of a bucket."""

    sharded: bool = False
    consumes: bool = False  # A launch takes the gradients away, so it cannot be repeated.
    always: bool = False  # It is reduced even if no rank has a gradient: a comm hook expects it.
    widens: bool = False  # This time it has to be reduced in fp32.


class Goal(enum.Enum):
    AVERAGE = enum.auto()
    CATCH_UP = enum.auto()  # Only match what is in flight.
    RETIRE = enum.auto()  # The plan is about to be replaced: leave whole gradients in `.grad`.


class Action(enum.Enum):
    LAUNCH = enum.auto()
    LAUNCH_ZEROS = enum.auto()
    DISCARD = enum.auto()  # Wait, and drop the result.
    ADD_TO_SHARD = enum.auto()  # Wait, and keep the result, though more may follow.
    DENSIFY = enum.auto()  # Gradients that are dense on another rank.
    WIDEN = enum.auto()
    FINISH = enum.auto()  # Wait, and make gradients of the result.
    REDUCE_SPARSE = enum.auto()
    ALL_GATHER_SHARDS = enum.auto()
    UNSHARD = enum.auto()


class Conflict(NamedTuple):
    """Sharded gradients that are lost. The ranks whose own report has `bit` there are at fault."""

    bit: int  # STALE for a whole bucket; BROKEN or CARRIED for a parameter.
    bucket: int
    slot: int | None = None


@functools.lru_cache(maxsize=64)
def find_conflict(joint: Report, traits: tuple[Traits, ...]) -> Conflict | None:
    """The first reason, if any, why the ranks cannot reach the mean."""
    for index, (fate, held, bucket) in enumerate(zip(*joint, traits, strict=True)):
        if bucket.consumes and fate & LIVE and fate & STALE:
            return Conflict(STALE, index)
        for slot, has in enumerate(held if bucket.sharded else ()):
            if has & BROKEN or (has & CARRIED and has & CLEARED):
                return Conflict(BROKEN if has & BROKEN else CARRIED, index, slot)
    return None


@functools.lru_cache(maxsize=64)
def reconcile(
    started: int, joint: Report, traits: tuple[Traits, ...], goal: Goal
) -> Sequence[tuple[Action, int]]:
    """What a rank that has launched `started` buckets must do, each with the bucket's index."""
    steps = []
    for index, fate in enumerate(joint.fates):
        if fate and index >= started:
            useful = goal is Goal.AVERAGE and not fate & STALE
            steps.append((Action.LAUNCH if useful else Action.LAUNCH_ZEROS, index))
    steps += [(Action.DISCARD, i) for i, fate in enumerate(joint.fates) if fate & STALE]
    if goal is not Goal.CATCH_UP:
        rule = _launch_again if goal is Goal.AVERAGE else _retire
        for index, row in enumerate(zip(*joint, traits, strict=True)):
            steps += [(action, index) for action in rule(*row)]
    if goal is Goal.AVERAGE:
        steps += [(Action.FINISH, index) for index in range(len(traits))]
        sparse = (i for i, held in enumerate(joint.holdings) if SPARSE in held)
        steps += [(Action.REDUCE_SPARSE, index) for index in sparse]
    return tuple(steps)


def _launch_again(fate: int, held: bytes, bucket: Traits) -> Iterator[Action]:
    """Unless what is in flight has every rank's whole gradient, in the right dtype."""
    if mixed := DENSE | SPARSE in held:
        yield Action.DENSIFY
    if fate == LIVE and not mixed and not bucket.widens:
        return
    if fate and not fate & STALE:
        yield Action.ADD_TO_SHARD if bucket.consumes else Action.DISCARD
    if bucket.widens:
        yield Action.WIDEN
    if bucket.always or any(has & DENSE for has in held):
        yield Action.LAUNCH


def _retire(fate: int, held: bytes, bucket: Traits) -> Iterator[Action]:
    """The gradients end up part mean and part local. Averaging them again gives the mean."""
    taken = bool(fate & LIVE and bucket.consumes)
    if fate and not fate & STALE:
        yield Action.FINISH if taken else Action.DISCARD
    if bucket.sharded:
        if taken or any(has & CARRIED for has in held):
            yield Action.ALL_GATHER_SHARDS
        yield Action.UNSHARD
