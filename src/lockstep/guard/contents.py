"""The tensors in a module, an optimizer or a nest of them, by name."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel

from lockstep import _torch, registry

Named = Iterator[tuple[str, torch.Tensor]]

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)


def contents(obj: object, replicated: bool, name: str = "") -> Named:
    """Dense tensors that hold all the bits of `obj`; plain values come as their text.

    With `replicated`, leave out what each rank is meant to have its own version of.
    """
    registry.wait_for_weights()
    if isinstance(obj, torch.Tensor):
        yield from _of_tensor(
            _torch.local(obj).detach(), name or registry.info(obj).name or "tensor"
        )
    elif isinstance(obj, nn.Module):
        yield from _nested(_of_module(obj, replicated), replicated, name)
    elif isinstance(obj, torch.optim.Optimizer):
        yield from _nested(_of_optimizer(obj, replicated), replicated, name)
    elif isinstance(obj, _PLAIN):
        yield (
            name or "value",
            torch.tensor(list(repr(obj).encode()), dtype=torch.uint8, device="cpu"),
        )
    elif isinstance(obj, Mapping):
        yield from _nested(obj, replicated, name)
    elif hasattr(obj, "state_dict"):
        yield from contents(obj.state_dict(), replicated, name)
    elif dataclasses.is_dataclass(obj):
        fields = {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}
        yield from _nested(fields, replicated, name)
    elif isinstance(obj, (list, tuple, Iterator, type({}.values()))):
        yield from _nested(dict(enumerate(obj)), replicated, name)
    else:
        raise TypeError(
            f"cannot read the bits of {name or 'the argument'}, a {type(obj).__name__}. Pass "
            "tensors, modules, optimizers, or lists, tuples and dicts of them."
        )


def _nested(items: Mapping, replicated: bool, prefix: str) -> Named:
    for key, value in items.items():
        yield from contents(value, replicated, f"{prefix}.{key}" if prefix else str(key))


def _of_tensor(tensor: torch.Tensor, name: str) -> Named:
    if tensor.layout == torch.strided:
        yield name, tensor.resolve_conj().resolve_neg()
    else:
        tensor = tensor.to_sparse_coo().coalesce()
        yield f"{name} (indices)", tensor.indices()
        yield name, tensor.values()


def _of_module(module: nn.Module, replicated: bool) -> dict[str, torch.Tensor]:
    skipped: set[str] = set()
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, DistributedDataParallel):
        if replicated:
            skipped = set(module.parameters_to_ignore)
            if not module.broadcast_buffers:
                skipped |= {name for name, _ in module.module.named_buffers()}
        module = module.module
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor for name, tensor in tensors if name not in skipped}


def _of_optimizer(optimizer: torch.optim.Optimizer, replicated: bool) -> dict[str, object]:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    if getattr(optimizer, "_state_is_sharded", False):
        states = {} if replicated else {i: optimizer.state.get(p) for i, p in enumerate(params)}
    else:
        states = optimizer.state_dict()["state"]
    found: dict[str, object] = {}
    for index, param in enumerate(params):
        record = registry.info(param)
        if not (replicated and record.ignored):
            name = record.name if record.name and record.name not in found else f"params.{index}"
            found[name] = param
            found[f"{name}.state"] = dict(sorted((states.get(index) or {}).items()))
    found["param_groups"] = [
        {key: value for key, value in sorted(group.items()) if key != "params"}
        for group in optimizer.param_groups
    ]
    return found
