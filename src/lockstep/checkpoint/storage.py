"""Reading a checkpoint's tensors, also as a storage back end of `torch.distributed.checkpoint`."""

import concurrent.futures
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties

from lockstep._values import dtype_named
from lockstep.checkpoint import directory, manifest
from lockstep.checkpoint.files import DataFiles
from lockstep.checkpoint.manifest import RESTORE, Chunk
from lockstep.checkpoint.parts import Shape, block
from lockstep.errors import DamagedCheckpointError

_THREADS = 8


class Reader(dcp.StorageReader):
    """Lets `torch.distributed.checkpoint.load` read the tensors that all ranks agreed on.

    Their keys are the entry's name and the tensor's, joined by a dot: `model.head.weight`.

    Args:
        path: A checkpoint's directory.
        tick: Is called now and then while it reads, with the bytes read since the last call.
    """

    def __init__(self, path: str | os.PathLike[str], tick: Callable[[int], object] = int) -> None:
        self._tick = tick
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.reset(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is None:
            return
        self.path = directory.locate(checkpoint_id)
        self.manifest, self.checksum = directory.find(self.path)
        while True:  # Once its files are open, a save that replaces this checkpoint does no harm.
            try:
                self.files = DataFiles(self.path, self.manifest["token"], self.manifest["files"])
                break
            except DamagedCheckpointError:
                seen, (self.manifest, self.checksum) = self.checksum, directory.find(self.path)
                if seen == self.checksum:
                    raise
        self._names = {
            variant["is"]: f"{entry}/{name}"
            for entry, name, variants in self._listed()
            for variant in variants
        }

    def _listed(self) -> Iterator[tuple[str, str, list[Any]]]:
        for entry, tables in self.manifest["entries"].items():
            for name, variants in tables["tensors"].items():
                yield entry, name, variants

    def form(self, number: int) -> tuple[Shape, torch.dtype]:
        """The shape and dtype of a stored tensor."""
        stored = self.manifest["tensors"][number]
        if stored["dtype"].startswith(
            "q"
        ):  # Without its scale, torch would crash on such a tensor.
            raise DamagedCheckpointError(f"{manifest.NAME} has a tensor of a quantized dtype.")
        return tuple(stored["shape"]), dtype_named(stored["dtype"])

    def whole(self, number: int) -> Tensor:
        """A stored tensor, in new host memory."""
        shape, dtype = self.form(number)
        self.fill(
            number, [((0,) * len(shape), tensor := torch.empty(shape, dtype=dtype, device="cpu"))]
        )
        return tensor

    def same(self, first: int, second: int) -> bool:
        """Whether two stored tensors of one shape hold the same bits."""
        if first == second:
            return True
        if self.form(first) != self.form(second):
            return False
        for chunk in self._chunks(first):
            other = torch.empty(chunk.sizes, dtype=self.form(first)[1], device="cpu")
            self.fill(second, [(tuple(chunk.offsets), other)])
            if manifest.checksum(other.view(-1).view(torch.uint8).numpy()) != chunk.checksum:
                return False
        return True

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check the checksums of one of `shares` equal shares."""
        numbers = range(len(self.manifest["tensors"]))
        everything = ((number, chunk) for number in numbers for chunk in self._chunks(number))
        chunks = list(itertools.islice(everything, share, None, shares))
        threads = min(_THREADS, os.cpu_count() or 1) if self.files.are_all_open else 1

        def check(own: list[tuple[int, Chunk]]) -> None:
            room = max((self._nbytes(*each) for each in own), default=0)
            buffer = torch.empty(room, dtype=torch.uint8, device="cpu")
            for number, chunk in own:
                self._read(number, chunk, buffer)

        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            list(pool.map(check, (chunks[first::threads] for first in range(threads))))

    @torch.no_grad()
    def fill(self, number: int, targets: Sequence[tuple[Shape, Tensor]]) -> None:
        """Fill tensors with the boxes of a stored one that begin at the given offsets."""
        targets = [(offsets, target) for offsets, target in targets if target.numel()]
        for chunk in self._chunks(number) if targets else ():
            values = None
            for offsets, target in targets:
                starts = list(map(max, offsets, chunk.offsets))
                stops = map(min, _add(offsets, target.shape), _add(chunk.offsets, chunk.sizes))
                if min(sizes := _subtract(stops, starts), default=1) > 0:
                    values = (
                        self._values(number, chunk, target.is_cuda) if values is None else values
                    )
                    source = block(values, _subtract(starts, chunk.offsets), sizes)
                    block(target, _subtract(starts, offsets), sizes).copy_(source)

    def _chunks(self, number: int) -> list[Chunk]:
        return manifest.chunks_of(self.manifest["tensors"][number])

    def _nbytes(self, number: int, chunk: Chunk) -> int:
        return math.prod(chunk.sizes) * self.form(number)[1].itemsize

    def _values(self, number: int, chunk: Chunk, for_gpu: bool = False) -> Tensor:
        """They are valid until the next call."""
        if len(self._buffer) < (nbytes := self._nbytes(number, chunk)):
            self._buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=for_gpu)
        return self._read(number, chunk, self._buffer).view(self.form(number)[1]).view(chunk.sizes)

    def _read(self, number: int, chunk: Chunk, buffer: Tensor) -> Tensor:
        raw = buffer[: self._nbytes(number, chunk)]
        self._tick(len(raw))
        count = self.files.read_into(data := raw.numpy().data, chunk.file, chunk.start)
        if count != len(raw) or manifest.checksum(data) != chunk.checksum:
            raise DamagedCheckpointError(
                f"{self.files.path(chunk.file)} is damaged: {self._names[number]!r}, at byte "
                f"{chunk.start}, does not match its checksum. {RESTORE}"
            )
        return raw

    # The rest of torch's interface

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        self._numbers = {
            f"{entry}.{name}": variants[0]["is"]
            for entry, name, variants in self._listed()
            if len(variants) == 1 and not entry.startswith(".")
        }
        return dcp.Metadata({key: self._metadata(number) for key, number in self._numbers.items()})

    def _metadata(self, number: int) -> dcp.TensorStorageMetadata:
        (shape, dtype), chunks = self.form(number), self._chunks(number)
        boxes = [ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in chunks]
        return dcp.TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), boxes)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        chunks_of = functools.lru_cache(1)(self._chunks)
        for item in plan.items:
            number = self._numbers[item.storage_index.fqn]
            values = self._values(number, chunks_of(number)[item.storage_index.index or 0])
            part = block(values, item.storage_offsets, item.lengths)
            planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(part))
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """Nothing to do: the manifest has been read."""

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return (Path(checkpoint_id) / manifest.NAME).is_file()


def _add(left: Iterable[int], right: Iterable[int]) -> list[int]:
    return list(map(operator.add, left, right))


def _subtract(left: Iterable[int], right: Iterable[int]) -> list[int]:
    return list(map(operator.sub, left, right))
