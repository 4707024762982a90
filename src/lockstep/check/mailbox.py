"""Which ranks this process supervises, and the store through which it hears of the others."""

import itertools
import json
import os
import uuid
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lockstep.comm import environment, loopback, rendezvous
from lockstep.errors import LockstepError


class Mailbox:
    """Carries messages between supervisors: one has all ranks, or under a launcher each has one.

    It is a store and not a process group, so it keeps working whatever the class under test does.

    Attributes:
        ranks: The ranks that this process supervises.
        world_size: The number of ranks.
        address: The store's host and port.
    """

    def __init__(self, requested: int | None, timeout: timedelta) -> None:
        launched = _launched_size(requested)
        store: dist.Store
        if launched > 1:
            store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
            # A launcher's store may still hold the keys of an earlier run.
            meeting = range(launched), "lockstep check", timeout.total_seconds()
            store, (run, *_) = rendezvous.all_gather(store, rank, *meeting, uuid.uuid4().hex)
            self.ranks, self.world_size = [rank], launched
            self.address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        else:
            self.world_size = requested or launched or max(2, torch.cuda.device_count())
            self.ranks = list(range(self.world_size))
            store, run = loopback.serve_store(), "check"
            self.address = loopback.ADDRESS, store.port
        self._keys = (f"{run}/{number}" for number in itertools.count())
        self._store, self._timeout = store, timeout

    @property
    def is_leader(self) -> bool:
        """Whether this process reports."""
        return 0 in self.ranks

    @property
    def shared(self) -> bool:
        """Whether there are other supervisors."""
        return len(self.ranks) < self.world_size

    def new_key(self) -> str:
        """An unused key. All supervisors must ask in the same order."""
        return next(self._keys)

    def set_flag(self, key: str) -> None:
        self._store.set(key, "")

    def is_flagged(self, key: str) -> bool:
        return self._store.check([key])

    def all_gather(self, ours: Mapping[int, Any]) -> list[Any]:
        """Post a JSON value for each of our ranks, and return those of all ranks."""
        keys = self._post(ours)
        self._store.wait(keys, self._timeout)
        return [json.loads(value) for value in self._store.multi_get(keys)]

    def close(self) -> None:
        """Stop using the store. The leader may be serving it, so it is the last to go."""
        keys = self._post(dict.fromkeys(self.ranks))
        if self.is_leader:
            self._store.wait(keys, self._timeout)

    def _post(self, ours: Mapping[int, Any]) -> list[str]:
        key = self.new_key()
        for rank, value in ours.items():
            self._store.set(f"{key}/{rank}", json.dumps(value))
        return [f"{key}/{rank}" for rank in range(self.world_size)]


def _launched_size(requested: int | None) -> int:
    """The number of ranks that a launcher has started, or 0."""
    _, size = environment.place()
    if size <= 1:
        # Some job schedulers set WORLD_SIZE=1 for every container.
        return size if "TORCHELASTIC_RUN_ID" in os.environ else 0
    if requested not in (None, size):
        raise LockstepError(
            f"-n {requested} was given, but the launcher has started {size} ranks. Leave -n out."
        )
    return size
