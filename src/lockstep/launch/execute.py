"""`lockstep exec`: become another command, with the switches of `lockstep run` in force."""

import argparse
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from lockstep.errors import LockstepError
from lockstep.launch import switches

_USAGE = "lockstep exec [--compat] [--emulate-gpus G] [--record DIR] -- COMMAND [ARGUMENTS ...]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LockstepError(f"{message}. Usage: {_USAGE}")


def execute(arguments: Sequence[str]) -> NoReturn:
    """Replace this process by the command, which so gets its signals and gives its exit status."""
    parser = _Parser(usage=_USAGE, description="Run a command that starts its own processes.")
    switches.add_to(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("no command was given")
    environment = os.environ | switches.environment(options)
    if options.emulate_gpus is not None:
        from lockstep.comm import loopback

        environment |= loopback.interface_settings()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        cure = f" Try `python {command[0]}`." if command[0].endswith(".py") else ""
        raise LockstepError(f"cannot run {command[0]!r}: {error.strerror}.{cure}") from None
