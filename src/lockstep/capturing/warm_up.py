"""The eager calls before a capture: they load the kernels, and show what a graph would miss."""

import contextlib
import pickle
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lockstep import _torch
from lockstep._attributes import replaced
from lockstep.capturing import source
from lockstep.capturing.pool import Pool
from lockstep.capturing.source import Line, Refusal

HOST_READ = (
    "it waits for the GPU. A graph can hold no .item(), no copy from or to the host, and no shape "
    "that depends on data"
)


class _Answer:
    """Stands for `torch.cuda.is_current_stream_capturing` in the user's code and in libraries.

    transformers takes other kernels when it is true, and so needs no host read. A graph must launch
    what the warm-up did, so both get the same answer: the truth of an eager call where that can be
    captured, and otherwise true.
    """

    def __init__(self) -> None:
        self.capturing = False
        self.askers: set[str] = set()

    def __call__(self) -> bool:
        if source.is_plumbing(file := sys._getframe(1).f_code.co_filename):
            return torch.cuda.is_initialized() and torch.cuda.graphs.is_current_stream_capturing()
        self.askers.add(file)
        return self.capturing


_answer = _Answer()


@contextlib.contextmanager
def answering(capturing: bool) -> Iterator[set[str]]:
    """See `_Answer`. Yields the files that ask."""
    with (
        replaced(torch.cuda, "is_current_stream_capturing", _answer),
        replaced(_answer, "capturing", capturing),
        replaced(_answer, "askers", set()),
    ):
        yield _answer.askers


class Observation:
    """What one eager call did that a replay would not."""

    def __init__(self) -> None:
        self._reads: list[Line | None] = []
        self._askers: set[str] = set()
        self._drawn: list[str] = []
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def watching(
        self, pool: type[Pool], generators: Mapping[str, Any], says_capturing: bool
    ) -> Iterator[None]:
        generators = {"random": random, "numpy.random": np.random, **generators}
        if pool.DEVICE_TYPE != "cpu":
            generators["torch's generator for the CPU"] = torch.default_generator
        before = {name: _state_of(generator) for name, generator in generators.items()}
        with answering(says_capturing) as self._askers, pool.reporting_host_reads(self._host_read):
            yield
        self._drawn = [name for name, each in generators.items() if _state_of(each) != before[name]]

    @property
    def refusal(self) -> Refusal | None:
        if self._reads:
            own = [line for line in self._reads if line and not source.is_library(line.file)]
            return Refusal(HOST_READ, (own or self._reads)[0])
        if self._drawn:
            return Refusal(
                f"it draws random numbers on the host, from {self._drawn[0]}. Draw them on the "
                "GPU, or outside the function and pass them as arguments"
            )
        return None

    @property
    def might_avoid_host_reads(self) -> bool:
        """Whether they may be in code that skips them under a capture."""
        files = [line.file for line in self._reads if line]
        skippable = (source.is_library(file) or file in self._askers for file in files)
        return bool(self._askers and files) and all(skippable)

    def _host_read(self) -> None:
        is_the_call = threading.get_ident() == self._thread or _torch.backward_id() != -1
        if is_the_call and not source.runs_for_lockstep():
            self._reads.append(source.running_line())


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return object()  # It has no state, so it may have been used.
    get_state = getattr(generator, "getstate", None) or generator.get_state
    return pickle.dumps(get_state())
