"""Making a module's buffers follow the first rank, although no forward communicates.

Note [Buffers]
torch's DDP overwrites buffers when a forward begins. Here the values travel when a synced backward
ends, and are written at once, except where that would destroy something:

- A non-persistent buffer is scratch memory, such as a router's token counts, which the training
  loop may be about to all-reduce.
- A graph that still awaits its backward may have saved this rank's value.

Those are written when the next forward begins, unless the user has written to them by then.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lockstep import _torch
from lockstep.comm.channel import Channel, checksum
from lockstep.comm.connect import Transports, broadcast
from lockstep.errors import OutOfStepError, notice
from lockstep.guard.compare import Sample, differences, first_mismatch
from lockstep.params import registry
from lockstep.params.module_parameters import ModuleParameters
from lockstep.params.parameter_set import Tensors, shape_of

_CURE = "name it in the module's _ddp_params_and_buffers_to_ignore, or pass broadcast_buffers=False"


class _Deferred(NamedTuple):
    """The first rank's value of a buffer, and what shows whether the user has written to it."""

    name: str
    buffer: torch.Tensor
    incoming: torch.Tensor
    own: torch.Tensor
    version: int

    def write(self) -> None:
        buffer = self.buffer
        registry.info(buffer).per_rank = False
        layouts = {(t.shape, t.dtype, t.device) for t in (buffer, self.own)}
        if _torch.version(buffer) == self.version and len(layouts) == 1:
            # Collectives and `.data` leave the version alone.
            buffer.data.copy_(torch.where((buffer == self.own).all(), self.incoming, buffer))


class BufferSync:
    """See Note [Buffers]."""

    def __init__(self, params: ModuleParameters, enabled: bool) -> None:
        self._params, self.enabled = params, enabled
        self._buffers: Tensors = {}
        self._layout: object = None
        self._shapes: list[tuple[str, str]] = []
        self._shapes_checksum = checksum([])
        self._statistics: set[str] = set()  # Of norm layers, whose backward does not read them.
        self._scratch: set[str] = set()
        self._varying: set[str] = set()  # Those that have been seen to differ between ranks.
        self._sample: Sample | None = None
        self._digests: dict[str, int] | None = None
        self._deferred: list[_Deferred] = []

    def current(self) -> Tensors:
        """The buffers that follow the first rank."""
        return self._params.buffers() if self.enabled else {}

    def checksums(self, first: bool) -> list[int | None]:
        """What the ranks compare: the buffers' shapes, and the values that may yet differ."""
        self._refresh()
        known = self._statistics | self._varying
        watched = {
            name: buffer
            for name, buffer in self._buffers.items()
            if name not in known and buffer.layout is torch.strided and not buffer.is_quantized
        }
        sample = Sample(watched) if watched else None
        if sample and sample.lags and not first:  # A step late, so as not to wait for the GPU.
            sample, self._sample = self._sample, sample
        digests = sample.digests() if sample else {}
        self._digests = {name: digest for name, digest in digests.items() if name not in known}
        return [self._shapes_checksum, checksum(self._digests) if self._digests else None]

    def follow(
        self,
        agreed: Sequence[bool],
        channel: Channel,
        transports: Transports,
        source: int,
        graph_is_pending: bool,
    ) -> None:
        """Act on how `checksums` compared, and take the values of `source`. A collective."""
        if self._digests is None:
            self._refresh()  # A rank that is out of inputs under `Join` has compared nothing.
        digests, self._digests = self._digests, None
        if not agreed[0]:
            _, sentence, ranks = first_mismatch(channel, self._shapes)
            raise OutOfStepError(
                f"at {channel.what}, the buffers cannot be copied from the first rank: {sentence}. "
                f"To leave a buffer to its rank, {_CURE}.",
                ranks,
            )
        for name in () if agreed[1] else differences(channel, digests):
            self._varying.add(name)
            self._explain(name)
        check_dense(self._buffers)
        for entry in self._deferred:
            registry.info(entry.buffer).per_rank = False
        self._deferred, targets = [], []
        for name, buffer in self._buffers.items():
            if name in self._scratch and name not in self._varying:
                continue
            if name in self._scratch or (graph_is_pending and name in self._varying):
                registry.info(buffer).per_rank = True
                own, version = buffer.clone(), _torch.version(buffer)
                self._deferred.append(_Deferred(name, buffer, own.clone(), own, version))
                buffer = self._deferred[-1].incoming
            targets.append(buffer)
        broadcast(transports, targets, source)

    def write_deferred(self, scratch_too: bool) -> None:
        """Write what `follow` has put off. Only when no graph is pending."""
        entries, self._deferred = self._deferred, []
        for entry in entries:
            if scratch_too or entry.name not in self._scratch:
                entry.write()
            else:
                self._deferred.append(entry)

    def _refresh(self) -> None:
        buffers = self._buffers = self.current()
        layout = [(name, buffer.shape, buffer.dtype) for name, buffer in buffers.items()]
        if layout != self._layout:
            self._layout = layout
            self._shapes = [(name, shape_of(buffer)) for name, buffer in buffers.items()]
            self._shapes_checksum = checksum(self._shapes)
            homes = {name: self._params.home_of(name) for name in buffers}
            self._statistics = {
                name for name, (m, _) in homes.items() if isinstance(m, _torch.NormWithStatistics)
            }
            self._scratch = {
                name for name, home in homes.items() if not _torch.is_persistent(*home)
            } - self._statistics

    def _explain(self, name: str) -> None:
        if name in self._scratch:
            notice(
                f"the buffer {name!r} differs between ranks. It takes the first rank's value at "
                f"the next forward, unless you have written to it since backward. To leave it to "
                f"its rank, {_CURE}."
            )
        else:
            notice(
                f"the buffer {name!r} differs between ranks, and takes the first rank's value when "
                "a synced backward ends. If it counts something that you add up over the ranks "
                f"afterwards, register it with persistent=False, {_CURE}."
            )


def check_dense(buffers: Tensors) -> None:
    """Refuse buffers that cannot be copied from the first rank."""
    for name, buffer in buffers.items():
        if buffer.layout is not torch.strided:
            raise ValueError(
                f"the buffer {name!r} is sparse, and cannot be copied from the first rank. Pass "
                "broadcast_buffers=False, or name it in the module's "
                "_ddp_params_and_buffers_to_ignore."
            )
