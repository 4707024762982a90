"""Running tests on several ranks. Importing this package imports neither torch nor pytest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.testing.decorator import on_ranks
    from lockstep.testing.ranks import Outcome, run_ranks

__all__ = ["Outcome", "on_ranks", "run_ranks"]

_HOMES = {"Outcome": "ranks", "on_ranks": "decorator", "run_ranks": "ranks"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
