"""The parameters and buffers of a module, followed as it is edited."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from lockstep import _torch
from lockstep.params import ownership, registry
from lockstep.params.parameter_set import ParameterSet, Tensors


class ModuleParameters(ParameterSet):
    """All of a module's, except those whose names are `ignored`, and those in `sharded_homes`."""

    _buffers: tuple[list[Any], Tensors] | None  # Every entry of the tables, and what counts.

    def __init__(
        self,
        module: nn.Module,
        ignored: Collection[str],
        hook: Callable[[torch.Tensor], None],
        sharded_homes: Collection[tuple[int, str]] = (),
    ) -> None:
        super().__init__(hook)
        self.ignored, self._sharded_homes = ignored, sharded_homes
        self.point_at(module)
        _followed.add(self)
        _watch_registrations()

    def point_at(self, module: nn.Module) -> None:
        """Follow `module` from now on."""
        self.module = module
        self._scan()
        for param in self.all.values():
            self._welcome(param)

    def rescan(self) -> None:
        # Walking the module tree costs ten times as much as looking into its tables.
        if _same(now := self._contents(), self._known):
            return
        # Plain tensors in these tables are on loan to a `functional_call`.
        if not any(torch.is_tensor(t) and not isinstance(t, nn.Parameter) for t in now):
            self._scan()

    def hook_newcomers(self) -> None:
        """Make sure that each parameter's gradient is reported, without a whole `refresh`."""
        self.rescan()
        for param in self.all.values() if self.owners_changed() else ():
            self._welcome(param)

    def buffers(self) -> Tensors:
        """The buffers that are not ignored. The same dict until one is assigned."""
        tables = list(map(_torch.buffer_table, self._attributes))
        now = [buffer for table in filter(None, tables) for buffer in table.values()]
        if self._buffers is None or not _same(now, self._buffers[0]):
            pairs = zip(self._modules, tables, strict=True)
            found = {prefix + name: b for prefix, table in pairs for name, b in table.items()}
            kept = {n: b for n, b in found.items() if b is not None and n not in self.ignored}
            self._buffers = now, kept
        return self._buffers[1]

    def home_of(self, tensor: str) -> tuple[nn.Module, str]:
        """The module that has a buffer or a parameter, and what it calls it."""
        path, dot, name = tensor.rpartition(".")
        return self._modules[path + dot], name

    def _welcome(self, param: torch.Tensor) -> None:
        if ownership.owner(param) is None and not nn.parameter.is_lazy(param):
            self._enter(param)

    def _contents(self) -> list[object]:
        """The children and parameters of each module. Some edits replace a module's tables."""
        pairs = map(_torch.children_and_parameters, self._editable)
        tables = filter(None, itertools.chain.from_iterable(pairs))
        return list(itertools.chain.from_iterable(map(dict.values, tables)))

    def _scan(self) -> None:
        self._modules = {name and f"{name}.": m for name, m in self.module.named_modules()}
        modules = self._modules.values()
        self._attributes = list(map(vars, modules))
        # TorchScript's tables are no dicts, and cannot be edited.
        # FSDP2 swaps the parameters in its own all the time.
        sharded = {key for key, _ in self._sharded_homes}
        watched = [vars(module) for module in modules if id(module) not in sharded]
        self._editable = [a for a in watched if isinstance(_torch.buffer_table(a), dict)]
        self._buffers = None
        self._module_ids = set(map(id, modules)) - sharded
        tables = (m for m in modules if isinstance(m, (nn.Embedding, nn.EmbeddingBag)))
        self._sparse = {id(table.weight) for table in tables if table.sparse}
        self._known = self._contents()
        everyone = self.module.named_parameters(remove_duplicate=False)
        ignored = {id(param) for name, param in everyone if name in self.ignored}
        self.all, self.local = {}, []
        for name, param in self.module.named_parameters():
            home, attribute = self.home_of(name)
            if (id(home), attribute) in self._sharded_homes:
                continue
            if nn.parameter.is_lazy(param):
                raise ValueError(
                    f"{name!r} is a lazy parameter with no shape yet. Run one forward before "
                    "wrapping the model."
                )
            record = registry.info(param)
            record.name, record.ignored, record.owner = name, id(param) in ignored, None
            if record.ignored:
                self.local.append(param)
            elif param.layout is torch.strided:
                self.all[name] = param
            else:
                raise ValueError(
                    f"the parameter {name!r} is sparse. Make it dense, or name it in the module's "
                    "_ddp_params_and_buffers_to_ignore."
                )


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


_followed: weakref.WeakSet[ModuleParameters] = weakref.WeakSet()


@functools.cache
def _watch_registrations() -> None:
    """A parameter that joins a model needs its hook before any call, since none may be seen."""

    @_torch.uncompiled
    def registered(parent: nn.Module, name: str, value: Any) -> None:
        for params in list(_followed) if value is not None else ():
            if id(parent) in params._module_ids:
                is_module = isinstance(value, nn.Module)
                params._module_ids.update(map(id, value.modules() if is_module else ()))
                for param in value.parameters() if is_module else [value]:
                    params._welcome(param)

    module_hooks.register_module_parameter_registration_hook(registered)
    module_hooks.register_module_module_registration_hook(registered)
