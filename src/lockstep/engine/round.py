"""One backward's part in a reducer: which gradients have come, and which buckets may leave."""

import sys
import weakref
from collections.abc import Callable

import torch
from torch.autograd.graph import Node

from lockstep import _torch
from lockstep.engine.backward import Backward
from lockstep.engine.bucket import Hook, Slot
from lockstep.engine.plan import Plan
from lockstep.engine.schedule import Schedule
from lockstep.params import registry

_IN_FLIGHT = 2  # Sharded buckets that may hold GPU memory while another one is filled.


class Round:
    """Launches buckets, in the plan's order, as soon as no more gradients are expected for them.

    Expectations only affect speed. A bucket that waits in vain leaves at the end, and one that left
    too early is sent again.
    """

    def __init__(self, plan: Plan, outdated: bool, holding: bool) -> None:
        self.plan = plan
        self.outdated = outdated  # The model has changed since the plan was made.
        self.backward: Callable[[], Backward | None] = lambda: None
        self.holding = holding or outdated  # Nothing may leave before the ranks have met.
        self.reached: set[bool] = set()  # The kinds of marked outputs: see `Gate.mark`.
        self.outputs: list[Node] = []
        self.touched = False  # Whether any parameter got a gradient.
        self.arrived: list[Slot] = []
        self.launched = 0
        self.bounded = False  # Whether to free the memory of older buckets as new ones leave.
        self.led: bool | None = None  # For a follower, whether its leaders synced.
        self.called = False  # Whether a wrapper that has synced needs means of shared parameters.
        self.task = -1
        self.guests: weakref.WeakSet[Backward] = weakref.WeakSet()  # Nested, or in other threads.
        self.crossed = False  # Whether one in another thread has ended meanwhile.
        self.audits = False  # Whether to hash gradients as they leave: see `Bucket.audit`.
        self._cursor = 0  # The slots before this one in the next bucket are complete.
        self._landed = 0
        self._furthest = 0  # The position of the last bucket that a gradient has come for.

    def belong_to(self, backward: Backward, on_failure: Callable[[], None]) -> None:
        """Tie this round to `backward`. If that is dropped first, it has failed."""
        self.backward = weakref.ref(backward, lambda _: on_failure())
        self.task = backward.first_task

    def look_back(self) -> None:
        """Find gradients that were written behind autograd's back after their bucket left."""
        for bucket in self.plan.buckets[: self.launched]:
            for slot in bucket.written_since():
                bucket.late = True
                if not slot.nested:  # There is no telling when it is complete, so wait in future.
                    slot.nested, slot.expected = True, sys.maxsize

    def flush(self, hook: Hook | None) -> None:
        """Launch the remaining buckets before the ranks meet.

        A peer that has launched them may be unable to come: while its kernel waits for ours, its
        host blocks on anything that waits for the GPU, even on loading a kernel.
        """
        for bucket in self.plan.buckets[self.launched : self.plan.in_order]:
            bucket.launch(hook)
            self.launched += 1

    def run_out(self) -> None:
        """After a failure on a GPU, launch blanks for the remaining buckets.

        Peers that failed later have launched more. Their kernels would spin until the next
        backward, and hang them in `empty_cache()` or anything else that waits for the device.
        """
        for bucket in self.plan.buckets[: self.plan.in_order]:
            if bucket.position == self.launched:
                bucket.launch(None, blank=True)
                self.launched += 1
            bucket.discard()

    def count(self, slot: Slot, task: int) -> bool:
        """Note a gradient, made on the current stream. Returns whether a bucket may be complete."""
        bucket = slot.bucket
        bucket.producers.note()
        bucket.arrivals += 1
        slot.arrivals += 1
        self.arrived.append(slot)
        if task != self.task:
            slot.nested = True
        if bucket.position == self.launched:
            return bucket.arrivals >= bucket.expected
        if bucket.position < self.launched:
            bucket.late = slot.nested = True
        else:
            self._furthest = max(self._furthest, bucket.position)
        return True

    def advance(self, hook: Hook | None, schedule: Schedule) -> None:
        """Launch the buckets that are complete."""
        plan = self.plan
        while self.launched < plan.in_order:
            bucket = plan.buckets[self.launched]
            while self._cursor < len(bucket.slots):
                if not self._is_complete(bucket.slots[self._cursor]):
                    return
                self._cursor += 1
            factor = schedule.factor()
            with torch.no_grad():
                bucket.launch(hook)
                if self.audits and not bucket.takes_gradients:
                    bucket.audit()
                self.launched += 1
                self._cursor = 0
                if self.bounded:
                    self._land_older(factor)

    def restart(self, plan: Plan) -> None:
        """Go on under another plan, of which nothing has been launched."""
        self.plan, self.launched, self.arrived, self.outdated = plan, 0, [], False

    def close(self, synced: bool) -> None:
        """Reset the counts, and learn from those of a backward that synced."""
        for slot in self.plan.slots.values():
            if synced:
                slot.expected = max(slot.arrivals, slot.expected * slot.nested)
            slot.arrivals, slot.foreseen = 0, None
        for bucket in self.plan.buckets:
            if synced:
                bucket.expected = bucket.arrivals
            bucket.reset()

    def _is_complete(self, slot: Slot) -> bool:
        if slot.nested:
            return slot.arrivals >= slot.expected or not slot.param.requires_grad
        if slot.arrivals or not slot.param.requires_grad:
            return True
        if slot.unreduced() is not None:
            return False  # It may yet be added to through `.data`, which leaves no trace.
        if slot.param.grad is not None and registry.info(slot.param).scale is not None:
            return False  # amp may yet bring its shard to this backward's scale.
        if slot.expected and self._furthest <= self.launched:
            return False  # Asking autograd takes time, so only do it when there is doubt.
        if slot.foreseen is None:
            if _torch.backward_id() != self.task:
                return not slot.expected
            slot.foreseen = _torch.will_accumulate(slot.param)
        return not slot.foreseen

    def _land_older(self, factor: float) -> None:
        # Only on a GPU, where this makes a stream wait. The host must not wait during backward.
        while self._landed < self.launched - _IN_FLIGHT:
            bucket = self.plan.buckets[self._landed]
            self._landed += 1
            if bucket.takes_gradients and bucket.flat.device.type == "cuda":
                bucket.land((), factor)
