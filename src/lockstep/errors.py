"""The errors that lockstep raises, and the notices that it prints."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("lockstep")
_given: set[str] = set()
_MOST_LISTED = 8


class LockstepError(RuntimeError):
    """Base class of lockstep's own errors."""


class DivergenceError(LockstepError):
    """Tensors that should hold the same bits on every rank do not.

    The message says where and by how much they differ, and what may have caused it.

    Attributes:
        step: The synced backward, counted from 1, that saw it. None outside a training step.
        tensors: Names of the tensors that differ.
        ranks: The ranks in the minority, or all ranks when no value has a majority.
    """

    def __init__(
        self,
        message: str,
        step: int | None = None,
        tensors: Iterable[str] = (),
        ranks: Iterable[int] = (),
    ) -> None:
        super().__init__(message)
        self.step = step
        self.tensors = list(tensors)
        self.ranks = list(ranks)


class OutOfStepError(LockstepError):
    """Some rank is dead, stuck, or running another program than its peers.

    The message says what each such rank was last seen doing, and where.

    Attributes:
        ranks: The ranks at fault, as numbered in the default process group.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class CheckpointError(LockstepError):
    """A checkpoint cannot be written, or cannot be loaded whole."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """No save to this path has ever finished. Scripts catch it as a `FileNotFoundError`."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not as they were written. An older checkpoint may do."""


class LostRankError(CheckpointError, OutOfStepError):
    """A background save failed because a rank is dead or stuck."""


def notice(message: str) -> None:
    """Log `message` as a warning, once a process."""
    if message not in _given:
        _given.add(message)
        logger.warning("lockstep: %s", message)


def forget_notices() -> None:
    """Let every notice be given again, as in a new process."""
    _given.clear()


def listed(items: Iterable[object]) -> str:
    """Join `items` for a message, cutting a long list short."""
    words = [str(item) for item in items]
    if len(words) > _MOST_LISTED:
        return f"{', '.join(words[:_MOST_LISTED])} and {len(words) - _MOST_LISTED} more"
    return ", ".join(words)


def ranks_phrase(ranks: Iterable[int]) -> str:
    """'rank 1' or 'ranks 1, 3'."""
    ranks = list(ranks)
    return f"rank{'s' * (len(ranks) != 1)} {listed(ranks)}"
