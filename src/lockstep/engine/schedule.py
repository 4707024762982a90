"""What a synced backward stands for: one batch on each rank, or a part of `accumulate()`."""

import weakref
from dataclasses import dataclass

from lockstep.errors import LockstepError
from lockstep.params import registry

_LOSS_BITS = 59


@dataclass(eq=False)
class Schedule:
    """Set by `accumulate()` for its duration. The defaults describe an ordinary backward."""

    ranks: int = 1
    microbatches: int | None = None
    last: bool = True  # False while more syncs will add to the same mean.
    used: bool = False  # Whether this micro-batch has had its backward.
    # How losses were scaled: bit 0 stands for no scale, and each of the others for a `loss_id`.
    own_loss: int = 0  # In this rank's last backward since a sync.
    summed_losses: int = 0  # In all that have entered the sum under way.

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

    def note_loss(self) -> None:
        """Note the scale of the backward that is ending: amp has brought all gradients to it."""
        loss = registry.scaled_loss
        self.own_loss = 1 if loss is None else 2 << loss % _LOSS_BITS

    def check_losses(self, losses: int, what: str) -> None:
        """Refuse to add up gradients at different scales, given the OR of the ranks' `own_loss`."""
        losses |= self.summed_losses
        self.own_loss, self.summed_losses = 0, 0 if self.last else losses
        if losses & (losses - 1):
            kinds = ["no loss scale", *(f"loss_id={loss}" for loss in range(_LOSS_BITS))]
            found = " and ".join(kind for bit, kind in enumerate(kinds) if losses >> bit & 1)
            raise LockstepError(
                f"{what} would add up gradients that are scaled differently, with {found}. Give "
                "amp.scale_loss the same loss_id on every rank, and for every micro-batch of one "
                "accumulate()."
            )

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
