"""Which ranks hold other parts of a tensor, and which hold copies of this rank's part."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from lockstep import _torch
from lockstep.errors import ranks_phrase
from lockstep.params import masters, registry

_CURE = (
    "Shard the model first, then wrap it in lockstep.DDP, and then build the optimizer. Name a "
    "sharded buffer in the module's _ddp_params_and_buffers_to_ignore. For tensor parallelism, "
    "average over ctx.dp_pg of lockstep.init(tp=)."
)


class Placement(NamedTuple):
    """How one tensor lies on the ranks. Those outside `shard_groups` hold copies.

    Attributes:
        shard_groups: The groups whose ranks each hold a different part of it.
    """

    shard_groups: tuple[dist.ProcessGroup, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Placement":
        """As `mark_sharded` has declared it, or else as a DTensor says itself."""
        marked = registry.lookup(masters.model_parameter(tensor)).split_over
        return cls(marked or tuple(_torch.shard_groups(tensor)))

    @property
    def shard_index(self) -> tuple[int, ...]:
        """Which part this rank holds. Ranks with the same index hold copies."""
        return tuple(group.rank() for group in self.shard_groups)

    def other_shards_among(self, ranks: Collection[int]) -> list[int]:
        """Those of `ranks` that hold another part than this rank."""
        holders = {r for group in self.shard_groups for r in dist.get_process_group_ranks(group)}
        return sorted(holders.intersection(ranks) - {dist.get_rank()}) if holders else []


def ranks_of(group: dist.ProcessGroup | None) -> set[int]:
    """As the job numbers them."""
    return {0} if group is None else set(dist.get_process_group_ranks(group))


def require_replicated(tensors: Mapping[str, torch.Tensor], ranks: Collection[int]) -> None:
    """Refuse tensors that are sharded over the very ranks that are to be replicas."""
    for name, tensor in tensors.items():
        if others := Placement.of(tensor).other_shards_among(ranks):
            raise ValueError(
                f"{name!r} is sharded over the data-parallel ranks: other parts of it are on "
                f"{ranks_phrase(others)}. {_CURE}"
            )
