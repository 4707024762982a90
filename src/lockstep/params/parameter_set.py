"""The parameters that one reducer is responsible for, followed as they change."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, filterfalse
from typing import Any, NamedTuple

import torch

from lockstep import _torch
from lockstep.params import ownership, registry, wide_grads
from lockstep.params.changes import ChangeDetector, grad_dtype

Tensors = dict[str, torch.Tensor]


class ParamSpec(NamedTuple):
    """All that a bucket plan depends on, for one parameter."""

    name: str
    description: str  # The same on every rank.
    key: int  # The parameter's id.
    device: torch.device
    trainable: bool  # Now or earlier: freezing a parameter leaves the plan alone.
    sparse: bool  # Whether its gradient is expected to be.
    optimizer: tuple[int, ...] | None  # The `order` of the reducer of its sharded optimizer.
    shard_gradient: bool
    whole_cost: int  # See `ParamInfo`.


class ParameterSet:
    """Named parameters. `refresh` brings the attributes up to date.

    Attributes:
        all: Every parameter, by name. The same dict until the set changes.
        owned: Those whose gradients this set's reducer averages. The same dict until one changes.
        shared: The others, which another reducer averages.
        local: Those that are not in the set, because each rank keeps a value of its own.
        sharded: Those that are not in the set, because they are sharded over its ranks.
        reduced_elsewhere: Those of the latter whose gradients FSDP2 averages.
        specs: One for each that is owned. The same tuple for as long as a plan for it fits.
    """

    def __init__(self, hook: Callable[[torch.Tensor], None]) -> None:
        self.all: Tensors = {}
        self.owned: Tensors = {}
        self.shared: list[torch.Tensor] = []
        self.local: list[torch.Tensor] = []
        self.sharded: Tensors = {}
        self.reduced_elsewhere: list[torch.Tensor] = []
        self.specs: tuple[ParamSpec, ...] = ()
        self._hook = hook  # Has autograd report a parameter's gradient to its owner.
        self._reducer: Callable[[], Any] = lambda: None
        self._sparse: set[int] = set()
        self._trainable: set[str] = set()
        self._frozen: list[torch.Tensor] = []
        self._entered: dict[int, torch.Tensor] = {}  # Those for which the reducer is in line.
        self._seen: tuple[Tensors, int] | None = None
        self._detector = ChangeDetector()

    def serve(self, reducer: Any) -> None:
        """Put `reducer` in line for the parameters, now and as they come."""
        self._reducer = weakref.ref(reducer)
        self.refresh()

    def extend(self, params: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Add parameters."""
        self.all = {**self.all, **dict(params)}

    def refresh(self) -> None:
        """Look for changes. Once a step is enough."""
        self.rescan()
        if regrouped := self.owners_changed():
            self._sort_by_owner()
        for param in self.local:
            wide_grads.follow_cast(param)
        # A gradient may also be set by hand, on a tensor that autograd knows nothing of.
        thawed = [param for param in self._frozen if param.grad is not None]
        if self._detector.changed(self.owned.values()) or regrouped or thawed:
            self.owned = dict(self.owned)
            for param in self.owned.values():
                wide_grads.follow_cast(param)
            named = self.owned.items()
            self.mark_trainable([n for n, p in named if p.requires_grad or p.grad is not None])

    def rescan(self) -> None:
        """Bring `all` up to date."""

    def owners_changed(self) -> bool:
        """Whether the set, or any parameter's owner, has changed since `refresh`."""
        seen = self._seen
        return seen is None or seen[0] is not self.all or seen[1] != ownership.epoch.number

    def mark_trainable(self, names: Collection[str]) -> None:
        """Give these a place in the next plan, because some rank needs their gradients."""
        self._trainable.update(names)
        self._frozen = [p for name, p in self.owned.items() if name not in self._trainable]
        specs = tuple(map(self._spec, self.owned, self.owned.values()))
        self.specs = self.specs if specs == self.specs else specs

    @property
    def device(self) -> torch.device:
        """That of the first parameter."""
        params = self.all or self.sharded
        return next(iter(params.values())).device if params else torch.device("cpu")

    def with_local(self) -> Iterator[torch.Tensor]:
        """The owned parameters, and the others that no reducer averages."""
        return chain(self.owned.values(), self._unaveraged())

    def _unaveraged(self) -> Iterator[torch.Tensor]:
        return chain(filterfalse(ownership.owner, self.local), self.reduced_elsewhere)

    def unaveraged_gradients(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Those of the latter that have a gradient, each with that."""
        return [(p, p.grad) for p in self._unaveraged() if p.grad is not None]

    def versions(self) -> int:
        """A number that in-place changes to the weights raise, unless made through `.data`."""
        return sum(_torch.versions(self.owned.values()))

    def scales(self) -> list[registry.GradScale]:
        """What keeps track of the loss scale in the parameters' gradients."""
        records = map(registry.info, self.owned.values())
        return list({record.scale: None for record in records if record.scale})

    def _enter(self, param: torch.Tensor) -> None:
        if (reducer := self._reducer()) is not None:
            ownership.add(param, reducer)
            self._hook(param)
            self._entered[id(param)] = param

    def _sort_by_owner(self) -> None:
        reducer = self._reducer()
        for key in self._entered.keys() - map(id, self.all.values()):
            ownership.remove(self._entered.pop(key), reducer)
        for param in self.all.values():
            self._enter(param)
        self.owned = {name: p for name, p in self.all.items() if ownership.owner(p) is reducer}
        self.shared = [p for name, p in self.all.items() if name not in self.owned]
        self._seen = self.all, ownership.epoch.number

    def _spec(self, name: str, param: torch.Tensor) -> ParamSpec:
        tensor, sharder = _torch.local(param), ownership.sharder(param)
        tie = registry.info(param).tie
        text = f"{shape_of(param)} on {tensor.device.type}"
        if not tensor.is_contiguous():
            text += f" with strides {tensor.stride()}"
        if grad_dtype(param) != param.dtype:
            text += f" with {grad_dtype(param)} gradients"
        shard = bool(sharder and sharder.settings.shard_grads)
        cost = registry.info(param).whole_cost if sharder else 0
        if sharder:
            text += " in a sharded optimizer" + " with whole gradients" * (not shard)
            text += ", which steps it whole" * bool(cost)
        return ParamSpec(
            name,
            text + ", tied" * bool(tie),
            id(param),
            param.device,
            name in self._trainable,
            id(param) in self._sparse,
            sharder and sharder.order,
            shard and not tie,  # Stages lay a tied weight out differently, so shards do not add up.
            cost,
        )


def shape_of(tensor: torch.Tensor) -> str:
    """The shape and dtype of this rank's tensor, in words."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    text = f"{dtype} of shape {tuple(_torch.local(tensor).shape)}"
    if _torch.is_wrapper(tensor):
        text += f", held as {', '.join(map(shape_of, _torch.inner_tensors(tensor).values()))}"
    return text
