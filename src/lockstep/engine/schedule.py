"""What a synced backward stands for: one batch on each rank, or a part of `accumulate()`."""

from dataclasses import dataclass

from lockstep.errors import LockstepError


@dataclass
class Schedule:
    """Set by `accumulate()` for its duration. The defaults describe an ordinary backward."""

    ranks: int = 1
    microbatches: int | None = None
    last: bool = True  # False while more syncs will add to the same mean.
    used: bool = False  # Whether the sync that this describes has happened.

    @property
    def divisor(self) -> int:
        """What the sum of the gradients is divided by."""
        return self.microbatches or self.ranks

    def factor(self) -> float:
        """What the mean over ranks is multiplied by."""
        if self.microbatches and self.used:
            raise LockstepError(
                "a second backward ran for one micro-batch of accumulate(). Add the losses, and "
                "run one backward for each micro-batch."
            )
        return self.ranks / self.divisor
