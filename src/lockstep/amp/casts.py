"""O1: torch's autocast, left on for the thread, and ways to make exceptions to it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lockstep.amp.model import cast_nest, map_floats

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
]

Function = Callable[..., Any]


class _Autocast:
    """What `switch_on` has changed."""

    def __init__(self) -> None:
        self.dtype = torch.float16
        self.before: dict[str, tuple[bool, torch.dtype]] = {}  # By device type.
        self.cached = True


_autocast = _Autocast()


def switch_on(device_types: Iterable[str], dtype: torch.dtype) -> None:
    """Turn autocast on in this thread, until `switch_off`."""
    switch_off()
    _autocast.dtype, _autocast.cached = dtype, torch.is_autocast_cache_enabled()
    for kind in device_types:
        _autocast.before[kind] = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        torch.set_autocast_enabled(kind, True)
        torch.set_autocast_dtype(kind, dtype)
    # Nothing would tell the cache of casts that a weight was stepped, loaded or edited.
    torch.set_autocast_cache_enabled(False)


def switch_off() -> None:
    """Undo `switch_on`, if it is in force."""
    if _autocast.before:
        torch.set_autocast_cache_enabled(_autocast.cached)
    while _autocast.before:
        kind, (enabled, dtype) = _autocast.before.popitem()
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)


def current() -> dict[str, bool]:
    """For each device type under O1, whether this thread casts at the moment."""
    return {kind: torch.is_autocast_enabled(kind) for kind in _autocast.before}


@contextlib.contextmanager
def setting(enabled: dict[str, bool]) -> Iterator[None]:
    """Cast as at the time when `current` returned `enabled`."""
    before = current()
    try:
        for kind, on in enabled.items():
            torch.set_autocast_enabled(kind, on)
        yield
    finally:
        for kind, on in before.items():
            torch.set_autocast_enabled(kind, on)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Run operations in the dtype of their inputs. Does nothing outside O1."""
    with setting(dict.fromkeys(_autocast.before, False)):
        yield


def half_function(function: Function) -> Function:
    """Under O1, cast the floating-point arguments of `function` to amp's half dtype."""
    return _casting(function, lambda _: _autocast.dtype)


def float_function(function: Function) -> Function:
    """Under O1, run `function` in fp32: cast its arguments up, and cast nothing inside it."""
    return _casting(function, lambda _: torch.float32, inside=disable_casts)


def promote_function(function: Function) -> Function:
    """Under O1, cast the floating-point arguments of `function` to the widest of their dtypes."""
    return _casting(function, _widest)


def register_half_function(module: object, name: str) -> None:
    """Apply `half_function` to the attribute `name` of `module`."""
    _register(module, name, half_function)


def register_float_function(module: object, name: str) -> None:
    """Apply `float_function` to the attribute `name` of `module`."""
    _register(module, name, float_function)


def register_promote_function(module: object, name: str) -> None:
    """Apply `promote_function` to the attribute `name` of `module`."""
    _register(module, name, promote_function)


def _register(module: object, name: str, decorator: Callable[[Function], Function]) -> None:
    if not hasattr(module, name):
        raise ValueError(f"{module!r} has no function named {name!r}.")
    function = getattr(module, name)
    setattr(module, name, decorator(getattr(function, "_without_casts", function)))


def _casting(
    function: Function,
    choose: Callable[[object], torch.dtype],
    inside: Callable[[], Any] = contextlib.nullcontext,
) -> Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not any(current().values()):
            return function(*args, **kwargs)
        args, kwargs = cast_nest((args, kwargs), choose((args, kwargs)), duck_typed=False)
        with inside():
            return function(*args, **kwargs)

    wrapper._without_casts = function  # type: ignore[attr-defined]
    return wrapper


def _widest(nest: object) -> torch.dtype:
    dtypes = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        dtypes.append(tensor.dtype)
        return tensor

    map_floats(collect, nest, duck_typed=False)
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float32
