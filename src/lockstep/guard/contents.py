"""The tensors in a module, an optimizer or a nest of them, by name."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel

from lockstep import _torch
from lockstep.params import ownership, registry
from lockstep.params.placement import Placement
from lockstep.params.protocols import Sharded

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)


@dataclasses.dataclass
class _Placed:
    """The state of a marked parameter, which is sharded like that."""

    state: object
    placement: Placement


class Contents:
    """Dense tensors that hold all the bits of `obj`; plain values come as their text.

    With `replicated`, leave out what each rank is meant to have its own version of.

    Attributes:
        placements: Those of the tensors that are sharded over any ranks.
        groups: Those over which the parameters that it came across are averaged.
    """

    def __init__(self, obj: object, replicated: bool) -> None:
        registry.wait_for_weights()
        self.tensors: dict[str, torch.Tensor] = {}
        self.placements: dict[str, Placement] = {}
        self.groups: set[Any] = set()
        self._replicated = replicated
        self._visit(obj, "")

    def _visit(self, obj: object, name: str) -> None:
        if isinstance(obj, torch.Tensor):
            record = registry.lookup(obj)
            if (reducer := ownership.owner(obj)) and not record.ignored:
                self.groups.add(reducer.settings.group)
            known = len(self.tensors)
            for suffix, part in _torch.inner_tensors(obj).items():
                self._add_tensor(part.detach(), (name or record.name or "tensor") + suffix)
            if (placement := Placement.of(obj)).shard_groups:
                self.placements |= dict.fromkeys(list(self.tensors)[known:], placement)
        elif isinstance(obj, _Placed):
            known = len(self.tensors)
            self._visit(obj.state, name)
            self.placements |= dict.fromkeys(list(self.tensors)[known:], obj.placement)
        elif isinstance(obj, nn.Module):
            self._visit(_of_module(obj, self._replicated), name)
        elif isinstance(obj, torch.optim.Optimizer):
            self._visit(_of_optimizer(obj, self._replicated), name)
        elif isinstance(obj, (np.ndarray, np.generic)):
            self._visit(torch.tensor(obj.copy(), device="cpu") if obj.ndim else obj.item(), name)
        elif isinstance(obj, _PLAIN):
            text = torch.tensor(list(repr(obj).encode()), dtype=torch.uint8, device="cpu")
            self._add_tensor(text, name or "value")
        elif isinstance(obj, Mapping):
            for key, value in obj.items():
                self._visit(value, f"{name}.{key}" if name else str(key))
        elif hasattr(obj, "state_dict"):
            self._visit(obj.state_dict(), name)
        elif dataclasses.is_dataclass(obj):
            self._visit({f.name: getattr(obj, f.name) for f in dataclasses.fields(obj)}, name)
        elif isinstance(obj, (list, tuple, Iterator, type({}.values()))):
            self._visit(dict(enumerate(obj)), name)
        else:
            raise TypeError(
                f"cannot read the bits of {name or 'the argument'}, a {type(obj).__name__}. Pass "
                "tensors, modules, optimizers, or lists, tuples and dicts of them."
            )

    def _add_tensor(self, tensor: torch.Tensor, name: str) -> None:
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.layout != torch.strided:
            tensor = tensor.to_sparse_coo().coalesce()
            self._visit(str(tuple(tensor.shape)), f"{name} (shape)")
            self._add_tensor(tensor.indices(), f"{name} (indices)")
            tensor = tensor.values()
        while name in self.tensors:  # As in {"a.b": x, "a": {"b": y}}.
            name += " (again)"
        self.tensors[name] = tensor.resolve_conj().resolve_neg()


def _of_module(module: nn.Module, replicated: bool) -> dict[str, torch.Tensor]:
    wrappers = (m for m in module.modules() if isinstance(m, DistributedDataParallel))
    skipped = {id(t) for wrapper in wrappers for t in _per_rank(wrapper)} if replicated else set()
    module = getattr(module, "_orig_mod", module)
    prefix = "module." if isinstance(module, DistributedDataParallel) else ""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]
        if name.startswith(prefix) and id(tensor) not in skipped
    }


def _per_rank(wrapper: DistributedDataParallel) -> Iterator[torch.Tensor]:
    module = wrapper.module
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if name in wrapper.parameters_to_ignore:
            yield tensor
    if not wrapper.broadcast_buffers:
        yield from module.buffers()
    yield from (buffer for buffer in module.buffers() if registry.lookup(buffer).per_rank)


def _of_optimizer(optimizer: torch.optim.Optimizer, replicated: bool) -> dict[str, object]:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    if any(isinstance(each, Sharded) for each in (optimizer, *vars(optimizer).values())):
        states = {} if replicated else {i: optimizer.state.get(p) for i, p in enumerate(params)}
    else:
        states = optimizer.state_dict()["state"]
    found: dict[str, object] = {}
    for index, param in enumerate(params):
        record = registry.lookup(param)
        if not (replicated and record.ignored):
            name = record.name if record.name and record.name not in found else f"params.{index}"
            found[name] = param
            state = dict(sorted((states.get(index) or {}).items()))
            found[f"{name}.state"] = (
                _Placed(state, Placement.of(param)) if record.split_over else state
            )
    found["param_groups"] = [
        {key: value for key, value in sorted(group.items()) if key != "params"}
        for group in optimizer.param_groups
    ]
    return found
