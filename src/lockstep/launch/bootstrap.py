"""Runs a rank's script as `python` would, and records when and why it failed.

    python bootstrap.py FOLDER (script | module) NAME [ARGUMENT ...]

Only the standard library is imported here, so the script still has the first word on its
environment and on which torch it loads.
"""

import builtins
import ctypes
import faulthandler
import json
import os
import runpy
import signal
import sys
import time
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

_PR_SET_PDEATHSIG = 1
# A failed rank that cannot exit (a thread that never ends, say) would keep its peers waiting.
_EXIT_SECONDS = 60


def main() -> None:
    folder, kind, name = sys.argv[1:4]
    failure_file = os.path.join(folder, f"{os.environ['RANK']}.json")
    rank_pid = os.getpid()
    sys.argv = sys.argv[3:]
    if sys.platform == "linux":  # Do not outlive a launcher that is killed outright.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        _run(kind, name)
    except SystemExit as error:
        if error.code in (None, 0) or os.getpid() != rank_pid:
            raise
        if isinstance(error.code, int):
            _record(failure_file, exitcode=error.code % 256)
        elif _record(failure_file, message=str(error.code)):
            sys.exit(1)  # The launcher prints the message, once for all ranks.
        raise
    except BaseException as error:
        error.with_traceback(_script_frames(error.__traceback__))
        if os.getpid() == rank_pid:
            _record(failure_file, traceback="".join(traceback.format_exception(error)))
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _run(kind: str, name: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(name))
    if kind == "module":
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    elif os.path.isdir(name) or name.endswith((".pyc", ".pyz", ".zip")):
        runpy.run_path(name, run_name="__main__")
    else:
        # runpy would take the module away again before exit handlers and threads have finished.
        path = os.path.abspath(name)
        loader = SourceFileLoader("__main__", path)
        module = sys.modules["__main__"] = ModuleType("__main__")
        vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _script_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and any(
        frames.tb_frame.f_globals is ours for ours in (globals(), vars(runpy))
    ):
        frames = frames.tb_next
    return frames


def _record(file: str, **fields: str | int) -> bool:
    """Write the failure down for the launcher. False if that was not possible."""
    when = time.time()
    with suppress(OSError, RuntimeError):
        faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=2)
    try:
        with open(f"{file}.part", "w", encoding="utf-8") as part:
            json.dump({"when": when, **fields}, part)
        os.replace(part.name, file)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    main()
