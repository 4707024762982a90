"""Data-parallel training for PyTorch that shows that its replicas hold the same bits.

Names are imported on first use, because pytest imports this package in every project that shares
an environment with it, and importing torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep._version import __version__ as __version__

if TYPE_CHECKING:
    from lockstep.capturing.function import capture as capture
    from lockstep.checkpoint.checkpointer import Checkpointer as Checkpointer
    from lockstep.checkpoint.loading import load as load
    from lockstep.checkpoint.saving import save as save
    from lockstep.comm.grid import ParallelContext as ParallelContext
    from lockstep.comm.grid import init as init
    from lockstep.data.loader import ElasticLoader as ElasticLoader
    from lockstep.ddp.wrapper import DDP as DDP
    from lockstep.ddp.wrapper import DistributedDataParallel as DistributedDataParallel
    from lockstep.errors import CheckpointError as CheckpointError
    from lockstep.errors import DivergenceError as DivergenceError
    from lockstep.errors import LockstepError as LockstepError
    from lockstep.errors import OutOfStepError as OutOfStepError
    from lockstep.guard.checks import assert_synced as assert_synced
    from lockstep.guard.checks import fingerprint as fingerprint
    from lockstep.parallel.tied import mark_sharded as mark_sharded
    from lockstep.parallel.tied import mark_tied as mark_tied

# Each public name and the module that defines it. Type checkers read the imports above.
_HOMES = {
    "CheckpointError": "lockstep.errors",
    "Checkpointer": "lockstep.checkpoint.checkpointer",
    "DDP": "lockstep.ddp.wrapper",
    "DistributedDataParallel": "lockstep.ddp.wrapper",
    "DivergenceError": "lockstep.errors",
    "ElasticLoader": "lockstep.data.loader",
    "LockstepError": "lockstep.errors",
    "OutOfStepError": "lockstep.errors",
    "ParallelContext": "lockstep.comm.grid",
    "assert_synced": "lockstep.guard.checks",
    "capture": "lockstep.capturing.function",
    "fingerprint": "lockstep.guard.checks",
    "init": "lockstep.comm.grid",
    "mark_sharded": "lockstep.parallel.tied",
    "mark_tied": "lockstep.parallel.tied",
    "load": "lockstep.checkpoint.loading",
    "save": "lockstep.checkpoint.saving",
}
_SUBPACKAGES = ("amp", "compat", "optim", "testing")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBPACKAGES})
