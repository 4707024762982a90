"""Sharing a step's micro-batches among the ranks."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, cast

from lockstep.engine.reducer import Reducer
from lockstep.errors import LockstepError

T = TypeVar("T")


def accumulate(reducer: Reducer, microbatches: Iterable[T]) -> Iterator[T]:
    """Yield this rank's share, syncing in its last backward, scaled to the mean over them all."""
    indexable = hasattr(microbatches, "__len__") and hasattr(microbatches, "__getitem__")
    sequence = cast(Sequence[T], microbatches if indexable else list(microbatches))
    if not len(sequence):
        raise ValueError("accumulate() got no micro-batches. Pass the step's whole sequence.")
    if not reducer.gate.enabled:
        raise LockstepError("accumulate() decides which backward syncs: call it outside no_sync().")
    return _share(reducer, sequence)


def _share(reducer: Reducer, microbatches: Sequence[T]) -> Iterator[T]:
    count = len(microbatches)
    rank, size = reducer.channel.rank, reducer.channel.size
    share = range(rank, count, size)
    reducers = [reducer, *reducer.active_followers()]
    with contextlib.ExitStack() as stack:
        for each in reducers:
            stack.enter_context(each.averaging_over(count))
        for index in share:
            before = reducer.backwards
            last = index == share[-1]
            with reducer.gate.setting("forced", last), reducer.gate.setting("enabled", last):
                yield microbatches[index]
            if reducer.backwards == before:
                raise LockstepError(
                    f"micro-batch {index} of accumulate() had no backward. Run one in each pass "
                    "of the loop; to leave a micro-batch out, multiply its loss by zero."
                )
        if not share:
            for each in reducers:
                each.sync()
