"""A reducer's ear on autograd: where a backward begins, what it reaches, and how it ends."""

import contextlib
import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch

from lockstep import _torch
from lockstep.engine import backward
from lockstep.engine.precision import HALVES
from lockstep.engine.round import Round
from lockstep.engine.snapshot import Snapshot
from lockstep.engine.sync import Sync
from lockstep.errors import LockstepError
from lockstep.params import registry

if TYPE_CHECKING:
    from lockstep.engine.reducer import Reducer

_AUDIT_EVERY = 256  # Synced backwards.


class Listener:
    """Keeps a `Round` while a backward runs, and syncs at its end if it should."""

    def __init__(self, reducer: "Reducer") -> None:
        self._owner = weakref.ref(reducer)
        self._lock = threading.RLock()  # Each device has an autograd thread of its own.
        self.round: Round | None = None
        self.stale: int | None = None  # How many buckets an abandoned backward had launched.
        self.backwards = 0  # How many have ended, synced or not.
        self.accumulations = 0  # How many of them added to gradients.
        # The gradients as they were when the model was differentiated with nothing added to them.
        # None if that has not happened since the last sync.
        self.detour: Snapshot | None = None
        self.unsynced = False  # Whether gradients have come since the last sync.

    def before_forward(self) -> None:
        """A forward is about to run."""
        if (reducer := self._owner()) is None or _torch.backward_id() != -1:
            return  # Activation checkpointing repeats a forward, which must see the same buffers.
        if not reducer.gate.pending:
            reducer.buffers.write_deferred(scratch_too=True)
        if reducer.join is not None:
            reducer.join.before_forward(reducer)
        if _watches_collectives(reducer):
            reducer.collectives.begin("forward")

    def saw_output(self, output: object) -> None:
        """A forward has returned `output`."""
        if (reducer := self._owner()) and _watches_collectives(reducer):
            reducer.collectives.end("forward")
        if torch.is_grad_enabled() and reducer:
            if self.round is not None:
                self.notice_failure()
            if _torch.inside_torch_func():
                self._note_detour(reducer)
            params = reducer.members.glimpse(reducer)
            if any(param.requires_grad for param in params.values()):
                reducer.gate.mark(output, self._on_output)

    def on_gradient(self, reducer: "Reducer", param: torch.Tensor) -> None:
        """Autograd has added to `param.grad`."""
        with self._lock:
            now, task = self.round, _torch.backward_id()
            if now is None or now.task != task:
                if _torch.inside_compiled_autograd():
                    return self._refuse_compiled_autograd(reducer)
                now = self._enter(reducer)
            now.touched = self.unsynced = True
            if reducer.members.has_dtensors:
                _match_placements(param)
            slot = reducer.plan.slots.get(id(param))
            if slot is None:
                return
            if _torch.has_other_gradient_hooks(param):
                # The user's hook may run after this one and edit the gradient, so it cannot leave.
                if _may_launch(reducer, now):
                    now.advance(reducer.hook, reducer.schedule)
                now.count(slot, task)
            elif now.count(slot, task) and _may_launch(reducer, now):
                now.advance(reducer.hook, reducer.schedule)

    def notice_failure(self) -> None:
        """If the last backward did not reach its end, remember what it left in flight."""
        # A GPU's autograd thread may be late to drop that backward, or be in `_on_failure` now.
        with self._lock:
            if (now := self.round) is not None:
                outside = _torch.backward_id() == -1
                owner = now.backward()
                if owner is None or owner.ended or (outside and not _torch.backwards_running()):
                    self._give_up(now, run_out=now.launched > 0)

    def _refuse_compiled_autograd(self, reducer: "Reducer") -> None:
        self.unsynced = True
        if reducer.schedule.ranks > 1 and reducer.gate.verdict(set(), final=True):
            raise LockstepError(
                f"{reducer.label} does not support compiled autograd, which never says when a "
                "backward has ended, so the gradients would stay local. Switch it off; "
                "torch.compile by itself works, inside or outside the wrapper."
            )

    def abandon(self) -> None:
        """Give up the open round, if there is one."""
        now, self.round = self.round, None
        if now is not None:
            self.stale = max(self.stale or 0, now.launched)
            for bucket in now.plan.buckets[: now.launched]:
                bucket.abandon()
            now.close(synced=False)

    def begin_by_hand(self) -> Round:
        """Open a round that no backward belongs to."""
        reducer = self._owner()
        assert reducer is not None
        self.notice_failure()
        if not (reducer.streams and reducer.schedule.microbatches):
            reducer.precision.begin_backward(reducer.members.params.values())
        return self._open(reducer)

    def _open(self, reducer: "Reducer") -> Round:
        registry.wait_for_weights()
        reducer.members.follow(reducer)
        waits_for_others = reducer.joining or bool(reducer.leaders) or reducer.someone_idles()
        holding = waits_for_others or self.stale is not None
        holding |= reducer.hook is not None and not reducer.hook.overlaps
        if _watches_collectives(reducer):  # See Note [The model's collectives].
            holding |= not reducer.hook and (not reducer.plan.ordered or reducer.collectives.uneven)
            reducer.collectives.begin("backward")
        holding |= not reducer.hook and reducer.precision.adds_to_a_mean(reducer.whole_params())
        self.round = Round(reducer.plan, reducer.members.changed(), holding)
        for bucket in reducer.plan.sharded:
            bucket.wide = reducer.precision.many_means
        self.round.audits = reducer.step < 2 or reducer.step % _AUDIT_EVERY == 0
        if reducer.number:
            reducer.channel.what = reducer.next_backward()
        return self.round

    def _on_output(self, syncs: bool) -> None:
        if reducer := self._owner():
            with self._lock:
                if self.round is None and not (reducer.streams and reducer.schedule.microbatches):
                    reducer.precision.begin_backward(reducer.members.params.values())
                now = self._enter(reducer)
                now.reached.add(syncs)
                if (node := _torch.running_node()) is not None:
                    now.outputs.append(node)

    def _enter(self, reducer: "Reducer") -> Round:
        self.notice_failure()
        now, current = self.round, backward.enter()
        if now is not None and current is not now.backward() and current not in now.guests:
            now.guests.add(current)
            current.on_end(reducer.order, functools.partial(self._on_end, weakref.ref(now)))
        if now is None:
            now = self._open(reducer)
            now.belong_to(current, self._on_failure)
            now.bounded = bool(reducer.plan.sharded) and _may_wait(reducer)
            current.on_end(reducer.order, functools.partial(self._on_end, weakref.ref(now)))
            for follower in reducer.active_followers():
                follower.listener._enter(follower)
            for sharer in reducer.sharers():
                sharer.listener._enter(sharer)
        return now

    def _on_end(self, ref: "weakref.ref[Round]") -> None:
        now, reducer = ref(), self._owner()
        if now is None or now is not self.round or reducer is None:
            return
        syncs = _syncs(reducer, now)
        others = [b for b in (now.backward(), *now.guests) if b is not None and not b.ending]
        if (others and _torch.backwards_running() > 1) or now.crossed:
            now.crossed = True
            if syncs:
                raise LockstepError(
                    f"two threads ran backwards through {reducer.label} at once, so their "
                    "gradients cannot be told apart. Let one end before the other begins, or put "
                    "both under no_sync()."
                )
            if others:
                return
        elif others:  # That one has failed, but a GPU's autograd thread has not dropped it yet.
            self._give_up(now, run_out=now.launched > 0)
            now = self._open(reducer)
            now.touched = True
        if _watches_collectives(reducer):
            reducer.collectives.end("backward")
        self.backwards += syncs or now.touched or bool(now.reached)
        self.accumulations += now.touched
        if now.touched or syncs:
            reducer.schedule.check_backward(reducer.label, syncs)
            reducer.schedule.note_loss()
        for follower in reducer.followers:
            if (theirs := follower.listener.round) is not None:
                theirs.led = bool(theirs.led) or syncs
        if syncs:
            Sync(reducer, now).run()
        else:
            self.round = None
            now.close(synced=False)
            reducer.schedule.used |= now.touched
            if now.touched and reducer.precision.end_local_backward():
                for param, grad in reducer.unreduced():
                    if grad.dtype in HALVES or reducer.precision.reduce_dtype:
                        reducer.precision.widen(param, grad)
            if now.reached and not now.touched:
                self._note_detour(reducer)

    def _note_detour(self, reducer: "Reducer") -> None:
        if self.detour is None:
            self.detour = Snapshot(reducer.members.params.values())

    def _on_failure(self) -> None:
        with self._lock:
            now, reducer = self.round, self._owner()
            if now is None or reducer is None or now.backward() is not None:
                return
            if not now.launched and not reducer.gate.verdict(now.reached, final=False):
                self.round = None
                return now.close(synced=False)
            self._give_up(now, run_out=True)

    @torch.no_grad()
    def _give_up(self, now: Round, run_out: bool) -> None:
        reducer = self._owner()
        if run_out and reducer and now.plan.on_gpu and not reducer.hook and not now.holding:
            # Out of memory again, or the group has failed: the next meeting sees to it.
            with contextlib.suppress(RuntimeError):
                now.run_out()
        self.abandon()


def _may_launch(reducer: "Reducer", now: Round) -> bool:
    return not now.holding and reducer.gate.verdict(now.reached, final=False)


def _syncs(reducer: "Reducer", now: Round) -> bool:
    if now.led is not None or now.launched or now.called:
        return bool(now.led or now.launched or now.called)
    gates = [reducer.gate, *(leader.gate for leader in reducer.leaders)]
    if not reducer.members.params or not all(g.verdict(now.reached, final=True) for g in gates):
        return False
    # Outputs are also reached by `autograd.grad`, which is no business of the other ranks.
    return now.touched or backward.fills_every_leaf(now.outputs)


def _watches_collectives(reducer: "Reducer") -> bool:
    return (reducer.plan.on_gpu or reducer.joining) and not reducer.channel.alone


def _may_wait(reducer: "Reducer") -> bool:
    """Whether its streams may wait for a bucket in mid-backward. Two that did could deadlock."""
    if _watches_collectives(reducer) and reducer.collectives.seen_in and not reducer.hook:
        return False
    peers = (member for member in reducer.channel.members.values() if type(member) is type(reducer))
    return not any(p is not reducer and p.plan.sharded and not p.leaders for p in peers)


def _match_placements(param: Any) -> None:
    """Lay a DTensor's gradient out like it, finishing any sum that tensor parallelism left open."""
    placements = getattr(param.grad, "placements", None)
    if placements is not None and placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
