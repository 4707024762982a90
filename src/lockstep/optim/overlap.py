"""`overlap_param_sync`: waiting for all-gathered weights in the next forward, module by module."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lockstep import _torch
from lockstep.comm.transport import Pending
from lockstep.params import registry


class Arrivals:
    """The all-gathers that one optimizer's step has left running.

    A module waits for the weights of all its descendants, except those that have been seen to be
    called themselves. So the first forward waits for everything, and later ones still wait in time
    for a child that is only read, as attention reads its output layer.
    """

    def __init__(self) -> None:
        self._pending: list[Pending] = []
        self._waited = 0
        self._position: dict[int, int] = {}  # Of each parameter's gather, by its id.
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._needs: weakref.WeakKeyDictionary[nn.Module, list[int]] = weakref.WeakKeyDictionary()
        self._hook: Any = None
        self._learning = True

    def expect(self, gathers: Iterable[tuple[Pending, list[Tensor]]]) -> None:
        """Take over the waits for `gathers`, each with the parameters that it fills."""
        self._pending, self._waited, self._position = [], 0, {}
        for pending, params in gathers:
            self._position.update(dict.fromkeys(map(id, params), len(self._pending)))
            self._pending.append(pending)
        if self._called and self._learning:
            self._learning = False
            self._needs.clear()
        registry.arriving.add(self)
        if self._hook is None:
            self._hook = register_module_forward_pre_hook(self._before_forward)

    def wait(self) -> None:
        """Make all the weights current."""
        self._wait_until(len(self._pending))
        self._stop_watching()

    @_torch.uncompiled
    def _before_forward(self, module: nn.Module, args: object) -> None:
        if not torch.is_grad_enabled():  # Inference has fast paths that call no children.
            return self.wait()
        if self._learning and module.training:  # Validation may call what training only reads.
            self._called.add(module)
        if (needed := self._needs.get(module)) is None:
            needed = self._needs[module] = self._read_by(module)
        self._wait_until(max((self._position.get(key, -1) for key in needed), default=-1) + 1)
        if self._waited == len(self._pending) and not self._learning:
            self._stop_watching()

    def _read_by(self, module: nn.Module) -> list[int]:
        found = list(map(id, module.parameters(recurse=False)))
        for child in module.children():
            if self._learning or child not in self._called:
                found += self._read_by(child)
        return found

    def _wait_until(self, count: int) -> None:
        while self._waited < count:
            self._waited += 1
            self._pending[self._waited - 1].wait()

    def _stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
