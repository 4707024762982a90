"""Memory that the ranks of one Linux host share, and the semaphores that live in it.

Each rank has one `memfd`: a sparse file with no name, which `/dev/shm` does not limit and which the
kernel frees with its last user. Peers open it through `/proc`, which admits only the same user.
"""

import collections
import ctypes
import mmap
import os
import time
import weakref
from typing import NamedTuple

import torch

from lockstep.errors import LockstepError

SEMAPHORE_BYTES = 64  # A `sem_t` takes 32; the rest keeps it a cache line from its neighbours.
_FIRST_SEGMENT_BITS = 20
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_quick = ctypes.PyDLL(None)  # Keeps the GIL, for calls that cannot block.
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.mmap.argtypes, _libc.mmap.restype = [_address, _size, _int, _int, _int, _size], _address
_libc.munmap.argtypes = [_address, _size]
_libc.madvise.argtypes = [_address, _size, _int]
_Timespec = ctypes.c_long * 2


class Semaphore:
    """A POSIX semaphore. What was written before `post` can be read after the matching `take`."""

    def __init__(self, address: int) -> None:
        self._pointer = ctypes.c_void_p(address)

    def create(self) -> None:
        """Set it up for all processes, at zero."""
        if _libc.sem_init(self._pointer, 1, 0):
            raise _os_error("sem_init")

    def post(self) -> None:
        """Add one."""
        _quick.sem_post(self._pointer)

    def take(self) -> bool:
        """Subtract one, unless it is zero."""
        return not _quick.sem_trywait(self._pointer)

    def take_within(self, seconds: float) -> bool:
        """Sleep until one can be subtracted. A signal ends the sleep early."""
        deadline = _Timespec(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _libc.sem_timedwait(self._pointer, deadline)


class Handle(NamedTuple):
    """What a peer needs to open a rank's file."""

    pid: int
    descriptor: int
    identity: tuple[int, int]


class _Segment:
    """A mapped part of a file. It is unmapped when the last tensor on it goes."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, start)
        if address == ctypes.c_void_p(-1).value:
            raise _os_error("mmap")
        self.start, self.size, self.address = start, size, address
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def window(self, offset: int, nbytes: int) -> ctypes.Array[ctypes.c_char]:
        window = (ctypes.c_char * nbytes).from_address(self.address + offset - self.start)
        window.segment = self  # type: ignore[attr-defined]
        return window


class File:
    """A rank's shared file, mapped on demand in segments that double in size."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._segments: dict[int, _Segment] = {}
        self._typed: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def open(cls, handle: Handle) -> "File":
        """A peer's file."""
        path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
        if _identity(path) != handle.identity:
            raise OSError(f"{path} is another file: /proc shows another process table")
        return cls(os.open(path, os.O_RDWR))

    def address(self, offset: int) -> int:
        """Where the byte at `offset` is in this process."""
        segment = self._segment(offset)
        return segment.address + offset - segment.start

    def tensor(self, offset: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """The elements at `offset`."""
        segment = self._segment(offset)
        whole = self._typed.get((segment.start, dtype))
        if whole is None:
            with torch.inference_mode(False):
                whole = torch.frombuffer(segment.window(segment.start, segment.size), dtype=dtype)
            self._typed[segment.start, dtype] = whole
        return whole.as_strided((numel,), (1,), (offset - segment.start) // dtype.itemsize)

    def _segment(self, offset: int) -> _Segment:
        index = (offset >> _FIRST_SEGMENT_BITS).bit_length()
        if index not in self._segments:
            end = _segment_end(offset)
            start = end // 2 if index else 0
            self._segments[index] = _Segment(self._descriptor, start, end - start)
        return self._segments[index]


class Arena(File):
    """This rank's own file, which it hands out in blocks. Only pages in use take memory."""

    def __init__(self) -> None:
        super().__init__(_new_file())
        os.fchmod(self._descriptor, 0o600)
        self.handle = Handle(os.getpid(), self._descriptor, _identity(self._descriptor))
        self._end = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._dropped: list[tuple[int, int]] = []

    def allocate(self, nbytes: int) -> int:
        """The offset of a block, which lies within one segment."""
        size = _block_size(nbytes)
        if self._free[size]:
            return self._free[size].pop()
        offset = self._end + -self._end % min(size & -size, mmap.PAGESIZE)
        while offset + size > _segment_end(offset):
            offset = _segment_end(offset)
        try:
            os.ftruncate(self._descriptor, _segment_end(offset))
        except OSError as error:
            raise _os_error("ftruncate", error.errno) from error
        self._end = offset + size
        return offset

    def free(self, offset: int, nbytes: int, keep_pages: bool) -> None:
        """Take a block back. Kept pages save the next user a fault for each."""
        size = _block_size(nbytes)
        if not keep_pages and size % mmap.PAGESIZE == 0:
            _libc.madvise(self.address(offset), size, mmap.MADV_REMOVE)
        self._free[size].append(offset)

    def lend(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """A tensor with a block of its own, which `sweep` takes back once the tensor has gone."""
        self.sweep()
        nbytes = numel * dtype.itemsize
        offset = self.allocate(nbytes)
        window = self._segment(offset).window(offset, nbytes)
        # Not freed here: this also runs in forked children, and after a peer was promised the data.
        weakref.finalize(window, self._dropped.append, (offset, nbytes)).atexit = False
        return torch.frombuffer(window, dtype=dtype)

    def sweep(self) -> None:
        """Free the blocks of tensors that have gone."""
        while self._dropped:
            self.free(*self._dropped.pop(), keep_pages=False)

    def locate(self, tensor: torch.Tensor) -> int | None:
        """The offset of `tensor`, if it is in this file."""
        address = tensor.data_ptr()
        for segment in self._segments.values():
            if 0 <= address - segment.address < segment.size:
                return segment.start + address - segment.address
        return None


def _segment_end(offset: int) -> int:
    return 1 << max(offset.bit_length(), _FIRST_SEGMENT_BITS)


def _block_size(nbytes: int) -> int:
    """Eight sizes to each doubling, so that blocks are found again and waste little."""
    step = 1 << max(nbytes.bit_length() - 4, 6)
    return nbytes + -nbytes % step


def _identity(file: str | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _new_file() -> int:
    # conda's Pythons are built against a libc so old that they have no `os.memfd_create`.
    descriptor: int = _libc.memfd_create(b"lockstep", _MFD_CLOEXEC)
    if descriptor < 0:
        raise _os_error("memfd_create")
    return descriptor


def _os_error(call: str, number: int | None = None) -> LockstepError:
    return LockstepError(
        f"shared memory cannot be had ({call}: {os.strerror(number or ctypes.get_errno())}). Raise "
        "the limits that `ulimit -v` and `ulimit -f` show, or set LOCKSTEP_TRANSPORT=gloo."
    )
