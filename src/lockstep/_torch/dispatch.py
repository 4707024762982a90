"""Seeing each operation that torch dispatches."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperationWatcher(TorchDispatchMode):
    """A dispatch mode under which compiled code still runs compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def written_operands(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a dispatched operation writes to."""
    parameters = getattr(getattr(func, "_schema", None), "arguments", ())
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False), **kwargs)
    names = [p.name for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    # The schemas of batch norm do not own up to it.
    return [given.get(name) for name in (*names, "running_mean", "running_var")]


def unobserved() -> Any:
    """Hide the operations inside, on plain tensors, from the user's dispatch and function modes."""
    has_modes = torch._C._len_torch_dispatch_stack()  # Asking is much faster than hiding.
    return _without_any_mode() if has_modes else torch._C.DisableTorchFunction()


@contextlib.contextmanager
def _without_any_mode() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
