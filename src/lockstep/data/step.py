"""One step's micro-batches, of which a rank loads its own."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lockstep.errors import notice


class Step(Sequence[Any]):
    """A sequence for `accumulate()`, with the micro-batches of all ranks.

    Args:
        origin: Which step of which run it is. Ranks compare that when they sync.
        share: The micro-batches that `arrivals` will bring, in that order.
        load: Loads any micro-batch now, in this process.
    """

    def __init__(
        self,
        origin: str,
        length: int,
        share: range,
        arrivals: Iterator[Any],
        load: Callable[[int], Any],
    ) -> None:
        self.origin, self._length, self._share = origin, length, share
        self._arrivals: Iterator[Any] | None = arrivals
        self._load = load
        self._due = collections.deque(share)
        self._loaded: dict[int, Any] = {}

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        # The inherited method would take an IndexError of the dataset's for the end.
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, index: Any) -> Any:
        index = range(self._length)[index]
        if isinstance(index, range):
            return [self[each] for each in index]
        while index in self._due:
            self._receive()
        if index not in self._share:
            notice(
                "a rank is loading another rank's micro-batch, without its workers. Go through a "
                "step with `model.accumulate(step)`, on a wrapper over the data-parallel group."
            )
        return self._loaded[index] if index in self._loaded else self._load(index)

    def detach(self, drain: bool) -> None:
        """Stop using `arrivals`. With `drain`, leave those at the next step's first micro-batch."""
        while drain and self._due:
            self._receive()
        self._due.clear()
        self._arrivals = None

    def _receive(self) -> None:
        assert self._arrivals is not None
        index = self._due.popleft()  # First: after an error, the loader goes on to the next.
        try:
            self._loaded[index] = next(self._arrivals)
        except StopIteration:
            raise RuntimeError("the dataset or `collate_fn` raised StopIteration") from None
