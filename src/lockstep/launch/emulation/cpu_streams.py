"""Streams and events for the CPU, where all work is finished by the time that a call returns."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lockstep.launch.emulation.machine import Machine
from lockstep.launch.emulation.patching import replace


class Event(torch.Event):
    """Remembers when it was recorded."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, device="cpu")

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._timed = enable_timing
        self._when: float | None = None

    def record(self, stream: Any = None) -> None:
        self._when = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._timed and end_event._timed) or None in (self._when, end_event._when):
            raise ValueError("both events must be made with enable_timing=True, and recorded.")
        return (end_event._when - self._when) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        """Nothing is ever pending."""

    def synchronize(self) -> None:
        """Nothing is ever pending."""


class Stream(torch.Stream):
    """Has an identity and a device, and can be current."""

    machine: Machine
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stream":
        return super().__new__(cls, device="cpu")

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self._index, self.priority, self.cuda_stream = (
            self.machine.index(device),
            priority,
            id(self),
        )

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self._index)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Any) -> None:
        """Nothing is ever pending."""

    def wait_stream(self, stream: Any) -> None:
        """Nothing is ever pending."""

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def __enter__(self) -> "Stream":
        _chosen.outer.append(_current(self._index))
        _choose(self)
        return self

    def __exit__(self, *error: object) -> None:
        _choose(_chosen.outer.pop())


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.outer: list[Stream] = []


_chosen = _Chosen()
_defaults: dict[int, Stream] = {}


def _default(device: Any = None) -> Stream:
    index = Stream.machine.index(device)
    if index not in _defaults:
        _defaults[index] = Stream(index)
        _defaults[index].cuda_stream = 0
    return _defaults[index]


def _current(device: Any = None) -> Stream:
    return _chosen.streams.get(Stream.machine.index(device)) or _default(device)


def _choose(stream: Stream | None) -> None:
    if stream is not None:
        _chosen.streams[stream.device.index] = stream


@contextmanager
def _using(stream: Stream | None) -> Iterator[None]:
    with stream or _current():
        yield


def install(machine: Machine) -> None:
    """Put these streams in `torch.cuda` and `torch.accelerator`."""
    Stream.machine = machine
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    for module in (torch.cuda, torch.accelerator):
        replace(module, "current_stream", _current)
        replace(module, "set_stream", _choose)
    replace(torch.cuda, "default_stream", _default)
    replace(torch.cuda, "stream", _using)
