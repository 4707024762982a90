"""How many gradients each bucket should wait for, going by earlier backwards.

A forecast only affects speed. A bucket that waits in vain is launched when backward ends, and one
that was launched too early is sent again.
"""

import collections
from collections.abc import Callable, Iterable, Sequence

import torch

NEVER = 1 << 40  # A count that is not reached, so that the bucket waits for the end.


class Forecast:
    """For the buckets of one plan, each given as its parameters. Those are known by their ids."""

    def __init__(self, buckets: Sequence[Sequence[torch.Tensor]]) -> None:
        # Parameters that autograd cannot foresee, as under reentrant checkpointing: their counts.
        self._unforeseen: dict[int, int] = {}
        self._missed: set[int] = set()  # Those that have gone without a gradient.
        self._answers: dict[int, int] = {}  # What autograd has said of the running backward.
        self._last: list[int] | None = None
        self.regroup(buckets)

    def counts(self, will_accumulate: Callable[[torch.Tensor], bool]) -> list[int]:
        """For the running backward. Autograd is asked only about parameters that are in doubt."""
        counts, self._answers = list(self._certain), {}
        for index, param in self._in_doubt:
            comes = self._answers[id(param)] = param.requires_grad and will_accumulate(param)
            # A gradient that is there already may yet be added to by hand, or rescaled by amp.
            unclear = param.requires_grad and not comes and param.grad is not None
            counts[index] += NEVER if unclear else comes
        return counts

    def learn(self, arrived: list[int], written_late: Iterable[int]) -> None:
        """Take in a synced backward's gradients, and those that were written by hand."""
        late = dict.fromkeys(written_late, NEVER)
        if arrived == self._last and not late:
            return
        self._last, seen = arrived, collections.Counter(arrived)
        for key in (id(param) for params in self._buckets for param in params):
            if seen[key] > self._unforeseen.get(key, self._answers.get(key, 1)):
                self._unforeseen[key] = seen[key]
            elif key in late and key not in self._unforeseen:
                self._unforeseen[key] = NEVER
            elif not seen[key]:
                self._missed.add(key)
        self.regroup(self._buckets)

    def regroup(self, buckets: Sequence[Sequence[torch.Tensor]]) -> None:
        """Serve the same parameters in `buckets` from now on."""
        self._buckets, self._certain, self._in_doubt = buckets, [0] * len(buckets), []
        for index, params in enumerate(buckets):
            for param in params:
                if id(param) in self._unforeseen and param.requires_grad:
                    self._certain[index] += self._unforeseen[id(param)]
                elif self._last is None or id(param) in self._missed:
                    self._in_doubt.append((index, param))
                else:
                    self._certain[index] += 1
