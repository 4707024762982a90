"""A sharded optimizer's step: its partition says which elements, and its update rule what to do.

control all-reduce -> update this rank's part of each bucket -> all-gather the weights
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import ParamsT

from lockstep import _torch, kernels
from lockstep._attributes import replaced
from lockstep.comm.channel import Channel, Consensus, checksum
from lockstep.comm.streams import Readback
from lockstep.comm.transport import as_real
from lockstep.engine import weights
from lockstep.engine.shards import ShardedSlot
from lockstep.errors import LockstepError, OutOfStepError
from lockstep.guard.compare import first_mismatch
from lockstep.guard.optimizer import OptimizerGuard, Treatment, settings_of
from lockstep.optim.base import LIMITS, Gradients, Group, StepPlan
from lockstep.optim.flat_params import FlatParams
from lockstep.optim.overlap import Arrivals
from lockstep.optim.partition import Partition
from lockstep.optim.sharded_state import ShardedState
from lockstep.optim.slots import StateSlot
from lockstep.parallel.join import LockstepJoinable
from lockstep.parallel.join_step import hand_over
from lockstep.params import registry
from lockstep.params.protocols import Sharded

# Flags of a step's control all-reduce.
_OUTDATED = 1
_NOT_AVERAGED = 2
_STATE_DAMAGED = 4
_STATE_EDITED = 8
_WEIGHTS_EDITED = 16
_UNSETTLED = _OUTDATED | _NOT_AVERAGED

# What one launch steps: its slots' indices, and the flat buffers that it fills, each with its own.
_Batch = tuple[StepPlan, list[int], list[tuple[FlatParams, list[int]]]]


class ShardedOptimizerBase(LockstepJoinable, ShardedState, Sharded, Joinable):
    """Steps the elements that `partition` gives this rank by the subclass's `_rule`."""

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        max_grad_norm: float | None,
        skip_grad_norm: float | None,
        partition: Partition,
        overlap_param_sync: bool,
    ) -> None:
        self._partition, self._guard = partition, OptimizerGuard()
        self._arrivals = Arrivals() if overlap_param_sync else None
        self._steps = 0
        self._op_ids: dict[Channel, int] = {}
        super().__init__(params, defaults, max_grad_norm, skip_grad_norm)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep the gradients of backwards inside local, until a later backward or `step`."""
        self._partition.find_reducers()
        with contextlib.ExitStack() as stack:
            for reducer in self._partition.reducers:
                stack.enter_context(replaced(reducer.policy, "enabled", False))
            yield

    def param_sync(self) -> None:
        """With `overlap_param_sync`, make all the weights current now. Not a collective."""
        registry.wait_for_weights()

    def _begin(self) -> None:
        super()._begin()
        self._group_added()
        channel = self._partition.own.channel
        self._op_ids[channel] = channel.register(self)

    def _group_added(self) -> None:
        for param in (param for group in self.param_groups for param in group["params"]):
            if param.requires_grad or not _torch.is_wrapper(param):
                StateSlot.check(param)  # Before anything is taken on.
        self._take_on()
        self._follow_layout()

    def _take_on(self) -> None:
        self._partition.take_on(self.param_groups, self._rule.whole_costs(self.param_groups))

    def _follow_layout(self) -> None:
        self._guard.policy = self._partition.reducers[0].guard.policy  # A wrapper's, if any.
        self._checksummed = self._guard.policy != "off"
        super()._follow_layout()

    def _slots_changed(self) -> None:
        super()._slots_changed()
        self._batches: list[_Batch] | None = None
        places = map(self._partition.slots.get, self._params)
        self._shards = [as_real(p.piece) if isinstance(p, ShardedSlot) else None for p in places]
        # Most of a rank's pieces are empty, and hold nothing but a step count.
        watched = [slot for slot in self._slots if slot.span and slot.piece.checksum is not None]
        self._watched = [slot.param for slot in watched], [slot.piece for slot in watched]
        self._guard.forget_state()

    # The step

    def _prepare_step(self) -> None:
        # The reducers have looked at their parameters in this step's backward.
        self._refresh(addresses_only=not self._partition.has_private)
        if self._slots and self._batches is None:  # Something has changed since.
            self._take_on()
            for reducer in self._partition.reducers:
                reducer.params.refresh()
        if self._slots:
            self._settle()

    def _settle(self) -> None:
        """Check the ranks until every gradient is averaged, under plans that are up to date."""
        self._partition.sync_the_idle()
        while any(undone := list(map(self._agree, self._partition.channels))):
            averaging = any(flags & _NOT_AVERAGED for flags in undone)
            for reducer in self._partition.reducers:
                reducer.sync() if averaging else reducer.update_plan()

    def _agree(self, channel: Channel) -> int:
        """The control all-reduce. Returns the flags of what must be settled first."""
        partition, guard, step = self._partition, self._guard, self._steps + 1
        reducers = partition.reducers
        flags = _NOT_AVERAGED * any(map(partition.has_local_gradients, reducers))
        flags |= _OUTDATED * any(reducer.is_outdated for reducer in reducers)
        shared, treatment = partition.params_in(channel), self._treatment(channel)
        hyperparameters = list(map(self._rule.hyperparameters, self.param_groups))
        settings = settings_of(self.max_grad_norm, self.skip_grad_norm, hyperparameters)
        evidence: list[Readback] = []
        edits = 0
        if not flags and guard.policy != "off":
            evidence, operations = partition.gradient_edits(channel)
            edits = guard.gradients_checksum(channel, evidence, operations)
            edited = (r.plan.layouts and r.weight_versions != r.params.versions() for r in reducers)
            flags |= _WEIGHTS_EDITED * any(edited)
        flags |= _STATE_DAMAGED * guard.state_is_damaged() | _STATE_EDITED * bool(self._edited)
        present = checksum(bytes([param.grad is not None for param in shared]))
        consensus = channel.control_all_reduce(
            f"step {step} of {partition.own.label}",
            [present, checksum(settings, treatment), edits],
            flags,
            self._op_ids.get(channel, 0),
        )
        if channel not in self._op_ids:
            self._op_ids[channel] = channel.register(self)
        if unsettled := self._act_on(consensus, channel):
            return unsettled
        guard.keep_gradients(channel, evidence)
        same_gradients, same_settings, same_edits, _ = consensus.agreed
        if consensus.joined:
            self._hand_over(channel, following=False)
        elif not same_gradients:
            listing = [
                (registry.info(p).name or f"parameter {i}", "None" if p.grad is None else "set")
                for i, p in enumerate(shared)
            ]
            _, sentence, ranks = first_mismatch(channel, listing)
            raise OutOfStepError(
                f"at step {step}, the gradient of {sentence}. Set or clear gradients on "
                "every rank alike.",
                ranks,
            )
        elif guard.policy != "off":
            if not same_settings:
                names = [name for _, name in partition.owned_in(channel)]
                guard.settings_differ(channel, settings + treatment.listing(names), step)
            if not same_edits:
                guard.gradients_differ(channel, edits, step)
            if consensus.flags & _WEIGHTS_EDITED:
                # The all-gather would mix one rank's edit with the others' weights, and hide it.
                for reducer in partition.reducers_in(channel):
                    weights.verify(reducer, f"step {step}")
        return 0

    def _treatment(self, channel: Channel) -> Treatment:
        needed = self._replaced or len(self.param_groups) > 1
        owned = self._partition.owned_in(channel).values() if needed else ()
        return Treatment.of(self.param_groups, self._replaced, owned)

    def _act_on(self, consensus: Consensus, channel: Channel) -> int:
        if consensus.flags & _STATE_DAMAGED:
            self._guard.report_state(channel)
        if consensus.flags & _STATE_EDITED:
            self._accept_edits(channel)
        return consensus.flags & _UNSETTLED

    def _step_slots(self) -> None:
        self._follow_layout()
        self._consolidated, self._replaced = None, ()
        super()._step_slots()
        self._steps, self._looked = self._steps + 1, False
        self._partition.stepped()
        self._guard.watch_state(*self._watched, self._steps)
        if self._checksummed and self._slots[0].weight.is_cpu:
            self._verify("the end of a step")

    def _gradients(self) -> Gradients:
        return [
            slot.gradient() if shard is None else None if slot.param.grad is None else shard
            for slot, shard in zip(self._slots, self._shards, strict=True)
        ]

    def _squared_norms(self, grads: Gradients) -> Tensor:
        return self._grid.sum_over_shards(self._partition.squared_norms(self._params))

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        arriving = []
        for plan, rows, flats in self._batches or self._plan_batches():
            plan.run(list(map(grads.__getitem__, rows)), inputs)
            for flat, own_rows in flats:
                # A rule for whole tensors may change one that has no gradient.
                if flat.sizes or [row for row in own_rows if grads[row] is not None]:
                    arriving.append((flat.all_gather(), flat.params))
        if self._arrivals is not None and arriving:
            self._arrivals.expect(arriving)
        else:
            for pending, _ in arriving:
                pending.wait()

    def _plan_batches(self) -> list[_Batch]:
        """Few launches, of which the first is short, so that the all-gathers can start early.

        Other rules than Adam get all their tensors at once, to batch them or to step just once.
        """
        row = {param: index for index, param in enumerate(self._params)}
        # The last bucket holds the first layers, which the next forward needs first.
        last_first = reversed(self._partition.flats)
        flats = [(flat, [row.pop(p) for p in flat.params if p in row]) for flat in last_first]
        self._batches = []
        cuts = (1, 4) if all(slot.piece.is_adam for slot in self._slots) else (0, 0)
        parts = flats[: cuts[0]], flats[cuts[0] : cuts[1]], flats[cuts[1] :]
        for batch, rest in zip(parts, ([], [], list(row.values())), strict=True):
            if rows := [index for _, own_rows in batch for index in own_rows] + rest:
                plan = self._rule.plan([self._slots[index] for index in rows])
                self._batches.append((plan, rows, batch))
        return self._batches

    # Checks of the state

    def _verify(self, what: str) -> None:
        """Wait for the verdict on the state that the last step read. A collective."""
        for channel in self._partition.channels:
            flags = _STATE_DAMAGED * self._guard.state_is_damaged()
            purpose = f"{what} of {self._partition.own.label}"
            self._act_on(channel.control_all_reduce(purpose, flags=flags), channel)

    def _audit(self, what: str) -> None:
        self._refresh()
        self._verify(what)
        for channel in self._partition.channels if self._checksummed else ():
            owned = self._partition.owned_in(channel)
            treatment = Treatment.of(self.param_groups, self._replaced, owned.values())
            consensus = channel.control_all_reduce(f"{what} of edited state", [checksum(treatment)])
            if not consensus.agreed[0]:
                listing = treatment.listing([name for _, name in owned])
                self._guard.settings_differ(channel, listing, self._steps + 1)
            self._accept_edits(channel)
        kernels.verify_checksums(self._watched[1])
        self._guard.watch_state(*self._watched, self._steps + 1)
        self._verify(what)

    # Join

    @torch.no_grad()
    def _follow(self, consensus: Consensus) -> None:
        """Step this rank's part along with the ranks that began `consensus`."""
        self._partition.find_reducers()
        self._refresh()
        if not self._act_on(consensus, channel := self._partition.channels[0]):
            with self._hand_over(channel, following=True):
                self._step_slots()

    def _hand_over(self, channel: Channel, following: bool) -> contextlib.ExitStack:
        self._guard.forget_gradients()
        partition, replaced = self._partition, self._treatment(channel).replaced
        params, reducers = partition.params_in(channel), partition.reducers_in(channel)
        limits = {name: getattr(self, name) for name in LIMITS}
        groups, own_limits = [*self.param_groups, limits], dict(limits)
        undo = hand_over(groups, params, partition.slots, reducers, replaced, following)
        vars(self).update(limits)
        undo.callback(vars(self).update, own_limits)
        return undo

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """The hook that `Join` runs on a rank that is out of inputs."""
        self._partition.find_reducers()
        sharded = (reducer for reducer in self._partition.reducers if reducer.shards)
        return self._hook_for(next(sharded, self._partition.own), kwargs)

    @property
    def join_device(self) -> torch.device:
        return next(param for group in self.param_groups for param in group["params"]).device

    @property
    def join_process_group(self) -> Any:
        self._partition.find_reducers()
        return self._partition.reducers[0].settings.group

    def __getstate__(self) -> NoReturn:
        raise LockstepError(
            f"{type(self).__name__} cannot be copied or pickled: one rank has only a part of its "
            "state. Use lockstep.save(), or consolidate_state_dict() and then state_dict()."
        )
