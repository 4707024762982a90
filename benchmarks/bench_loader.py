"""`ElasticLoader` beside torch's `DataLoader`, with the same workers."""

import itertools
import time
from collections.abc import Iterator

import torch
from harness import Table, interleave
from torch.utils.data import DataLoader

import lockstep

SIZE, MICROBATCHES = 8, 8


class Tokens:
    """The cheapest kind of sample: a slice."""

    def __init__(self, length: int) -> None:
        self.length, self.text = length, torch.arange(1 << 16)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.text[index % 1000 :][:1024]


class Images(Tokens):
    """A random crop, a flip and a normalization."""

    def __getitem__(self, index: int) -> torch.Tensor:
        image = torch.full((3, 256, 256), index % 256, dtype=torch.uint8)
        top, left = torch.randint(32, (2,)).tolist()
        return (image[:, top : top + 224, left : left + 224].flip(2) / 255 - 0.5) / 0.25


def row(dataset: Tokens, workers: int) -> list[str | float]:
    ours = lockstep.ElasticLoader(dataset, SIZE, MICROBATCHES, num_workers=workers)
    theirs = DataLoader(dataset, SIZE, shuffle=True, num_workers=workers)
    epochs = {
        "ours": lambda: sum(map(len, itertools.chain.from_iterable(ours))),
        "theirs": lambda: sum(map(len, theirs)),
    }
    times = interleave(epochs, torch.device("cpu"), rounds=5, calls=1)
    each = [1e3 * time.total / len(dataset) for time in times.values()]
    return [f"{type(dataset).__name__}, {workers} workers", *each, each[0] / each[1]]


def resuming(position: int) -> list[str | float]:
    loader = lockstep.ElasticLoader(Tokens(10**9), SIZE, MICROBATCHES)
    began = time.perf_counter()
    loader.load_state_dict(loader.state_dict() | {"position": position})
    list(next(iter(loader)))
    return [f"{position:,}", 1e3 * (time.perf_counter() - began)]


def run(device: torch.device) -> Iterator[Table]:
    torch.set_num_threads(1)
    rows = [
        row(dataset, workers) for dataset in (Tokens(16384), Images(2048)) for workers in (0, 2)
    ]
    yield Table("An epoch", ["", "ElasticLoader, us a sample", "DataLoader", "ratio"], rows)
    rows = [resuming(position) for position in (0, 999_000_000)]
    yield Table("From a load to the first step, of a billion samples", ["position", "ms"], rows)
