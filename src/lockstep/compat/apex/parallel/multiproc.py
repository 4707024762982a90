"""`python -m apex.parallel.multiproc SCRIPT [ARGUMENTS ...]`: one process for each GPU.

Each gets `--world-size N --rank R` and the `env://` variables. This is not `lockstep run` because
torch's agent serves the store itself: a script with its own `tcp://` address would wait for ever.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from lockstep.comm import loopback
from lockstep.errors import LockstepError
from lockstep.launch import bootstrap, failures

_USAGE = "python -m apex.parallel.multiproc SCRIPT [--world-size N] [ARGUMENTS ...]"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3  # For a rank to end by itself, or after SIGTERM.

Ranks = Sequence[subprocess.Popen]


def main(arguments: Sequence[str]) -> int:
    """Run the ranks, and return the exit status of the one that failed first, or 0."""
    words = list(arguments)
    world_size = _world_size(_take(words, "--world-size"))
    _take(words, "--rank")
    flags, program = _split(words)
    shared = os.environ | loopback.interface_settings() | _rendezvous(world_size)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _leave)

    ranks: list[subprocess.Popen] = []
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder, contextlib.ExitStack() as stack:
        stack.callback(_stop, ranks)
        for rank in range(world_size):
            place = ["--world-size", str(world_size), "--rank", str(rank)]
            ranks.append(
                subprocess.Popen(
                    [sys.executable, "-u", *flags, bootstrap.__file__, folder, *program, *place],
                    env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                    stdout=stack.enter_context(open(f"GPU_{rank}.log", "w")) if rank else None,
                    start_new_session=True,  # So that its own children can be stopped with it.
                )
            )
        return _watch(ranks, Path(folder))


def _take(words: list[str], option: str) -> str | None:
    """Remove `option` from `words`, and return its last value."""
    value = None
    while found := [i for i, word in enumerate(words) if word.partition("=")[0] == option]:
        _, joined, value = words.pop(found[0]).partition("=")
        if not joined and found[0] < len(words):
            value = words.pop(found[0])
    return value


def _world_size(given: str | None) -> int:
    if given is None and not torch.cuda.device_count():
        raise LockstepError("there is no GPU to count. Pass --world-size N.")
    if given is not None and not (given.isdecimal() and int(given)):
        raise LockstepError(f"--world-size takes a number from 1 up, not {given!r}.")
    return int(given or torch.cuda.device_count())


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """The interpreter's own flags, and what `bootstrap` is to run."""
    for index, word in enumerate(words):
        if word == "-m" and words[index + 1 :]:
            return words[:index], ["module", *words[index + 1 :]]
        if not word.startswith("-") and words[index - 1 : index] not in (["-W"], ["-X"]):
            if not os.path.exists(word):
                raise LockstepError(f"the script {word!r} does not exist. Usage: {_USAGE}")
            return words[:index], ["script", *words[index:]]
    raise LockstepError(f"no script was given. Usage: {_USAGE}")


def _rendezvous(world_size: int) -> dict[str, str]:
    with socket.create_server((loopback.ADDRESS, 0)) as probe:
        port = probe.getsockname()[1]
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
    return {"MASTER_ADDR": loopback.ADDRESS, "MASTER_PORT": str(port), **sizes}


def _watch(ranks: Ranks, folder: Path) -> int:
    while not any(codes := [rank.poll() for rank in ranks]):
        if None not in codes:
            return 0
        time.sleep(_POLL_SECONDS)
    now = time.time()
    # Ranks that lose a peer may exit before the one that is still unwinding the real error.
    recorded = failures.read_recorded(folder)
    if recorded and all(failure.is_echo for failure in recorded.values()):
        _wait(ranks)
    ended = {index: code for index, rank in enumerate(ranks) if (code := rank.poll()) is not None}
    failed = {index: code for index, code in ended.items() if code}
    ordered = failures.in_order_of_blame(failures.read_recorded(folder), failed, set(ended), now)
    _stop(ranks)
    print(failures.report(ordered, ended.keys() - failed.keys(), True), file=sys.stderr)
    return ordered[0].status


def _wait(ranks: Ranks) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _stop(ranks: Ranks) -> None:
    """End the ranks and what they started, unless all of them have succeeded."""
    if all(rank.poll() == 0 for rank in ranks):
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.pid, number)
        _wait(ranks)


def _leave(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except LockstepError as error:
        print(f"apex.parallel.multiproc: {error}", file=sys.stderr)
        sys.exit(2)
