"""A sharded optimizer's side of the engine: the reducers of its parameters, and their layouts."""

import collections
import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel, resolve_group
from lockstep.comm.streams import Readback
from lockstep.engine import by_hand, claims
from lockstep.engine.bucket import Slot as Place
from lockstep.engine.norms import Norms
from lockstep.engine.reducer import Reducer, Shards
from lockstep.engine.roster import Roster
from lockstep.engine.shard import ShardedSlot
from lockstep.engine.sharded_bucket import ShardedBucket
from lockstep.errors import LockstepError
from lockstep.kernels.backend import upload
from lockstep.optim.sheets import Sheet, check_separate
from lockstep.params import placement, registry

_Sharded = dict[Norms, tuple[tuple[int, int], ...]]  # Each gradient's row, and its norm's index.


class Sharding:
    """Follows the parameters as wrappers come and go. All methods but the queries are collectives.

    Attributes:
        own: The reducer for parameters that no wrapper has.
        reducers: Those that average any of the parameters, in an order that all ranks share.
        sheets: The layout of the weights and of the optimizer's state.
        places: Where each sharded parameter lies in it.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        group: dist.ProcessGroup | None,
        shard_grads: bool,
        on_divergence: str,
    ) -> None:
        self._explicit_group = group
        wrapper = next((w for w in map(_owner, params) if w and not w.shards), None)
        group = wrapper.group if wrapper and group is None else resolve_group(group)
        _require_replicated(params, group)
        self._roster = Roster()
        self.own = Reducer(
            "DistributedFusedAdam", self._roster, group, on_divergence, shards=Shards(shard_grads)
        )
        by_hand.watch(self.own)
        self.reducers = [self.own]
        self.sheets: list[Sheet] = []
        self.places: dict[Tensor, Place] = {}
        self._plans: list[Any] = []
        self._routes: tuple[object, _Sharded, list[int]] | None = None
        self._by_channel: dict[Channel, list[Tensor]] = {}
        self._epoch = -1
        self._seen: dict[object, int] = {}
        self._started = False

    @property
    def policy(self) -> str:
        """`on_divergence`: that of a wrapper, if there is one."""
        return self.reducers[0].guard.policy

    @property
    def channels(self) -> list[Channel]:
        """The groups over which the parameters are averaged."""
        busy = [r for r in self.reducers if r.members.params or r.plan.buckets] or [self.own]
        return list(dict.fromkeys(reducer.channel for reducer in busy))

    def is_local(self, param: Tensor) -> bool:
        """Whether this rank steps all of `param`: it is alone, or a wrapper ignores it."""
        reducer = _owner(param)
        return reducer.channel.size == 1 if reducer else registry.info(param).ignored

    def params_in(self, channel: Channel) -> list[Tensor]:
        """The parameters that are averaged over `channel`."""
        return self._by_channel.get(channel, [])

    def members_in(self, channel: Channel) -> tuple[list[str], list[Tensor]]:
        """The names and parameters of the reducers over `channel`, in the ranks' shared order."""
        tables = [r.members.params for r in self.reducers if r.channel is channel]
        return list(chain(*tables)), list(chain(*(table.values() for table in tables)))

    def gradient_marks(self, channel: Channel) -> tuple[list[Readback], list[object]]:
        """What would show that the user has treated gradients differently on some rank."""
        marks: list[Tensor] = []
        clamps: list[object] = []
        for reducer in (r for r in self.reducers if r.channel is channel and channel.size > 1):
            if norms := reducer.plan.norms:
                clamps += norms.clamps
                marks += norms.operands
                marks += [norms.of_order(2)] if norms.scaled and not norms.clamped else []
            for bucket in reducer.plan.stepped_by.get(self.own, ()):
                if not isinstance(bucket, ShardedBucket):
                    # Under amp, ranks may rightly hold them at different scales, or overflow alone.
                    plain = (s.param for s in bucket.slots if registry.info(s.param).scale is None)
                    grads = [param.grad for param in plain if param.grad is not None]
                    marks += [kernels.digest(list(map(_torch.local, grads)))] if grads else []
        return list(map(Readback, marks)), clamps

    def weights_edited(self) -> bool:
        """Whether weights have changed since the guard saw them, in their last backward."""
        return any(r.plan.stepped_by and r.versions != r.members.versions() for r in self.reducers)

    def squared_norms(self, params: Sequence[Tensor]) -> Tensor:
        """The squared norm of each parameter's gradient, or 0, with the same bits on all ranks."""
        device = params[0].device
        present = [param.grad is not None for param in params]
        key = list(map(id, params)), present
        if self._routes is None or self._routes[0] != key:
            self._routes = key, *self._route(params, present)
        _, sharded, others = self._routes
        whole, private = {}, []
        for row in others:
            param = params[row]
            if param not in self.places and _owner(param) is None:
                private.append(row)
            if present[row]:
                whole[row] = _torch.local_as(param, param.grad)
        squares = torch.zeros(len(params), dtype=torch.float64, device=device)
        for norms, pairs in sharded.items():
            rows, indices = _indices(pairs, device)
            squares.index_copy_(0, rows, norms.of_order(2).to(device).index_select(0, indices) ** 2)
        if whole:
            (rows,) = _indices(tuple(zip(whole)), device)
            squares[rows] = kernels.squared_norms(list(whole.values())).to(device)
        if private:  # Each rank has its own values of ignored parameters, and they all count.
            (rows,) = _indices(tuple(zip(private)), device)
            part = squares[rows]
            self.reducers[0].transports[device].add(part).wait()
            squares[rows] = part
        return squares

    def _route(self, params: Sequence[Tensor], present: list[bool]) -> tuple[_Sharded, list[int]]:
        """Where the norms of sharded gradients are kept, and the rows of the other parameters."""
        sharded, others = collections.defaultdict(list), []
        for row, place in enumerate(map(self.places.get, params)):
            if not isinstance(place, ShardedSlot):
                others.append(row)
            elif present[row]:
                sharded[place.norms].append((row, place.index))
        return {norms: tuple(pairs) for norms, pairs in sharded.items()}, others

    def enlist(self, groups: Sequence[dict[str, Any]]) -> None:
        """Take on the parameters that are new, with the first rank's values."""
        known = set(self._roster.params().values())
        params = dict.fromkeys(p for group in groups for p in group["params"] if p not in known)
        new = {f"parameter {number}": param for number, param in enumerate(params, len(known))}
        if not new and self._started:
            return
        if self.own.channel.size > 1:
            _require_replicated(list(params), self.own.group)
            check_separate([*known, *new.values()])
        for param in new.values():
            registry.info(param).ignored |= getattr(param, "_ddp_ignored", False)
        self._roster.extend(new.items())
        self.own.members.follow(self.own)
        self.find_reducers()
        if not self._started:
            self.own.start(share_weights=False)
        for reducer in self.reducers:
            if self._started or reducer is not self.own:
                reducer.refresh()
            self._seen.setdefault(reducer.order, reducer.step)
        self._started = True
        self.own.share_weights([p for p in new.values() if _owner(p) is self.own], source=0)

    def find_reducers(self) -> None:
        """Bring `reducers` up to date. Local."""
        if self._epoch == claims.epoch():
            return
        found = {self.own}
        self._by_channel = {}
        for param in self._roster.params().values():
            if claims.sharder(registry.info(param)) is not self.own:
                raise LockstepError(
                    f"a newer DistributedFusedAdam has taken over {registry.describe(param)}. "
                    "A parameter can be sharded by one optimizer only."
                )
            if reducer := _owner(param):
                found.add(reducer)
                self._by_channel.setdefault(reducer.channel, []).append(param)
        for reducer in found:
            reducer.members.follow(reducer)
            if self._explicit_group is not None and reducer.channel.ranks != self.own.channel.ranks:
                raise ValueError(
                    f"the optimizer's process_group has ranks {self.own.channel.ranks}, but "
                    f"{reducer.label} averages over {reducer.channel.ranks}. Leave process_group "
                    "out: the optimizer then follows the wrapper."
                )
        self.reducers = sorted(found, key=lambda reducer: reducer.order)
        self._epoch = claims.epoch()

    def sync_the_idle(self) -> None:
        """Sync where no backward has since the last step.

        The gradients were set by hand, or left local, or this rank's backward used no parameter.
        """
        self.find_reducers()
        for reducer in self.reducers:
            if reducer.members.params and reducer.step == self._seen.get(reducer.order, 0):
                reducer.sync()

    def is_out_of_date(self) -> bool:
        """Whether some plan no longer fits its parameters. Local."""
        return any(reducer.members.changed() for reducer in self.reducers)

    def has_local_gradients(self) -> bool:
        """Whether some gradient here is not averaged. Local."""
        for reducer in self.reducers:
            reducer.listener.notice_failure()
            if reducer.listener.unsynced and reducer.members.params:
                return True
        # A plan that is out of date may have slots for what another reducer has taken over.
        return not all(
            slot.reduced if isinstance(slot, ShardedSlot) else not reducer.has_news(slot.param)
            for reducer in self.reducers
            if reducer.members.params
            for bucket in reducer.plan.stepped_by.get(self.own, ())
            for slot in bucket.slots
        )

    def settle(self, average: bool) -> None:
        """Bring the plans up to date, and with `average`, average the gradients."""
        for reducer in self.reducers:
            reducer.sync() if average else reducer.refresh()

    def stepped(self) -> None:
        """A step has used the gradients. Local."""
        self._seen = {reducer.order: reducer.step for reducer in self.reducers}

    def is_current(self) -> bool:
        """Whether `sheets` follow the reducers' plans. Local."""
        return self._plans == [reducer.plan for reducer in self.reducers]

    def adopt_plans(self) -> list[Sheet]:
        """Lay the weights out like the reducers' plans, and return the layout that this ends."""
        old, self._routes = self.sheets, None
        self._plans = [reducer.plan for reducer in self.reducers]
        self.sheets = [Sheet(b) for plan in self._plans for b in plan.stepped_by.get(self.own, ())]
        self.places = {place.param: place for sheet in self.sheets for place in sheet.places}
        return old


@functools.lru_cache(maxsize=16)
def _indices(rows: tuple[tuple[int, ...], ...], device: torch.device) -> list[Tensor]:
    """The columns of `rows`, on `device`."""
    return [upload(list(column), torch.int64, device) for column in zip(*rows, strict=True)]


def _owner(param: Tensor) -> Reducer | None:
    return claims.owner(registry.lookup(param))


def _require_replicated(params: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
    """Of the parameters that no wrapper has checked, or been told to leave alone."""
    named = {}
    for index, param in enumerate(params):
        record = registry.lookup(param)
        if not (_owner(param) or record.ignored or getattr(param, "_ddp_ignored", False)):
            named[record.name or f"parameter {index}"] = param
    placement.require_replicated(named, group)
