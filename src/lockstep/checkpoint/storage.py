"""Reading a checkpoint's tensors, as a storage back end of `torch.distributed.checkpoint`."""

import collections
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lockstep.checkpoint import directory, manifest
from lockstep.checkpoint.manifest import RESTORE, Chunk
from lockstep.checkpoint.parts import Shape, block
from lockstep.checkpoint.values import dtype_named
from lockstep.errors import CheckpointError


class Reader(dcp.StorageReader):
    """Lets `torch.distributed.checkpoint.load` read the tensors that all ranks agreed on.

    Their keys are the entry's name and the tensor's, joined by a dot: `model.head.weight`.
    """

    def __init__(self, path: str | os.PathLike[str], tick: Callable[[], None] = lambda: None):
        self._tick = tick
        self.reset(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self.path = Path(checkpoint_id)
            self.manifest, self.checksum = directory.find(self.path)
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
        return tuple(stored["shape"]), dtype_named(stored["dtype"])

    def same(self, first: int, second: int) -> bool:
        """Whether two stored tensors of one shape hold the same bits."""
        if first == second:
            return True
        if self.form(first) != self.form(second):
            return False
        for index, chunk in enumerate(map(Chunk._make, self.manifest["tensors"][first]["chunks"])):
            other = self._chunk(first, index)
            self.fill(second, [(tuple(chunk.offsets), other)])
            if manifest.checksum(other.view(-1).view(torch.uint8).numpy()) != chunk.checksum:
                return False
        return True

    def verify(self, share: int, shares: int) -> None:
        """Check every file's size, and the checksums of one of `shares` equal shares."""
        for rank, size in self.manifest["files"].items():
            file = self._file(int(rank))
            if not file.is_file():
                raise CheckpointError(f"{file} is missing. {RESTORE}")
            if (found := file.stat().st_size) != size:
                raise CheckpointError(f"{file} has {found} bytes in place of {size}. {RESTORE}")
        tensors = enumerate(self.manifest["tensors"])
        chunks = [(n, i) for n, stored in tensors for i in range(len(stored["chunks"]))]
        for number, index in chunks[share::shares]:
            self._chunk(number, index)

    @torch.no_grad()
    def fill(self, number: int, targets: Sequence[tuple[Shape, Tensor]]) -> None:
        """Fill tensors with the boxes of a stored one that begin at the given offsets."""
        targets = [(offsets, target) for offsets, target in targets if target.numel()]
        wanted = [ChunkStorageMetadata(torch.Size(at), target.shape) for at, target in targets]
        items = create_read_items_for_chunk_list("", self._metadata(number), wanted)
        for item, values in self._serve(number, items):
            _, target = targets[item.dest_index.index or 0]
            block(target, item.dest_offsets, item.lengths).copy_(values)

    def _serve(self, number: int, items: Sequence[Any]) -> Iterator[tuple[Any, Tensor]]:
        by_chunk = collections.defaultdict(list)
        for item in items:
            by_chunk[item.storage_index.index].append(item)
        for index in sorted(by_chunk):
            values = self._chunk(number, index)
            for item in by_chunk[index]:
                yield item, block(values, item.storage_offsets, item.lengths)

    def _metadata(self, number: int) -> dcp.TensorStorageMetadata:
        shape, dtype = self.form(number)
        chunks = map(Chunk._make, self.manifest["tensors"][number]["chunks"])
        boxes = [ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in chunks]
        return dcp.TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), boxes)

    def _chunk(self, number: int, index: int) -> Tensor:
        self._tick()
        chunk = Chunk(*self.manifest["tensors"][number]["chunks"][index])
        _, dtype = self.form(number)
        raw = torch.empty(math.prod(chunk.sizes) * dtype.itemsize, dtype=torch.uint8, device="cpu")
        file = self._file(chunk.file)
        with file.open("rb") as stream:
            stream.seek(chunk.start)
            count = stream.readinto(raw.numpy().data)
        if count != len(raw) or manifest.checksum(raw.numpy()) != chunk.checksum:
            raise CheckpointError(
                f"{file} is damaged: {self._names[number]!r}, at byte {chunk.start}, does not "
                f"match its checksum. {RESTORE}"
            )
        return raw.view(dtype).view(chunk.sizes)

    def _file(self, rank: int) -> Path:
        # Only the last component counts, so that no manifest can point out of its directory.
        return self.path / Path(directory.data_name(self.manifest["token"], rank)).name

    # The rest of torch's interface

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        self._numbers = {
            f"{entry}.{name}": variants[0]["is"]
            for entry, name, variants in self._listed()
            if len(variants) == 1 and not entry.startswith(".")
        }
        return dcp.Metadata({key: self._metadata(number) for key, number in self._numbers.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        by_tensor = collections.defaultdict(list)
        for item in plan.items:
            by_tensor[self._numbers[item.storage_index.fqn]].append(item)
        for number, items in by_tensor.items():
            for item, values in self._serve(number, items):
                planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(values))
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
