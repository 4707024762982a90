"""Noticing, at little cost a step, that a model has changed."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from lockstep import _torch
from lockstep.params import registry

Tensors = dict[str, torch.Tensor]

_NOT_BUFFERS = operator.itemgetter(slice(2))


class Roster:
    """A set of named parameters. `params()` returns the same dict until the set changes."""

    def __init__(self) -> None:
        self._params: Tensors = {}
        self.on_newcomer: Callable[[torch.Tensor], None] = lambda param: None
        self.has_ignored = False
        self.sparse: set[int] = set()  # Ids of those that are expected to get sparse gradients.

    def params(self) -> Tensors:
        """The parameters, by name."""
        return self._params

    def buffers(self) -> Tensors:
        """The buffers that follow the first rank, by name."""
        return {}

    def all_buffers(self) -> Tensors:
        """The buffers that are not ignored."""
        return {}

    def home_of(self, name: str) -> tuple[nn.Module, str]:
        """The module that has the buffer `name`, and what it calls it."""
        raise KeyError(name)

    def extend(self, params: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Add parameters."""
        self._params = {**self._params, **dict(params)}


class ModuleRoster(Roster):
    """The parameters and buffers of a module, followed as it is edited."""

    def __init__(self, module: nn.Module, ignored: Collection[str], sync_buffers: bool) -> None:
        super().__init__()
        self.sync_buffers = sync_buffers
        self._ignored, self.has_ignored = ignored, bool(ignored)
        self.point_at(module)
        _rosters.add(self)
        _watch_registrations()

    def point_at(self, module: nn.Module) -> None:
        """Follow `module` from now on."""
        self._module = module
        self._scan()
        for param in self._params.values():
            self.on_newcomer(param)

    def params(self) -> Tensors:
        # Walking the module tree costs ten times as much as looking into its tables.
        now = self._contents()
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            # Plain tensors in these tables are on loan to a `functional_call`.
            loans = (
                t for t in now if isinstance(t, torch.Tensor) and not isinstance(t, nn.Parameter)
            )
            if next(loans, None) is None:
                self._scan()
        return self._params

    def buffers(self) -> Tensors:
        return self.all_buffers() if self.sync_buffers else {}

    def all_buffers(self) -> Tensors:
        # Forwards may assign buffers, so they are read anew.
        tables = map(_torch.module_tables, self._modules.values())
        found = {
            prefix + name: buffer
            for prefix, (_, _, table) in zip(self._modules, tables, strict=True)
            if table
            for name, buffer in table.items()
            if buffer is not None
        }
        return {name: buffer for name, buffer in found.items() if name not in self._ignored}

    def home_of(self, name: str) -> tuple[nn.Module, str]:
        path, dot, own = name.rpartition(".")
        return self._modules[path + dot], own

    def _contents(self) -> list[object]:
        """The children and parameters of each module. Some edits replace a module's tables."""
        tables = itertools.chain.from_iterable(
            map(_NOT_BUFFERS, map(_torch.module_tables, self._plain))
        )
        return list(itertools.chain.from_iterable(map(dict.values, filter(None, tables))))

    def _scan(self) -> None:
        self._modules = {name and f"{name}.": m for name, m in self._module.named_modules()}
        # TorchScript's tables are no dicts, and cannot be edited.
        self._plain = [
            m for m in self._modules.values() if isinstance(_torch.module_tables(m)[1], dict)
        ]
        self.sparse = set()
        self.module_ids = set(map(id, self._modules.values()))
        for module in self._modules.values():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
                self.sparse.add(id(module.weight))
        self._seen = self._contents()
        everyone = self._module.named_parameters(remove_duplicate=False)
        ignored = {id(param) for name, param in everyone if name in self._ignored}
        self._params = {}
        for name, param in self._module.named_parameters():
            if nn.parameter.is_lazy(param):
                raise ValueError(
                    f"{name!r} is a lazy parameter with no shape yet. Run one forward before "
                    "wrapping the model."
                )
            record = registry.info(param)
            record.name, record.ignored = name, id(param) in ignored
            if not record.ignored:
                if param.layout is not torch.strided:
                    raise ValueError(
                        f"the parameter {name!r} is sparse. Make it dense, or name it in the "
                        "module's _ddp_params_and_buffers_to_ignore."
                    )
                self._params[name] = param


_rosters: weakref.WeakSet[ModuleRoster] = weakref.WeakSet()


@functools.cache
def _watch_registrations() -> None:
    """A parameter that joins a model needs its hook before any call, since none may be seen."""

    @_torch.uncompiled
    def registered(parent: nn.Module, name: str, value: Any) -> None:
        for roster in list(_rosters) if value is not None else ():
            if id(parent) in roster.module_ids:
                is_module = isinstance(value, nn.Module)
                roster.module_ids.update(map(id, value.modules() if is_module else ()))
                for param in value.parameters() if is_module else [value]:
                    roster.on_newcomer(param)

    module_hooks.register_module_parameter_registration_hook(registered)
    module_hooks.register_module_module_registration_hook(registered)


def check_dense(buffers: Tensors) -> None:
    """Refuse buffers that cannot be copied from the first rank."""
    for name, buffer in buffers.items():
        if buffer.layout is not torch.strided:
            raise ValueError(
                f"the buffer {name!r} is sparse, and cannot be copied from the first rank. Pass "
                "broadcast_buffers=False, or name it in the module's "
                "_ddp_params_and_buffers_to_ignore."
            )
