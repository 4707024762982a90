"""Keeping Triton's compiler from replacing the process's signal handlers.

Its first compilation has LLVM set handlers of its own. That for SIGUSR1 does nothing, so a
scheduler's warning would be lost, but only in a process that missed Triton's cache.
"""

import ctypes
import functools
import importlib.util
import signal

from lockstep.errors import notice

_SIGACTION_BYTES = 256  # More than the struct has. It is only handed back.


@functools.cache
def protect_handlers() -> None:
    """Have LLVM set its handlers now, and put the present ones back. It sets them only once."""
    if importlib.util.find_spec("triton") is None:
        return
    # Python's `signal` works only in the main thread, and cannot restore a handler written in C.
    sigaction = ctypes.CDLL(None).sigaction
    before = {n: ctypes.create_string_buffer(_SIGACTION_BYTES) for n in signal.valid_signals()}
    for number, action in before.items():
        sigaction(number, None, action)
    try:
        _compile_nothing()
    except (ImportError, AttributeError, TypeError) as error:
        notice(f"this Triton may swallow SIGUSR1 ({error}). Have your scheduler send SIGTERM.")
    for number, action in before.items():
        sigaction(number, action, None)


def _compile_nothing() -> None:
    """This takes 2 ms, where the least kernel takes 600 through Triton's public functions."""
    from triton._C.libtriton import ir

    context = ir.context()
    ir.load_dialects(context)
    ir.pass_manager(context).run(ir.builder(context).create_module(), "")
