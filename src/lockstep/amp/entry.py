"""One parameter's gradient under amp: its master's share in it, and its unit. See Note [Units]."""

import collections
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.engine.sharded_grad import ShardedGrad
from lockstep.params import wide_grads
from lockstep.params.masters import HALVES, Master, model_parameter


class Entry:
    """One parameter's gradient. Optimizers that share the parameter share this."""

    def __init__(self, param: Tensor) -> None:
        self.param = param
        self.master: Master | None = None  # What stands for it in the optimizer's groups.
        self.unit: Tensor | None = None
        self.stepped: weakref.ref[Tensor] | None = None  # The scaled gradient that a step used.
        self._shared: Tensor | None = None

    @property
    def stepped_as(self) -> Tensor:
        """The tensor that the optimizer knows."""
        return self.param if self.master is None else self.master.tensor

    def link(self) -> None:
        """Where `.grad` has been assigned on the parameter or its master, do so on the other."""
        if self.master is None:
            return
        grad = self.param.grad
        if self.master.tensor.grad is not self._shared and (grad is self._shared or grad is None):
            self.param.grad_dtype = None
            self.param.grad = self.master.tensor.grad
        self.widen()
        self.master.tensor.grad = self._shared = self.param.grad

    def unlink(self) -> None:
        """Take the gradient away from the master, while it is not true."""
        if self.master is not None:
            self.link()
            self.master.tensor.grad = self._shared = None

    def widen(self) -> None:
        """Give a half gradient the range and the precision of fp32."""
        grad = self.param.grad
        if grad is not None and grad.dtype in HALVES and not isinstance(grad, ShardedGrad):
            self.param.grad_dtype = None
            self.param.grad = grad.float()

    def narrow(self) -> None:
        """Undo `widen`."""
        grad = self.param.grad
        if grad is not None:
            self.param.grad = grad.to(self.param.dtype)
        wide_grads.pin(self.param)


# An entry keeps its parameter alive, so the id stays its own.
_entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()


def entry_of(param: Tensor) -> Entry:
    """The entry of a model's parameter, or of the one that a master stands for."""
    param = model_parameter(param)
    return _entries.setdefault(id(param), Entry(param))


def known_entry(param: Tensor) -> Entry | None:
    """The entry of a model's parameter, if it has one."""
    return _entries.get(id(param))


def detach_from_master(entry: Entry) -> Entry:
    """A new entry for a parameter that an optimizer now steps without its old master."""
    fresh = _entries[id(entry.param)] = Entry(entry.param)
    return fresh


def convert(entries: Sequence[Entry], unit: Tensor | None) -> None:
    """Bring the gradients of `entries` to `unit`."""
    by_unit: dict[Tensor | None, list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        if entry.unit is not unit:
            by_unit[entry.unit].append(entry)
    for old, members in by_unit.items():
        if grads := [entry.param.grad for entry in members if entry.param.grad is not None]:
            rescale(grads, old, unit)
        for entry in members:
            entry.unit = unit


def rescale(grads: Iterable[Tensor], old: Tensor | None, new: Tensor | None) -> None:
    """Bring `grads` from the unit `old` to `new`, in place."""
    factor: Any = new if old is None else 1 / old if new is None else new / old
    for batch in _batches(grads):
        _multiply(batch, factor.to(batch[0].device))


def _batches(grads: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    kinds = collections.defaultdict(list)
    for grad in map(_torch.local, grads):
        kinds[grad.device, grad.dtype, grad.layout, type(grad)].append(grad)
    return iter(kinds.values())


def _multiply(grads: list[Tensor], factor: Tensor) -> None:
    first = grads[0]
    # A GPU would round the factor to fp16 first, where the usual 65536 is infinite.
    if first.dtype == torch.float16 and not isinstance(first, ShardedGrad):
        for grad in grads:
            grad.copy_(grad.float() * factor)
    elif first.is_sparse or isinstance(first, ShardedGrad):
        for grad in grads:
            grad.mul_(factor)
    else:
        _torch.multiply_all(grads, factor)
