"""Tagged messages over one connection between each two ranks of a group.

A group's control channels share one such set, and its Gloo transports another. Gloo matches its own
collectives by the order of their calls, which differs between ranks when there are several users.
It matches sends with receives by tag, so each user has tags of its own, and uses only those.
"""

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Patience = Callable[[], timedelta]  # The time that is left.
_LENGTH = struct.Struct("<Q")
_UNUSED_TAG = 2**31 - 1


class Sockets(NamedTuple):
    """One tag's use of the connections. Failures are Gloo's `RuntimeError`s."""

    gloo: Any
    rank: int
    size: int
    tag: int = 0

    def receive(self, inboxes: Iterable[Tensor]) -> list[dist.Work]:
        """Start filling an inbox from each other rank."""
        return [self.gloo.recv([box], peer, self.tag) for peer, box in self._others(inboxes)]

    def send(self, outboxes: Iterable[Tensor]) -> list[dist.Work]:
        """Start sending each other rank its outbox."""
        return [self.gloo.send([box], peer, self.tag) for peer, box in self._others(outboxes)]

    def all_reduce_or(self, value: int, length: int, patience: Patience) -> int:
        """The OR of every rank's `value`, which fits `length` bytes."""
        inbox = bytearray(length)
        for source, target in self._hops():
            outbox = _as_tensor(bytearray(value.to_bytes(length, "little")))
            received = self.gloo.recv([_as_tensor(inbox)], source, self.tag)
            sent = self.gloo.send([outbox], target, self.tag)
            received.wait(patience())
            sent.wait(patience())
            value |= int.from_bytes(inbox, "little")
        return value

    def all_gather(self, data: bytes, patience: Patience) -> dict[bytes, int]:
        """The different `data` that the ranks have, each with a bit set for each that has it.

        What many ranks have alike travels as one copy.
        """
        known, width = {data: 1 << self.rank}, self.size // 8 + 1
        for source, target in self._hops():
            message = pack(ranks.to_bytes(width, "little") + d for d, ranks in known.items())
            for item in unpack(self.exchange([source], {target: message}, patience)[0]):
                theirs = item[width:]
                known[theirs] = known.get(theirs, 0) | int.from_bytes(item[:width], "little")
        return known

    def exchange(
        self, sources: Iterable[int], messages: Mapping[int, bytes], patience: Patience
    ) -> list[bytes]:
        """Send some ranks a message each, of any length, and return those of `sources`."""
        works = [
            self.gloo.send([_as_tensor(bytearray(part))], target, self.tag)
            for target, message in messages.items()
            for part in (_LENGTH.pack(len(message)), message)
            if part
        ]
        lengths = self._read(dict.fromkeys(sources, _LENGTH.size), patience)
        received = self._read({s: _LENGTH.unpack(raw)[0] for s, raw in lengths.items()}, patience)
        for work in works:
            work.wait(patience())
        return list(received.values())

    def close(self) -> None:
        """Fail every operation under way, for all tags. Gloo does that when a wait runs out."""
        for peer in range(self.size):
            with contextlib.suppress(RuntimeError):
                if peer != self.rank:
                    work = self.gloo.recv([_as_tensor(bytearray(1))], peer, _UNUSED_TAG)
                    work.wait(timedelta(milliseconds=1))

    def _read(self, lengths: Mapping[int, int], patience: Patience) -> dict[int, bytes]:
        boxes = {source: bytearray(length) for source, length in lengths.items()}
        works = [self.gloo.recv([_as_tensor(box)], s, self.tag) for s, box in boxes.items() if box]
        for work in works:
            work.wait(patience())
        return {source: bytes(box) for source, box in boxes.items()}

    def _hops(self) -> Iterator[tuple[int, int]]:
        """Whom to hear from and whom to tell, so that all know everything in log2(size) rounds."""
        hop = 1
        while hop < self.size:
            yield (self.rank - hop) % self.size, (self.rank + hop) % self.size
            hop *= 2

    def _others(self, boxes: Iterable[Tensor]) -> list[tuple[int, Tensor]]:
        """Each rank starts with the next one, so that they do not all crowd the first."""
        pairs = list(enumerate(boxes))
        return [(p, box) for p, box in pairs[self.rank + 1 :] + pairs[: self.rank] if box.numel()]


def pack(items: Iterable[bytes]) -> bytes:
    """Byte strings as one."""
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def unpack(data: bytes) -> Iterator[bytes]:
    """The inverse of `pack`."""
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        yield data[start:end]


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
