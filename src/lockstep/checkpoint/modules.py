"""Modules in checkpoints, under names that no wrapper has touched."""

import copy
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel.distributed import DistributedDataParallel

from lockstep import _torch
from lockstep.checkpoint.contents import CURE, Inbox, Outbox
from lockstep.errors import CheckpointError, listed, notice
from lockstep.params import registry


def _wrapped(module: nn.Module) -> str | None:
    """The name of the child that `module` only wraps."""
    if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
        return "module"
    children = _torch.module_tables(module)[0]
    if "_orig_mod" in children:
        return "_orig_mod"
    return "_checkpoint_wrapped_module" if "_checkpoint_wrapped_module" in children else None


def plain_name(root: nn.Module, key: str) -> str:
    """`key` without the steps that lead through wrappers. A layer named `module` keeps its name."""
    kept = []
    module: nn.Module | None = root
    for step in key.split("."):
        # Some wrappers take their own step out of the keys.
        while (inner := module is not None and _wrapped(module)) and inner != step:
            assert module is not None
            if any(step in table for table in _torch.module_tables(module)):
                break
            module = getattr(module, inner)
        if step != inner:
            kept.append(step)
        children = {} if module is None else _torch.module_tables(module)[0]
        # A TorchScript module's table has no `get`.
        module = children[step] if step in children else None  # noqa: SIM401
    return ".".join(kept)


def _is_tensor_slot(key: str, value: Any) -> bool:
    """Whether a state dict's item is filled in place. Extra state may change its form."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and key.rpartition(".")[2] != "_extra_state"


def _state_dict(module: nn.Module) -> dict[str, Any]:
    """The module's own tensors. Without `keep_vars`, amp would give fp32 copies of them."""
    try:
        state = copy.copy(module.state_dict(keep_vars=True))
    except TypeError:  # An override that takes no such argument.
        return copy.copy(module.state_dict())
    for key, value in state.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            state[key] = value.detach()
    return state


def _stored_parts(tensor: Tensor) -> dict[str, Tensor]:
    """What is stored of a tensor, by what it adds to the name: a quantized one's inner tensors."""
    return _torch.inner_tensors(tensor) if _torch.is_wrapper(tensor) else {"": tensor}


def export(module: nn.Module, out: Outbox) -> None:
    for key, value in _state_dict(module).items():
        if _is_tensor_slot(key, value):
            for suffix, part in _stored_parts(value).items():
                out.put_tensor(plain_name(module, key) + suffix, part)
        else:
            out.put(plain_name(module, key), value)


class ModuleLoad:
    """Making one checks that the saved module fits, and changes nothing.

    Attributes:
        sources: For each parameter, the stored tensor that it will be filled from.
    """

    def __init__(self, module: nn.Module, saved: Inbox) -> None:
        self._module, self._saved = module, saved
        self._state = _state_dict(module)
        self._numbers: dict[str, int] = {}
        self._params = {
            plain_name(module, key): param
            for key, param in module.named_parameters(remove_duplicate=False)
        }
        self._inner: list[tuple[int, Tensor]] = []
        self.sources: dict[Tensor, int] = {}
        missing = []
        for key, value in self._state.items():
            name = plain_name(module, key)
            if _is_tensor_slot(key, value) and _torch.is_wrapper(value):
                for suffix, part in _stored_parts(value).items():
                    if name + suffix not in saved.tensors:
                        missing.append(name + suffix)
                        continue
                    if saved.fits(name + suffix, number := saved.number(name + suffix), part):
                        self._inner.append((number, part))
            elif name not in (saved.tensors if _is_tensor_slot(key, value) else saved.values):
                missing.append(name)
            elif _is_tensor_slot(key, value):
                self._match(key, name, value)
            else:
                self._state[key] = saved.get(name, value)
        if missing := [repr(name) for name in missing if not saved.excuses(name, "not saved")]:
            raise CheckpointError(
                f"the checkpoint's {saved.entry!r} has no {listed(missing)}. {CURE}"
            )

    def _match(self, key: str, name: str, tensor: Tensor) -> None:
        saved, param = self._saved, self._params.get(name)
        number = saved.number(name, any_replica=param is None)
        if nn.parameter.is_lazy(tensor):  # `load_state_dict` gives it a shape.
            shape, dtype = saved.reader.form(number)
            tensor = self._state[key] = torch.empty(shape, dtype=dtype, device="cpu")
        if not saved.fits(name, number, tensor):
            return
        self._numbers[key] = number
        if param is not None and not saved.reader.same(
            self.sources.setdefault(param, number), number
        ):
            raise CheckpointError(
                f"'{saved.entry}/{name}' is tied to another parameter here, but the two differ in "
                "the checkpoint. Build the model that was saved."
            )

    def apply(self, masters: Mapping[Tensor, int], kept: Set[Tensor]) -> None:
        """Load. A weight of another dtype comes from its stored fp32 master, if it has one.

        `kept` are the parameters for which an optimizer keeps the bits that they have no room for.
        """
        reader = self._saved.reader
        for number, part in self._inner:
            self._saved.fill(number, part)
        for key, number in self._numbers.items():
            tensor, param = self._state[key], self._params.get(plain_name(self._module, key))
            dtype = reader.form(number)[1]
            if param is not None and dtype != param.dtype:
                number = masters.get(param, number)
                if torch.promote_types(dtype, param.dtype) != param.dtype and param not in kept:
                    if registry.lookup(param).scale is None:
                        notice(f"{self._saved.entry!r} is rounded from {dtype} to {param.dtype}.")
                    else:  # amp's hook hands the extra bits to the master.
                        tensor = self._state[key] = torch.empty_like(tensor, dtype=dtype)
            self._saved.fill(number, tensor)
        # Most of these tensors are the module's own, so this copies little. It runs the hooks.
        self._module.load_state_dict(self._state)
