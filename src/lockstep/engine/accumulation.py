"""What a synced backward stands for: one batch on each rank, or a part of `accumulate()`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from lockstep.errors import LockstepError
from lockstep.params import registry

_LOSS_IDS = 59  # As many as fit the flags of a control all-reduce.


class Accumulation(NamedTuple):
    """The defaults describe an ordinary backward."""

    ranks: int
    microbatches: int | None = None
    total: float | None = None  # The sum of their counts, if they have any.
    origin: str = ""  # Where a loader took them from, which the ranks must agree on.
    last: bool = True  # False while more syncs will add to the same mean.

    @property
    def terms(self) -> int:
        """How many gradients are added up, over all ranks."""
        return self.microbatches or self.ranks

    @property
    def divisor(self) -> float:
        """What their sum is divided by."""
        return self.terms if self.total is None else self.total or 1  # No tokens, no gradient.

    @property
    def factor(self) -> float:
        """What the mean over ranks is multiplied by."""
        return self.ranks / self.divisor

    @property
    def per_count(self) -> float:
        """What turns the mean over micro-batches into that over their counts."""
        return self.terms / self.divisor

    def gives_a_full_share(self, rank: int) -> bool:
        """Whether no other rank has more micro-batches."""
        return rank <= (self.terms - 1) % self.ranks

    def leaves_a_rank_idle(self, reproducible: bool) -> bool:
        """Whether some rank has no backward for the sync that is due."""
        if reproducible:  # Then every micro-batch syncs.
            return self.last and self.terms % self.ranks > 0
        return self.terms < self.ranks


class AccumulationState:
    """Where one reducer is in `accumulate()`. It refuses what would not end in a mean.

    Loss scales are sets of bits: bit 0 for an unscaled loss, and one for each `loss_id`.
    """

    def __init__(self, ranks: int) -> None:
        self.current = Accumulation(ranks)
        self.index: int | None = None  # Of the present micro-batch.
        self.microbatch_done = False  # Whether that has had its backward.
        self.own_scale = 0  # That of this rank's last backward, until it has synced.
        self.summed_scales = 0  # Those of the syncs that have added to the same mean.

    @contextlib.contextmanager
    def over(self, accumulation: Accumulation, index: int | None = None) -> Iterator[None]:
        """Have the next sync stand for `accumulation`."""
        self.current, self.index = accumulation._replace(ranks=self.current.ranks), index
        self.own_scale, self.microbatch_done = 0, False  # A rank that gets none has no say.
        _under_way.add(self)
        try:
            yield
        finally:
            _under_way.discard(self)
            self.current, self.microbatch_done = Accumulation(self.current.ranks), False
            self.index = None

    def end_backward(self, label: str, syncs: bool) -> None:
        """A backward has added to the gradients of the reducer called `label`, or `syncs` them."""
        if self.microbatch_done:
            raise LockstepError(
                "a second backward ran for one micro-batch of accumulate(). Add the losses, and "
                "run one backward for each micro-batch. If the loop was left early, close or drop "
                "its iterator."
            )
        if syncs and _under_way and self not in _under_way:
            raise LockstepError(
                f"{label} got gradients inside the accumulate() of another wrapper, which "
                "would leave them a sum and not a mean. Wrap both as one module; or, if its "
                "gradients are not wanted, freeze it or put the loop under its no_sync()."
            )
        loss_id = registry.scaled_loss  # amp has brought all gradients to its scale.
        self.own_scale = 1 if loss_id is None else 2 << loss_id % _LOSS_IDS
        self.microbatch_done = bool(self.current.microbatches)

    def add_scales(self, scales: int, what: str) -> None:
        """A sync is about to add up the ranks' gradients, which have these loss scales."""
        scales |= self.summed_scales
        self.own_scale, self.summed_scales = 0, 0 if self.current.last else scales
        if scales & (scales - 1):
            kinds = ["no loss scale", *(f"loss_id={loss}" for loss in range(_LOSS_IDS))]
            found = " and ".join(kind for bit, kind in enumerate(kinds) if scales >> bit & 1)
            raise LockstepError(
                f"{what} would add up gradients that are scaled differently, with {found}. Give "
                "amp.scale_loss the same loss_id on every rank, and for every micro-batch of one "
                "accumulate()."
            )


_under_way: weakref.WeakSet[AccumulationState] = weakref.WeakSet()
