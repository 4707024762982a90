"""Times one model's steps with its record switched on and off.

Two copies of a model differ in speed by as much as a record costs, so both kinds of step are
taken by one.
"""

import gc
import itertools
import os
import random
import tempfile
import threading
import time
from unittest import mock

import torch
from contenders import Contender, Step
from harness import WARM_UP_STEPS
from workloads import Instance

from lockstep.params import ownership
from lockstep.record import model_record

WRITER_SECONDS = 3
CATCH_UP_SECONDS = 1.2  # Longer than the writer rests.


def measure(
    contender: Contender, work: Instance, pairs: int
) -> tuple[list[float], list[float], float]:
    """Milliseconds of each step with the record and without, and of the writer's for one step."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, LOCKSTEP_RECORD=folder):
            step = contender.prepare(work)
        for _ in range(WARM_UP_STEPS):
            step()
        reducer = ownership.owner(next(work.model.parameters()))
        states = {True: (reducer.feed, model_record._records), False: (None, {})}
        shuffler = random.Random(0)
        order = [is_on for _ in range(pairs) for is_on in shuffler.sample([True, False], 2)]
        gc.collect()
        gc.freeze()
        writer = writer_ms_a_step(step)
        step()  # Fills the GPU's queue.
        stamps = [stamp(work)]
        for is_on in order:
            reducer.feed, model_record._records = states[is_on]
            step()
            stamps.append(stamp(work))
        reducer.feed, model_record._records = states[True]
        if not work.batch[0].is_cpu:
            torch.cuda.synchronize()
        gc.unfreeze()
    times = {True: [], False: []}
    for is_on, (start, end) in zip(order, itertools.pairwise(stamps), strict=True):
        times[is_on].append(end - start if isinstance(end, float) else start.elapsed_time(end))
    return times[True], times[False], writer


def stamp(work: Instance) -> float | torch.cuda.Event:
    if work.batch[0].is_cpu:
        return time.perf_counter() * 1e3
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def writer_ms_a_step(step: Step) -> float:
    """It works in rare bursts, which a median over steps leaves out."""
    before, count, end = writer_ms(), 0, time.monotonic() + WRITER_SECONDS
    while time.monotonic() < end:
        step()
        count += 1
    return (writer_ms() - before) / count


def writer_ms() -> float:
    """The CPU time that the newest writer has taken, once it has written all steps so far."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    time.sleep(CATCH_UP_SECONDS)
    *_, writer = (each for each in threading.enumerate() if each.name == "lockstep-record")
    return time.clock_gettime(time.pthread_getcpuclockid(writer.ident)) * 1e3
