"""Finding out which rank is missing, and where it was last seen.

A rank whose channel has gone quiet posts a heartbeat to the store from a background thread, so even
a rank that is stuck can say where. While training goes well, nothing is posted.
"""

import contextlib
import json
import os
import socket
import sys
import sysconfig
import threading
import time
import traceback
from dataclasses import asdict, dataclass

import torch.distributed as dist

from lockstep.errors import OutOfStepError, ranks_phrase

_POLL_SECONDS = 0.1
_CURE = (
    "Every rank must run the same synced backwards and optimizer steps. If ranks have different "
    "numbers of batches, use `with model.join():`; to drop a batch, drop it on every rank; if the "
    "rank is only slow, raise the process group's time-out."
)


@dataclass
class Status:
    """What one rank says of itself."""

    host: str
    pid: int
    machine: str  # Equal for ranks that share a kernel, a network and a process table.
    beat: int = 0
    waiting: bool = False
    gave_up: bool = False
    where: str = ""


def own_status() -> Status:
    """This process's identity."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        marks += [boot.read().strip(), *(os.readlink(f"/proc/self/ns/{n}") for n in ("net", "pid"))]
    return Status(marks[0], os.getpid(), " ".join(marks))


def whereabouts(thread: int) -> str:
    """The line of the user's own code that `thread` is in, and the library call below it."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return "a thread that has ended"
    stack = traceback.extract_stack(frame)
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    libraries = (package, "<", *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))
    user = next((f for f in reversed(stack) if not f.filename.startswith(libraries)), stack[-1])
    below = (
        ""
        if user is stack[-1] or stack[-1].filename == __file__
        else f", inside {stack[-1].name}()"
    )
    return f"{user.filename}:{user.lineno} (`{user.line or user.name}`{below})"


class Heartbeat:
    """The statuses of a group's ranks, in its store."""

    def __init__(self, store: dist.Store, rank: int, ranks: list[int]) -> None:
        self._store = store
        self._rank = rank
        self._ranks = ranks
        self._keys = [f"status/{peer}" for peer in range(len(ranks))]
        self.status = own_status()
        self.statuses = [self.status] * len(ranks)

    def post(self) -> None:
        """Publish `status`, with a new beat to show that this process lives."""
        self.status.beat += 1
        self._store.set(self._keys[self._rank], json.dumps(asdict(self.status)))

    def wait_for_all(self, what: str, patience: float) -> None:
        """Wait until every rank has posted once."""
        self.post()
        deadline, pause = time.monotonic() + patience, 0.001
        while not self._store.check(self._keys):
            if time.monotonic() > deadline:
                keys = zip(self._ranks, self._keys, strict=True)
                absent = [rank for rank, key in keys if not self._store.check([key])]
                raise OutOfStepError(
                    f"{ranks_phrase(absent)} did not arrive at {what} within {patience:.0f} s, and "
                    "had made no lockstep call on this group before. Every rank of the group must "
                    "make this call; if the rank is only slow, raise the group's time-out.",
                    absent,
                )
            time.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS)
        self.statuses = self._read()

    def blame(self, what: str, last: str, lost: bool, seconds: float) -> OutOfStepError:
        """Explain, within about `seconds`, why `what` could not finish.

        `last` is the latest thing that all ranks did together. `lost` says that a connection broke,
        as opposed to a wait running out.
        """
        found: list[OutOfStepError] = []
        self.status.waiting = self.status.gave_up = True

        def ask() -> None:
            with contextlib.suppress(RuntimeError):
                self._poll(what, last, lost, time.monotonic() + seconds, found)

        # Behind a cut link a store call never returns, so it gets a thread that can be left behind.
        thread = threading.Thread(target=ask, name="lockstep-heartbeat", daemon=True)
        thread.start()
        thread.join(1.3 * seconds)
        return found[-1] if found else self._without_store(what, last)

    def _poll(
        self, what: str, last: str, lost: bool, deadline: float, found: list[OutOfStepError]
    ) -> None:
        """Append ever better explanations to `found`: the store may die at any moment."""
        self.post()
        beats = [status.beat for status in self._read()]
        peers = [peer for peer in range(len(self._ranks)) if peer != self._rank]
        while True:
            time.sleep(_POLL_SECONDS)
            if self._store.check(["verdict"]):
                found.append(OutOfStepError(*json.loads(self._store.get("verdict"))))
                return
            now = self.statuses = self._read()
            silent = [p for p in peers if now[p].beat == beats[p] and not now[p].gave_up]
            astray = [p for p in peers if p not in silent and not now[p].waiting]
            # A broken connection means that a rank is gone; the others may just be busy.
            found.append(self._explain(what, last, silent, [] if lost and silent else astray))
            settled = len(silent) == 1 if lost else bool(astray) and not silent
            if settled or time.monotonic() > deadline:
                break
        self._store.compare_set("verdict", "", json.dumps([str(found[-1]), found[-1].ranks]))
        if len(peers) > 1:
            time.sleep(2 * _POLL_SECONDS)  # This process may host the store: let the others read.

    def _read(self) -> list[Status]:
        return [Status(**json.loads(raw)) for raw in self._store.multi_get(self._keys)]

    def _who(self, peer: int) -> str:
        status = self.statuses[peer]
        return f"rank {self._ranks[peer]} (host {status.host}, pid {status.pid})"

    def _explain(
        self, what: str, last: str, silent: list[int], astray: list[int]
    ) -> OutOfStepError:
        lines = [
            f"{self._who(p)} does not answer: it died, froze or lost its network. It was last seen "
            f"at {last}; look at its own log."
            for p in silent
        ] + [
            f"{self._who(p)} is alive but did not come. It finished {last}, and is now at "
            f"{self.statuses[p].where}."
            for p in astray
        ]
        if not lines:
            return OutOfStepError(
                f"{what} did not finish, though every rank is now waiting for it. They were last "
                f"in step at {last}. A rank came too late (raise the process group's time-out), or "
                "a GPU or the network between the ranks has stopped.",
                [rank for peer, rank in enumerate(self._ranks) if peer != self._rank],
            )
        ranks = sorted(self._ranks[p] for p in silent + astray)
        lines = [f"{ranks_phrase(ranks)} did not arrive at {what}.", *lines[:8]]
        return OutOfStepError("\n  ".join(lines + [_CURE] * bool(astray)), ranks)

    def _without_store(self, what: str, last: str) -> OutOfStepError:
        remote = [p for p, s in enumerate(self.statuses) if s.machine != self.status.machine]
        others = [p for p in range(len(self._ranks)) if p != self._rank]
        # On one host, a store that has gone was living in rank 0.
        suspects = remote or [p for p in others if self._ranks[p] == 0] or others
        error = self._explain(what, last, suspects, [])
        return OutOfStepError(f"{error}\n  The job's store does not answer either.", error.ranks)
