"""The first thing that ranks do together: an all-gather through a store that may hold stale keys.

Note [Stale keys]
A launcher's store outlives a failed attempt and a destroyed group, and no variable numbers the
attempts alike on all hosts. So the first rank draws a random prefix, and the others register under
the prefix that they find, each with a random number of its own. When all have, the first rank
publishes the list. A rank trusts only a list that has its number; until then it keeps looking for a
newer prefix. Each rank makes a few requests, whatever the size of the job.
"""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from lockstep.errors import OutOfStepError, ranks_phrase

_NEWEST = "lockstep/newest"


def all_gather(
    store: dist.Store, rank: int, ranks: Sequence[int], what: str, patience: float, value: Any
) -> tuple[dist.Store, list[Any]]:
    """An empty part of `store` that all ranks share, and each one's JSON `value`.

    `rank` is a position in `ranks`. See Note [Stale keys].
    """
    nonce = secrets.token_hex(8)
    if rank == 0:
        store.set(_NEWEST, nonce)
    else:
        store.compare_set(_NEWEST, "", "none")  # Reading a key that is not there would block.
    prefix = None
    for _ in _polls(patience):
        # Read this first: the first rank may go on to its next rendezvous at any moment.
        newest = nonce if rank == 0 else store.get(_NEWEST).decode()
        own: Any = dist.PrefixStore(f"lockstep/{prefix or newest}", store)
        if rank and prefix and own.check(["all"]):
            entries = json.loads(own.get("all"))
            if nonce in (theirs for theirs, _ in entries):
                return own, [theirs for _, theirs in entries]
        if newest != prefix:
            prefix, own = newest, dist.PrefixStore(f"lockstep/{newest}", store)
            own.append("entries", json.dumps([rank, nonce, value]) + "\n")
            own.add("count", 1)
        found = _entries(own) if rank == 0 and own.add("count", 0) >= len(ranks) else {}
        if len(found) == len(ranks):
            own.set("all", json.dumps([found[peer] for peer in range(len(ranks))]))
            return own, [found[peer][1] for peer in range(len(ranks))]
    found = _entries(own)
    # A list that is full is that of a first rank which has gone.
    absent = [name for peer, name in enumerate(ranks) if peer not in found] or [ranks[0]]
    raise OutOfStepError(
        f"{ranks_phrase(absent)} did not arrive at {what} within {patience:.0f} s, and had made no "
        "lockstep call on this group before. Every rank of the group must make this call; if the "
        "rank is only slow, raise the group's time-out.",
        absent,
    )


def _entries(store: dist.Store) -> dict[int, list[Any]]:
    """The latest that each rank has registered."""
    return {rank: rest for rank, *rest in map(json.loads, store.get("entries").splitlines())}


def _polls(seconds: float) -> Iterator[None]:
    """Ever rarer moments to look, as a thousand ranks may be waiting for one."""
    began = time.monotonic()
    yield
    while (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.001 + waited / 4, 1.0, seconds - waited))
        yield
