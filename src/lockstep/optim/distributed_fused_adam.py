"""Adam with its state split over the ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import ParamsT

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel, Meeting, checksum
from lockstep.comm.streams import Readback
from lockstep.comm.transport import as_real
from lockstep.engine.join import LockstepJoinable
from lockstep.engine.shard import ShardedSlot
from lockstep.errors import LockstepError, OutOfStepError
from lockstep.guard.compare import first_mismatch
from lockstep.guard.replicas import check_policy
from lockstep.optim import joined
from lockstep.optim.agreement import Agreement, Treatment, settings_of
from lockstep.optim.base import Gradients, local_gradient
from lockstep.optim.grid_norms import sum_over_shards
from lockstep.optim.overlap import Arrivals
from lockstep.optim.sharded_state import ShardedState
from lockstep.optim.sharding import Sharding
from lockstep.optim.slots import Slot
from lockstep.params import registry

# A step's meeting flags.
_OUT_OF_DATE = 1
_NOT_AVERAGED = 2
_SEAL_BROKEN = 4
_EDITED = 8
_STATE_EDITED = 16
_UNSETTLED = _OUT_OF_DATE | _NOT_AVERAGED


class DistributedFusedAdam(LockstepJoinable, ShardedState, Joinable):
    """The update of `FusedAdam`, with each rank keeping and stepping one part of the state.

    Gradients are averaged once, with or without a `lockstep.DDP` around the model, whichever is
    built first. Making one, `step`, `add_param_group` and `consolidate_state_dict` are collectives.

    Args:
        shard_grads: Keep only this rank's part of each averaged gradient. `p.grad` then supports
            zeroing, scaling, clipping and norms, and raises for anything else.
        process_group: The ranks to split over; by default the wrapper's, or else all replicas.
        on_divergence: As for `lockstep.DDP`, whose value counts where there is a wrapper.
        overlap_param_sync: Let the gathering of weights run into the next forward. Until then,
            call `param_sync()` before reading weights in any other way.

    The other arguments are those of `FusedAdam`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
        max_grad_norm: float | None = None,
        shard_grads: bool = True,
        process_group: dist.ProcessGroup | None = None,
        *,
        on_divergence: str = "raise",
        overlap_param_sync: bool = False,
        bias_correction: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
    ) -> None:
        self._options = process_group, bool(shard_grads), check_policy(on_divergence)
        self._agreement = Agreement()
        self._arrivals = Arrivals() if overlap_param_sync else None
        self._steps = 0
        self._topics: dict[Channel, int] = {}
        self._runs: list[tuple[Any, kernels.AdamPlan, list[int]]] | None = None
        self._shards: list[Tensor | None] | None = None  # Each slot's part of a sharded gradient.
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            adam_w_mode,
            max_grad_norm,
            bias_correction=bias_correction,
            amsgrad=amsgrad,
            maximize=maximize,
        )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep the gradients of backwards inside local, until a later backward or `step`."""
        self._sharding.find_reducers()
        with contextlib.ExitStack() as stack:
            for reducer in self._sharding.reducers:
                stack.enter_context(reducer.gate.setting("enabled", False))
            yield

    def param_sync(self) -> None:
        """With `overlap_param_sync`, make all the weights current now. Not a collective."""
        registry.wait_for_weights()

    def _refresh(self, respan: bool = False) -> None:
        registry.wait_for_weights()
        super()._refresh(respan)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_sharding"):
            try:
                self._enlist()
            except ValueError:  # Refused before anything was taken on.
                self.param_groups.pop()
                self._refresh()
                raise

    def _forget_slots(self) -> None:
        # The base class calls this once it has the groups, and before it allocates any state.
        super()._forget_slots()
        params = [param for group in self.param_groups for param in group["params"]]
        self._sharding = Sharding(params, *self._options)
        for param in params:
            if param.requires_grad or not _torch.is_wrapper(param):
                Slot(param, range(0))  # Refuses what Adam cannot step, before anything is claimed.
        self._enlist()
        channel = self._sharding.own.channel
        self._topics[channel] = channel.enroll(self)

    def _enlist(self) -> None:
        self._sharding.enlist(self.param_groups)
        self._follow_layout()

    def _follow_layout(self) -> None:
        self._agreement.policy = self._sharding.policy
        self._sealed = self._agreement.policy != "off"
        super()._follow_layout()

    def _slots_changed(self) -> None:
        super()._slots_changed()
        self._runs = self._shards = None
        self._agreement.forget_seals()

    # The step

    def _step_slots(self) -> None:
        if self._runs is None:  # Parameters may have been put into a group by hand.
            self._sharding.enlist(self.param_groups)
        self._settle()
        self._finish_step()

    def _settle(self) -> None:
        """Meet until every gradient is averaged, under plans that are up to date."""
        sharding = self._sharding
        sharding.sync_the_idle()
        while any(undone := [self._meet(channel) for channel in sharding.channels]):
            sharding.settle(average=any(flags & _NOT_AVERAGED for flags in undone))

    def _meet(self, channel: Channel) -> int:
        """Check the ranks against each other. Returns the flags of what must be settled first."""
        step, agreement = self._steps + 1, self._agreement
        unsettled = _NOT_AVERAGED * self._sharding.has_local_gradients()
        unsettled |= _OUT_OF_DATE * self._sharding.is_out_of_date()
        names, members = self._sharding.members_in(channel)
        settings, treatment = settings_of(self), Treatment.of(self, members)
        shared = self._sharding.params_in(channel)
        present = bytes(param.grad is not None for param in shared)
        marks: list[Readback] = []
        edits, edited = 0, False
        if not unsettled and agreement.policy != "off":
            marks, clamps = self._sharding.gradient_marks(channel)
            edits = agreement.gradients_claim(channel, marks, clamps)
            edited = self._sharding.weights_edited()
        meeting = channel.meet(
            f"step {step} of {self._sharding.own.label}",
            [checksum(present), checksum(settings, treatment), edits],
            unsettled
            | _SEAL_BROKEN * agreement.seals_broken()
            | _EDITED * edited
            | _STATE_EDITED * bool(self._edited),
            self._topics.get(channel, 0),
        )
        if channel not in self._topics:
            self._topics[channel] = channel.enroll(self)
        if meeting.flags & _SEAL_BROKEN:
            agreement.report_seals(channel)
        if meeting.flags & _STATE_EDITED:
            self._accept_edits(channel)
        if meeting.flags & _UNSETTLED:
            return meeting.flags & _UNSETTLED
        agreement.keep_gradients(channel, marks)
        same_gradients, same_settings, same_edits, _ = meeting.agreed
        if meeting.joined:
            joined.hand_over(self, channel, following=False)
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
        elif agreement.policy != "off":
            if not same_settings:
                agreement.settings_differ(channel, settings + treatment.listing(names), step)
            if not same_edits:
                agreement.gradients_differ(channel, edits, step)
            for reducer in self._sharding.reducers if meeting.flags & _EDITED else ():
                # The gather would mix one rank's edit with the others' weights, and hide it.
                if reducer.channel is channel:
                    reducer.verify(f"step {step}")
        return 0

    def _follow(self, meeting: Meeting) -> None:
        """Under `Join`, step this rank's part along with the ranks that began `meeting`."""
        self._sharding.find_reducers()
        channel = self._sharding.channels[0]
        if meeting.flags & _SEAL_BROKEN:
            self._agreement.report_seals(channel)
        self._refresh()
        if meeting.flags & _STATE_EDITED:
            self._accept_edits(channel)
        if not meeting.flags & _UNSETTLED:
            with torch.no_grad(), joined.hand_over(self, channel, following=True):
                self._refresh()
                self._finish_step()

    def _finish_step(self) -> None:
        self._follow_layout()
        self._consolidated, self._replaced = None, ()
        super()._step_slots()
        self._steps += 1
        self._sharding.stepped()
        self._agreement.watch_seals(self._slots, self._steps)
        if self._sealed and self._slots[0].weight.is_cpu:
            self._verify("the end of a step")

    def _verify(self, what: str) -> None:
        """Wait for the verdict on the state that the last step read. A collective."""
        for channel in self._sharding.channels:
            flags = _SEAL_BROKEN * self._agreement.seals_broken()
            if channel.meet(f"{what} of {self._sharding.own.label}", flags=flags).flags:
                self._agreement.report_seals(channel)

    def _audit(self, what: str) -> None:
        """`_verify`, and then the same for the state as it is now. A collective."""
        self._refresh()
        self._verify(what)
        for channel in self._sharding.channels if self._sealed else ():
            names, members = self._sharding.members_in(channel)
            listing = Treatment.of(self, members).listing(names)
            if not channel.meet(f"{what} of edited state", [checksum(listing)]).agreed[0]:
                self._agreement.settings_differ(channel, listing, self._steps + 1)
            self._accept_edits(channel)
        kernels.check_seals([slot.piece for slot in self._slots if slot.span])
        self._agreement.watch_seals(self._slots, self._steps + 1)
        self._verify(what)

    def _gradients(self) -> Gradients:
        if self._shards is None:
            places = map(self._sharding.places.get, (slot.param for slot in self._slots))
            self._shards = [
                as_real(p.piece) if isinstance(p, ShardedSlot) else None for p in places
            ]
        return [
            local_gradient(slot) if shard is None else None if slot.param.grad is None else shard
            for slot, shard in zip(self._slots, self._shards, strict=True)
        ]

    def _squared_norms(self, grads: Gradients) -> Tensor:
        params = [slot.param for slot in self._slots]
        return sum_over_shards(self._sharding.squared_norms(params), self._slots)

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        if self._runs is None:
            index = {slot.param: i for i, slot in enumerate(self._slots)}
            batches = [
                (s, [index.pop(p) for p in s.params if p in index]) for s in self._sharding.sheets
            ]
            self._runs = [
                (sheet, kernels.AdamPlan([self._slots[i].piece for i in members]), members)
                for sheet, members in [*batches, (None, list(index.values()))]
            ]
        gathers = []
        # The last bucket holds the first layers, which the next forward needs first.
        for sheet, plan, members in reversed(self._runs):
            part = [grads[i] for i in members]
            if any(grad is not None for grad in part):
                plan.run(part, inputs)
                if sheet is not None:
                    gathers.append((sheet.gather(), sheet.params))
        if self._arrivals is not None and gathers:
            self._arrivals.expect(gathers)
        else:
            for gather, _ in gathers:
                gather.wait()

    # Join

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """The hook that `Join` runs on a rank that is out of inputs."""
        return self._hook_for(self._sharding.own, kwargs)

    @property
    def join_device(self) -> torch.device:
        return self.param_groups[0]["params"][0].device

    @property
    def join_process_group(self) -> Any:
        self._sharding.find_reducers()
        return self._sharding.reducers[0].group

    def __getstate__(self) -> NoReturn:
        raise LockstepError(
            "DistributedFusedAdam cannot be copied or pickled: one rank has only a part of its "
            "state. Use lockstep.save(), or consolidate_state_dict() and then state_dict()."
        )
