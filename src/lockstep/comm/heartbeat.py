"""Finding out which rank is missing, and where it was last seen.

A rank whose channel has gone quiet posts a heartbeat to the store from a background thread, so even
a rank that is stuck can say where. While training goes well, nothing is posted.

When waits fail, the first rank to ask reads all the heartbeats, a few times, and publishes what it
finds. The others only read that, so the store's work grows with the job and not with its square.
"""

import contextlib
import itertools
import json
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch.distributed as dist

from lockstep.comm.hosts import Host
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

    beat: int = 0
    waiting: bool = False
    gave_up: bool = False
    where: str = ""


def whereabouts(thread: int) -> str:
    """The line of the user's own code that `thread` is in, and the library call below it."""
    stacks = {ident: traceback.extract_stack(f) for ident, f in sys._current_frames().items()}
    if (stack := stacks.pop(thread, None)) is None:
        return "a thread that has ended"
    if stack[-1].name == "_engine_run_backward":
        # A GPU's backward runs on a thread of autograd's, which Python has not started.
        stacks.pop(threading.main_thread().ident or 0, None)
        stack += next((s for s in stacks.values() if s[0].filename != threading.__file__), [])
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

    def __init__(self, store: dist.Store, rank: int, ranks: list[int], hosts: list[Host]) -> None:
        self._store = store
        self._rank = rank
        self._ranks = ranks
        self._hosts = hosts
        self._keys = [f"status/{peer}" for peer in range(len(ranks))]
        self.status = Status()

    def post(self) -> None:
        """Publish `status`, with a new beat to show that this process lives."""
        self.status.beat += 1
        self._store.set(self._keys[self._rank], json.dumps(asdict(self.status)))

    def blame(self, what: str, last: str, lost: bool, seconds: float) -> OutOfStepError:
        """Explain, within about `seconds`, why `what` could not finish.

        `last` is the latest thing that all ranks did together. `lost` says that a connection broke,
        as opposed to a wait running out.
        """
        found: list[OutOfStepError] = []
        self.status.waiting = self.status.gave_up = True

        def ask() -> None:
            with contextlib.suppress(RuntimeError):  # The store may die at any moment.
                self.post()
                for finding in self._findings(what, last, lost, seconds):
                    found.append(finding)
                if len(self._ranks) > 2:
                    time.sleep(2 * _POLL_SECONDS)  # The store may live here: let the others read.

        # Behind a cut link a store call never returns, so it gets a thread that can be left behind.
        thread = threading.Thread(target=ask, name="lockstep-heartbeat", daemon=True)
        thread.start()
        thread.join(1.3 * seconds)
        return found[-1] if found else self._without_store(what, last)

    def _investigate(
        self, what: str, last: str, lost: bool, seconds: float
    ) -> Iterator[tuple[OutOfStepError, bool]]:
        """Ever better explanations, each with whether it is the last."""
        began, settled = time.monotonic(), False
        beats = [status.beat for status in self._read()]
        peers = [peer for peer in range(len(self._ranks)) if peer != self._rank]
        while not settled:
            waited = time.monotonic() - began
            time.sleep(max(min(waited, seconds - waited), _POLL_SECONDS))
            now = self._read()
            silent = [p for p in peers if now[p].beat == beats[p] and not now[p].gave_up]
            astray = {p: now[p].where for p in set(peers) - set(silent) if not now[p].waiting}
            settled = len(silent) == 1 if lost else bool(astray) and not silent
            settled |= time.monotonic() - began >= seconds
            # A broken connection means that a rank is gone; the others may just be busy.
            yield self._explain(what, last, silent, {} if lost and silent else astray), settled

    def _findings(
        self, what: str, last: str, lost: bool, seconds: float
    ) -> Iterator[OutOfStepError]:
        """This rank's own if it is the first to ask, and else those of the rank that was."""
        for term in itertools.count():
            store = dist.PrefixStore(f"findings/{term}", self._store)
            if store.add("askers", 1) == 1:
                for number, (error, is_last) in enumerate(
                    self._investigate(what, last, lost, seconds)
                ):
                    yield error
                    store.set(str(number), json.dumps([str(error), error.ranks, is_last]))
                return
            with contextlib.suppress(dist.DistStoreError):  # That rank has died too. Ask again.
                store.wait(["0"], timedelta(seconds=max(seconds / 4, 1)))
                break
        number, is_last = 0, False
        while not is_last:
            store.wait([str(number)], timedelta(seconds=2 * seconds))
            message, ranks, is_last = json.loads(store.get(str(number)))
            yield OutOfStepError(message, ranks)
            number += 1

    def _read(self) -> list[Status]:
        return [Status(**json.loads(raw)) for raw in self._store.multi_get(self._keys)]

    def _who(self, peer: int) -> str:
        host = self._hosts[peer]
        return f"rank {self._ranks[peer]} (host {host.host}, pid {host.pid})"

    def _explain(
        self, what: str, last: str, silent: list[int], astray: dict[int, str]
    ) -> OutOfStepError:
        lines = [
            f"{self._who(p)} does not answer: it died, froze or lost its network. It was last seen "
            f"at {last}; look at its own log."
            for p in silent
        ] + [
            f"{self._who(p)} is alive but did not come. It finished {last}, and is now at {where}."
            for p, where in sorted(astray.items())
        ]
        if not lines:
            return OutOfStepError(
                f"{what} did not finish, though every rank is now waiting for it. They were last "
                f"in step at {last}. A rank came too late (raise the process group's time-out), or "
                "a GPU or the network between the ranks has stopped.",
                [rank for peer, rank in enumerate(self._ranks) if peer != self._rank],
            )
        ranks = sorted(self._ranks[p] for p in (*silent, *astray))
        lines = [f"{ranks_phrase(ranks)} did not arrive at {what}.", *lines[:8]]
        return OutOfStepError("\n  ".join(lines + [_CURE] * bool(astray)), ranks)

    def _without_store(self, what: str, last: str) -> OutOfStepError:
        here = self._hosts[self._rank].machine
        remote = [p for p, host in enumerate(self._hosts) if host.machine != here]
        others = [p for p in range(len(self._ranks)) if p != self._rank]
        # On one host, a store that has gone was living in rank 0.
        suspects = remote or [p for p in others if self._ranks[p] == 0] or others
        error = self._explain(what, last, suspects, {})
        return OutOfStepError(f"{error}\n  The job's store does not answer either.", error.ranks)
