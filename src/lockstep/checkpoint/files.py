"""A checkpoint's data files, kept open: on a shared file system, opening is the slow part."""

import collections
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

from lockstep.checkpoint import directory
from lockstep.checkpoint.manifest import RESTORE
from lockstep.comm import descriptors
from lockstep.errors import DamagedCheckpointError


class DataFiles:
    """Making one checks that every file is there, and of the right size.

    Each is opened once, unless there are more than the process may have open.
    """

    def __init__(self, folder: Path, token: str, sizes: Mapping[str, int]) -> None:
        self._folder, self._token, self._sizes = folder, token, sizes
        self._open: collections.OrderedDict[int, int] = collections.OrderedDict()
        self._most = max(descriptors.room(len(sizes)), 1)
        self.close = weakref.finalize(self, _close, self._open)
        self.are_all_open = self._most >= len(sizes)  # Then several threads may read.
        for rank in sizes:
            self._descriptor(int(rank))

    def path(self, rank: int) -> Path:
        # Only the last component counts, so that no manifest can point out of its directory.
        return self._folder / Path(directory.data_name(self._token, rank)).name

    def read_into(self, buffer: memoryview, rank: int, start: int) -> int:
        """Fill `buffer` from the file of `rank`. Returns how many bytes there were."""
        return os.preadv(self._descriptor(rank), [buffer], start)

    def _descriptor(self, rank: int) -> int:
        if rank in self._open:
            self._open.move_to_end(rank)
            return self._open[rank]
        if len(self._open) >= self._most:
            os.close(self._open.popitem(last=False)[1])
        try:
            descriptor = os.open(file := self.path(rank), os.O_RDONLY)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{file} is missing. {RESTORE}") from None
        if (found := os.fstat(descriptor).st_size) != (size := self._sizes[str(rank)]):
            os.close(descriptor)
            raise DamagedCheckpointError(f"{file} has {found} bytes in place of {size}. {RESTORE}")
        self._open[rank] = descriptor
        return descriptor


def _close(opened: dict[int, int]) -> None:
    while opened:
        os.close(opened.popitem()[1])
