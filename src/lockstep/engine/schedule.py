"""What a synced backward stands for: one batch on each rank, or a part of `accumulate()`."""

import weakref
from dataclasses import dataclass

from lockstep.errors import LockstepError


@dataclass(eq=False)
class Schedule:
    """Set by `accumulate()` for its duration. The defaults describe an ordinary backward."""

    ranks: int = 1
    microbatches: int | None = None
    last: bool = True  # False while more syncs will add to the same mean.
    used: bool = False  # Whether this micro-batch has had its backward.

    def __post_init__(self) -> None:
        _all.add(self)

    @property
    def divisor(self) -> int:
        """What the sum of the gradients is divided by."""
        return self.microbatches or self.ranks

    def factor(self) -> float:
        """What the mean over ranks is multiplied by."""
        if self.microbatches and self.used:
            raise LockstepError(
                "a second backward ran for one micro-batch of accumulate(). Add the losses, and "
                "run one backward for each micro-batch. If the loop was left early, close or drop "
                "its iterator."
            )
        return self.ranks / self.divisor

    def check_backward(self, label: str, syncs: bool) -> None:
        """Refuse a backward whose gradients `accumulate()` would not make a mean of."""
        self.factor()
        if syncs and not self.microbatches and any(other.microbatches for other in _all):
            raise LockstepError(
                f"{label} got gradients inside the accumulate() of another wrapper, which would "
                "leave them a sum and not a mean. Wrap both as one module; or, if its gradients "
                "are not wanted, freeze it or put the loop under its no_sync()."
            )


_all: weakref.WeakSet[Schedule] = weakref.WeakSet()
