"""Turns on `--compat` and `--emulate-gpus`. The launcher puts this folder first on PYTHONPATH.

Any Python that the program starts runs this file, so it imports no torch, and keeps to syntax
that old versions can read.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: "ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _switch_on() -> None:
    if importlib.util.find_spec("lockstep") is None:  # The command runs in another environment.
        _load(PathFinder.find_spec("lockstep", [os.path.normpath(_HERE + "/../../..")]))
    from lockstep.launch import switches
    from lockstep.launch.imports import after_import

    if os.environ.get(switches.EMULATED_GPUS):
        emulation = "lockstep.launch.emulation"
        after_import("torch", lambda torch: importlib.import_module(emulation).install())
    if os.environ.get(switches.COMPAT):
        importlib.import_module("lockstep.compat").install()


def _run_the_hidden_sitecustomize() -> None:
    # Dropping this folder also stops a loop, should the other file look for one that it hides.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _load(PathFinder.find_spec("sitecustomize"))


if sys.version_info >= (3, 10):  # noqa: UP036
    _switch_on()
_run_the_hidden_sitecustomize()
