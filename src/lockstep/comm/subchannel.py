"""A control channel among some of a group's ranks."""

import itertools
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager

import torch.distributed as dist

from lockstep.comm.channel import Channel
from lockstep.comm.sockets import Patience
from lockstep.errors import LockstepError


class Subchannel(Channel):
    """It needs no process group, which torch would have every rank of the job help to make.

    It fails together with `main`, so a rank that is lost is named by all of that group.
    """

    def __init__(self, main: Channel, members: list[int]) -> None:
        vars(self).update(vars(main))
        self._main: Channel = weakref.proxy(main)
        self.rank, self.size, self.ranks = (
            members.index(main.rank),
            len(members),
            main.named(members),
        )
        self.hosts = [main.hosts[member] for member in members]
        self.alone = main.alone or self.size == 1
        self.participants, self.announce = weakref.WeakValueDictionary(), None
        self._op_ids, self._stores, self._tags = (itertools.count(1) for _ in range(3))
        self._bulk = []
        if not main.alone:
            self._store = dist.PrefixStore(str(members[0]), main.fresh_store())
        if not self.alone:
            self.sockets = self._open_sockets(main.what)

    @property
    def failure(self) -> LockstepError | None:  # type: ignore[override]
        return self._main.failure

    def talking(self) -> AbstractContextManager[Patience]:  # type: ignore[override]
        self._main.what = self.what
        return self._main.talking()

    def fail(self, error: LockstepError) -> LockstepError:
        return self._main.fail(error)


_made: weakref.WeakKeyDictionary[Channel, dict[Hashable, Channel]] = weakref.WeakKeyDictionary()


def split(main: Channel, colors: list[Hashable]) -> Channel:
    """The channel of the ranks that have this one's color. Only after a control all-reduce."""
    firsts: dict[Hashable, int] = {}
    partition = tuple(firsts.setdefault(color, rank) for rank, color in enumerate(colors))
    if len(firsts) == 1:
        return main
    if partition not in (made := _made.setdefault(main, {})):
        members = [rank for rank, first in enumerate(partition) if first == partition[main.rank]]
        made[partition] = Subchannel(main, members)
    return made[partition]
