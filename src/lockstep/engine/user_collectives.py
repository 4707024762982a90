"""Noticing collectives of the model's own, such as SyncBatchNorm's or a mixture of experts'.

Note [The model's collectives]
Ranks that use different parameters launch their buckets at different points among those. On NCCL,
a rank that then waits for a bucket can deadlock with a peer that launches it only after the next
collective of the model's. So:

- A plan's first backward launches nothing early. NCCL connects each algorithm at its first use and
  CUDA loads each kernel, which both make the host wait.
- If the model has collectives, no stream waits for a bucket before backward ends.
- If ranks have also been seen to use different parameters, nothing is launched early any more.
"""

from collections.abc import Collection

from lockstep import _torch
from lockstep.errors import notice


class UserCollectives:
    """Compares the process groups' counts before and after a forward or a backward."""

    def __init__(self, ranks: Collection[int]) -> None:
        self._count = _torch.collectives_so_far(ranks)
        self._before: dict[str, int] = {}
        self.seen_in: set[str] = set()
        self.uneven = False  # Whether ranks have used different parameters beside them.

    def begin(self, phase: str) -> None:
        """A "forward" or a "backward" begins."""
        self._before[phase] = self._count()

    def end(self, phase: str) -> None:
        """It has ended."""
        if phase in self._before and self._before.pop(phase) != self._count():
            self.seen_in.add(phase)

    def ranks_differed(self, label: str) -> None:
        """The ranks have used different parameters of the reducer called `label`."""
        if self.seen_in:
            self.uneven = True
            notice(
                f"{label} has collectives of its own, and its ranks use different parameters. To "
                "rule out a deadlock, gradients are now averaged after backward, without overlap."
            )
