"""The names of apex, nanotron and torch's DDP, on lockstep's engine.

Import them explicitly (`from lockstep.compat.apex import amp`), or have the old imports resolve
here with `install()` or `lockstep run --compat`. Importing this package changes nothing.
"""

import functools
import os
import sys
from importlib import import_module
from typing import Any

from lockstep.compat import _aliases
from lockstep.launch import switches
from lockstep.launch.imports import after_import

__all__ = ["install"]

_DDP = "DistributedDataParallel"


def install() -> None:
    """Resolve `apex`, `nanotron` and `torch.nn.parallel.DistributedDataParallel` to lockstep.

    It holds for later imports in this process, and in the Python processes that it starts.
    """
    _aliases.install()
    _rebind_ddp_once()
    os.environ.update(switches.compat_environment())


@functools.cache
def _rebind_ddp_once() -> None:
    after_import("torch", lambda torch: _rebind_ddp(torch.nn.parallel))


def _rebind_ddp(parallel: Any) -> None:
    # Resolved on use: it may be one of the wrapper's own modules that is importing torch.
    stock = vars(parallel).pop(_DDP)

    def resolve(name: str) -> Any:
        if name != _DDP:
            raise AttributeError(f"module {parallel.__name__!r} has no attribute {name!r}")
        # torch builds on its own class, and its isinstance checks have to accept both.
        asker = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if asker in ("torch", "importlib", "_frozen_importlib"):
            return stock
        return import_module("lockstep.ddp.wrapper").DistributedDataParallel

    parallel.__getattr__ = resolve


def __getattr__(name: str) -> Any:
    if name in _aliases.PACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
