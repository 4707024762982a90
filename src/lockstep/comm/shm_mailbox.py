"""How ranks on one host tell each other of their operations, with no thread and no bound on them.

Each rank writes a chain of notes in its own file, one for each operation, and posts a semaphore for
each peer. A note says where the operation's data is. Both stay until every peer has released them.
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
_NOTE_BYTES = 4 * SEMAPHORE_BYTES


class _Header(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("next", "data", "signature", "worker")]


class Note:
    """One rank's entry for one operation. Its semaphores are back at zero when that is over."""

    def __init__(self, file: File, offset: int) -> None:
        address = file.address(offset)
        self.file, self.offset = file, offset
        self.header = _Header.from_address(address)
        self.released, self.unclaimed, self.done = (
            Semaphore(address + index * SEMAPHORE_BYTES) for index in (1, 2, 3)
        )


class Ticket:
    """This rank's record of one operation."""

    def __init__(self, number: int, note: Note, size: int, rank: int) -> None:
        self.number = number
        self.note = note
        self.notes = {rank: note}  # The ranks', as far as they have been read.
        self.readers = size - 1  # Peers that have not released the note.
        self.block: tuple[int, int, bool] | None = None  # What to free once they have.
        self.tensor: torch.Tensor | None = None  # Held so that its block is not lent again.


class _Peer:
    """Where this rank stands in another's chain."""

    def __init__(self, handle: Handle, first: int, reader: int) -> None:
        self.file = File.open(handle)
        self.process = psutil.Process(handle.pid)
        self.written = Semaphore(self.file.address(reader * SEMAPHORE_BYTES))
        self.read = 0
        self._next = first
        self._notes: dict[int, Note] = {}

    def advance(self) -> Note:
        note = self._notes.get(self._next)
        if note is None:
            note = self._notes[self._next] = Note(self.file, self._next)
        self._next = note.header.next
        self.read += 1
        return note

    def lives(self) -> bool:
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class Mailbox:
    """The notes of all ranks. Making one is local; `connect` takes every rank's `invitation`."""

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
        self._open: dict[int, Ticket] = {}
        self._closed: collections.deque[Ticket] = collections.deque()
        self._spare: list[Note] = []
        self._next = self._blank()
        self.invitation = self.arena.handle, self._next.offset

    def connect(self, invitations: Sequence[tuple[Handle, int]]) -> None:
        """Open the peers' files."""
        for rank, (handle, first) in enumerate(invitations):
            if rank != self._rank:
                self._peers[rank] = _Peer(handle, first, self._rank)

    def draft(self) -> Ticket:
        """The next operation's ticket, to fill in and `publish`."""
        if os.getpid() != self.arena.handle.pid:
            raise LockstepError(
                "a forked process cannot take part in its parent's training. Run backward and "
                "the optimizer's step in the rank itself, or work on a copy of `model.module`."
            )
        self._reclaim()
        return Ticket(self._count, self._next, self._size, self._rank)

    def publish(self, ticket: Ticket, signature: int, data: int) -> None:
        """Tell the peers that this rank's data is at the offset `data`."""
        self._next = self._blank()
        header = ticket.note.header
        header.next, header.data, header.signature = self._next.offset, data, signature
        header.worker = self._rank
        self._open[ticket.number] = ticket
        self._count += 1
        for semaphore in self._written:
            semaphore.post()

    def collect(self, ticket: Ticket) -> list[Note]:
        """Wait until every rank has published the operation, and return their notes."""
        if not self._read_up_to(ticket, None):
            with self._channel.waiting() as patience:
                self._read_up_to(ticket, patience)
        notes = [ticket.notes[rank] for rank in range(self._size)]
        signatures = [note.header.signature for note in notes]
        if signatures.count(signatures[0]) < self._size:
            ranks = self._channel.named(minority(signatures))
            message = (
                f"{ranks_phrase(ranks)} sent a tensor of another size or type, or for another "
                "purpose, than the rest. Every rank must run the same lockstep calls."
            )
            raise self._channel.fail(OutOfStepError(message, ranks))
        return notes

    def claim(self, note: Note) -> bool:
        """Try to become the one rank that does the work which `note` offers."""
        claimed = note.unclaimed.take()
        if claimed:
            note.header.worker = self._rank
        return claimed

    def complete(self, note: Note) -> None:
        """Tell every rank that the claimed work is done."""
        for _ in range(self._size):
            note.done.post()

    def await_work(self, notes: Sequence[Note]) -> None:
        """Wait until the work of all `notes` is done."""
        if unfinished := [note for note in notes if not note.done.take()]:
            with self._channel.waiting() as patience:
                for note in unfinished:
                    while not self._nap(note.done, note.header.worker, patience):
                        pass

    def close(self, ticket: Ticket) -> None:
        """This rank has no more use for the operation's notes and data."""
        for rank in self._peers:
            ticket.notes[rank].released.post()
        ticket.tensor = None
        self._closed.append(self._open.pop(ticket.number))

    def _read_up_to(self, ticket: Ticket, patience: Callable[[], timedelta] | None) -> bool:
        for rank, peer in self._peers.items():
            while peer.read <= ticket.number:
                if peer.written.take() or (patience and self._nap(peer.written, rank, patience)):
                    notes = self._open[peer.read].notes
                    notes[rank] = peer.advance()
                elif not patience:
                    return False
        return True

    def _nap(self, semaphore: Semaphore, rank: int, patience: Callable[[], timedelta]) -> bool:
        """Try for a short while to take a semaphore that `rank` is to post."""
        if semaphore.take_within(_NAP_SECONDS):
            return True
        self._channel.check()
        # Work on this rank's note bears its number until the claimant has signed.
        if rank != self._rank and not self._peers[rank].lives():
            if semaphore.take():  # It did its part before it left.
                return True
            raise RuntimeError(f"process {self._peers[rank].process.pid} has ended")
        if patience().total_seconds() < 0.005:
            raise RuntimeError("timed out on shared memory")
        return False

    def _blank(self) -> Note:
        if self._spare:
            return self._spare.pop()
        note = Note(self.arena, self.arena.allocate(_NOTE_BYTES))
        for semaphore in (note.released, note.unclaimed, note.done):
            semaphore.create()
        return note

    def _reclaim(self) -> None:
        """Free what all peers have released, oldest first."""
        self.arena.sweep()
        closed, misses = self._closed, 0
        while misses < min(len(closed), 2):
            ticket = closed.popleft()
            while ticket.readers and ticket.note.released.take():
                ticket.readers -= 1
            if ticket.readers:  # To the back: a peer may wait for this one much later.
                closed.append(ticket)
                misses += 1
                continue
            self._spare.append(ticket.note)
            if ticket.block:
                self.arena.free(*ticket.block)
