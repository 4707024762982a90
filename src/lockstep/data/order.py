"""An epoch's order as a function of the position, so that no list of samples is ever made."""

import numpy as np
from numpy.typing import NDArray

from lockstep.comm.channel import checksum

_ROUNDS = 8
_LEAST_HALF_BITS = 3  # A smaller network reaches too few of a tiny dataset's orders.
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def shuffled(positions: NDArray[np.int64], length: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The samples at these positions of a pseudorandom permutation of `range(length)`.

    A Feistel network permutes the numbers of enough bits. A result that is too large goes through
    it again, which leaves a permutation of those that are not. Checkpoints rely on this very order.
    """
    half = max(_LEAST_HALF_BITS, -(-(length - 1).bit_length() // 2))
    keys = [np.uint64(checksum("order", seed, epoch, number)) for number in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], np.uint64(half), keys)
        pending = pending[values[pending] >= length]
    return values.astype(np.int64)


def _feistel(
    values: NDArray[np.uint64], half: np.uint64, keys: list[np.uint64]
) -> NDArray[np.uint64]:
    left, right = values >> half, values & np.uint64((1 << int(half)) - 1)
    for key in keys:
        mixed = (right ^ key) * _MIXERS[0]
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _MIXERS[1]
        left, right = right, left ^ (mixed >> (np.uint64(64) - half))
    return (left << half) | right
