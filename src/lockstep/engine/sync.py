"""The end of a synced backward. In a healthy step it takes one meeting, and no other message."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import xxhash

from lockstep.comm.channel import Meeting
from lockstep.engine import finish
from lockstep.engine.plan import Plan
from lockstep.engine.replan import replan
from lockstep.engine.round import Round
from lockstep.errors import notice
from lockstep.params import registry

if TYPE_CHECKING:
    from lockstep.engine.reducer import Reducer

# A meeting's flags.
_REPLAN = 1
_NOT_AVERAGING = 2
_SHARED = 4  # Parameters that another wrapper averages have local gradients.
_WIDE = 8  # Whole gradients hold an earlier mean: see Note [Precision].
_LOSSES_SHIFT = 4  # `Schedule.own_loss` takes the bits from here on.


def is_averaging(meeting: Meeting) -> bool:
    """Whether the ranks that began `meeting` are about to average, not just to update a plan."""
    return not meeting.flags & _NOT_AVERAGING


class Sync:
    """One pass through the protocol.

    Args:
        averaging: If false, only settle what is in flight and bring the plan up to date.
        following: Under `Join`, the meeting in which the other ranks began it.
    """

    def __init__(
        self,
        reducer: "Reducer",
        now: Round,
        averaging: bool = True,
        following: Meeting | None = None,
    ) -> None:
        self._reducer, self._now, self._following = reducer, now, following
        self._channel = reducer.channel
        self._averaging = is_averaging(following) if following else averaging
        self._what = reducer.next_backward() if self._averaging else f"an update of {reducer.label}"

    @torch.no_grad()
    def run(self) -> None:
        """Meet the other ranks, and leave the mean in the gradients."""
        try:
            with self._channel.lock:
                self._run()
        finally:
            self._reducer.listener.abandon()  # Unless `_close` has been reached.
            self._reducer.gate.forced_once &= not self._averaging

    def _run(self) -> None:
        reducer, channel, now = self._reducer, self._channel, self._now
        for producers in reducer.plan.producers.values():
            producers.join()
        now.look_back()
        if self._averaging and not now.holding and (reducer.plan.on_gpu or reducer.hook):
            now.flush(reducer.hook)
        completes = self._averaging and reducer.schedule.last
        weights = reducer.members.params
        claims: list[int | None] = []
        if completes and channel.size > 1 and not self._following:
            claims = [reducer.guard.claim(weights, reducer.step + 1)]
            claims += reducer.buffers.checksums(first=reducer.step == 0)
        meeting, report = self._meet(claims, opening=True)
        same_use, same_weights, *same_buffers = meeting.agreed
        collectives = reducer.collectives
        if not same_use and collectives.seen_in and reducer.plan.on_gpu and not reducer.hook:
            collectives.uneven = True  # See Note [The model's collectives].
            notice(
                f"{reducer.label} has collectives of its own, and its ranks use different "
                "parameters. To rule out a deadlock, gradients are now averaged after backward, "
                "without overlap."
            )
        if self._averaging:
            reducer.schedule.check_losses(meeting.flags >> _LOSSES_SHIFT, self._what)
        for sharer in reducer.sharers() if meeting.flags & _SHARED else ():
            if (theirs := sharer.listener.round) is not None:
                theirs.called = True
        active = channel.who(not self._following) if meeting.joined else range(channel.size)

        replanned = bool(meeting.flags & _REPLAN)
        if replanned:
            finish.wind_down(report, reducer.hook, reducer.schedule)
            reducer.listener.stale = None
            now.restart(Plan())
            replan(reducer, first=False, buffers={})
            now.restart(reducer.plan)
            _, report = self._meet([], opening=False)
        if self._averaging:
            self._average(report, active, bool(meeting.flags & _WIDE))
            if reducer.plan.buckets and not reducer.plan.ordered and not replanned:
                reducer.plan.learn_order(channel, now.arrived, active[0])
        else:
            finish.catch_up(report, reducer.hook, blank=True)
        self._close(learn=self._averaging and not replanned)
        if not completes:
            return

        reducer.step += 1
        reducer.listener.unsynced, reducer.listener.detour = False, None
        reducer.take_stock()
        if reducer.join is not None:
            reducer.join.after_sync(reducer)
        if channel.size > 1:
            pending = bool(reducer.gate.pending)
            reducer.buffers.follow(same_buffers, channel, reducer.transports, active[0], pending)
        reducer.guard.judge(channel, same_weights, weights)
        reducer.copies.check(reducer.group, weights, reducer.step, self._what)
        channel.check()

    def _meet(self, claims: Sequence[int | None], opening: bool) -> tuple[Meeting, finish.Report]:
        """Meet, and learn what each rank has launched and holds."""
        reducer, following = self._reducer, self._following is not None
        stale = reducer.listener.stale or 0
        report = finish.Report(reducer.plan, self._now.launched, stale, following)
        if self._following:
            meeting = self._following if opening else self._channel.meet(None)
        else:
            flags = _NOT_AVERAGING * (not self._averaging) | _REPLAN * self._now.outdated
            flags |= _WIDE * (
                not reducer.hook and reducer.precision.adds_to_a_mean(reducer.whole_params())
            )
            flags |= _SHARED * any(
                sharer.listener.unsynced and any(param.grad is not None for param in params)
                for sharer, params in reducer.sharers().items()
            )
            meeting = self._channel.meet(
                self._what if opening else f"{self._what}, with new buckets",
                [xxhash.xxh3_64_intdigest(report.mine), *claims],
                flags | reducer.schedule.own_loss << _LOSSES_SHIFT,
                reducer.number * opening,
            )
        if meeting.joined or not meeting.agreed[0]:
            report.merge(self._channel)
        report.verify(self._channel, self._what)
        return meeting, report

    def _average(self, report: finish.Report, active: Sequence[int], wide: bool) -> None:
        reducer, channel, schedule = self._reducer, self._channel, self._reducer.schedule
        if reducer.streams is not None and schedule.microbatches is None:
            notice(
                "a backward outside accumulate() depends on the number of ranks, even with "
                "reproducible=True."
            )
        factor, someone_idle = schedule.factor(), reducer.someone_idles()
        if len(active) < channel.size:
            factor, someone_idle = channel.gather(factor)[active[0]], True
            factor *= 1 if reducer.count_joined else channel.size / len(active)
            if reducer.join is not None and not self._following:
                reducer.join.make_up_for_joined(reducer, channel.size / len(active) - 1)
        scales = self._learn_scales(active[0]) if someone_idle else []
        precision = reducer.precision
        keep_wide = wide or precision.keeps_means_wide
        if wide and channel.size > 1 and not precision.in_order:
            notice(
                "several synced backwards add to the same half-precision gradients, so the later "
                "ones reduce in fp32, without overlap. Use accumulate() or no_sync()."
            )
        for bucket in reducer.plan.buckets if keep_wide else ():
            bucket.prepare = lambda p, grad: (
                precision.widen(p, grad) if precision.keeps(p) else None
            )
        finish.reduce(report, channel, reducer.hook, factor, wide)
        if not reducer.plan.buckets:
            for param, grad in reducer.unreduced() if keep_wide else ():
                precision.widen(param, grad)
            if factor != 1:
                reducer.scale_unreduced(factor)
        if schedule.last:
            precision.narrow(keep_for_masters=keep_wide)
            precision.end_sync()
        if reducer.plan.norms is not None and schedule.last:
            reducer.plan.norms.forget_edits()
            reducer.plan.norms.measure()
        for scale in scales:
            scale.received()
        schedule.used = True

    def _learn_scales(self, source: int) -> list[registry.GradScale]:
        """Tell ranks that ran no backward how the others scaled their loss; return those told."""
        if not (scales := self._reducer.members.scales()):
            return []
        notes = self._channel.gather([scale.export() for scale in scales])[source]
        if self._now.backward() is not None:
            return []
        for scale, note in zip(scales, notes, strict=True):
            scale.adopt(note)
        return scales

    def _close(self, learn: bool) -> None:
        listener = self._reducer.listener
        listener.round = listener.stale = None
        self._now.close(synced=learn)
        for producers in self._reducer.plan.producers.values():
            producers.clear()
