"""Parameters that differ between data-parallel ranks. See Note [Sharded parameters]."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from lockstep import _torch
from lockstep.engine import autograd
from lockstep.params import ownership, registry
from lockstep.params.parameter_set import ParameterSet
from lockstep.params.placement import ranks_of
from lockstep.params.sharding import Home


class ExpertParameters(ParameterSet):
    """Those in some homes, followed through casts that replace them."""

    def __init__(self, homes: Mapping[str, Home]) -> None:
        super().__init__(_hook)
        self._homes = homes
        self.rescan()

    def rescan(self) -> None:
        now = {name: home.get() for name, home in self._homes.items()}
        if list(map(id, now.values())) != list(map(id, self.all.values())):
            for name, param in now.items():
                record = registry.info(param)
                record.name = name
                record.split_over = (
                    record.split_over or registry.lookup(self.all.get(name, param)).split_over
                )
            self.all = now


def _hook(param: Tensor) -> None:
    record = registry.info(param)
    if record.scaling_hook is None and (param.is_floating_point() or param.is_complex()):
        trainable = param.requires_grad  # A frozen one refuses hooks, but keeps them.
        scale = unserializable_hook(functools.partial(_scale, record))
        record.scaling_hook = param.requires_grad_(True).register_hook(scale)
        param.requires_grad_(trainable)
    autograd.hook_parameter(param)


@_torch.hidden_from_compile
def _scale(record: registry.ParamInfo, grad: Tensor | None) -> Tensor | None:
    """Make the mean over the copies that over all ranks.

    It is done before autograd adds to `.grad`, which may hold a mean already.
    """
    if grad is None or (reducer := ownership.resolve(record)) is None:
        return None
    share = reducer.channel.size / reducer.settings.ranks
    if _torch.local(grad) is not grad:
        grad = _without_sums_over(grad, ranks_of(reducer.settings.group))
    return grad if share == 1 else grad * share


def _without_sums_over(grad: Any, ranks: set[int]) -> Tensor:
    """A DTensor that says its copies are still to be summed would have that done twice."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = grad.device_mesh
    placements = [
        Replicate() if each == Partial() and ranks_of(mesh.get_group(dim)) <= ranks else each
        for dim, each in enumerate(grad.placements)
    ]
    if placements == list(grad.placements):
        return grad
    with torch.no_grad():
        local = _torch.local(grad)
        return DTensor.from_local(local, mesh, placements, shape=grad.shape, stride=grad.stride())
