"""Uneven inputs: a rank that has run out follows the others through whatever they do.

It brings an empty record to each control all-reduce (Note [Control all-reduce]), learns from the
result which reducer or optimizer the others are in, and takes part with no gradients.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook
from torch.optim.optimizer import register_optimizer_step_post_hook

from lockstep import _heap, _torch
from lockstep.comm.connect import broadcast
from lockstep.engine import weights
from lockstep.engine.reducer import Reducer
from lockstep.errors import LockstepError, notice
from lockstep.parallel.objects import Objects
from lockstep.params import masters, registry
from lockstep.params.protocols import Sharded

_NUMBERS = (int, float, torch.Tensor)


class _UnderJoin:
    """What one reducer does differently under `Join`, on a rank that still has inputs."""

    def __init__(self, reducer: Reducer, count_joined: bool, throws: bool) -> None:
        self._reducer: Reducer = weakref.proxy(reducer)
        self._count_joined, self._throws = count_joined, throws
        self.after_sync()

    def before_forward(self) -> None:
        """Let `throw_on_early_termination` throw before a collective of the model's own."""
        reducer, channel = self._reducer, self._reducer.channel
        communicates = "forward" in reducer.user_collectives.seen_in
        if self._throws and channel.announce is not None:
            # Ranks may run different numbers of forwards only if those have no collectives.
            if communicates or (torch.is_grad_enabled() and not channel.announced):
                channel.announce()
                channel.announced = True
        elif communicates:
            notice(
                f"{reducer.label} has collectives in its forward, which a rank that is out of "
                "inputs will not run. Pass throw_on_early_termination=True to Join."
            )

    def before_average(self, active: int) -> float:
        share = self._reducer.channel.size / active
        # The ranks that are out of inputs have dropped any earlier mean, so add their part of it.
        for param, earlier in self._means.items():
            if (mean := earlier.value()) is not None and param.grad is not None:
                param.grad.add_(mean, alpha=share - 1)
        return 1 if self._count_joined else share

    def after_sync(self) -> None:
        whole = self._reducer.plan.whole if self._count_joined else ()
        self._means = {p: _Mean(p) for p in whole if p.grad is not None and p.requires_grad}


class Follow(JoinHook):
    """The join hook of a wrapper or a sharded optimizer."""

    def __init__(self, joinable: Any, reducer: Reducer, count_joined: bool) -> None:
        self._joinable, self._reducer, self._count_joined = joinable, reducer, count_joined
        self._stepped: dict[torch.optim.Optimizer, None] = {}  # In the order of their first steps.

    def begin(self, first: bool, throws: bool) -> None:
        """`Join` has been enabled; `first` says whether this is its first joinable."""
        self._first, channel = first, self._reducer.channel
        notice("under Join, gradients are averaged after backward, without overlap.")
        counting = dict.fromkeys(self._reducers(), self._count_joined)
        if first:
            # Each operation then counts as one of Join's iterations, whoever's it is.
            proxy: Any = weakref.proxy(self._joinable)
            channel.announce = functools.partial(Join.notify_join_context, proxy)
            others = (p for p in channel.participants.values() if isinstance(p, Reducer))
            counting = dict.fromkeys(others, True) | counting
        for reducer, count_joined in counting.items():
            reducer.join = _UnderJoin(reducer, count_joined, throws)
        stepped = self._stepped  # The hook must not keep `self` alive.
        watch = register_optimizer_step_post_hook(lambda one, *_: stepped.setdefault(one))
        joining = weakref.WeakSet(counting)
        self._undo = weakref.finalize(self, _undo, watch, self._reducer, joining, first)

    def main_hook(self) -> None:
        channel = self._reducer.channel
        if self._first or channel.announce is None:
            consensus = channel.control_all_reduce(None)
            channel.participants[consensus.op_id]._follow(consensus)

    def post_hook(self, is_last_joiner: bool) -> None:
        channel = self._reducer.channel
        self._undo()
        channel.control_all_reduce(f"the end of Join for {self._reducer.label}")
        source = channel.ranks_where(is_last_joiner)[0]
        for reducer in self._reducers():
            buffers = reducer.buffers.current() if reducer.buffers else {}
            weights.broadcast(reducer, reducer.params.owned.values(), source, buffers.values())
            for scale in reducer.params.scales():
                scale.adopt(channel.broadcast(scale.export(), source))  # Steps have changed it.
            for param in () if is_last_joiner else reducer.params.owned.values():
                param.grad = None
        self._share_optimizer_state(source)

    def _reducers(self) -> list[Reducer]:
        return [self._reducer, *self._reducer.active_followers()]

    def _share_optimizer_state(self, source: int) -> None:
        """Moments that missed some steps would pull the replicas apart again after the Join."""
        channel = self._reducer.channel
        names = {
            id(param): (member.label, name)
            for member in channel.participants.values()
            if isinstance(member, Reducer)
            for name, param in member.params.owned.items()
        }

        def keyed(optimizers: Iterable[Any]) -> dict[Any, torch.optim.Optimizer]:
            found = {}
            for optimizer in optimizers:
                params = [p for group in optimizer.param_groups for p in group["params"]]
                key: Any = tuple(names.get(id(masters.model_parameter(p))) for p in params)
                if next(filter(None, key), [None])[0] == self._reducer.label:
                    found[type(optimizer).__name__, key] = optimizer
            return found

        mine = keyed(optimizer for optimizer in self._stepped if not isinstance(optimizer, Sharded))
        wanted = channel.broadcast([key for key, each in mine.items() if each.state], source)
        for frozen_too in (False, True):
            if not mine.keys() >= set(wanted):
                # This rank had no inputs at all, so its optimizer never showed itself.
                everything = _heap.instances(torch.optim.Optimizer, frozen_too)
                mine = keyed(o for o in everything if hasattr(o, "param_groups")) | mine
        for key in wanted:
            if not channel.ranks_where(key not in mine):
                self._share_state(mine[key], source, shared=key[1])

    def _share_state(self, optimizer: Any, source: int, shared: Sequence[object]) -> None:
        """`shared` says which parameters are replicas. The others' state is this rank's own."""
        reducer = self._reducer
        is_source = reducer.channel.rank == source
        saved = optimizer.state_dict()
        keys = (key for group in saved["param_groups"] for key in group["params"])
        own = {key for key, is_shared in zip(keys, shared, strict=True) if not is_shared}
        state = {key: entry for key, entry in saved["state"].items() if key not in own}
        # Some optimizers count their steps in the groups.
        groups = [group for group in saved["param_groups"] if not own.issuperset(group["params"])]
        counts = [{k: v for k, v in group.items() if isinstance(v, _NUMBERS)} for group in groups]
        objects = Objects()
        state = objects.take_apart({"entries": state, "counts": counts})
        outline = _torch.map_tensors(lambda t: torch.empty_like(t, device="meta"), state)
        places = [tensor.device.type for tensor in _tensors_in(state)]
        outline, places = reducer.channel.broadcast((outline, places), source)
        if not is_source:
            device = optimizer.param_groups[0]["params"][0].device
            devices = iter("cpu" if place == "cpu" else device for place in places)
            state = _torch.map_tensors(lambda t: torch.empty_like(t, device=next(devices)), outline)
        broadcast(reducer.transports, _tensors_in(state), source)
        state = objects.put_together(state, reducer.channel)
        if not is_source:
            for group, theirs in zip(groups, state["counts"], strict=False):
                group.update(theirs)
            kept = {key: entry for key, entry in saved["state"].items() if key in own}
            optimizer.load_state_dict(saved | {"state": state["entries"] | kept})


def _tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in _torch.leaves(tree) if torch.is_tensor(leaf)]


class _Mean:
    """What a sync has left in `.grad`, as the user has edited it, but without later backwards."""

    def __init__(self, param: torch.Tensor) -> None:
        self._param, self._grad = param, weakref.ref(param.grad)
        self._copy: tuple[torch.Tensor, int] | None = None  # With the version that it was seen at.
        self._dropped = False
        look = weakref.WeakMethod(self._look)
        hook = param.register_hook(lambda _: (method := look()) and method())
        weakref.finalize(self, hook.remove)

    def value(self) -> torch.Tensor | None:
        self._look()
        return None if self._copy is None else self._copy[0]

    def _look(self) -> None:
        grad = self._param.grad
        # amp replaces a gradient by a wider one. Otherwise a new one is this rank's own.
        self._dropped |= not (grad is self._grad() or registry.info(self._param).scale)
        if grad is None or self._dropped:
            self._copy, self._dropped = None, True
            return
        version = _torch.version(grad)
        # Autograd's addition since the last look accounts for one version. More are the user's.
        unedited = self._copy is not None and version <= self._copy[1] + 1
        self._copy = (self._copy[0] if self._copy and unedited else grad.detach().clone()), version


class LockstepJoinable:
    """Starts the hook when `Join` hands over its settings, the only sign that it gives."""

    _join_hook: Any = None

    def _hook_for(self, reducer: Reducer, options: dict[str, Any]) -> Follow:
        if reducer.settings.group is None:
            raise LockstepError("Join needs a process group. Call lockstep.init() first.")
        for shards in filter(None, (each.shards for each in [reducer, *reducer.leaders])):
            raise LockstepError(
                f"Join cannot be used, because the model {shards.kind}: every rank must run the "
                "same number of forwards. Drop or pad the last batch."
            )
        if any(each.settings.reproducible for each in [reducer, *reducer.leaders]):
            raise LockstepError(
                "Join cannot be used with reproducible=True. Give the last, short batch to "
                "accumulate(), which copes with fewer micro-batches than ranks."
            )
        hook = Follow(self, reducer, options.get("divide_by_initial_world_size", True))
        self._join_hook = weakref.ref(hook)
        return hook

    @property
    def _join_config(self) -> Any:
        return vars(self).get("_join_settings")

    @_join_config.setter
    def _join_config(self, config: Any) -> None:
        vars(self)["_join_settings"] = config
        if config.enable:
            self._join_hook().begin(config.is_first_joinable, config.throw_on_early_termination)


def _undo(watch: Any, reducer: Reducer, joining: Iterable[Reducer], first: bool) -> None:
    """Also runs when the hook is dropped, because `Join` calls nothing after an exception."""
    watch.remove()
    if first:
        reducer.channel.announce, reducer.channel.announced = None, False
    for each in joining:
        each.join = None
