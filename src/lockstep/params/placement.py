"""Which ranks hold other parts of a tensor, and which hold copies of this rank's part."""

import sys
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from lockstep import _torch
from lockstep.errors import ranks_phrase
from lockstep.params import masters, registry

_CURE = (
    "lockstep averages and compares whole replicas, and does not support that yet. Leave the "
    "model unsharded, or train it without lockstep.DDP and a sharded optimizer; FusedAdam, save() "
    "and load() work on shards."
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
        return cls(tuple(_torch.shard_groups(tensor)) if marked is None else (marked,))

    @property
    def shard_index(self) -> tuple[int, ...]:
        """Which part this rank holds. Ranks with the same index hold copies."""
        return tuple(group.rank() for group in self.shard_groups)

    def other_shards_among(self, ranks: Collection[int]) -> list[int]:
        """Those of `ranks` that hold another part than this rank."""
        holders = {r for group in self.shard_groups for r in dist.get_process_group_ranks(group)}
        return sorted(holders.intersection(ranks) - {dist.get_rank()}) if holders else []


def require_replicated(
    tensors: Mapping[str, torch.Tensor], group: dist.ProcessGroup | None
) -> None:
    """Refuse tensors that are sharded over the very ranks that are to be replicas."""
    ranks = set() if group is None else set(dist.get_process_group_ranks(group))
    for name, tensor in tensors.items():
        if others := Placement.of(tensor).other_shards_among(ranks):
            raise ValueError(
                f"{name!r} is sharded over the data-parallel ranks, as under FSDP2: other parts of "
                f"it are on {ranks_phrase(others)}. {_CURE} For tensor parallelism, average over "
                "ctx.dp_pg of lockstep.init(tp=)."
            )


def require_replicated_module(
    module: nn.Module, ignored: Collection[str], group: dist.ProcessGroup | None
) -> None:
    """`require_replicated` for a module. FSDP hides its shards during and after a forward."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    require_replicated({name: t for name, t in tensors if name not in ignored}, group)
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or group is None or group.size() == 1:
        return
    for name, layer in module.named_modules():
        is_fsdp = isinstance(layer, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))
        if is_fsdp and any(key not in ignored for key, _ in layer.named_parameters(name)):
            raise ValueError(f"{repr(name) if name else 'the model'} is sharded by FSDP. {_CURE}")
