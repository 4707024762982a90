"""An instance of a torch optimizer class that is given some of each group's tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.optim.base import Group

Make = Callable[[list[Group]], Any]  # The class, with its other arguments.

_TINY = 6  # Elements along each dimension.
_START = 2.0**-10  # Small, so that a placeholder's step keeps most of its bits.
_DRAWS = 17  # Of its gradient. A constant one would make a class think that it has converged.


class Member(NamedTuple):
    """A tensor as the class sees it."""

    tensor: Tensor
    state: dict[Any, Any]
    name: str | None


def options_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def name_in(group: Group, index: int = 0) -> str | None:
    names = group.get("param_names", ())
    return names[index] if index < len(names) else None


def holding(group: Group, members: Sequence[Member]) -> Group:
    """A group with the options of `group`, and these members."""
    names = {"param_names": [member.name for member in members]} if "param_names" in group else {}
    return options_of(group) | {"params": [member.tensor for member in members]} | names


def standing_for(param: Tensor, values: Tensor) -> Tensor:
    """A parameter on the memory of `values`, with the attributes that the user gave `param`."""
    proxy = nn.Parameter(values.detach())
    vars(proxy).update(vars(param))
    return proxy


def tiny_like(param: Tensor) -> Tensor:
    shape = [min(max(size, 1), _TINY) for size in param.shape]
    dtype = torch.promote_types(param.dtype, torch.float32)
    return standing_for(param, torch.full(shape, _START, dtype=dtype, device=param.device))


class Inner:
    """Steps the tensors that it is `serving` as the class would among all of their groups'.

    Each group also has a tiny placeholder, which every rank steps alike. A class that counts steps
    in a group then does so on ranks that have none of its gradients too. And if the placeholders
    move differently on two ranks, the class has coupled them to the other tensors.
    """

    def __init__(self, make: Make) -> None:
        self._make = make
        self.optimizer: Any = None
        self._placeholders: list[Member] = []
        self._gradients: list[Tensor] = []
        self._begins_with_state, self._steps = False, 0

    def __len__(self) -> int:
        return len(self._placeholders)

    def add_groups(self, groups: Sequence[Group]) -> None:
        """Add ones like `groups`, and give those the class's defaults."""
        tiny = [tiny_like(next(iter(group["params"]), torch.ones(1, 1))) for group in groups]
        new = [Member(t, {}, name_in(group) or "") for group, t in zip(groups, tiny, strict=True)]
        own = [holding(group, [member]) for group, member in zip(groups, new, strict=True)]
        if self.optimizer is None:
            self.optimizer = self._make(own)
            self._begins_with_state = any(map(self.optimizer.state.get, tiny))
        else:
            for group in own:
                self.optimizer.add_param_group(group)
        for group, member in zip(groups, new, strict=True):
            group.update(options_of(self.optimizer.param_groups[len(self)]))
            self.optimizer.state[member.tensor].update(self.first_state(group, member))
            self._placeholders.append(member)
            generator = torch.Generator().manual_seed(0)
            noise = torch.randn(_DRAWS, *member.tensor.shape, generator=generator, device="cpu")
            self._gradients.append(noise.to(member.tensor))

    def first_state(self, group: Group, member: Member) -> dict[Any, Any]:
        """What the class's constructor would make for it, as Adagrad's does."""
        if not self._begins_with_state:
            return {}
        return self._make([holding(group, [member])]).state[member.tensor]

    @contextlib.contextmanager
    def serving(
        self, groups: Sequence[Group], members: Sequence[Sequence[Member]], alone: bool = False
    ) -> Iterator[Any]:
        """Yield the optimizer, with these options and, for each group, these members.

        What it changes in the options and the states is written back. A rank that is `alone` has
        all the tensors, and needs no placeholders.
        """
        optimizer, count = self.optimizer, len(groups)
        del optimizer.param_groups[count:], self._placeholders[count:], self._gradients[count:]
        for index, (group, own) in enumerate(zip(groups, members, strict=True)):
            placeholders = [] if alone else [self._placeholders[index]]
            optimizer.param_groups[index].clear()
            optimizer.param_groups[index].update(holding(group, [*own, *placeholders]))
            optimizer.state.update({member.tensor: member.state for member in own})
        kept = {p.tensor: optimizer.state.pop(p.tensor, {}) for p in self._placeholders if alone}
        try:
            yield optimizer
        finally:
            optimizer.state.update(kept)
            for index, (group, own) in enumerate(zip(groups, members, strict=True)):
                group.update(options_of(optimizer.param_groups[index]))
                optimizer.param_groups[index].update(holding(group, [self._placeholders[index]]))
                for tensor, state, _ in own:
                    if (now := optimizer.state.pop(tensor, {})) is not state:
                        state.clear()
                        state.update(now)

    def step(self, active: Sequence[bool]) -> None:
        """Inside `serving`. `active` says which groups have a gradient on any rank."""
        for (tensor, *_), grad, on in zip(self._placeholders, self._gradients, active, strict=True):
            tensor.data.fill_(_START)
            tensor.grad = grad[self._steps % _DRAWS].clone() if on else None
        self._steps += 1
        self.optimizer.step()

    def placeholder_steps(self) -> list[Tensor]:
        """How far each has moved in the last step."""
        tensors = [member.tensor.detach() for member in self._placeholders]
        return [(tensor - _START).flatten() for tensor in tensors]
