"""The insides of `nn.Module`."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lockstep._torch.dynamo import passes_through_compile, uncompiled

NormWithStatistics = torch.nn.modules.batchnorm._NormBase  # Batch and instance norms.


def is_batch_norm(module: torch.nn.Module) -> bool:
    """Whether `module` is a batch norm of any kind."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


# The live tables of a module's own children, parameters and buffers.
module_tables: Callable[[torch.nn.Module], tuple[dict[str, Any], ...]] = operator.attrgetter(
    "_modules", "_parameters", "_buffers"
)
# The same from `vars(module)`, which spares the detour through `Module.__getattr__`.
children_and_parameters = operator.itemgetter("_modules", "_parameters")
buffer_table = operator.itemgetter("_buffers")


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Whether one of the module's own buffers goes into its state dict."""
    return buffer not in module._non_persistent_buffers_set


def move_inputs(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """A forward's arguments on `device`, moved as torch's DDP moves them."""
    moved_args, moved_kwargs = dist.utils._to_kwargs(args, kwargs, device, False)
    return moved_args[0], moved_kwargs[0]


class CallWatcher:
    """Tells `observers` of each call of a module, and shows them its result.

    It sits where `Module.compile` puts its code. Unlike a forward hook, that place is left out of
    copies, pickles and TorchScript, so the module stays free of lockstep there.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)
        self._inner = vars(module).get("_compiled_call_impl")
        self.observers: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def of(cls, module: torch.nn.Module) -> "CallWatcher":
        """The watcher of `module`, put in place if need be."""
        if not isinstance(vars(module).get("_compiled_call_impl"), cls):
            vars(module)["_compiled_call_impl"] = cls(module)
        return vars(module)["_compiled_call_impl"]

    @passes_through_compile
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._inner or self._module()._call_impl  # type: ignore[union-attr]
        if torch.compiler.is_exporting():
            return call(*args, **kwargs)
        self._announce(args, kwargs)
        result = call(*args, **kwargs)
        self._show(result)
        return result

    @uncompiled
    def _announce(self, args: Any, kwargs: Any) -> None:
        for observer in self.observers:
            observer.before_forward(args, kwargs)

    @uncompiled
    def _show(self, result: object) -> None:
        for observer in self.observers:
            observer.after_forward(result)


def global_module_hooks() -> dict[str, Any]:
    """The live tables of the hooks that all modules run in forward and backward."""
    names = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    return {name: getattr(torch.nn.modules.module, f"_global_{name}") for name in names}


def is_module_state_dict(value: object) -> bool:
    """Whether `value` came from `Module.state_dict()`, or is a copy of one that did."""
    return hasattr(value, "_metadata")
