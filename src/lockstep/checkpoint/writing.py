"""The part of a save that touches the disk, and so may run in the background."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.checkpoint import directory, manifest
from lockstep.checkpoint.coordinator import Coordinator
from lockstep.checkpoint.directory import Draft
from lockstep.checkpoint.manifest import Chunk
from lockstep.checkpoint.plan import Plan, Task
from lockstep.checkpoint.staging import Stream
from lockstep.errors import CheckpointError, LockstepError

UNCHANGED = "Any earlier checkpoint there is unchanged."
_SYNC_BYTES = 1 << 28  # One long fsync at the end would look like a stuck rank.


class Write(NamedTuple):
    """What is left to do once a save has been planned. Only the first rank has the `plan`."""

    path: Path
    plan: Plan
    tasks: Sequence[Task]
    source: Stream
    finite: bool
    then: Callable[[], None] | None

    def run(self, coordinator: Coordinator) -> None:
        """Write and commit. A collective."""
        channel, is_first, draft = coordinator.channel, coordinator.rank == 0, Draft(self.path)
        try:
            with coordinator.disk_stage(UNCHANGED):
                if is_first:
                    draft.begin()
            folder, token = channel.broadcast((draft.folder, draft.token), 0)
            with coordinator.disk_stage(UNCHANGED):
                file = folder / directory.data_name(token, coordinator.rank)
                written = self._write(file, coordinator) if self.tasks else (0, [])
            reports = channel.gather(json.dumps(written).encode())
            with coordinator.disk_stage("The earlier checkpoint or this one is there, whole."):
                if is_first:
                    draft.commit(self._manifest(list(map(json.loads, reports)), token, coordinator))
                    draft.close()
                    if self.then is not None:
                        self.then()
        except CheckpointError:  # Every rank has stopped writing, so the space can be given back.
            with contextlib.suppress(LockstepError), coordinator.disk_stage():
                draft.close()
            raise
        finally:
            draft.unlock()

    def _write(self, file: Path, coordinator: Coordinator) -> tuple[int, list[tuple[int, Chunk]]]:
        """Write this rank's file. Returns its size, and each chunk with its tensor's number."""
        chunks, size, synced = [], 0, 0
        try:
            with file.open("xb") as out:
                for number, key, run in self.tasks:
                    for offsets, sizes, raw in self.source.chunks(key, run):
                        coordinator.tick()
                        out.write(data := raw.numpy().data)
                        place = coordinator.rank, size, manifest.checksum(data)
                        chunks.append((number, Chunk([*offsets], [*sizes], *place)))
                        size += len(raw)
                        if size - synced >= _SYNC_BYTES:
                            os.fsync(out.fileno())
                            synced = size
                out.flush()
                os.fsync(out.fileno())
        except OSError as error:
            shared = isinstance(error, FileNotFoundError)
            cure = "Save to a file system that all ranks share." if shared else ""
            message = f"writing {file} failed: {error.strerror}. {cure}"
            raise CheckpointError(message.strip()) from error
        return size, chunks

    def _manifest(
        self, reports: list[Any], token: str, coordinator: Coordinator
    ) -> manifest.Manifest:
        for _, chunks in reports:
            for number, chunk in chunks:
                self.plan.tensors[number]["chunks"].append(chunk)
        return {
            "token": token,
            "grid": coordinator.grid,
            "finite": self.finite,
            "files": {str(rank): size for rank, (size, _) in enumerate(reports) if size},
            "entries": self.plan.entries,
            "tensors": self.plan.tensors,
        }
