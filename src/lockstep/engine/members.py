"""The parameters that one reducer is responsible for, and whether its plan still fits them."""

import collections
import operator
from typing import TYPE_CHECKING, Any

import torch

from lockstep import _torch
from lockstep.engine import claims
from lockstep.engine.plan import Entry
from lockstep.engine.precision import grad_dtype
from lockstep.engine.roster import Roster, Tensors
from lockstep.guard.compare import shape_of
from lockstep.params import registry

if TYPE_CHECKING:
    from lockstep.engine.reducer import Reducer

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Members:
    """Follows a roster, and the other reducers that want the same parameters."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.params: Tensors = {}
        self.has_dtensors = False
        # Names of those that have needed gradients. Freezing one again leaves the plan alone.
        self.trainable: set[str] = set()
        self._frozen: list[torch.Tensor] = []  # The others.
        self._shared: list[torch.Tensor] = []  # In the roster, but averaged by another reducer.
        self._claimed: Tensors = {}
        self._guests: list[torch.Tensor] = []  # Claimed until `follow` sees if they have stayed.
        self._epoch = -1
        self._glance: object = None
        self._facts: list[Any] = []
        self._planned: object = None
        self._fits = False  # Whether that held at the last glance.

    def follow(self, reducer: "Reducer") -> None:
        """Claim the parameters that have joined the roster, so that their gradients are seen."""
        params = self.roster.params()
        if params is not self._claimed or self._guests:
            kept = set(map(id, params.values()))
            guests, self._guests = self._guests, []
            for param in [*self._claimed.values(), *guests]:
                if id(param) not in kept:
                    claims.release(param, reducer)
            for param in params.values():
                claims.claim(param, reducer)
            self._claimed, self._epoch = params, -1
        if self._epoch != claims.epoch():
            self._epoch, self._glance = claims.epoch(), None
            self.params = {
                name: p for name, p in params.items() if claims.owner(registry.info(p)) is reducer
            }
            self._shared = [p for name, p in params.items() if name not in self.params]
            self.has_dtensors = any(_torch.local(p) is not p for p in self.params.values())

    def glimpse(self, reducer: "Reducer") -> Tensors:
        """The parameters in a forward, which under `functional_call` may be another model's."""
        params = self.roster.params()
        for param in () if params is self._claimed else params.values():
            self.welcome(reducer, param)
        return params

    def welcome(self, reducer: "Reducer", param: torch.Tensor) -> None:
        """Make sure that someone hears of the gradient of a parameter that may be joining."""
        if claims.owner(registry.info(param)) is None and not torch.nn.parameter.is_lazy(param):
            claims.claim(param, reducer)
            self._guests.append(param)

    def versions(self) -> int:
        """A number that in-place changes to the weights raise, unless made through `.data`."""
        return sum(_torch.versions(self.params.values()))

    def scales(self) -> list[registry.GradScale]:
        """What keeps track of the loss scale in the parameters' gradients."""
        found = (registry.info(param).scale for param in self.params.values())
        return list({id(scale): scale for scale in found if scale is not None}.values())

    def changed(self) -> bool:
        """Whether the plan that was last made no longer fits."""
        params = self.params.values()
        glance = _torch.placement(params)
        glance += list(map(_REQUIRES_GRAD, params)), list(map(grad_dtype, params))
        if glance != self._glance or any(p.grad is not None for p in self._frozen):
            self._glance = glance
            # A gradient may also be set by hand, on a tensor that autograd knows nothing of.
            named = self.params.items()
            self.trainable |= {name for name, p in named if p.requires_grad or p.grad is not None}
            self._frozen = [p for name, p in named if name not in self.trainable]
            self._facts = [
                (name, id(p), p.device, _describe(p), _sharder_of(p))
                for name, p in self.params.items()
            ]
            self._fits = False
        self._fits = self._fits or (self._facts, self.trainable) == self._planned
        return not self._fits

    def listing(self) -> list[tuple[str, str]]:
        """What must be the same on every rank: each parameter's name and description."""
        return [(name, _describe(param)) for name, param in self.params.items()]

    def entries(self, trainable: set[str], sharding: bool) -> list[Entry]:
        """What to plan for, given the names that need gradients on any rank."""
        self.trainable = trainable
        self._planned, self._fits = (self._facts, set(trainable)), False
        entries = []
        for name, param in self.params.items():
            if name in trainable:
                record = registry.info(param)
                sharder = claims.sharder(record) if sharding else None
                # Stages lay a tied parameter out differently, so only whole gradients add up.
                shard = bool(sharder and sharder.shards and sharder.shards.gradients)
                sparse = id(param) in self.roster.sparse
                entries.append(Entry(name, param, sharder, sparse, shard and not record.tie))
        return entries

    def invalidate(self) -> None:
        """Ask for a new plan."""
        self._planned, self._fits = None, False

    def shared(self) -> dict["Reducer", list[torch.Tensor]]:
        """The other reducers that average trainable parameters of this roster, and those."""
        found = collections.defaultdict(list)
        for param in self._shared:
            if param.requires_grad and (owner := claims.owner(registry.info(param))):
                found[owner].append(param)
        return found

    def sharders(self) -> set["Reducer"]:
        """The reducers of the sharded optimizers that step any of these parameters."""
        return {s for p in self.params.values() if (s := claims.sharder(registry.info(p)))}


def _sharder_of(param: torch.Tensor) -> object:
    sharder = claims.sharder(registry.info(param))
    return sharder and sharder.order


def _describe(param: torch.Tensor) -> str:
    tensor = _torch.local(param)
    text = f"{shape_of(param)} on {tensor.device.type}"
    if not tensor.is_contiguous():
        text += f" with strides {tensor.stride()}"
    if grad_dtype(param) != param.dtype:
        text += f" with {grad_dtype(param)} gradients"
    if (sharder := claims.sharder(registry.info(param))) and sharder.shards:
        text += " in a sharded optimizer" + " with whole gradients" * (not sharder.shards.gradients)
    return text + ", tied" * bool(registry.info(param).tie)
