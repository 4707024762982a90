"""`lockstep.ElasticLoader`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lockstep import _signals
from lockstep._numbers import whole_number
from lockstep.comm.channel import resolve_group
from lockstep.data import order
from lockstep.data.fetching import Microbatches, Request, start_worker, unchanged
from lockstep.data.step import Step

_OURS = ("batch_size", "sampler", "batch_sampler", "generator")
_SAMPLES_AT_ONCE = 4096  # Whose places are worked out together.


class _Layout(NamedTuple):
    """The rest of one epoch, as one rank sees it."""

    length: int
    size: int
    microbatches: int
    shuffle: bool
    drop_last: bool
    seed: int
    epoch: int
    position: int
    rank: int
    ranks: int

    @property
    def starts(self) -> range:
        """The position of each step's first sample."""
        width = self.size * self.microbatches
        return range(self.position, self.length - self.drop_last * (width - 1), width)

    def firsts(self, start: int) -> range:
        """The position of the first sample of each micro-batch of the step at `start`."""
        return range(start, min(start + self.size * self.microbatches, self.length), self.size)

    def requests(self, firsts: list[int]) -> Iterator[Request]:
        """For the micro-batches that begin at these positions."""
        positions = np.add.outer(np.array(firsts, dtype=np.int64), np.arange(self.size)).ravel()
        samples = positions[positions < self.length]  # Only the very last can be short.
        if self.shuffle:
            samples = order.shuffled(samples, self.length, self.seed, self.epoch)
        for at in range(0, len(samples), self.size):
            yield Request(self.seed, self.epoch, samples[at : at + self.size].tolist())


class _Sampler:
    """Gives the `DataLoader` this rank's share of each step."""

    layout: _Layout

    def __iter__(self) -> Iterator[Request]:
        layout = self.layout
        together = max(1, _SAMPLES_AT_ONCE * layout.ranks // (layout.size * layout.microbatches))
        for at in range(0, len(layout.starts), together):
            steps = map(layout.firsts, layout.starts[at : at + together])
            yield from layout.requests(
                [p for each in steps for p in each[layout.rank :: layout.ranks]]
            )


class ElasticLoader:
    """Loads a dataset in steps that are the same on any number of ranks, and can resume on another.

    Iterating gives the rest of the epoch: for each step, a sequence to pass to `accumulate()`. The
    next iteration is the next epoch. The order, and the random numbers of torch, NumPy and `random`
    inside `dataset[i]`, depend only on the seed, the epoch and the sample.

    Args:
        dataset: A map-style dataset, the same on every rank.
        microbatch_size: The samples in a micro-batch. An epoch's last one may have fewer.
        microbatches: The micro-batches in a step, over all ranks. A rank loads only its share.
        shuffle: Whether each epoch has an order of its own.
        seed: Of the order and of the samples' random numbers. The same on every rank.
        drop_last: Whether to leave out an epoch's last step, if it is short.
        **options: For torch's `DataLoader`, such as `num_workers`, `collate_fn` or `pin_memory`.

    Attributes:
        epoch: How many epochs have been iterated to their end.
    """

    def __init__(
        self,
        dataset: Any,
        microbatch_size: int,
        microbatches: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        _check(dataset, options)
        self.dataset, self.shuffle, self.drop_last = dataset, bool(shuffle), bool(drop_last)
        self.microbatch_size = whole_number("microbatch_size", microbatch_size, least=1)
        self.microbatches = whole_number("microbatches", microbatches, least=1)
        self.seed = whole_number("seed", seed, least=0)
        self.epoch = self._position = 0
        if not len(self):
            raise ValueError(
                f"the dataset's {len(dataset)} samples make no step. Give it more"
                + ", or pass drop_last=False." * self.drop_last
            )
        self._source = Microbatches(dataset, options.pop("collate_fn", None) or default_collate)
        self._sampler = _Sampler()
        self._step: Step | None = None  # The last that was handed out.
        self._loader: DataLoader[Any] = DataLoader(
            self._source,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            collate_fn=unchanged,
            worker_init_fn=functools.partial(
                start_worker, _signals.deferring(), options.pop("worker_init_fn", None)
            ),
            generator=torch.Generator(),  # Else each epoch would draw from the one of dropout.
            **options,
        )

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        steps, rest = divmod(len(self.dataset), self.microbatch_size * self.microbatches)
        return steps + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Step]:
        while True:
            layout, arrivals = self._start()
            for start in layout.starts:
                firsts = layout.firsts(start)
                place = f"sample {start} of {layout.length}"
                origin = f"epoch {layout.epoch} at {place}, with seed {layout.seed}"
                share = range(layout.rank, len(firsts), layout.ranks)
                load = functools.partial(self._load, layout, firsts)
                self._position = firsts.stop
                self._step = step = Step(origin, len(firsts), share, arrivals, load)
                yield step
                if self._step is not step:  # A load, or another iteration, has moved the position.
                    break
                step.detach(drain=True)
            else:
                self.epoch, self._position, self._step = self.epoch + 1, 0, None
                return

    def state_dict(self) -> dict[str, int]:
        """The position after the last step that was handed out. It is the same on all ranks."""
        place = {"epoch": self.epoch, "position": self._position, "length": len(self.dataset)}
        return place | {"seed": self.seed, "shuffle": self.shuffle}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on from `state`, with its seed. The sizes of steps may have changed."""
        for name, own in (("length", len(self.dataset)), ("shuffle", self.shuffle)):
            if state[name] != own:
                raise ValueError(
                    f"the loader's {name} was {state[name]} and is now {own}, so its position has "
                    "no meaning. Build it as it was, or leave it out of what is loaded."
                )
        self.seed, self.epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._let_go()

    def _start(self) -> tuple[_Layout, Iterator[Any]]:
        self._let_go()
        group = resolve_group(None)
        self._sampler.layout = layout = _Layout(
            *(
                len(self.dataset),
                self.microbatch_size,
                self.microbatches,
                self.shuffle,
                self.drop_last,
            ),
            *(self.seed, self.epoch, self._position),
            *((0, 1) if group is None else (group.rank(), group.size())),
        )
        return layout, iter(self._loader if layout.starts else ())

    def _let_go(self) -> None:
        if self._step is not None:
            self._step.detach(drain=False)
        self._step = None

    def _load(self, layout: _Layout, firsts: range, index: int) -> Any:
        return self._source[next(layout.requests([firsts[index]]))]


def _check(dataset: Any, options: Mapping[str, Any]) -> None:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not is_indexed:
        raise TypeError(
            f"ElasticLoader needs a map-style dataset, with __len__ and __getitem__, but got a "
            f"{type(dataset).__name__}. For an iterable dataset use torchdata's "
            "StatefulDataLoader, which resumes on the same number of ranks."
        )
    for name in _OURS:
        if name in options:
            raise ValueError(
                f"ElasticLoader takes no {name}: it chooses the samples itself, by "
                "microbatch_size, microbatches, shuffle and seed."
            )
    if not options.get("in_order", True):
        raise ValueError("ElasticLoader cannot take in_order=False: steps would depend on timing.")
