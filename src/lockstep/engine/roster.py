"""Noticing, at little cost a step, that a model has changed."""

import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from lockstep import _torch, registry

Tensors = dict[str, torch.Tensor]


class Roster:
    """A set of named parameters. `params()` returns the same dict until the set changes."""

    def __init__(self) -> None:
        self._params: Tensors = {}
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

    def extend(self, params: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Add parameters."""
        self._params = {**self._params, **dict(params)}


class ModuleRoster(Roster):
    """The parameters and buffers of a module, followed as it is edited."""

    def __init__(self, module: nn.Module, ignored: Collection[str], sync_buffers: bool) -> None:
        super().__init__()
        self.sync_buffers = sync_buffers
        self._module = module
        self._ignored = ignored
        self._scan()

    def params(self) -> Tensors:
        # Walking the module tree costs ten times as much as looking into its tables.
        now = _values(self._tables)
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            self._scan()
        return self._params

    def buffers(self) -> Tensors:
        return self.all_buffers() if self.sync_buffers else {}

    def all_buffers(self) -> Tensors:
        # Forwards may assign buffers, so they are read anew.
        found = {
            prefix + name: buffer
            for prefix, table in self._buffer_tables
            if table
            for name, buffer in table.items()
            if buffer is not None
        }
        return {name: buffer for name, buffer in found.items() if name not in self._ignored}

    def _scan(self) -> None:
        self._tables: list[Any] = []
        self._buffer_tables = []
        self.sparse = set()
        for name, module in self._module.named_modules():
            children, params, buffers = _torch.module_tables(module)
            self._tables += [table for table in (children, params) if isinstance(table, dict)]
            self._buffer_tables.append((name and f"{name}.", buffers))
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
                self.sparse.add(id(module.weight))
        self._seen = _values(self._tables)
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
                self._params[name] = param


def _values(tables: list[Any]) -> list[object]:
    return list(itertools.chain.from_iterable(map(dict.values, tables)))
