"""The reducer: it hears of each gradient, and leaves the mean over ranks when a backward ends.

One serves each wrapper, and one each sharded optimizer, for the parameters that no wrapper has.
This file holds its state. Its work is in three others:

- `listener` follows a backward, and launches the buckets of the `Plan` without waiting for anyone.
- `sync` ends it: the ranks meet (Note [Meetings]) and complete the same collectives.
- `replan` makes the plan, at first and whenever the model has changed.
"""

import functools
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lockstep.comm.channel import Channel, Meeting, channel_of
from lockstep.comm.connect import Transports, broadcast
from lockstep.engine.bucket import Hook
from lockstep.engine.buffers import BufferSync
from lockstep.engine.collectives import UserCollectives
from lockstep.engine.gate import Gate
from lockstep.engine.listener import Listener
from lockstep.engine.members import Members
from lockstep.engine.plan import Plan
from lockstep.engine.precision import Precision
from lockstep.engine.replan import replan
from lockstep.engine.roster import Roster, check_dense
from lockstep.engine.schedule import Schedule
from lockstep.engine.shard import ShardedSlot
from lockstep.engine.sync import Sync, is_averaging
from lockstep.guard.copies import CopiesGuard
from lockstep.guard.replicas import ReplicaGuard
from lockstep.params import masters, registry

_serials = itertools.count()


class Shards(NamedTuple):
    """Marks the reducer of a sharded optimizer."""

    gradients: bool


class Reducer:
    """Averages the gradients of a roster's parameters over a process group.

    Making one is local. `start` is a collective; without it, the first synced backward sets up.
    """

    def __init__(
        self,
        kind: str,
        roster: Roster,
        group: dist.ProcessGroup | None,
        on_divergence: str,
        caps: Sequence[int] = (),
        shards: Shards | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        self.label = kind
        self.number = 0  # On the channel, once it has met its peers.
        self.order = (bool(shards), next(_serials))  # Reducers in one backward sync in this order.
        self.group = group
        self.caps = tuple(caps)
        self.shards = shards
        self.hook: Hook | None = None
        self.streams: Any = None  # Random streams: set if and only if sums must be reproducible.
        self.members = Members(roster)
        self.gate = Gate()
        self.schedule = Schedule(1 if group is None else group.size())
        self.precision = Precision(reduce_dtype, self.schedule.ranks)
        self.buffers = BufferSync(roster)
        self.guard = ReplicaGuard(on_divergence)
        self.copies = CopiesGuard(on_divergence)
        self.plan = Plan()
        self.listener = Listener(self)
        self.step = 0  # Synced backwards so far.
        self.versions = 0  # Of the weights then, if a sharded optimizer steps any.
        self.averaged: set[int] = set()  # Ids of those that were left a whole gradient, likewise.
        self.accumulation: Any = lambda: None  # The iterator of `accumulate()` that began last.
        # Under `Join` nothing leaves early: a rank that follows along could not answer it.
        self.joining = False
        self.count_joined = True  # Whether such ranks count in the mean.
        self.join: Any = None  # The hook of that `Join`, weakly.
        # A sharded optimizer's reducer syncs when the wrappers of its other parameters do.
        self.leaders: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self.followers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self.members.follow(self)
        roster.on_newcomer = functools.partial(_welcome, weakref.ref(self))

    @functools.cached_property
    def channel(self) -> Channel:
        """The group's control channel."""
        return channel_of(self.group, f"the set-up of {self.label}")

    @functools.cached_property
    def transports(self) -> Transports:
        """This reducer's own transports."""
        return Transports(self.channel)

    def active_followers(self) -> list["Reducer"]:
        """The followers that have parameters of their own, in the order that they sync in."""
        for follower in self.followers:
            follower.members.follow(follower)
        return sorted((f for f in self.followers if f.members.params), key=lambda f: f.order)

    def sharers(self) -> dict["Reducer", list[torch.Tensor]]:
        """Newer wrappers, over these ranks or fewer, that average some of its parameters."""
        shared = self.members.shared() if self.members.params and not self.shards else {}
        return {
            r: ps for r, ps in shared.items() if set(r.channel.ranks) <= set(self.channel.ranks)
        }

    @property
    def repeatable(self) -> bool:
        """Whether gradients that are means already come through another sync unchanged."""
        return self.hook is None and self.streams is None and not self.joining

    def next_backward(self) -> str:
        """How messages refer to the next synced backward."""
        count = self.schedule.microbatches
        over = f" over {count} micro-batches" if count else ""
        return f"backward {self.step + 1} of {self.label}{over}"

    def someone_idles(self) -> bool:
        """Whether `accumulate()` leaves a rank without a backward for the sync that ends it."""
        count, size = self.schedule.divisor, self.schedule.ranks
        return count < size if self.streams is None else self.schedule.last and count % size > 0

    @functools.cached_property
    def collectives(self) -> UserCollectives:
        """Whether the model communicates by itself."""
        return UserCollectives([] if self.group is None else self.channel.ranks)

    def unreduced(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The parameters that have a gradient for the next sync to average, each with that."""
        for param in self.members.params.values():
            slot = self.plan.slots.get(id(param))
            if (grad := param.grad if slot is None else slot.unreduced()) is not None:
                yield param, grad

    def whole_params(self) -> Iterator[torch.Tensor]:
        """The parameters whose gradients are not sharded."""
        slots = self.plan.slots
        params = self.members.params.values()
        return (p for p in params if not isinstance(slots.get(id(p)), ShardedSlot))

    def scale_unreduced(self, factor: float, undo: bool = False) -> None:
        """Multiply the gradients that the next sync will average, or divide them."""
        for _, grad in self.unreduced():
            grad.detach().div_(factor) if undo else grad.detach().mul_(factor)

    def before_step(self) -> None:
        """An optimizer is about to step some of the parameters."""
        self.precision.stepped()
        self.gate.pending.clear()
        self.buffers.write_deferred(scratch_too=False)

    def take_stock(self) -> None:
        """Note what a sync has left, so that a sharded optimizer can tell what has come since."""
        if self.plan.stepped_by:
            self.versions = self.members.versions()
            whole = (s.param for b in self.plan.buckets if not b.takes_gradients for s in b.slots)
            self.averaged = {id(param) for param in whole if param.grad is not None}

    def has_news(self, param: torch.Tensor) -> bool:
        """Whether `param` has got a whole gradient since then, and another sync can average it."""
        return param.grad is not None and id(param) not in self.averaged and self.repeatable

    # The rest are collectives.

    def start(self, share_weights: bool, share_buffers: bool = False) -> None:
        """Check that the ranks have the same model, make the plan, and copy from the first rank."""
        buffers = self.members.roster.all_buffers() if share_buffers else {}
        replan(self, first=True, buffers=buffers)
        if not self.channel.alone:
            check_dense(buffers)
        if share_weights:
            self.share_weights(self.members.params.values(), 0, buffers.values())

    def refresh(self) -> None:
        """Bring the plan up to date now, without averaging anything."""
        Sync(self, self.listener.begin_by_hand(), averaging=False).run()

    def sync(self) -> None:
        """Average the gradients as they are."""
        Sync(self, self.listener.begin_by_hand()).run()

    def _follow(self, meeting: Meeting) -> None:
        """Under `Join`, add zeros to what the other ranks began with `meeting`."""
        for param in self.members.params.values() if is_averaging(meeting) else ():
            param.grad = None
        Sync(self, self.listener.begin_by_hand(), following=meeting).run()

    @torch.no_grad()
    def share_weights(
        self, params: Collection[torch.Tensor], source: int, buffers: Iterable[torch.Tensor] = ()
    ) -> None:
        """Copy `params`, their masters and `buffers` from the group rank `source`."""
        registry.wait_for_weights()
        if not self.channel.alone:
            broadcast(self.transports, [*params, *buffers], source)
            masters.broadcast(params, self.channel, self.transports, source)
        self.guard.forget()

    def verify(self, what: str, insist: bool = False) -> None:
        """Wait for the guards' verdicts on the weights as they are now.

        With `insist`, replicas that differ raise whatever `on_divergence` says.
        """
        registry.wait_for_weights()
        self.members.follow(self)
        weights, what = self.members.params, f"{what} with {self.label}"
        guard = ReplicaGuard("raise") if insist and self.guard.policy != "raise" else self.guard
        guard.check(self.channel, weights, self.step, what, wait=True)
        self.copies.check(self.group, weights, self.step, what, wait=True)


def _welcome(ref: weakref.ref[Reducer], param: torch.Tensor) -> None:
    if (reducer := ref()) is not None:
        reducer.members.welcome(reducer, param)
