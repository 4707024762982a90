"""Making a module's buffers follow the first rank, although no forward communicates.

Note [Buffers]
torch's DDP overwrites buffers when a forward begins. Here the values are sent when a synced
backward ends, and are written at once, except where that would destroy something:

- A non-persistent buffer is scratch memory, such as a router's token counts, which the training
  loop may be about to all-reduce.
- A graph that still awaits its backward may have saved this rank's value.

Those are written when the next forward begins, unless the user has written to them by then.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lockstep import _torch
from lockstep.comm.channel import Channel, checksum
from lockstep.comm.connect import Transports, batches_of, broadcast_batches
from lockstep.errors import OutOfStepError, notice
from lockstep.guard.compare import Sample, differences, first_mismatch
from lockstep.params import registry
from lockstep.params.module_parameters import ModuleParameters
from lockstep.params.parameter_set import Tensors, shape_of

_CURE = "name it in the module's _ddp_params_and_buffers_to_ignore, or pass broadcast_buffers=False"
_LAYOUT = operator.attrgetter("shape", "dtype", "device")
_NONE: Tensors = {}


class _Deferred(NamedTuple):
    """The first rank's value of a buffer, and what shows whether the user has written to it."""

    name: str
    buffer: torch.Tensor
    incoming: torch.Tensor
    own: torch.Tensor
    version: int
    token: _torch.WriteToken | None

    def write(self, after_a_collective: bool) -> None:
        buffer = self.buffer
        registry.info(buffer).per_rank = False
        if after_a_collective and not _torch.is_unwritten(buffer, self.token):
            return  # An all-reduce may have written this rank's own value, as its maximum does.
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
        self._varying: set[str] = set()  # Those that have been seen to differ between ranks.
        self._sample: Sample | None = None
        self._digests: dict[str, int] | None = None
        self._deferred: list[_Deferred] = []
        self._count: Callable[[], int] | None = None
        self._collectives = 0  # The user's, when those were put off.

    def current(self) -> Tensors:
        """The buffers that follow the first rank."""
        return self._params.buffers() if self.enabled else _NONE

    def checksums(self, first: bool) -> list[int | None]:
        """What the ranks compare: the buffers' shapes, and the values that may yet differ."""
        self._refresh()
        sample = Sample(self._watched) if self._watched else None
        if sample and sample.lags and not first:  # A step late, so as not to wait for the GPU.
            sample, self._sample = self._sample, sample
        digests = sample.digests() if sample else {}
        self._digests = {name: digest for name, digest in digests.items() if name in self._watched}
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
        digests, self._digests = self._digests, None
        if digests is None:  # A rank that is out of inputs under `Join` has compared nothing.
            self._refresh()
        if not agreed[0]:
            _, sentence, ranks = first_mismatch(channel, self._shapes)
            raise OutOfStepError(
                f"at {channel.what}, the buffers cannot be copied from the first rank: {sentence}. "
                f"To leave a buffer to its rank, {_CURE}.",
                ranks,
            )
        if not agreed[1]:
            for name in differences(channel, digests):
                self._varying.add(name)
                self._explain(name)
            self._layout = None
            self._refresh()
        check_dense(self._sparse)
        for entry in self._deferred:
            registry.info(entry.buffer).per_rank = False
        self._deferred, varying = [], []
        for name in sorted(self._varying.intersection(self._buffers)):
            buffer = self._buffers[name]
            if name in self._scratch or graph_is_pending:
                registry.info(buffer).per_rank = True
                own, version = buffer.clone(), _torch.version(buffer)
                token = _torch.watch_writes(buffer)
                self._deferred.append(_Deferred(name, buffer, own.clone(), own, version, token))
                buffer = self._deferred[-1].incoming
            varying.append(buffer)
        broadcast_batches(transports, [*self._batches, *batches_of(varying)], source)
        if self._deferred:
            self._count = self._count or _torch.collectives_so_far(channel.ranks)
            self._collectives = self._count()

    def write_deferred(self, scratch_too: bool) -> None:
        """Write what `follow` has put off. Only when no graph is pending."""
        entries, self._deferred = self._deferred, []
        for entry in entries:
            if scratch_too or entry.name not in self._scratch:
                entry.write(self._count is not None and self._count() != self._collectives)
            else:
                self._deferred.append(entry)

    def _refresh(self) -> None:
        buffers = self.current()
        layout = list(map(_LAYOUT, buffers.values()))
        if buffers is self._buffers and layout == self._layout:
            return
        self._buffers, self._layout = buffers, layout
        self._shapes = [(name, shape_of(buffer)) for name, buffer in buffers.items()]
        self._shapes_checksum = checksum(self._shapes)
        homes = {name: self._params.home_of(name) for name in buffers}
        # A norm layer's backward does not read its statistics, which always differ.
        others = [n for n, (m, _) in homes.items() if not isinstance(m, _torch.NormWithStatistics)]
        self._scratch = {name for name in others if not _torch.is_persistent(*homes[name])}
        self._sparse = {n: b for n, b in buffers.items() if b.layout is not torch.strided}
        unwatched = self._varying | self._sparse.keys()
        self._watched = {
            n: buffers[n] for n in others if n not in unwatched and not buffers[n].is_quantized
        }
        apart = unwatched | self._scratch
        self._batches = list(batches_of(b for name, b in buffers.items() if name not in apart))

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
