"""Loading one micro-batch, with random numbers that depend on nothing but its samples."""

import contextlib
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from lockstep import _signals
from lockstep._generators import kept
from lockstep.comm.channel import checksum


class Request(NamedTuple):
    seed: int
    epoch: int
    samples: list[int]


class Microbatches:
    """A dataset whose index is a `Request`. Its attributes are those of the user's dataset.

    That is for a `worker_init_fn`, which finds this object in `get_worker_info()`.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        vars(self).update(_source=dataset, _collate=collate)

    def __getitem__(self, request: Request) -> Any:
        seed, epoch, indices = request
        base, generator, samples = checksum("samples", seed, epoch), torch.default_generator, []
        with kept([generator]) if get_worker_info() is None else contextlib.nullcontext():
            for index in indices:
                own = xxhash.xxh3_64_intdigest(index.to_bytes(8, "little"), base)
                generator.manual_seed(own)
                np.random.seed(own >> 32)  # The low half would give it torch's numbers.
                random.seed(own)
                samples.append(self._source[index])
            return self._collate(samples)  # It goes on with the last sample's random numbers.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_source" not in vars(self):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)


def start_worker(deferring: Any, theirs: Callable[[int], None] | None, worker: int) -> None:
    """The `worker_init_fn`, around that of the user."""
    _signals.shield_worker(deferring)
    if theirs is not None:
        theirs(worker)


def unchanged(microbatch: Any) -> Any:
    return microbatch
