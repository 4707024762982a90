"""Collectives that other code issues on torch's process groups, watched like our own."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.watchdog import forbid_success

T = TypeVar("T")

_MOST_EVENTS = 4096


class ForeignCollectives:
    """A `Link` of `channel`, whose ranks all take part in them."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._inside_since: float | None = None
        self._events: collections.deque[tuple[float, Any]] = collections.deque(maxlen=_MOST_EVENTS)
        self._groups: set[dist.ProcessGroup] = set()
        channel.links.add(self)

    def run(self, call: Callable[[], T], groups: Sequence[dist.ProcessGroup], on_host: bool) -> T:
        """`call()`, which communicates over `groups`. If a peer is lost, the error names it."""
        if self._channel.alone or self._inside_since is not None:
            return call()
        self._groups.update(groups)
        self._inside_since = time.monotonic()
        try:
            with self._channel.talking(), self._in_time(groups if on_host else ()):
                try:
                    return call()
                except RuntimeError as error:
                    if isinstance(error, dist.DistError) or "gloo" in str(error):
                        raise
                    unrelated = error  # Such as running out of memory.
            raise unrelated
        finally:
            self._inside_since = None

    def expect(self, event: Any) -> None:
        """A GPU has been given a collective, and `event` follows that."""
        if event is not None and not self._channel.alone:
            self._events.append((time.monotonic(), event))

    @contextlib.contextmanager
    def _in_time(self, groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
        """Nothing can interrupt Gloo, and a mesh's groups have a time-out of half an hour."""
        limit = timedelta(seconds=self._channel.patience)
        before = {g: t for g in groups if (t := _torch.backend_timeout(g)) and t > limit}
        for group in before:
            _torch.set_group_timeout(group, limit)
        try:
            yield
        finally:
            for group, timeout in before.items():
                _torch.set_group_timeout(group, timeout)

    def stalled_for(self) -> float:
        # torch ends the process a minute after such an error, and would name no rank.
        if any(map(_torch.has_failed, self._backends())):
            return math.inf
        began = self._inside_since
        if events := self._events.copy():
            _torch.ignore_captures_of_other_threads()
            with contextlib.suppress(RuntimeError):  # The training thread meets a GPU's error.
                began = next((at for at, event in events if not event.query()), began)
        return 0.0 if began is None else time.monotonic() - began

    def abort(self) -> None:
        if self.stalled_for():
            forbid_success()
            # All at once: freeing one communicator waits for the kernels of the others.
            threads = [threading.Thread(target=b.abort, daemon=True) for b in self._backends()]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _backends(self) -> list[Any]:
        groups = filter(_torch.group_is_open, list(self._groups))
        return [backend for group in groups for backend in _torch.nccl_backends(group)]
