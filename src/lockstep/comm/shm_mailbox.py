"""How ranks on one host tell each other of their operations, with no thread and no bound on them.

Each rank writes a linked list of messages in its own file, one for each operation, and posts a
semaphore for each peer. A message says where the operation's data is. Both stay until every peer
has released them.
"""

import collections
import ctypes
import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import psutil
import torch

from lockstep.comm.channel import Channel, minority
from lockstep.comm.shm_memory import SEMAPHORE_BYTES, Arena, File, Handle, Semaphore
from lockstep.errors import LockstepError, OutOfStepError, ranks_phrase

_NAP_SECONDS = 0.05  # How long a wait sleeps before it looks whether the peer still lives.
_MESSAGE_BYTES = 4 * SEMAPHORE_BYTES


class _Header(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("next", "data", "signature", "worker")]


class Message:
    """One rank's entry for one operation. Its semaphores are back at zero when that is over."""

    def __init__(self, file: File, offset: int) -> None:
        address = file.address(offset)
        self.file, self.offset = file, offset
        self.header = _Header.from_address(address)
        self.released, self.work_available, self.done = (
            Semaphore(address + index * SEMAPHORE_BYTES) for index in (1, 2, 3)
        )


class Request:
    """This rank's record of one operation."""

    def __init__(self, number: int, message: Message, size: int, rank: int) -> None:
        self.number = number
        self.message = message
        self.messages = {rank: message}  # The ranks', as far as they have been read.
        self.readers = size - 1  # Peers that have not released the message.
        self.block: tuple[int, int, bool] | None = None  # What to free once they have.
        self.tensor: torch.Tensor | None = None  # Held so that its block is not lent again.


class _Peer:
    """Where this rank stands in another's list of messages."""

    def __init__(self, handle: Handle, first: int, reader: int) -> None:
        self.file = File.open(handle)
        self.process = psutil.Process(handle.pid)
        self.written = Semaphore(self.file.address(reader * SEMAPHORE_BYTES))
        self.read = 0
        self._next = first
        self._messages: dict[int, Message] = {}

    def advance(self) -> Message:
        message = self._messages.get(self._next)
        if message is None:
            message = self._messages[self._next] = Message(self.file, self._next)
        self._next = message.header.next
        self.read += 1
        return message

    def lives(self) -> bool:
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class Mailbox:
    """The messages of all ranks. Making one is local."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._rank, self._size = channel.rank, channel.size
        self.arena = Arena()
        start = self.arena.address(self.arena.allocate(self._size * SEMAPHORE_BYTES))
        others = (rank for rank in range(self._size) if rank != self._rank)
        self._written = [Semaphore(start + rank * SEMAPHORE_BYTES) for rank in others]
        for semaphore in self._written:
            semaphore.create()
        self._peers: dict[int, _Peer] = {}
        self._count = 0
        self._open: dict[int, Request] = {}
        self._closed: collections.deque[Request] = collections.deque()
        self._spare: list[Message] = []
        self._next = self._blank()
        self.first_offset = self._next.offset

    def connect(self, endpoints: Sequence[tuple[Handle, int]]) -> None:
        """Open the peers' files, given each rank's `arena.handle` and `first_offset`."""
        for rank, (handle, first) in enumerate(endpoints):
            if rank != self._rank:
                self._peers[rank] = _Peer(handle, first, self._rank)

    def new_request(self) -> Request:
        """The next operation's request, to fill in and `publish`."""
        if os.getpid() != self.arena.handle.pid:
            raise LockstepError(
                "a forked process cannot take part in its parent's training. Run backward and "
                "the optimizer's step in the rank itself, or work on a copy of `model.module`."
            )
        self._reclaim()
        return Request(self._count, self._next, self._size, self._rank)

    def publish(self, request: Request, signature: int, data: int) -> None:
        """Tell the peers that this rank's data is at the offset `data`."""
        self._next = self._blank()
        header = request.message.header
        header.next, header.data, header.signature = self._next.offset, data, signature
        header.worker = self._rank
        self._open[request.number] = request
        self._count += 1
        for semaphore in self._written:
            semaphore.post()

    def collect(self, request: Request) -> list[Message]:
        """Wait until every rank has published the operation, and return their messages."""
        if not self._read_up_to(request, None):
            with self._channel.waiting() as patience:
                self._read_up_to(request, patience)
        messages = [request.messages[rank] for rank in range(self._size)]
        signatures = [message.header.signature for message in messages]
        if signatures.count(signatures[0]) < self._size:
            ranks = self._channel.named(minority(signatures))
            text = (
                f"{ranks_phrase(ranks)} sent a tensor of another size or type, or for another "
                "purpose, than the rest. Every rank must run the same lockstep calls."
            )
            raise self._channel.fail(OutOfStepError(text, ranks))
        return messages

    def take_work(self, message: Message) -> bool:
        """Try to become the one rank that does the work which `message` offers."""
        taken = message.work_available.take()
        if taken:
            message.header.worker = self._rank
        return taken

    def complete(self, message: Message) -> None:
        """Tell every rank that the work from `take_work` is done."""
        for _ in range(self._size):
            message.done.post()

    def await_work(self, messages: Sequence[Message]) -> None:
        """Wait until the work of all `messages` is done."""
        if unfinished := [message for message in messages if not message.done.take()]:
            with self._channel.waiting() as patience:
                for message in unfinished:
                    while not self._nap(message.done, message.header.worker, patience):
                        pass

    def close(self, request: Request) -> None:
        """This rank has no more use for the operation's messages and data."""
        for rank in self._peers:
            request.messages[rank].released.post()
        request.tensor = None
        self._closed.append(self._open.pop(request.number))

    def _read_up_to(self, request: Request, patience: Callable[[], timedelta] | None) -> bool:
        for rank, peer in self._peers.items():
            while peer.read <= request.number:
                if peer.written.take() or (patience and self._nap(peer.written, rank, patience)):
                    messages = self._open[peer.read].messages
                    messages[rank] = peer.advance()
                elif not patience:
                    return False
        return True

    def _nap(self, semaphore: Semaphore, rank: int, patience: Callable[[], timedelta]) -> bool:
        """Try for a short while to take a semaphore that `rank` is to post."""
        if semaphore.take_within(_NAP_SECONDS):
            return True
        self._channel.check()
        # `header.worker` names a message's writer until the rank that took the work overwrites it.
        if rank != self._rank and not self._peers[rank].lives():
            if semaphore.take():  # It did its part before it left.
                return True
            raise RuntimeError(f"process {self._peers[rank].process.pid} has ended")
        if patience().total_seconds() < 0.005:
            raise RuntimeError("timed out on shared memory")
        return False

    def _blank(self) -> Message:
        if self._spare:
            return self._spare.pop()
        message = Message(self.arena, self.arena.allocate(_MESSAGE_BYTES))
        for semaphore in (message.released, message.work_available, message.done):
            semaphore.create()
        return message

    def _reclaim(self) -> None:
        """Free what all peers have released, oldest first."""
        self.arena.sweep()
        closed, misses = self._closed, 0
        while misses < min(len(closed), 2):
            request = closed.popleft()
            while request.readers and request.message.released.take():
                request.readers -= 1
            if request.readers:  # To the back: a peer may wait for this one much later.
                closed.append(request)
                misses += 1
                continue
            self._spare.append(request.message)
            if request.block:
                self.arena.free(*request.block)
