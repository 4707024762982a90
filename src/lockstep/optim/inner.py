"""An instance of a torch optimizer class that is given some of each group's tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.optim.base import Group

Make = Callable[[list[Group]], Any]  # The class, with its other arguments.

_TINY = 6  # Elements along each dimension.


def options_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def standing_for(param: Tensor, values: Tensor) -> Tensor:
    """A parameter on the memory of `values`, with the attributes that the user gave `param`."""
    proxy = nn.Parameter(values.detach())
    vars(proxy).update(vars(param))
    return proxy


def tiny_like(param: Tensor) -> Tensor:
    shape = [min(max(size, 1), _TINY) for size in param.shape]
    dtype = torch.promote_types(param.dtype, torch.float32)
    return standing_for(param, torch.ones(shape, dtype=dtype, device=param.device))


class Inner:
    """Steps the tensors that it is `serving` as the class would among all of their groups'.

    Some classes count steps in a group, but only if one of its tensors has a gradient. So each
    group has a tiny placeholder, which gets a gradient when only other ranks' tensors have.
    """

    def __init__(self, make: Make) -> None:
        self._make = make
        self.optimizer: Any = None
        self._placeholders: list[Tensor] = []
        self._begins_with_state = False

    def __len__(self) -> int:
        return len(self._placeholders)

    def add_groups(self, groups: Sequence[Group]) -> None:
        """Add ones like `groups`, and give those the class's defaults."""
        tiny = [tiny_like(next(iter(group["params"]), torch.ones(1, 1))) for group in groups]
        own = [options_of(g) | {"params": [tensor]} for g, tensor in zip(groups, tiny, strict=True)]
        if self.optimizer is None:
            self.optimizer = self._make(own)
            self._begins_with_state = any(map(self.optimizer.state.get, tiny))
        else:
            for group in own:
                self.optimizer.add_param_group(group)
        for group, placeholder in zip(groups, tiny, strict=True):
            group.update(options_of(self.optimizer.param_groups[len(self)]))
            self.optimizer.state[placeholder].update(self.first_state(group, placeholder))
            self._placeholders.append(placeholder)

    def first_state(self, group: Group, tensor: Tensor) -> dict[Any, Any]:
        """What the class's constructor would make for `tensor`, as Adagrad's does."""
        if not self._begins_with_state:
            return {}
        return self._make([options_of(group) | {"params": [tensor]}]).state[tensor]

    @contextlib.contextmanager
    def serving(
        self, groups: Sequence[Group], tensors: Sequence[Mapping[Tensor, dict[Any, Any]]]
    ) -> Iterator[Any]:
        """Yield the optimizer, with these options and, for each group, these tensors and states.

        What it changes in the options and the states is written back.
        """
        optimizer = self.optimizer
        for index, (group, states) in enumerate(zip(groups, tensors, strict=True)):
            own = optimizer.param_groups[index]
            own.clear()
            own.update(options_of(group), params=[*states, self._placeholders[index]])
            optimizer.state.update(states)
        try:
            yield optimizer
        finally:
            for index, (group, states) in enumerate(zip(groups, tensors, strict=True)):
                group.update(options_of(optimizer.param_groups[index]))
                optimizer.param_groups[index]["params"] = [self._placeholders[index]]
                for tensor, state in states.items():
                    if (now := optimizer.state.pop(tensor, {})) is not state:
                        state.clear()
                        state.update(now)

    def step(self, active: Sequence[bool]) -> None:
        """Inside `serving`. `active` says which groups have a gradient on any rank."""
        for group, has_gradients in zip(self.optimizer.param_groups, active, strict=True):
            *own, placeholder = group["params"]
            idle = has_gradients and all(tensor.grad is None for tensor in own)
            placeholder.grad = torch.ones_like(placeholder.data.fill_(1)) if idle else None
        self.optimizer.step()
