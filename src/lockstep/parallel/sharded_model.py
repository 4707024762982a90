"""What a wrapper does for the parameters that are sharded over its ranks.

Its own reducer keeps the replicated ones, and decides which backward syncs. Experts have a reducer
for each set of copies, which follows that one. See Note [Sharded parameters].
"""

import dataclasses
import math
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor

from lockstep.comm import subchannel
from lockstep.comm.channel import Channel
from lockstep.engine import weights
from lockstep.engine.record_feed import ShardSource
from lockstep.engine.reducer import Reducer
from lockstep.errors import LockstepError, notice
from lockstep.guard import shards as shard_guard
from lockstep.guard.compare import require_same_model
from lockstep.guard.copies import CopiesGuard
from lockstep.guard.replicas import ReplicaGuard
from lockstep.guard.shards import Copies
from lockstep.parallel.experts import ExpertParameters
from lockstep.parallel.fsdp import FsdpSync
from lockstep.params import masters, ownership, registry
from lockstep.params.changes import ChangeDetector
from lockstep.params.placement import Placement, ranks_of
from lockstep.params.sharding import Sharding


class ShardedModel:
    """The `Shards` of a wrapper's reducer. Making one is a collective."""

    def __init__(self, main: Reducer, sharding: Sharding) -> None:
        self._main: Reducer = weakref.proxy(main)
        self._owner, self._sharding, self.kind = weakref.ref(main), sharding, sharding.kind
        channel, policy = main.channel, main.settings.on_divergence
        fsdp = sharding.fsdp_parameters()
        experts = {name: home.get() for name, home in sharding.experts.items()}
        listing = [(n, f"{p.dtype} of shape {tuple(p.shape)}, sharded") for n, p in fsdp.items()]
        kinds = _by_placement(fsdp, channel), _by_placement(experts, channel)
        listing.append(("the number of ways to shard", str(list(map(len, kinds)))))
        require_same_model(channel, listing, main.label, 0, registered=True)
        self._fsdp_copies = [
            (_copies_of(fsdp[names[0]], channel), ReplicaGuard(policy, *_WORDS), names)
            for names in kinds[0]
        ]
        self.experts: list[Reducer] = []
        for names in kinds[1]:
            params = ExpertParameters({name: sharding.experts[name] for name in names})
            settings = dataclasses.replace(main.settings, of_experts=True)
            part = Reducer(f"the experts of {main.label}", params, settings)
            part.channel = _copies_of(experts[names[0]], channel)
            part.guard = ReplicaGuard(policy, shard_guard.SUBJECT)
            part.leaders.add(main)
            main.followers.add(part)
            part.replan({})
            self.experts.append(part)
        self._own_fsdp = FsdpSync(sharding.fsdp, channel, main.label)
        self._fsdp: FsdpSync | None = None  # That, unless a newer wrapper has the parameters.
        for group in sharding.partial_groups:
            group.divide_by(channel.size)
        partial = {id(p) for group in sharding.partial_groups for p in group.parameters()}
        self._partial = {name for name, param in fsdp.items() if id(param) in partial}
        self._everywhere: dict[int, str] = {}  # The names of the others, by id.
        self._tensor_parallel = CopiesGuard(policy)
        self._options = shard_guard.StepOptions(policy)
        self._detector = ChangeDetector()
        self._pins: list[object] = []
        self._seen: list[int] = []
        self._weights: dict[str, Tensor] = {}
        self._copies: list[Copies] = []
        self.refresh()
        _models.add(self)

    def broadcast_experts(self) -> None:
        """From the first of each one's copies."""
        for part in self.experts:
            weights.broadcast(part, part.params.owned.values(), 0, ())

    def refresh(self) -> None:
        main, fsdp = self._owner(), self._sharding.fsdp_parameters()
        assert main is not None
        for part in self.experts:
            part.params.refresh()
        tables = [fsdp, *(part.params.all for part in self.experts)]
        now = [ownership.epoch.number, *(id(param) for table in tables for param in table.values())]
        is_guarded = any(channel.size > 1 for channel, _, _ in self._fsdp_copies)
        has_changed = (is_guarded or main.feed) and self._detector.changed(fsdp.values())
        if now == self._seen and not has_changed:
            return
        self._weights = fsdp
        self._everywhere = {id(p): name for name, p in fsdp.items() if name not in self._partial}
        self._pins = [registry.pin(param) for param in fsdp.values()]
        self._copies = [
            Copies(c, g, {n: fsdp[n] for n in names}) for c, g, names in self._fsdp_copies
        ]
        for name, param in fsdp.items():
            record = registry.info(param)
            record.name, record.is_fsdp = name, True
            ownership.add(param, main)
        for channel, _, held in self._all_copies():
            for param in (p for p in held.values() if ownership.owner(p) in (main, *self.experts)):
                record = registry.info(param)
                record.wrapper, record.is_first_copy = self._owner, not channel.rank
        main.params.reduced_elsewhere = [p for p in fsdp.values() if ownership.owner(p) is main]
        self._fsdp = self._own_fsdp if main.params.reduced_elsewhere else None
        if self._fsdp:
            self._fsdp.take_charge()
        self._seen = [ownership.epoch.number, *now[1:]]
        main.params.sharded = {name: param for table in tables for name, param in table.items()}

    def _all_copies(self) -> list[Copies]:
        return self._copies + [Copies(p.channel, p.guard, p.params.owned) for p in self.experts]

    def drop_evaluated(self) -> None:
        if self._fsdp:
            self._fsdp.drop_evaluated()

    # A backward

    def pre_backward(self) -> None:
        self.refresh()
        if self._fsdp:
            self._fsdp.drop_cleared()

    def expect(self, syncs: bool) -> None:
        if self._fsdp:
            # In `accumulate()` it always reduces: a model of this size has no room for whole ones.
            forced = self._main.policy.forced or self._main.accumulation.current.microbatches
            if not (forced or syncs) and (reason := self._cannot_stay_local(self._fsdp)):
                notice(f"FSDP2 reduces gradients under no_sync() too, because {reason}.")
                forced = True
            self._fsdp.set_reducing(True if forced else None if syncs else False)

    def _cannot_stay_local(self, fsdp: FsdpSync) -> str | None:
        """What FSDP2 keeps to itself is neither unscaled nor widened."""
        if not fsdp.is_allowed():  # A pipeline's schedule, say, which does not wait for reductions.
            return None
        if any(registry.lookup(param).scale for param in self._weights.values()):
            return "lockstep.amp works on the reduced ones"
        if fsdp.sums_in_half and self._main.precision.is_long_loop:
            return "it would add up too many in half precision. A policy's reduce_dtype can be fp32"
        return None

    def allows_sync(self) -> bool:
        if self._fsdp is None:
            return any(reducer.params.owned for reducer in (self._main, *self.experts))
        return self._main.policy.forced or self._fsdp.is_allowed()

    def is_ending(self) -> bool:
        return self._fsdp is not None and self._sharding.fsdp.has_callback_queued()

    def end_backward(self) -> None:
        if not self._fsdp:
            return
        self._fsdp.end_local_backward(by_no_sync=(by_no_sync := self._fsdp.is_allowed()))
        if not by_no_sync and self._main.precision.is_long_loop and self._fsdp.holds_halves():
            notice(
                "FSDP2 is adding up many gradients in half precision, which loses their low bits. "
                "Give its MixedPrecisionPolicy reduce_dtype=torch.float32."
            )

    def reduce_the_rest(self) -> None:
        if self._fsdp:
            self._fsdp.reduce_the_rest()

    def sync_experts(self) -> None:
        for part in self.experts:
            with part.lock:
                part.post_backward(True) if part.state else part.sync()

    def verify(self, step: int, what: str, wait: bool = False, insist: bool = False) -> None:
        main, everything = self._main, self._all_copies()
        if main.guard.paused and not wait:
            everything = []
        elif insist and main.guard.policy != "raise":
            everything = [c._replace(guard=ReplicaGuard("raise", *_WORDS)) for c in everything]
        names, taken = self._everywhere, [] if wait else self._own_fsdp.take_reductions()
        reductions = [[names[key] for key in keys] for keys in taken if keys[0] in names]
        shard_guard.check(
            main.channel, everything, names.values(), reductions, self._options, step, what, wait
        )
        self._tensor_parallel.check(main.settings.group, self._weights, step, what, wait)

    # Between backwards

    def before_accumulate(self, microbatches: int) -> None:
        if microbatches % (ranks := self._main.channel.size):
            raise LockstepError(
                f"{microbatches} micro-batches do not divide among {ranks} ranks. The model "
                f"{self.kind}, so every rank must run the same number of forwards. Use a multiple "
                f"of {ranks}; for an ElasticLoader, also pass drop_last=True."
            )
        self.reduce_the_rest()

    def before_step(self, groups: Iterable[Mapping[str, Any]]) -> None:
        if self._fsdp:
            for group in groups:
                keys = (id(masters.model_parameter(param)) for param in group["params"])
                if name := next(filter(None, map(self._everywhere.get, keys)), None):
                    self._options.add(group, name)
            self._fsdp.reduce_the_rest()
            self._fsdp.require_all_reduced()
        self._sharding.fsdp.reshard()

    @property
    def bytes_sent(self) -> int:
        own = (transport for part in self.experts for transport in part.transports.values())
        return sum(each.bytes_sent for each in own) + self._own_fsdp.bytes_sent

    def sources(self) -> list[ShardSource]:
        fsdp = [ShardSource(copies.weights, copies.channel, None) for copies in self._copies]
        return fsdp + [ShardSource(p.params.owned, p.channel, p.plan) for p in self.experts]


_WORDS = shard_guard.SUBJECT, shard_guard.HINT
_models: weakref.WeakSet[ShardedModel] = weakref.WeakSet()


def refresh_all() -> None:
    """Find the parameters that a cast or `load_state_dict(assign=True)` has replaced."""
    for model in list(_models):
        if model._owner() is not None:
            model.refresh()


def _groups_among(param: Tensor, channel: Channel) -> Placement:
    ranks = set(channel.ranks)
    return Placement(
        tuple(g for g in Placement.of(param).shard_groups if len(ranks_of(g) & ranks) > 1)
    )


def _by_placement(params: Mapping[str, Tensor], channel: Channel) -> list[list[str]]:
    """The names of those that are sharded over the same ranks."""
    found: dict[Hashable, list[str]] = {}
    for name, param in params.items():
        groups = _groups_among(param, channel).shard_groups
        found.setdefault(frozenset(frozenset(ranks_of(g)) for g in groups), []).append(name)
    return list(found.values())


def _copies_of(param: Tensor, channel: Channel) -> Channel:
    """The channel of the ranks that hold what this one holds of `param`. A collective."""
    placement = _groups_among(param, channel)
    if channel.alone:  # On torch's fake group nobody can be asked. Any copies stand for the rest.
        shards = math.prod(group.size() for group in placement.shard_groups)
        return subchannel.split(channel, [rank % shards for rank in range(channel.size)])
    return subchannel.split(channel, list(channel.all_gather(placement.shard_index)))
