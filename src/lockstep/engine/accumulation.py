"""What a synced backward stands for: one batch on each rank, or a part of `accumulate()`."""

from typing import NamedTuple

from lockstep.errors import LockstepError
from lockstep.params import registry

_LOSS_IDS = 59  # As many as fit the flags of a control all-reduce.


class Accumulation(NamedTuple):
    """The defaults describe an ordinary backward."""

    ranks: int
    microbatches: int | None = None
    last: bool = True  # False while more syncs will add to the same mean.

    @property
    def divisor(self) -> int:
        """What the sum of the gradients is divided by."""
        return self.microbatches or self.ranks

    @property
    def factor(self) -> float:
        """What the mean over ranks is multiplied by."""
        return self.ranks / self.divisor

    def leaves_a_rank_idle(self, reproducible: bool) -> bool:
        """Whether some rank has no backward for the sync that is due."""
        if reproducible:  # Then every micro-batch syncs.
            return self.last and self.divisor % self.ranks > 0
        return self.divisor < self.ranks


def running_loss() -> int:
    """How the running backward's loss was scaled: bit 0 for not at all, else a `loss_id`'s."""
    return 1 if registry.scaled_loss is None else 2 << registry.scaled_loss % _LOSS_IDS


def check_one_scale(losses: int, what: str) -> None:
    """Refuse to add up gradients at different scales, given the OR of their `running_loss`."""
    if losses & (losses - 1):
        kinds = ["no loss scale", *(f"loss_id={loss}" for loss in range(_LOSS_IDS))]
        found = " and ".join(kind for bit, kind in enumerate(kinds) if losses >> bit & 1)
        raise LockstepError(
            f"{what} would add up gradients that are scaled differently, with {found}. Give "
            "amp.scale_loss the same loss_id on every rank, and for every micro-batch of one "
            "accumulate()."
        )
