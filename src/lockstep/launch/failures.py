"""Telling the failure that ended a run from the failures that it caused."""

import json
import math
import re
import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import ranks_phrase

# The unindented lines of a traceback that are how a rank reports the loss of a peer.
_LOST_PEER = re.compile(
    r"^(?:[\w.]*(?:OutOfStepError|Dist(?:Backend|Network|Store)?Error)\b"
    r"|RuntimeError: .*(?:gloo/transport|Connection (?:closed|reset) by peer))",
    re.MULTILINE,
)


@dataclass
class Failure:
    """One rank's bad end."""

    rank: int
    when: float = -math.inf  # A rank that had no time to record it was not reacting to anything.
    traceback: str | None = None
    message: str | None = None  # What it gave to sys.exit, if that was not a number.
    exitcode: int = 1

    @property
    def is_echo(self) -> bool:
        """Whether this looks like the effect of another rank's failure."""
        if self.traceback is not None:
            return _LOST_PEER.search(self.traceback) is not None
        return self.exitcode == -signal.SIGABRT  # How NCCL's watchdog gives up on a peer.

    @property
    def status(self) -> int:
        """Its exit status, as a shell would give it."""
        return self.exitcode if self.exitcode > 0 else 128 - self.exitcode


def read_recorded(folder: Path) -> dict[int, Failure]:
    """The failures that ranks have recorded in `folder`, by rank."""
    return {
        int(file.stem): Failure(int(file.stem), **json.loads(file.read_bytes()))
        for file in folder.glob("*.json")
    }


def in_order_of_blame(
    recorded: Mapping[int, Failure],
    exitcodes: Mapping[int, int],
    ended: Collection[int],
    now: float,
) -> list[Failure]:
    """The ranks that failed by themselves, first cause first.

    Args:
        recorded: From `read_recorded`.
        exitcodes: The non-zero exit codes, also of ranks that the launcher stopped.
        ended: The ranks that had ended before the launcher stopped the rest.
        now: When it did.
    """
    failures = {rank: failure for rank, failure in recorded.items() if failure.when <= now}
    for rank, exitcode in exitcodes.items():
        if rank in ended:
            failures.setdefault(rank, Failure(rank)).exitcode = exitcode
    if not failures:  # One ended in the instant between the launcher's look and its signal.
        rank = min(exitcodes, key=lambda rank: exitcodes[rank] == -signal.SIGTERM)
        return [Failure(rank, exitcode=exitcodes[rank])]
    return sorted(failures.values(), key=lambda failure: (failure.is_echo, failure.when))


def report(failures: list[Failure], finished: Collection[int], single_host: bool) -> str:
    """What to tell the user, ending with the first cause.

    Args:
        failures: From `in_order_of_blame`.
        finished: The ranks that had exited with code 0.
        single_host: Whether this launcher sees all the ranks.
    """
    first = failures[0]
    lines = []
    if first.is_echo and finished:
        lines.append(f"{ranks_phrase(sorted(finished))} had already exited, with code 0.")
    elif first.is_echo and not single_host:
        lines.append("the first cause may be on another host: see the other launchers' output.")
    # Ranks leave these messages for us to print; the usual case is the same one from each.
    for message in dict.fromkeys(each.message for each in reversed(failures)):
        if message is not None and message != first.message:
            lines.append(_exit_message(failures, message))

    if first.message is not None:
        lines.append(_exit_message(failures, first.message))
    elif first.traceback is not None:
        lines.append(f"rank {first.rank} failed first:\n{first.traceback.rstrip()}")
    elif first.exitcode < 0:
        lines.append(f"rank {first.rank} failed first: {_signal_phrase(-first.exitcode)}")
    else:
        lines.append(f"rank {first.rank} failed first: it exited with code {first.exitcode}.")
    return "\n".join(f"lockstep: {line}" for line in lines)


def _exit_message(failures: list[Failure], message: str) -> str:
    ranks = sorted(each.rank for each in failures if each.message == message)
    return f"{ranks_phrase(ranks)}: {message}"


def _signal_phrase(number: int) -> str:
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    hint = {
        "SIGKILL": " If nobody sent that, the system probably ran out of memory.",
        "SIGSEGV": " Set PYTHONFAULTHANDLER=1 to see where.",
        "SIGBUS": " A full /dev/shm is the usual cause.",
    }
    return f"it was killed by {name}.{hint.get(name, '')}"
