"""Taking apart and rebuilding the containers that batches and results come in."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any


def items_of(nest: Any) -> dict[Any, Any] | None:
    """What a mapping, a list, a tuple or a dataclass holds. None for anything else."""
    if isinstance(nest, Mapping):
        return dict(nest)
    if isinstance(nest, (list, tuple)):
        return dict(enumerate(nest))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name, None) for field in dataclasses.fields(nest)}
    return None


def rebuilt(nest: Any, items: dict[Any, Any]) -> Any:
    """A container like `nest`, with other values for its `items_of`."""
    if type(nest) is list:
        return list(items.values())
    if isinstance(nest, tuple):
        kind: Any = type(nest)
        return kind(*items.values()) if hasattr(nest, "_fields") else kind(list(items.values()))
    if type(nest) is dict or (isinstance(nest, Mapping) and not isinstance(nest, MutableMapping)):
        return items
    twin: Any = copy.copy(nest)
    for key, value in items.items():
        if isinstance(nest, (list, Mapping)):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)
    return twin
