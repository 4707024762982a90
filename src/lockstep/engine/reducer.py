"""The reducer: it hears of each gradient, and leaves the mean over ranks when a backward ends.

One serves each wrapper, and one each sharded optimizer, for the parameters that no wrapper has.

During backward a `Round` launches the buckets of a `Plan` without waiting for anyone. At the end
the ranks meet (Note [Meetings]) and `finish` completes the collectives. If the model has changed,
nothing leaves early, and the ranks first agree on a new plan.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash

from lockstep import _torch, registry
from lockstep.comm.channel import Channel, Meeting, channel_of, checksum
from lockstep.comm.connect import Transports, broadcast
from lockstep.engine import backward, finish
from lockstep.engine.bucket import Hook
from lockstep.engine.gate import Gate
from lockstep.engine.members import Members
from lockstep.engine.plan import Plan
from lockstep.engine.roster import Roster, Tensors
from lockstep.engine.round import Round
from lockstep.engine.shard import ShardedSlot
from lockstep.errors import LockstepError, OutOfStepError
from lockstep.guard.compare import first_mismatch, shape_of
from lockstep.guard.replicas import ReplicaGuard

DEFAULT_CAPS = (1 << 20, 25 << 20)  # A small first bucket gets the network going early.

# A meeting's flags.
_REPLAN = 1
_NO_REDUCE = 2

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
        caps: Sequence[int] = DEFAULT_CAPS,
        shards: Shards | None = None,
    ) -> None:
        self.label = kind
        self.group = group
        self.shards = shards
        self.members = Members(roster)
        self.gate = Gate()
        self.guard = ReplicaGuard(on_divergence)
        self.plan = Plan()
        self.hook: Hook | None = None
        self.backwards = 0  # Those that added to gradients, synced or not.
        self.count_joined = True  # Whether ranks under `Join` count in the mean.
        self.step = 0  # Synced backwards so far.
        self.unsynced = False  # Whether gradients have come since the last one.
        # A sharded optimizer's reducer syncs when the wrappers of its other parameters do.
        self.leaders: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self.followers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self.order = (bool(shards), next(_serials))
        self._caps = tuple(caps)
        self._number = 0
        self._microbatches: int | None = None  # What the next sync averages over, if not ranks.
        self._averaged_at = -1  # The step at which that was set.
        self._round: Round | None = None
        self._stale: int | None = None  # How many buckets an abandoned backward had launched.
        self._lock = threading.RLock()
        self.members.follow(self)

    @functools.cached_property
    def channel(self) -> Channel:
        """The group's control channel."""
        return channel_of(self.group, f"the set-up of {self.label}")

    @functools.cached_property
    def transports(self) -> Transports:
        """This reducer's own transports."""
        return Transports(self.channel)

    # Autograd's side

    def saw_output(self, output: object) -> None:
        """A forward has returned `output`."""
        if torch.is_grad_enabled():
            backward.note_forward()
            self.members.follow(self)
            if any(param.requires_grad for param in self.members.params.values()):
                self.gate.mark(output, self._on_output)

    def on_gradient(self, param: torch.Tensor) -> None:
        """Autograd has added to `param.grad`."""
        with self._lock:
            now = self._enter()
            now.touched = self.unsynced = True
            if self.members.has_dtensors:
                _match_placements(param)
            slot = self.plan.slots.get(id(param))
            if slot is None:
                return
            # The user's own hook may run after this one, and edit the gradient.
            if _torch.has_other_gradient_hooks(param):
                self._advance(now)
                now.count(slot)
            else:
                now.count(slot)
                self._advance(now)

    def notice_failure(self) -> None:
        """If the last backward was abandoned, remember what it left in flight."""
        now = self._round
        if now is not None and (now.backward() or now) is not backward.running():
            self._abandon(now)

    def _on_output(self, syncs: bool) -> None:
        with self._lock:
            now = self._enter()
            now.reached.add(syncs)
            if (node := _torch.running_node()) is not None:
                now.outputs.append(node)

    def _enter(self) -> Round:
        self.notice_failure()
        if self._round is None:
            current = backward.enter()
            self.members.follow(self)
            holding = self.members.changed() or self._stale is not None or not self.count_joined
            self._round = Round(self.plan, current, holding or bool(self.leaders))
            self._round.bounded = bool(self.plan.sharded) and self._shards_alone()
            current.on_end(self.order, self._end)
            for follower in self.active_followers():
                follower._enter()
        return self._round

    def _advance(self, now: Round) -> None:
        if not now.holding and self.gate.verdict(now.reached, final=False):
            now.advance(self.hook, self._factor())

    def _shards_alone(self) -> bool:
        """Whether its streams may wait during backward. Two such reducers could deadlock."""
        others = (m for m in self.channel.members.values() if isinstance(m, Reducer))
        return not any(m is not self and m.plan.sharded and not m.leaders for m in others)

    def _end(self) -> None:
        now = self._round
        if now is None:
            return
        syncs = self._syncs(now)
        self.backwards += syncs or now.touched or bool(now.reached)
        for follower in self.followers:
            if follower._round is not None:
                follower._round.led = bool(follower._round.led) or syncs
        if syncs:
            self._converse(self._next_backward(), now, reduce=True)
        else:
            self._round = None
            now.close(synced=False)

    def _syncs(self, now: Round) -> bool:
        if now.led is not None or now.launched:
            return bool(now.led or now.launched)
        gates = [self.gate, *(leader.gate for leader in self.leaders)]
        if not self.members.params or not all(g.verdict(now.reached, final=True) for g in gates):
            return False
        # Outputs are also reached by `autograd.grad`, which is no business of the other ranks.
        return now.touched or backward.fills_every_leaf(now.outputs)

    def _abandon(self, now: Round) -> None:
        self._round = None
        self._stale = max(self._stale or 0, now.launched)
        for bucket in now.plan.buckets[: now.launched]:
            bucket.abandon()
        now.close(synced=False)

    # Collectives

    def start(self, share_weights: bool, share_buffers: bool = False) -> None:
        """Check that the ranks have the same model, make the plan, and copy from the first rank."""
        self.members.changed()
        buffers = self.members.roster.all_buffers() if share_buffers else {}
        self._replan(first=True, buffers=buffers)
        if share_weights:
            self.share_weights(self.members.params.values(), 0, buffers.values())

    def refresh(self) -> None:
        """Bring the plan up to date now, without averaging anything."""
        self._converse(f"an update of {self.label}", None, reduce=False)

    def sync(self) -> None:
        """Average the gradients as they are."""
        self._converse(self._next_backward(), None, reduce=True)

    def _follow(self, meeting: Meeting) -> None:
        """Under `Join`, add zeros to what the other ranks began with `meeting`."""
        for param in self.members.params.values():
            param.grad = None
        self._converse(None, None, reduce=not meeting.flags & _NO_REDUCE, meeting=meeting)

    @torch.no_grad()
    def share_weights(
        self, params: Collection[torch.Tensor], source: int, buffers: Iterable[torch.Tensor] = ()
    ) -> None:
        """Copy `params`, their masters and `buffers` from the group rank `source`."""
        if not self.channel.alone:
            broadcast(self.transports, [*params, *buffers], source)
            for param in params:
                if (master := registry.info(param).master) is not None:
                    staged = master.to(param.device)
                    broadcast(self.transports, [staged], source)
                    master.data.copy_(staged)
        self.guard.forget()

    def verify(self, what: str) -> None:
        """Wait for the guard's verdict on the weights as they are now."""
        self.members.follow(self)
        weights = self.members.params
        claims = [self.guard.claim_outstanding, lambda: self.guard.claim_now(weights, self.step)]
        for claim in claims if self.channel.size > 1 else ():
            meeting = self.channel.meet(f"{what} with {self.label}", [claim()])
            self.guard.judge(self.channel, meeting.agreed[0], weights)

    def active_followers(self) -> list["Reducer"]:
        """The followers that have parameters of their own, in the order that they sync in."""
        for follower in self.followers:
            follower.members.follow(follower)
        return sorted((f for f in self.followers if f.members.params), key=lambda f: f.order)

    @contextlib.contextmanager
    def averaging_over(self, microbatches: int) -> Iterator[None]:
        """Make the next sync give the ranks' sum over `microbatches`, added to what is there."""
        if microbatches != self.channel.size:
            self._scale_unreduced(microbatches / self.channel.size)
        self._microbatches, self._averaged_at = microbatches, self.step
        try:
            yield
        finally:
            self._microbatches = None

    def _next_backward(self) -> str:
        over = f" over {self._microbatches} micro-batches" if self._microbatches else ""
        return f"backward {self.step + 1} of {self.label}{over}"

    def _factor(self) -> float:
        if self._microbatches is None:
            return 1.0
        if self.step != self._averaged_at:
            raise LockstepError(
                "a second backward ran for the last micro-batch of accumulate(). Add the losses "
                "and run one backward for each micro-batch."
            )
        return self.channel.size / self._microbatches

    def _scale_unreduced(self, factor: float) -> None:
        """Multiply the gradients that the next sync will average."""
        for param in self.members.params.values():
            slot = self.plan.slots.get(id(param))
            grad = slot.unreduced() if isinstance(slot, ShardedSlot) else param.grad
            if grad is not None:
                grad.detach().mul_(factor)

    @torch.no_grad()
    def _converse(
        self, what: str | None, now: Round | None, reduce: bool, meeting: Meeting | None = None
    ) -> None:
        if now is None:
            self.notice_failure()
            self.members.follow(self)
            now = self._round = Round(self.plan, None, holding=True)
        try:
            self._complete(now, what, reduce, meeting)
        except BaseException:
            if self._round is not None:
                self._abandon(now)
            raise
        finally:
            self.gate.forced_once &= not reduce

    def _complete(self, now: Round, what: str | None, reduce: bool, met: Meeting | None) -> None:
        channel, following = self.channel, what is None
        for producers in self.plan.producers.values():
            producers.join()
        weights, buffers = self.members.params, self.members.roster.buffers()
        shapes = [(name, shape_of(buffer)) for name, buffer in buffers.items()]
        claims: list[int | None] = []
        if reduce and not following and channel.size > 1:
            claims = [self.guard.claim(weights, self.step + 1), checksum(shapes)]
        meeting, report = self._meet(now, what, claims, 0 if reduce else _NO_REDUCE, met)
        _, same_weights, same_buffers = meeting.agreed
        active = channel.who(not following) if meeting.joined else range(channel.size)

        if meeting.flags & _REPLAN:
            finish.wind_down(report, self.hook)
            self._stale = None
            now.restart(Plan())
            self._replan(first=False, buffers={})
            now.restart(self.plan)
            if reduce:
                _, report = self._meet(now, what and f"{what}, anew", [], 0, None, opening=False)
        if not reduce:
            if not meeting.flags & _REPLAN:
                finish.catch_up(report, self.hook, blank=True)
            self._round = self._stale = None
            now.close(synced=False)
            return

        factor = self._factor()
        if meeting.joined:
            factor = channel.gather(factor)[active[0]]
            factor *= 1 if self.count_joined else channel.size / len(active)
        scales: list[registry.GradScale] = []
        if meeting.joined or (self._microbatches or channel.size) < channel.size:
            scales = self._learn_scales(active[0], idle=now.backward() is None)
        finish.reduce(report, channel, self.hook, factor)
        for scale in scales:
            scale.received()
        if not self.plan.buckets and factor != 1:
            self._scale_unreduced(factor)
        if same_buffers and not channel.alone:
            broadcast(self.transports, buffers.values(), active[0])
        if self.plan.buckets and not self.plan.ordered and not meeting.flags & _REPLAN:
            self.plan.learn_order(channel, now.arrived, active[0])
        now.close(synced=not meeting.flags & _REPLAN)
        for producers in self.plan.producers.values():
            producers.clear()
        self._round = self._stale = None
        self.step += 1
        self.unsynced = False
        channel.check()
        if not same_buffers:
            _, sentence, ranks = first_mismatch(channel, shapes)
            raise OutOfStepError(_BUFFERS.format(self.step, self.label, sentence), ranks)
        if channel.size > 1:
            self.guard.judge(channel, same_weights, weights)

    def _learn_scales(self, source: int, idle: bool) -> list[registry.GradScale]:
        """Tell ranks that ran no backward by what factor the others scaled their loss."""
        found = (registry.info(param).scale for param in self.members.params.values())
        scales = list({id(scale): scale for scale in found if scale is not None}.values())
        if not scales:
            return []
        notes = self.channel.gather([scale.export() for scale in scales])[source]
        for scale, note in zip(scales, notes, strict=True) if idle else ():
            scale.adopt(note)
        return scales if idle else []

    def _meet(
        self,
        now: Round,
        what: str | None,
        claims: Sequence[int | None],
        flags: int,
        met: Meeting | None,
        opening: bool = True,
    ) -> tuple[Meeting, finish.Report]:
        """Meet, unless that has happened as `met`, and learn what each rank has launched."""
        report = finish.Report(self.plan, now.launched, self._stale or 0, following=what is None)
        meeting = met or self.channel.meet(
            what,
            [xxhash.xxh3_64_intdigest(report.mine) if what else None, *claims],
            flags | _REPLAN * self.members.changed(),
            self._number * opening,
        )
        if meeting.joined or not meeting.agreed[0]:
            report.merge(self.channel)
        report.verify(self.channel, self._next_backward())
        return meeting, report

    def _replan(self, first: bool, buffers: Tensors) -> None:
        channel, members = self.channel, self.members
        members.invalidate()
        self.plan = Plan()
        listing = members.listing()
        if first:
            listing = [
                (name, text + _state_of(param))
                for (name, text), param in zip(listing, members.params.values(), strict=True)
            ]
        listing += [(name, f"a buffer, {shape_of(buffer)}") for name, buffer in buffers.items()]
        settings = self._caps, self.guard.policy, self.shards, bool(self.hook)
        listing.append((_SETTINGS, str(settings)))
        what = (
            f"the set-up of {self.label}"
            if self._number
            else "the set-up of a wrapper or optimizer"
        )
        if not channel.meet(what, [checksum(listing)]).agreed[0]:
            _, sentence, ranks = first_mismatch(channel, listing)
            when = f"after step {self.step}" if self.step else "before the first step"
            raise OutOfStepError(_MODELS.format(self.label, when, sentence), ranks)
        if not self._number:
            self._number = channel.enroll(self)
            self.label = f"{self.label} #{self._number}"

        # What needs a gradient on one rank is averaged by all.
        mine = bytes(name in members.trainable for name in members.params)
        joint = channel.union(int.from_bytes(mine, "little"), 8 * len(mine))
        needed = itertools.compress(members.params, joint.to_bytes(len(mine), "little"))
        entries = members.entries(set(needed), sharding=channel.size > 1)
        if channel.size > 1 or self.hook:
            notice_failure = _weakly(self.notice_failure)
            self.plan = Plan.build(entries, self._caps, channel, self.transports, notice_failure)
        for sharder in members.sharders() - {self}:
            self.followers.add(sharder)
            sharder.leaders.add(self)


_SETTINGS = "bucket sizes, on_divergence, sharding and comm hook"
_MODELS = (
    "the ranks do not have the same model in {} {}: {}. Build the same model on every rank, and "
    "make any later change on all of them at the same step."
)
_BUFFERS = (
    "at backward {} of {}, the buffers cannot be copied from the first rank: {}. Pass "
    "broadcast_buffers=False, or name the buffer in the module's _ddp_params_and_buffers_to_ignore."
)


def _state_of(param: torch.Tensor) -> str:
    master = registry.info(param).master is not None
    return " (frozen)" * (not param.requires_grad) + " with an fp32 master" * master


def _match_placements(param: Any) -> None:
    """Lay a DTensor's gradient out like it, finishing any sum that tensor parallelism left open."""
    placements = getattr(param.grad, "placements", None)
    if placements is not None and placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    ref = weakref.WeakMethod(method)
    return lambda: (ref() or type(None))()
