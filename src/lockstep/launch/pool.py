"""A pool of worker processes on this host, one for each rank, with a pipe to each.

`lockstep check` and `lockstep.testing` each speak their own protocol over it.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from lockstep._triton_signals import protect_handlers

_POLL_SECONDS = 0.1
# Runs in a worker, given the rank, the pipe, and the descriptor to which its stacks are written.
Serve = Callable[[int, Connection, int], None]


class Worker:
    """One rank's process."""

    def __init__(self, context: Any, serve: Serve, rank: int) -> None:
        # A file with no name needs no cleaning up, and as a Connection it can be sent to a child.
        with tempfile.TemporaryFile() as file:
            self._stacks = Connection(os.dup(file.fileno()))
        self._seen = 0
        self.pipe, theirs = context.Pipe()
        arguments = serve, rank, theirs, self._stacks
        self.process = context.Process(target=_main, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # If it has died, the next receive says so.
            self.pipe.send(message)

    def has_news(self) -> bool:
        # The pipe alone would not tell of a death while a child of the rank holds it open.
        return bool(self.pipe.poll() or not self.process.is_alive())

    def receive(self) -> Any:
        """Its next message, or None if it has died."""
        with suppress(EOFError, OSError):
            return self.pipe.recv() if self.pipe.poll() else None
        return None

    def exit_code(self, timeout: float) -> int | None:
        """Wait for it to end."""
        self.process.join(timeout)
        return self.process.exitcode

    def request_stacks(self) -> None:
        self._seen = os.fstat(self._stacks.fileno()).st_size
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGUSR1)

    def stacks(self) -> str:
        """The stacks that it has written since the last request, or in a crash."""
        return os.pread(self._stacks.fileno(), 1 << 20, self._seen).decode(errors="replace")

    def kill(self) -> None:
        """End it, and whatever it has started."""
        descendants = []
        with suppress(psutil.Error):
            if self.process.is_alive():
                descendants = psutil.Process(self.process.pid).children(recursive=True)
        _kill_group(self.process.pid)
        self.process.kill()
        for each in descendants:
            with suppress(psutil.Error):
                each.kill()


class WorkerPool:
    """A worker for each of `ranks`, running `serve`. CPU workers start with `preload` imported."""

    def __init__(
        self, serve: Serve, ranks: Iterable[int], device_type: str, preload: Sequence[str]
    ) -> None:
        context: Any
        if device_type == "cuda":
            # A fork cannot use CUDA if any import before it has touched the driver.
            context = multiprocessing.get_context("spawn")
        else:
            context = multiprocessing.get_context("forkserver")
            # Optimizers import torch._dynamo on first use, which takes as long as torch itself.
            context.set_forkserver_preload([*preload, "torch._dynamo"])
        self.workers = {rank: Worker(context, serve, rank) for rank in ranks}

    @property
    def alive(self) -> bool:
        """Whether every worker is running."""
        return bool(self.workers) and all(each.process.is_alive() for each in self.workers.values())

    def poll(self, ranks: Collection[int]) -> dict[int, Any]:
        """Wait briefly. The next message of each of `ranks` that has one; None if it has died."""
        asked = {rank: each for rank, each in self.workers.items() if rank in ranks}
        wait([each.pipe for each in asked.values()], _POLL_SECONDS)
        return {rank: each.receive() for rank, each in asked.items() if each.has_news()}

    def stacks(self, ranks: Collection[int]) -> dict[int, str]:
        """Where the threads of each of `ranks` are; empty for one that cannot say."""
        for rank in ranks:
            self.workers[rank].request_stacks()
        deadline = time.monotonic() + 1  # A stopped process never answers.
        stacks = dict.fromkeys(ranks, "")
        while ranks and time.monotonic() < deadline:
            time.sleep(0.05)
            earlier, stacks = stacks, {rank: self.workers[rank].stacks() for rank in ranks}
            if all(stacks.values()) and stacks == earlier:
                break
        return stacks

    def close(self, grace: float = 0) -> None:
        """End the workers. With `grace`, hang up first, and give each that long to exit."""
        workers, self.workers = self.workers.values(), {}
        if grace:
            for each in workers:
                each.pipe.close()
            for each in workers:
                each.process.join(grace)
        for each in workers:
            each.kill()
        for each in workers:
            each.process.join(10)  # One that is stuck in a driver may never go.
            each.pipe.close()


def write_stacks_on_request(descriptor: int) -> None:
    """In a worker: answer `WorkerPool.stacks`, whoever has handled its signal since."""
    protect_handlers()
    faulthandler.unregister(signal.SIGUSR1)
    faulthandler.register(signal.SIGUSR1, descriptor)


def _main(serve: Serve, rank: int, parent: Connection, stacks: Connection) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    multiprocessing.current_process().daemon = False  # As a script may, a rank starts processes.
    write_stacks_on_request(stacks.fileno())
    gc.freeze()  # Collecting after each task need not walk all of torch.
    serve(rank, parent, stacks.fileno())


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _kill_group(os.getpid())
    os._exit(1)


def _kill_group(leader: int) -> None:
    """Kill the process group of a worker that has made its own."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
