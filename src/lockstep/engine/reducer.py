"""The reducer: it hears of each gradient, and leaves the mean over ranks when a backward ends.

One serves each wrapper, and one each sharded optimizer, for the parameters that no wrapper has. It
alone writes the state of a backward, which `autograd` drives through four calls:

    pre_backward -> grad_ready, for each gradient -> post_backward, or abort

In between, full buckets are launched without waiting for any rank. `post_backward` then takes one
control all-reduce (Note [Control all-reduce]), and `reconcile` says what is left to do.
"""

import contextlib
import dataclasses
import enum
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import xxhash

from lockstep import _torch
from lockstep.comm.channel import Channel, Consensus, channel_of
from lockstep.comm.connect import Transports
from lockstep.engine import planning, reconcile
from lockstep.engine.accumulation import AccumulationState
from lockstep.engine.buckets import CommHook, Pass, State, SumInOrder
from lockstep.engine.buffers import BufferSync
from lockstep.engine.forecast import NEVER, Forecast
from lockstep.engine.modes import Join, Shards
from lockstep.engine.monitor import Monitor
from lockstep.engine.plan import Plan
from lockstep.engine.precision import Precision
from lockstep.engine.reconcile import Goal, Report
from lockstep.engine.sync_policy import SyncPolicy
from lockstep.engine.user_collectives import UserCollectives
from lockstep.errors import LockstepError, notice
from lockstep.guard.compare import Sample, require_same_model
from lockstep.guard.copies import CopiesGuard
from lockstep.guard.replicas import ReplicaGuard
from lockstep.params import ownership, registry
from lockstep.params.parameter_set import ParameterSet, Tensors
from lockstep.record.inputs import Batch

_IN_FLIGHT = 2  # Sharded buckets that may hold GPU memory while another one is filled.
_AUDIT_EVERY = 256  # Synced backwards. See `Bucket.launch`.

# Flags of the control all-reduce.
_REPLAN = 1
_NOT_AVERAGING = 2
_SHARED = 4  # Parameters that another wrapper averages have local gradients.
_WIDE = 8  # Whole gradients hold an earlier mean: see Note [Precision].
_SCALES_SHIFT = 4  # The loss scales of `AccumulationState` take the bits from here on.

_serials = itertools.count()


class Phase(enum.Enum):
    OVERLAPPING = enum.auto()  # Buckets are launched as they fill.
    HOLDING = enum.auto()  # They wait for the control all-reduce.
    SYNCING = enum.auto()


@dataclasses.dataclass(eq=False)
class BackwardState:
    """One backward's part in a reducer, or a sync that no backward belongs to."""

    phase: Phase
    how: Pass
    has_failed: Callable[["BackwardState"], bool] | None  # None without a backward.
    tasks: set[int] = dataclasses.field(default_factory=set)  # Autograd's ids, nested ones too.
    reached: set[bool] = dataclasses.field(default_factory=set)  # See `SyncPolicy.syncs`.
    arrived: list[int] = dataclasses.field(default_factory=list)  # Ids of parameters, in order.
    batches: list[Batch] = dataclasses.field(default_factory=list)  # Only for a record.
    certain: bool = False  # Whether it was sure to sync, when it last reached an output.
    launched: int = 0
    in_flight_limit: int = NEVER


class Reducer:
    """Averages the gradients of a set of parameters over a process group.

    Making one is local. Unless `replan` is called, the first synced backward sets up.
    """

    def __init__(
        self,
        kind: str,
        params: ParameterSet,
        settings: planning.Settings,
        buffers: BufferSync | None = None,
        rng: Any = None,
        monitor: Monitor | None = None,
    ) -> None:
        self.label, self.params, self.settings = kind, params, settings
        self.buffers, self.rng = buffers, rng  # `rng` is what `reproducible=True` seeds from.
        self.of_optimizer = settings.shard_grads is not None
        self.order = self.of_optimizer, next(_serials)  # One backward's reducers sync in this one.
        self.op_id = 0  # On the channel, once it has been set up with its peers.
        self.policy = SyncPolicy()
        self.guard = ReplicaGuard(settings.on_divergence)
        self.monitor, self.feed = monitor, monitor.feed if monitor else None
        self.guard.is_comparing |= self.feed is not None
        self.copies_guard = CopiesGuard(settings.on_divergence)
        self.hook: CommHook | None = None
        self.join: Join | None = None
        self.shards: Shards | None = None
        self.lock = threading.RLock()  # Each device has an autograd thread of its own.
        # A sharded optimizer's reducer syncs when the wrappers of its other parameters do.
        self.leaders: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self.followers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self.plan, self._forecast = Plan(), Forecast([])
        self.state: BackwardState | None = None
        self.accumulation = AccumulationState(settings.ranks)
        self.step = 0  # Synced backwards so far.
        self.backwards = 0  # All that have ended, synced or not.
        self.accumulations = 0  # Those that have added to gradients.
        # If the model has been differentiated since the last sync with nothing added to `.grad`:
        # each gradient as it was then, weakly and with its version, by the id of its parameter.
        self.differentiated: dict[int, tuple[weakref.ref[torch.Tensor], int]] | None = None
        self.weight_versions = 0  # At the last sync, if a sharded optimizer steps any weight.
        self.averaged: set[int] = set()  # Ids of those that it left a whole gradient, likewise.
        self.precision = Precision(
            params, settings.reduce_dtype, settings.ranks, settings.reproducible
        )
        self._stale: int | None = None  # How many buckets a failed backward had launched.
        self._unsynced = False
        params.serve(self)

    @functools.cached_property
    def channel(self) -> Channel:
        """The group's control channel."""
        return channel_of(self.settings.group, f"the set-up of {self.label}")

    @functools.cached_property
    def transports(self) -> Transports:
        """This reducer's own transports."""
        return Transports(self.channel)

    @functools.cached_property
    def user_collectives(self) -> UserCollectives:
        """Whether the model communicates by itself."""
        return UserCollectives(self.channel.ranks)

    @property
    def watches_collectives(self) -> bool:
        """Whether that matters. See Note [The model's collectives]."""
        return bool(self.plan.producers or self.join) and not self.channel.alone

    # A backward

    def pre_backward(
        self,
        has_failed: Callable[[BackwardState], bool] | None,
        hold: bool = False,
        will_accumulate: Callable[[torch.Tensor], bool] = _torch.will_accumulate,
    ) -> BackwardState:
        """A backward has reached this reducer. With `hold`, buckets wait for its end."""
        registry.wait_for_weights()
        self.params.refresh()
        if self.shards:
            self.shards.pre_backward()
        plan, accumulation = self.plan, self.accumulation.current
        if not (self.settings.reproducible and accumulation.microbatches):  # Those are set aside.
            self.precision.begin_backward()
        if self.shards:
            self.shards.expect(self.policy.syncs((), final=True))
        wide_shards = self.precision.many_means or self.precision.counts_in_fp16(accumulation)
        how = Pass(accumulation, accumulation.factor, self.hook, wide_shards)
        if self.feed:
            self.feed.before_backward(self.accumulation.index, accumulation.ranks)
            how = how._replace(on_launch=self.feed.add_local)
        holding = self._must_hold()
        state = BackwardState(Phase.HOLDING if holding else Phase.OVERLAPPING, how, has_failed)
        early = has_failed and not (holding or hold or self.is_outdated)
        counts = self._forecast.counts(will_accumulate) if early else itertools.repeat(NEVER)
        for bucket, count in zip(plan.buckets, counts, strict=False):
            bucket.waiting = count
        if plan.norms and plan.producers and self._may_wait_in_backward():
            state.in_flight_limit = _IN_FLIGHT
        if self.watches_collectives:
            self.user_collectives.begin("backward")
        if self.op_id:
            self.channel.what = self._next_backward()
        state.certain, self.state = self.policy.syncs((), final=False), state
        return state

    def output_reached(self, syncs: bool, batch: Batch | None) -> None:
        """It has reached an output of a forward that asks for a sync, or that does not."""
        assert self.state is not None
        self.state.reached.add(syncs)
        self.state.batches += [batch] if batch else []
        self.state.certain = self.policy.syncs(self.state.reached, final=False)
        if self.shards:
            self.shards.expect(self.state.certain)

    def grad_ready(self, param: torch.Tensor) -> None:
        """Autograd has added to `param.grad`, on the current stream. Under `lock`."""
        key = id(param)
        self.state.arrived.append(key)  # type: ignore[union-attr]
        if (bucket := self.plan.bucket_of.get(key)) is not None:
            if bucket.producers.current() not in bucket.producers.streams:
                bucket.producers.add_current()
            bucket.waiting -= 1
            if bucket.waiting <= 0:
                if bucket.state is State.LAUNCHED:
                    bucket.state = State.LATE
                self._launch_full_buckets()

    def post_backward(self, syncs: bool) -> bool:
        """The backward has ended. Returns whether the `sharers` have to sync too."""
        state = self.state
        assert state is not None
        try:
            if self.watches_collectives:
                self.user_collectives.end("backward")
            if state.arrived or syncs:
                self.accumulation.end_backward(self.label, syncs)
                if self.feed:
                    self.feed.add_inputs(state.batches, self.accumulation.index)
            self.backwards += bool(syncs or state.arrived or state.reached)
            self.accumulations += bool(state.arrived)
            if syncs:
                with _torch.profiled("lockstep::sync_gradients"):
                    return self._sync(state, Goal.AVERAGE)
            self._close()
            if state.arrived and self.precision.end_local_backward(state.how.accumulation):
                for param, grad in self.local_gradients() + self.params.unaveraged_gradients():
                    self.precision.widen(param, grad)
                if self.shards:
                    self.shards.end_backward()  # It watches those gradients, which have moved.
            return False
        finally:
            self.abort()  # Unless it has been closed.

    @torch.no_grad()
    def abort(self) -> None:
        """The backward has failed. Remember what it left in flight.

        A rank may learn of that at once or much later, and must do the same either way.
        """
        if (state := self.state) is None:
            return
        would_sync = bool(state.launched) or state.certain
        overlapping = state.phase is Phase.OVERLAPPING and not self.hook
        if overlapping and self.plan.producers and would_sync:
            # Peers that failed later have launched more. Their kernels would spin until the next
            # backward, and hang them in `empty_cache()` or anything else that waits for the GPU.
            with contextlib.suppress(RuntimeError):  # The next control all-reduce sees to it.
                for index, bucket in enumerate(self.plan.buckets[: self.plan.overlapping]):
                    if index == state.launched:
                        bucket.launch(state.how, zeros=True)
                        state.launched += 1
                    bucket.discard()
        if would_sync:
            self._stale = max(self._stale or 0, state.launched)
        self._close(failed=True)

    def notice_failure(self) -> None:
        """Abort a backward that has failed, but that a GPU's autograd thread has not dropped."""
        if self.state is not None:
            with self.lock:
                if (state := self.state) and state.has_failed and state.has_failed(state):
                    self.abort()

    def _must_hold(self) -> bool:
        """Whether no rank launches early, because that might be of no use or get no answer."""
        plan, hook = self.plan, self.hook
        if self._stale is not None or not self.policy.syncs([True], False):
            return True
        if self.join or self.leaders or self._rank_idles() or self.accumulation.microbatch_done:
            return True
        if hook:
            return not hook.overlaps or self.is_outdated
        if self.watches_collectives and (self.user_collectives.uneven or not plan.learned):
            return True
        return self._adds_to_a_mean()

    def _may_wait_in_backward(self) -> bool:
        """Whether a stream may wait for a bucket then. Two reducers that did could deadlock."""
        if self.watches_collectives and self.user_collectives.seen_in and not self.hook:
            return False
        if self.shards:  # Theirs are collectives of the model's too.
            return False
        peers = [p for p in self.channel.participants.values() if isinstance(p, Reducer)]
        return not any(p is not self and p.plan.norms and not p.leaders for p in peers)

    def _launch_full_buckets(self) -> None:
        state, buckets = self.state, self.plan.buckets
        assert state is not None
        if not self.policy.syncs(state.reached, final=False):
            return
        audit = self.step < 2 or self.step % _AUDIT_EVERY == 0
        with torch.no_grad():  # For `create_graph=True`.
            while state.launched < self.plan.overlapping and buckets[state.launched].waiting <= 0:
                buckets[state.launched].launch(state.how, audit=audit)
                state.launched += 1
                if state.launched > state.in_flight_limit:
                    oldest = buckets[state.launched - state.in_flight_limit - 1]
                    if oldest.reduction.consumes and oldest.flat.is_cuda:  # The host must not wait.
                        oldest.finish(b"", state.how)

    def _close(self, failed: bool = False) -> None:
        state, self.state = self.state, None
        self._unsynced |= bool(state and state.arrived)
        for bucket in self.plan.buckets:
            bucket.end(failed)
        if self.shards:
            self.shards.end_backward()

    # The sync: collectives from here on

    def sync(self, goal: Goal = Goal.AVERAGE, following: Consensus | None = None) -> None:
        """Average the gradients as they are."""
        self.notice_failure()
        try:
            with _torch.profiled("lockstep::sync_gradients"):
                self._sync(self.pre_backward(None), goal, following)
        finally:
            self.abort()

    def update_plan(self) -> None:
        """Bring the plan up to date now, without averaging anything."""
        self.sync(Goal.CATCH_UP)

    def _follow(self, consensus: Consensus) -> None:
        """Under `Join`, add zeros to what the other ranks began with `consensus`."""
        goal = Goal.CATCH_UP if consensus.flags & _NOT_AVERAGING else Goal.AVERAGE
        for param in self.params.owned.values() if goal is Goal.AVERAGE else ():
            param.grad = None
        self.sync(goal, consensus)

    @torch.no_grad()
    def _sync(self, state: BackwardState, goal: Goal, following: Consensus | None = None) -> bool:
        channel, averaging = self.channel, goal is Goal.AVERAGE
        completes = averaging and self.accumulation.current.last
        what = self._next_backward() if averaging else f"an update of {self.label}"
        self.policy.forced_once &= not averaging
        written_late = self._launch_the_rest(state, averaging)
        if averaging and self.shards:
            self.shards.reduce_the_rest()
        checksums: list[int | None] = []
        if completes and channel.size > 1 and not (following or self.settings.of_experts):
            checksums = [self.guard.checksum(self.params.owned, self.step + 1)]
            checksums += self.buffers.checksums(first=not self.step) if self.buffers else []

        with channel.lock:
            consensus, report = self._agree(state, what, checksums, goal, following)
            same_reports, same_weights, *same_buffers = consensus.agreed
            if not same_reports and self.plan.producers and not self.hook:
                self.user_collectives.ranks_differed(self.label)
            if averaging:
                self.accumulation.add_scales(consensus.flags >> _SCALES_SHIFT, what)
            active = channel.ranks_where(not following) if consensus.joined else range(channel.size)
            if replanned := consensus.flags & _REPLAN:
                self._retire_plan(state, report)
                self.replan()
                again = f"{what}, with new buckets"
                _, report = self._agree(state, again, [], goal, following, opening=False)
            if averaging:
                self._average(state, report, active, wide=bool(consensus.flags & _WIDE))
            else:
                self._execute(state, report, goal, state.how)
            self._stale = None
            self._close()
            if averaging and not replanned:
                self._learn(state, written_late, active[0])
            if averaging and self.shards:
                self.shards.sync_experts()
            if completes:
                self._report_to_monitor(state, same_weights, following is None)
                self._complete_step(what, same_weights, same_buffers, active[0])
        return bool(consensus.flags & _SHARED)

    def _launch_the_rest(self, state: BackwardState, averaging: bool) -> list[int]:
        """Returns the ids of the parameters whose gradients were written after their launch."""
        plan, written = self.plan, list[int]()
        overlapped, state.phase = state.phase is Phase.OVERLAPPING, Phase.SYNCING
        for producers in plan.producers:
            producers.join()
        for bucket in plan.buckets[: state.launched]:
            if late := bucket.written_since():
                bucket.state = State.LATE
                written += map(id, late)
        # A peer that has launched them may be unable to come to the control all-reduce: while its
        # kernel waits for ours, its host blocks on anything that waits for the GPU.
        if averaging and overlapped and (plan.producers or self.hook):
            for bucket in plan.buckets[state.launched : plan.overlapping]:
                bucket.launch(state.how, zeros=self.is_outdated)
                state.launched += 1
        return written

    def _agree(
        self,
        state: BackwardState,
        what: str,
        checksums: Sequence[int | None],
        goal: Goal,
        following: Consensus | None,
        opening: bool = True,
    ) -> tuple[Consensus, Report]:
        """The control all-reduce. Reports are sent whole only if their checksums differ."""
        channel, plan = self.channel, self.plan
        own = plan.report(state.launched, self._stale or 0, self.is_outdated, bool(following))
        report, data = own, own.to_bytes()
        if following:
            consensus = following if opening else channel.control_all_reduce(None)
        else:
            flags = _NOT_AVERAGING * (goal is not Goal.AVERAGE) | _REPLAN * self.is_outdated
            flags |= _WIDE * self._adds_to_a_mean() | self.accumulation.own_scale << _SCALES_SHIFT
            for sharer, params in self.sharers().items():
                flags |= _SHARED * (sharer.is_unsynced and any(p.grad is not None for p in params))
            checksums = [xxhash.xxh3_64_intdigest(data), *checksums]
            consensus = channel.control_all_reduce(what, checksums, flags, self.op_id * opening)
        if consensus.joined or not consensus.agreed[0]:
            report = own.like(channel.all_reduce_bytes(data))
        plan.refuse_conflicts(own, report, channel, what)
        if following:
            plan.follow(report)
        return consensus, report

    def _average(
        self, state: BackwardState, report: Report, active: Sequence[int], wide: bool
    ) -> None:
        channel, precision, how = self.channel, self.precision, state.how
        if self.settings.reproducible and how.accumulation.microbatches is None:
            notice(
                "a backward outside accumulate() depends on the number of ranks, even with "
                "reproducible=True."
            )
        if some_have_joined := len(active) < channel.size:
            factor = channel.broadcast(how.factor, active[0])
            factor *= self.join.before_average(len(active)) if self.join else 1
            how = how._replace(factor=factor)
        idle_scales = []
        if (some_have_joined or self._rank_idles()) and (scales := self.params.scales()):
            # A rank that ran no backward has to be told how the others scaled their loss.
            exported = channel.broadcast([scale.export() for scale in scales], active[0])
            idle_scales = [] if state.has_failed else scales
            for scale, theirs in zip(idle_scales, exported, strict=False):
                scale.adopt(theirs)
        keep_wide = precision.keeps_means_wide(wide) or precision.counts_in_fp16(how.accumulation)
        how = how._replace(widen=precision.widen_for_master) if keep_wide else how
        self._execute(state, report, Goal.AVERAGE, how, wide)
        if not self.plan.buckets and (keep_wide or how.factor != 1):  # There is one rank.
            for param, grad in self.local_gradients():
                if keep_wide:
                    precision.widen(param, grad)
                grad.mul_(how.factor)
        if how.accumulation.factor != 1 and not self.settings.reproducible:
            # They are not averaged, but their micro-batches weigh as much as the rest.
            for _, grad in self.params.unaveraged_gradients():
                grad.mul_(how.accumulation.factor)
        if how.accumulation.last:
            precision.end_sync(keep_wide)
            if self.plan.norms:
                self.plan.norms.after_backward()
        for scale in idle_scales:
            scale.received()

    def _execute(
        self, state: BackwardState, report: Report, goal: Goal, how: Pass, wide: bool = False
    ) -> None:
        started = max(state.launched, self._stale or 0)
        steps = reconcile.reconcile(started, report, self.plan.traits(bool(self.hook), wide), goal)
        self.plan.execute(steps, report, how, self.channel)

    def _learn(self, state: BackwardState, written_late: list[int], source: int) -> None:
        self._forecast.learn(state.arrived, written_late)
        if self.plan.buckets and not self.plan.learned:
            self.plan = self.plan.in_order_of(state.arrived, self.channel, source)
            self._forecast.regroup([bucket.params for bucket in self.plan.buckets])

    def _report_to_monitor(self, state: BackwardState, same_weights: bool, active: bool) -> None:
        """It comes before the guard's report, so that the step that raises is in the record."""
        if self.monitor is None:
            return
        channel, step = self.channel, self.step + 1
        full_share = active and state.how.accumulation.gives_a_full_share(channel.rank)
        lap = self.monitor.lap(channel, self.bytes_sent, full_share)
        self.monitor.timeline.compare_ranks(channel, step)
        if self.feed and self.feed.wants_the_step():
            sample = self.guard.sample_of(self.params.owned, step)
            disputed = None if same_weights else self.guard.offered
            shards = self.shards.sources() if self.shards else []
            self.feed.end_step(channel, self.plan, shards, sample, disputed, state.arrived, lap)

    def _complete_step(
        self, what: str, same_weights: bool, same_buffers: Sequence[bool], source: int
    ) -> None:
        self.step, self._unsynced, self.differentiated = self.step + 1, False, None
        for producers in self.plan.producers:
            producers.clear()
        if self.plan.layouts:  # A sharded optimizer will ask what has happened since.
            self.weight_versions = self.params.versions()
            self.averaged = {id(param) for param in self.plan.whole if param.grad is not None}
        if self.join:
            self.join.after_sync()
        if self.buffers and self.channel.size > 1:
            pending = bool(self.policy.pending_forwards)
            self.buffers.follow(same_buffers, self.channel, self.transports, source, pending)
        self.guard.report(self.channel, same_weights, self.params.owned)
        self.copies_guard.check(self.settings.group, self.params.owned, self.step, what)
        if self.shards:
            self.shards.verify(self.step, what)
        self.channel.check()

    # The plan

    @property
    def is_outdated(self) -> bool:
        """Whether the plan does not fit the parameters, as of their last `refresh`."""
        return self.plan.specs is not self.params.specs

    def set_comm_hook(self, hook: CommHook) -> None:
        """Have `hook` reduce the buckets. Local."""
        self.hook = hook
        if not self.plan.buckets:  # One rank has made none.
            self.plan = Plan()

    def _retire_plan(self, state: BackwardState, report: Report) -> None:
        if state.how.accumulation.microbatches and self.plan.has_ordered_sums(report):
            raise LockstepError(
                "the model changed inside accumulate(), which reproducible=True cannot follow. "
                "Make the change between steps."
            )
        self._execute(state, report, Goal.RETIRE, state.how)
        self._stale, state.launched = None, 0

    def replan(self, first_buffers: Tensors | None = None) -> None:
        """Check that the ranks have the same model, and make the plan. A collective."""
        channel, params, hooked = self.channel, self.params, bool(self.hook)
        self.plan, self._forecast = Plan(), Forecast([])
        listing = planning.listing(params, self.settings, hooked, first_buffers)
        require_same_model(channel, listing, self.label, self.step, bool(self.op_id))
        if not self.op_id:
            self.op_id = channel.register(self)
            self.label += f" #{self.op_id}"
            if self.monitor:
                self.monitor.connect(channel)
        settle = weakref.WeakMethod(self.notice_failure)
        self.plan = planning.build(params, self.settings, channel, self.transports, hooked, settle)
        self._forecast = Forecast([bucket.params for bucket in self.plan.buckets])
        if self.plan.producers and self.guard.is_comparing:
            Sample(params.owned)  # Loading its kernel later could wait behind a bucket in flight.
        for sharder in set(map(ownership.sharder, params.owned.values())) - {self, None}:
            self.followers.add(sharder)
            sharder.leaders.add(self)

    # Between backwards. All local.

    def before_forward(self) -> None:
        """The module is about to run. Buffers that waited for that take the first rank's values."""
        self.notice_failure()
        if self.buffers and not self.policy.pending_forwards:
            self.buffers.write_deferred(scratch_too=True)

    def before_step(self, weights: Collection[int], groups: Sequence[dict[str, Any]]) -> None:
        """An optimizer with these `groups` is about to step the parameters with these ids."""
        if self.shards:
            self.shards.before_step(groups)
        self.precision.stepped(weights)
        self.policy.pending_forwards.clear()
        if self.buffers:
            self.buffers.write_deferred(scratch_too=False)

    def record_differentiation(self) -> None:
        """The model is being differentiated by `autograd.grad` or `torch.func`."""
        if self.differentiated is None:
            grads = {id(p): p.grad for p in self.params.owned.values() if p.grad is not None}
            self.differentiated = {k: (weakref.ref(g), _torch.version(g)) for k, g in grads.items()}

    def forget_sums(self) -> None:
        """Drop what `reproducible=True` has added up, as `accumulate()` may have been left."""
        self.accumulation.summed_scales = 0
        for bucket in self.plan.buckets:
            if isinstance(bucket.reduction, SumInOrder):
                bucket.reduction.forget()

    @property
    def bytes_sent(self) -> int:
        """Since it was made."""
        own = sum(transport.bytes_sent for transport in self.transports.values())
        return own + (self.shards.bytes_sent if self.shards else 0)

    @property
    def is_unsynced(self) -> bool:
        """Whether a backward has added to the gradients since the last sync."""
        return bool(self._unsynced or (self.state and self.state.arrived))

    @property
    def is_repeatable(self) -> bool:
        """Whether gradients that are means already come through another sync unchanged."""
        return not (self.hook or self.settings.reproducible or self.join)

    def local_gradients(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The parameters that have a gradient for the next sync to average, each with that."""
        grads = {id(param): param.grad for param in self.params.owned.values()}
        for bucket in self.plan.buckets:
            grads.update(zip(map(id, bucket.params), bucket.gradients(), strict=True))
        params = self.params.owned.values()
        return [(param, grad) for param in params if (grad := grads[id(param)]) is not None]

    def active_followers(self) -> list["Reducer"]:
        """The followers that have parameters of their own, in the order that they sync in."""
        for follower in self.followers:
            if follower.params.owners_changed():
                follower.params.refresh()
        return sorted((f for f in self.followers if f.params.owned), key=lambda f: f.order)

    def sharers(self) -> dict["Reducer", list[torch.Tensor]]:
        """Newer wrappers, over these ranks or fewer, that average some of its parameters."""
        found: dict[Reducer, list[torch.Tensor]] = {}
        for param in self.params.shared if self.params.owned and not self.of_optimizer else ():
            if param.requires_grad and (owner := ownership.owner(param)):
                found.setdefault(owner, []).append(param)
        ranks = set(self.channel.ranks) if found else set()
        return {r: params for r, params in found.items() if ranks.issuperset(r.channel.ranks)}

    def _next_backward(self) -> str:
        what = f"backward {self.step + 1} of {self.label}"
        current = self.accumulation.current
        return (
            f"{what} over {current.microbatches} micro-batches{current.origin}"
            if current.microbatches
            else what
        )

    def _rank_idles(self) -> bool:
        return self.accumulation.current.leaves_a_rank_idle(self.settings.reproducible)

    def _adds_to_a_mean(self) -> bool:
        whole = self.plan.whole if self.plan.buckets else self.params.owned.values()
        return not self.hook and self.precision.adds_to_a_mean(whole)
