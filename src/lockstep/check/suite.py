"""The checks, in the order in which they run."""

from collections.abc import Callable

from lockstep.check import (
    accumulation,
    buckets,
    capture,
    optimizer,
    reproducible,
    streams,
    training,
)
from lockstep.check.trial import Trial

# Each runs on every rank. It tells the trial what is wrong, and returns what a pass would show.
CHECKS: dict[str, Callable[[Trial], str]] = {
    "streams": streams.run,
    "buckets": buckets.run,
    "accumulation": accumulation.run,
    "optimizer": optimizer.run,
    "training": training.run,
    "reproducible": reproducible.run,
    "capture": capture.run,
}
