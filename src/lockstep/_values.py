"""Plain Python values as JSON, for checkpoints and messages, so that reading them runs no code.

None, booleans, integers, finite floats, strings and lists stand for themselves. Anything else is an
object with one key, which names the type.
"""

import argparse
import collections
import functools
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "Size": torch.Size}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set, type(None))}
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_DTYPES = {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}


class NotPlainError(TypeError):
    """There is a value of the type `kind` at `path`, which only a pickle could hold."""

    def __init__(self, path: str, kind: type) -> None:
        self.path, self.kind = path, f"{kind.__module__}.{kind.__name__}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[f"torch.{name}"]


def encode(value: Any, path: str, store: Callable[[str, Tensor], str]) -> Any:
    """The JSON form of `value`. `store` takes each tensor, and returns the name that it gave it."""

    def inner(item: Any, step: object) -> Any:
        return encode(item, f"{path}/{step}", store)

    def items() -> list[Any]:
        return [inner(item, index) for index, item in enumerate(value)]

    def pairs() -> list[Any]:
        return [[inner(key, "key"), inner(item, key)] for key, item in value.items()]

    kind = type(value)
    tag = kind.__name__
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return items()
    if kind in _SEQUENCES.values():
        return {tag: items()}
    if kind in _SETS.values():  # Sorted, because each process walks a set in its own order.
        return {tag: sorted(items(), key=json.dumps)}
    if kind in _BYTES.values():
        return {tag: value.hex()}
    if kind in _MAPPINGS.values():
        return {tag: pairs()}
    if kind is collections.defaultdict:
        factory = value.default_factory or type(None)
        if factory in _FACTORIES.values():
            return {tag: [factory.__name__, pairs()]}
    if kind is collections.deque:
        return {tag: [items(), value.maxlen]}
    if kind is complex:
        return {tag: [inner(value.real, "real"), inner(value.imag, "imag")]}
    if kind is range:
        return {tag: [value.start, value.stop, value.step]}
    if kind is argparse.Namespace:
        return {tag: encode(vars(value), path, store)}
    if kind is torch.device:
        return {tag: str(value)}
    if kind is torch.dtype:
        return {tag: dtype_name(value)}
    if isinstance(value, pathlib.Path):
        return {"Path": str(value)}
    if isinstance(value, str) and not isinstance(value, np.str_) and str(value) == value:
        return str.__str__(value)  # Such as `torch.__version__`.
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return {"tensor": [store(path, value), value.device.type]}
    if isinstance(value, Tensor) and value.is_sparse:
        value = value.detach().coalesce()
        parts = inner(value.indices(), "indices"), inner(value.values(), "values")
        return {"sparse": [*parts, list(value.shape)]}
    if isinstance(value, np.dtype) and _is_flat(value):
        return {"numpy.dtype": value.str}
    if isinstance(value, np.generic) and _is_flat(value.dtype):
        return {"numpy.scalar": [value.dtype.str, value.tobytes().hex()]}
    if kind is np.ndarray and _is_flat(value.dtype):
        raw = torch.from_numpy(
            np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        )
        return {"numpy.array": [value.dtype.str, list(value.shape), store(path, raw)]}
    raise NotPlainError(path, kind)


def depth(value: Any, limit: int) -> int:
    """How deeply containers are nested in `value`, counted up to one more than `limit`."""
    level = [value]
    for count in range(limit + 1):
        level = [vars(item) if type(item) is argparse.Namespace else item for item in level]
        nests = {id(item): item for item in level if isinstance(item, _CONTAINERS)}.values()
        if not nests:
            return count
        level = [item for nest in nests for item in nest]
        level += [item for nest in nests if isinstance(nest, dict) for item in nest.values()]
    return limit + 1


def is_plain(value: Any) -> bool:
    """Whether `encode` takes `value`."""
    try:
        encode(value, "", lambda path, _: path)
    except NotPlainError:
        return False
    return True


def _is_flat(dtype: np.dtype) -> bool:
    return dtype.kind in "biufcmMSU"


def _flat_dtype(name: str) -> np.dtype:
    """NumPy would take the bytes of an object dtype for pointers."""
    if not _is_flat(dtype := np.dtype(name)):
        raise ValueError(f"a value has the NumPy dtype {name!r}, which is never written")
    return dtype


def decode(form: Any, fetch: Callable[[str, str], Tensor]) -> Any:
    """The inverse of `encode`. `fetch` takes a tensor's name and the kind of device it was on."""

    inner = functools.partial(decode, fetch=fetch)  # Unlike a closure, it adds no frame a level.
    if isinstance(form, list):
        return list(map(inner, form))
    if not isinstance(form, dict):
        return form
    ((tag, body),) = form.items()
    if tag in _SEQUENCES or tag in _SETS:
        return (_SEQUENCES | _SETS)[tag](inner(body))
    if tag in _BYTES:
        return _BYTES[tag].fromhex(body)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(inner(body)))
    match tag:
        case "float":
            return float(body)
        case "defaultdict":
            factory = None if body[0] == "NoneType" else _FACTORIES[body[0]]
            return collections.defaultdict(factory, inner(body[1]))
        case "deque":
            return collections.deque(*inner(body))
        case "complex":
            return complex(*inner(body))
        case "range":
            return range(*body)
        case "Namespace":
            return argparse.Namespace(**inner(body))
        case "device":
            return torch.device(body)
        case "dtype":
            return dtype_named(body)
        case "Path":
            return pathlib.Path(body)
        case "tensor":
            return fetch(*body)
        case "sparse":
            return torch.sparse_coo_tensor(*inner(body), check_invariants=True).coalesce()
        case "numpy.dtype":
            return _flat_dtype(body)
        case "numpy.scalar":
            return np.ndarray((), _flat_dtype(body[0]), bytearray.fromhex(body[1]))[()]
        case "numpy.array":
            return fetch(body[2], "cpu").numpy().view(_flat_dtype(body[0])).reshape(body[1])
    raise ValueError(f"a value has the unknown type {tag!r}")
