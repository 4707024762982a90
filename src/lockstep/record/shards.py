"""What a record needs of a model whose ranks hold different weights."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.guard.compare import Sample, Sampler


class Shards:
    """Valid for as long as the weights keep their memory.

    Attributes:
        layout: Equal for runs whose ranks hold the same shards.
        are_first_copies: Whether this rank is the first to hold any of its shards.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], channel: Channel, copies: Sequence[Channel]
    ) -> None:
        self.layout = [channel.size, *(each.size for each in copies)]
        self.are_first_copies = any(not each.rank for each in copies)
        self._whole = Sampler(weights)
        # The first rank holds each tensor's first element, on any mesh.
        parts = () if channel.rank else _torch.plain_tensors(weights).items()
        self._anchor = Sampler({n: t.detach().as_strided([1], [1]) for n, t in parts if t.numel()})

    def sample(self) -> Sample:
        return Sample(self._whole)

    def anchor(self) -> Sample:
        """On the first rank: what tells one step's weights from another's after a resume."""
        return Sample(self._anchor)
