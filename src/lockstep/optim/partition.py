"""Which rank steps what: one contiguous part of every bucket.

The parts are equal, and cut through tensors, unless the update rule needs those whole.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel, resolve_group
from lockstep.comm.streams import Readback
from lockstep.engine import autograd, weights
from lockstep.engine.partition import Slot
from lockstep.engine.planning import Settings
from lockstep.engine.reducer import Reducer
from lockstep.engine.shards import ShardedSlot
from lockstep.errors import LockstepError
from lockstep.guard.replicas import check_policy
from lockstep.kernels.backend import upload
from lockstep.optim.flat_params import FlatParams, check_separate
from lockstep.parallel import step_hook
from lockstep.params import ownership, placement, registry
from lockstep.params.parameter_set import ParameterSet


class Partition:
    """Follows an optimizer's parameters as wrappers come and go, and lays them out like buckets.

    Attributes:
        own: The reducer for parameters that no wrapper has.
        reducers: Those that average any of the parameters, in an order that all ranks share.
        flats: The weights, one flat buffer for each bucket.
        slots: Where each sharded parameter lies in those.
        has_private: Whether a wrapper ignores any parameter, so that each rank steps its own.
    """

    own: Reducer

    def __init__(
        self, label: str, group: dist.ProcessGroup | None, shard_grads: bool, on_divergence: str
    ) -> None:
        self._label, self._group = label, group
        self._shard_grads, self._policy = bool(shard_grads), check_policy(on_divergence)
        self._params = ParameterSet(autograd.hook_parameter)
        self.reducers: list[Reducer] = []
        self.flats: list[FlatParams] = []
        self.slots: dict[Tensor, Slot] = {}
        self.has_private = False
        self._layouts: list[object] = []
        self._by_channel: dict[Channel, list[Tensor]] = {}
        self._epoch = -1
        self._route: _NormRoute | None = None
        self._stepped_at: dict[object, int] = {}  # Each reducer's `step`, by its `order`.

    def take_on(self, groups: Sequence[dict[str, Any]], costs: Mapping[Tensor, int]) -> None:
        """Add the parameters that are new, with the first rank's values. A collective.

        Those that have `costs` stay whole.
        """
        known, first = set(self._params.all.values()), not self.reducers
        params = dict.fromkeys(p for group in groups for p in group["params"] if p not in known)
        if not params and not first:
            return
        wrappers = [r for r in map(ownership.owner, params) if r and not r.of_optimizer]
        inherited = wrappers[0].settings.group if wrappers and self._group is None else None
        group = self.own.settings.group if not first else inherited or resolve_group(self._group)
        new = {f"parameter {number}": param for number, param in enumerate(params, len(known))}
        unchecked = {n: p for n, p in new.items() if not (ownership.owner(p) or _is_ignored(p))}
        placement.require_replicated(unchecked, placement.ranks_of(group))
        if group is not None and group.size() > 1:
            check_separate([*known, *params])
        for param in params:
            record = registry.info(param)
            record.ignored, record.whole_cost = _is_ignored(param), costs.get(param, 0)
        self._params.extend(new.items())
        if first:
            settings = Settings(group, self._policy, shard_grads=self._shard_grads)
            self.own = Reducer(self._label, self._params, settings)
            step_hook.install()
        self._params.refresh()
        self.find_reducers()
        if first:
            self.own.replan({})
        for reducer in self.reducers:
            if not first or reducer is not self.own:
                reducer.update_plan()
            self._stepped_at.setdefault(reducer.order, reducer.step)
        weights.broadcast(self.own, [p for p in params if ownership.owner(p) is self.own], 0, ())

    def update_plans(self) -> None:
        """Have the reducers follow any change to the parameters now. A collective."""
        self.find_reducers()
        for reducer in self.reducers:
            reducer.params.refresh()
            reducer.update_plan()

    def sync_the_idle(self) -> None:
        """Sync where no backward has since the last step. A collective.

        The gradients were set by hand, or left local, or this rank's backward used no parameter.
        """
        self.find_reducers()
        for reducer in self.reducers:
            if reducer.params.owned and reducer.step == self._stepped_at.get(reducer.order, 0):
                reducer.sync()

    def squared_norms(self, params: Sequence[Tensor]) -> Tensor:
        """The squared norm of each parameter's gradient, or 0, with the same bits on all ranks."""
        present = [param.grad is not None for param in params]
        route, device = self._route, params[0].device
        if route is None or route.params is not params or route.present != present:
            route = self._route = _NormRoute(params, present, self.slots)
        parts = [norms.of_order(2).to(device).square() for norms in route.sharded]
        if grads := [_torch.local_as(param, param.grad) for param in route.whole]:
            parts.append(kernels.squared_norms(grads).to(device))
        squares = torch.cat([route.zero, *parts]).index_select(0, route.rows)
        if self.has_private:  # Each rank has its own values of those, and they all count.
            part = squares[route.private_rows]
            self.reducers[0].transports[device].all_reduce(part).wait()
            squares[route.private_rows] = part
        return squares

    # The rest is local.

    def find_reducers(self) -> None:
        """Bring `reducers` up to date."""
        if self._epoch == ownership.epoch.number:
            return
        found, self._by_channel = {self.own}, {}
        for param in self._params.all.values():
            if ownership.sharder(param) is not self.own:
                raise LockstepError(
                    f"a newer {self._label} has taken over {registry.describe(param)}. A parameter "
                    "can be sharded by one optimizer only."
                )
            if reducer := ownership.owner(param):
                found.update(filter(None, (reducer, ownership.wrapper(param))))
                self._by_channel.setdefault(reducer.channel, []).append(param)
        for reducer in found:
            reducer.params.refresh()
            ranks = reducer.channel.ranks
            if self._group and not reducer.settings.of_experts and ranks != self.own.channel.ranks:
                raise ValueError(
                    f"the optimizer's process_group has ranks {self.own.channel.ranks}, but "
                    f"{reducer.label} averages over {reducer.channel.ranks}. Leave process_group "
                    "out: the optimizer then follows the wrapper."
                )
        self.reducers = sorted(found, key=lambda reducer: reducer.order)
        self.has_private = sum(map(len, self._by_channel.values())) < len(self._params.all)
        self._epoch, self._route = ownership.epoch.number, None

    @property
    def channels(self) -> list[Channel]:
        """The groups over which the parameters are averaged."""
        busy = [r for r in self.reducers if r.params.owned or r.plan.layouts or r.shards] or [
            self.own
        ]
        return list(dict.fromkeys([reducer.channel for reducer in busy]))

    def reducers_in(self, channel: Channel) -> list[Reducer]:
        return [reducer for reducer in self.reducers if reducer.channel is channel]

    def params_in(self, channel: Channel) -> list[Tensor]:
        """This optimizer's parameters that are averaged over `channel`, in its own order."""
        return self._by_channel.get(channel, [])

    def owned_in(self, channel: Channel) -> dict[tuple[int, str], Tensor]:
        """All the parameters of those reducers, in an order that the ranks are known to share."""
        tables = enumerate([reducer.params.owned for reducer in self.reducers_in(channel)])
        return {(index, name): param for index, table in tables for name, param in table.items()}

    def has_local_gradients(self, reducer: Reducer) -> bool:
        """Whether any of this optimizer's gradients waits for `reducer` to average it."""
        reducer.notice_failure()
        if not reducer.params.owned or reducer.is_unsynced:
            return bool(reducer.params.owned)
        for slots, *_ in reducer.plan.layouts.get(self.own.order, ()):
            if isinstance(slots[0], ShardedSlot):
                if not slots[0].shard.is_reduced():
                    return True
            elif reducer.is_repeatable:
                present = [id(slot.param) for slot in slots if slot.param.grad is not None]
                if not reducer.averaged.issuperset(present):
                    return True
        return False

    def is_local(self, param: Tensor) -> bool:
        """Whether this rank steps all of `param`: it is alone, FSDP2 has it, or it is ignored."""
        reducer, record = ownership.owner(param), registry.info(param)
        return reducer.channel.size == 1 or record.is_fsdp if reducer else record.ignored

    def gradient_edits(self, channel: Channel) -> tuple[list[Readback], list[object]]:
        """What would show that the user has treated gradients differently on some rank."""
        evidence: list[Tensor] = []
        edits: list[object] = []
        for reducer in self.reducers_in(channel) if channel.size > 1 else ():
            if norms := reducer.plan.norms:
                edits += norms.edits
                evidence += norms.operands
                evidence += [norms.known[2]] if norms.scaled and 2 in norms.known else []
            for layout in reducer.plan.layouts.get(self.own.order, ()):
                # Under amp, ranks may rightly hold them at different scales, or overflow alone.
                if not isinstance(layout.slots[0], ShardedSlot):
                    plain = [s.param for s in layout.slots if registry.info(s.param).scale is None]
                    grads = _torch.local_all([p.grad for p in plain if p.grad is not None])
                    evidence += [kernels.digest(grads)] if grads else []
        return list(map(Readback, evidence)), edits

    def stepped(self) -> None:
        """A step has used the gradients."""
        self._stepped_at = {reducer.order: reducer.step for reducer in self.reducers}

    def is_current(self) -> bool:
        """Whether `flats` follow the reducers' plans."""
        now = [reducer.plan.layouts for reducer in self.reducers]
        return list(map(id, now)) == list(map(id, self._layouts))

    def adopt_plans(self) -> list[FlatParams]:
        """Lay the weights out like the reducers' plans, and return the layout that this ends."""
        old, self._route = self.flats, None
        self._layouts = [reducer.plan.layouts for reducer in self.reducers]
        self.flats = [
            FlatParams(layout, reducer.channel)
            for reducer in self.reducers
            for layout in reducer.plan.layouts.get(self.own.order, ())
        ]
        self.slots = {slot.param: slot for flat in self.flats for slot in flat.slots}
        return old


class _NormRoute:
    """Each parameter's row in: a zero, the `sharded` norms, and those of the `whole` gradients."""

    def __init__(
        self, params: Sequence[Tensor], present: list[bool], slots: dict[Tensor, Slot]
    ) -> None:
        self.params, self.present, device = params, present, params[0].device
        placed = {p: slots.get(p) for p in itertools.compress(params, present)}
        shards = {p: slot for p, slot in placed.items() if isinstance(slot, ShardedSlot)}
        self.sharded = list({slot.norms: None for slot in shards.values()})
        self.whole = [param for param in placed if param not in shards]
        *starts, end = itertools.accumulate([norms.rows for norms in self.sharded], initial=1)
        rows = {p: starts[self.sharded.index(s.norms)] + s.row for p, s in shards.items()}
        rows.update(zip(self.whole, itertools.count(end)))
        private = [r for r, p in enumerate(params) if p not in slots and not ownership.owner(p)]
        self.zero = torch.zeros(1, dtype=torch.float64, device=device)
        self.rows = upload([rows.get(param, 0) for param in params], torch.int64, device)
        self.private_rows = upload(private, torch.int64, device)


def _is_ignored(param: Tensor) -> bool:
    return registry.lookup(param).ignored or getattr(param, "_ddp_ignored", False)
