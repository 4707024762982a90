"""Seeing each operation that torch dispatches."""

from collections.abc import Mapping, Sequence
from typing import Any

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
