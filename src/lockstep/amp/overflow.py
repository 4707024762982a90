"""Deciding, alike on every rank, whether a step is skipped and which loss is to blame."""

import collections
import logging
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.amp.scale_tracker import ScaleTracker
from lockstep.amp.state import state
from lockstep.comm import grid
from lockstep.comm.streams import Readback
from lockstep.engine.reducer import Reducer
from lockstep.errors import LockstepError, logger
from lockstep.kernels.backend import upload
from lockstep.params import ownership, registry
from lockstep.params.placement import Placement

PATIENCE = 5  # Skipped steps in a row that a lower scale could not have saved.


class OverflowCheck:
    """Decides which steps of one optimizer to skip. It is also the `Scaler` of a fused one."""

    def __init__(self, tracker: ScaleTracker, sharded: bool) -> None:
        self._tracker = tracker
        self._sharded = sharded
        self._marks: dict[int, Tensor] = {}  # Whether each loss was seen to overflow.
        self._blame: Tensor | None = None
        self._hopeless_steps: Tensor | int = 0
        self._outcomes: collections.deque[tuple[Readback, list[int]]] = collections.deque()
        self._samples: list[Tensor] = []  # One parameter for each way of being distributed.
        self._sampled: object = None

    def can_compare_marks(self) -> bool:
        """Whether what this rank alone has seen of a loss can be made known to its replicas."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return True
        reducers, _ = self._find_peers()
        return bool(reducers) and not any(map(_under_join, reducers))

    def mark(self, loss_id: int, overflow: Tensor) -> None:
        """Record whether the backward of one loss has overflowed."""
        overflow = overflow.to(self._tracker.device)
        earlier = self._marks.get(loss_id)
        self._marks[loss_id] = overflow if earlier is None else earlier | overflow

    def grad_scale(self) -> Tensor:
        """What the gradients of a fused step are multiplied by."""
        unit = self._tracker.step_unit
        return torch.ones((), device=self._tracker.device) if unit is None else unit

    def agree(self, overflow: Tensor) -> Tensor:
        """Whether to skip the step, given whether the gradients here are non-finite now."""
        clean = torch.zeros_like(overflow)
        if not state.dynamic:
            return clean
        if (first := self._tracker.first_bad) is not None:
            overflow = overflow | (first < len(self._tracker.entries)).to(overflow.device)
        marks = [self._marks.get(i, clean).to(overflow.device) for i in range(len(state.scalers))]
        flags = self._any_rank(torch.stack([overflow, *marks]))
        skip = flags.any()
        self._marks, self._blame = {}, flags[1:] | (skip & ~flags[1:].any())
        return skip

    def after_step(self, overflow: Tensor, params: Sequence[Tensor], norms: Tensor) -> None:
        """A fused step has been queued, and has found these gradient norms."""
        if state.dynamic:
            count = len(self._tracker.entries)
            place = {id(entry.stepped_as): i for i, entry in enumerate(self._tracker.entries)}
            places = upload([place.get(id(p), count) for p in params], torch.int64, norms.device)
            self.conclude(overflow, places.masked_fill(norms.isfinite(), count).min())

    def conclude(self, skip: Tensor, first_bad: Tensor) -> None:
        """Update the scales after `agree`, and start copying the outcome to the host."""
        tracker = self._tracker
        assert self._blame is not None
        if tracker.first_bad is not None:  # Clipping spreads a NaN to every gradient.
            seen = tracker.first_bad.to(first_bad.device)
            first_bad = torch.where(seen < len(tracker.entries), seen, first_bad)
        losses = sorted(i for i in tracker.listed or tracker.reached if i < len(state.scalers))
        hopeless, columns = skip, []
        for loss_id in losses:
            scaler, blamed = state.scalers[loss_id], self._blame[loss_id]
            at_floor = scaler.report(blamed).to(skip.device)
            hopeless = hopeless & (at_floor | ~blamed)
            columns.append(scaler.scale.to(skip.device) * blamed)
        self._hopeless_steps = (self._hopeless_steps + 1) * hopeless
        row = [self._hopeless_steps, first_bad, *columns]
        self._outcomes.append((Readback(torch.stack([x.double() for x in row])), losses))
        tracker.listed, tracker.reached, tracker.first_bad = set(), set(), None

    def read(self, late: bool) -> None:
        """Log skipped steps, and raise if they will not end. `late` leaves out the newest."""
        while len(self._outcomes) > late:
            outcome, losses = self._outcomes.popleft()
            hopeless_steps, first_bad, *scales = outcome.get().tolist()
            if hopeless_steps >= PATIENCE:
                self._hopeless_steps = 0
                self._outcomes.clear()
                raise LockstepError(self._explain(int(first_bad), losses))
            speaks = state.verbosity > 0 and not (dist.is_initialized() and dist.get_rank())
            for loss_id, scale in zip(losses, scales, strict=True):
                if scale:
                    level = logging.WARNING if speaks else logging.DEBUG
                    logger.log(level, _SKIPPED, loss_id, scale)

    def _explain(self, index: int, losses: list[int]) -> str:
        entries = self._tracker.entries
        where = "another rank or another optimizer of the same loss"
        if index < len(entries):
            where = registry.describe(entries[index].param)
        scale = f"at its floor of {state.scalers[losses[0]].floor:g}" if losses else "not in use"
        return (
            f"the gradients were not finite in {PATIENCE} steps in a row, with the loss scale "
            f"{scale}, first in {where}. Those steps were skipped. Look for NaN or inf in the "
            "data and the forward; if values only exceed fp16, use dtype=torch.bfloat16 or a "
            "lower min_loss_scale."
        )

    def _any_rank(self, flags: Tensor) -> Tensor:
        """OR `flags` over the replicas, and over the ranks that hold the rest of the model."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return flags
        reducers, groups = self._find_peers()
        counts = flags.float()
        # Under Join some ranks do not step. The mean of the gradients tells the others enough.
        for reducer in reducers:
            if reducer.channel.size > 1 and not _under_join(reducer):
                if not self._sharded:  # A sharded step has run its own control all-reduce.
                    reducer.channel.control_all_reduce(
                        f"the overflow check of a step with {reducer.label}"
                    )
                reducer.transports[counts.device].all_reduce(counts).wait()
        if (context := grid.current()) is not None:
            groups = list(dict.fromkeys([context.tp_pg, context.pp_pg, *groups]))
        for group in groups:
            if group.size() > 1:
                counts = counts if context is None else counts.to(context.device)
                dist.all_reduce(counts, group=group)
        return (counts > 0).to(flags.device)

    def _find_peers(self) -> tuple[list[Reducer], list[dist.ProcessGroup]]:
        """One reducer for each set of replicas, and the groups that split parameters."""
        entries = self._tracker.entries
        if self._sampled != (ownership.epoch.number, entries):
            kinds = {
                (ownership.owner(e.param), *Placement.of(e.param).shard_groups): e.param
                for e in entries
            }
            self._sampled, self._samples = (ownership.epoch.number, entries), list(kinds.values())
        ordered = sorted(
            filter(None, map(ownership.owner, self._samples)), key=lambda owner: owner.order
        )
        groups = [group for param in self._samples for group in Placement.of(param).shard_groups]
        return list({r.channel: r for r in ordered}.values()), list(dict.fromkeys(groups))


_SKIPPED = "lockstep: Gradient overflow. Skipped a step; the scale of loss %d is now %g."


def _under_join(reducer: Reducer) -> bool:
    return reducer.channel.announce is not None
