"""Which of a module's parameters are sharded over its data-parallel ranks, and who reduces them.

Note [Sharded parameters]
Most parameters are replicated: every data-parallel rank has a copy. Two kinds are not.

- FSDP2's, whose gradients it reduces itself.
- *Experts*: any others that differ between those ranks, as DTensors or by `mark_sharded`. The model
  sends each rank's tokens to one copy, so the gradients of the copies add up to the sum over all
  ranks.

Ranks that have the same `Placement.shard_index` for such a parameter hold copies of one shard.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from lockstep import _torch
from lockstep.errors import ranks_phrase
from lockstep.params import marks
from lockstep.params.placement import Placement, ranks_of, require_replicated

_TP_NAMES = {"tp", "tensor", "tensor_parallel"}


class Home(NamedTuple):
    """Where a module keeps a parameter. A cast may put another tensor there."""

    module: nn.Module
    attribute: str

    def get(self) -> Tensor:
        return _torch.module_tables(self.module)[1][self.attribute]


class Sharding:
    """See Note [Sharded parameters]. Making one changes no tensor, and refuses what cannot work.

    Attributes:
        group: The data-parallel ranks.
        experts: Their homes, by name.
        expert_buffers: The names of those of the same layers, which differ between ranks too.
        homes: All those of either kind, as the id of the module and the attribute.
    """

    def __init__(
        self, module: nn.Module, ignored: Collection[str], group: Any, is_default: bool
    ) -> None:
        for name in (name for name, layer in module.named_modules() if _torch.is_fsdp1(layer)):
            if not all(
                key in ignored for key, _ in module.get_submodule(name).named_parameters(name)
            ):
                raise ValueError(
                    f"{repr(name) if name else 'the model'} is a FullyShardedDataParallel. "
                    "Use torch's fully_shard in its place."
                )
        self.fsdp = _torch.Fsdp(module)
        homes = {
            f"{path}.{attribute}".lstrip("."): Home(layer, attribute)
            for path, layer in module.named_modules()
            for attribute, _ in layer.named_parameters(recurse=False, remove_duplicate=False)
        }
        names = {(id(home.module), home.attribute): name for name, home in homes.items()}
        self._names = {
            each: [names.get((id(own[0][0]), own[0][1]), own[0][1]) for own in each.homes()]
            for each in self.fsdp.groups
        }
        self.fsdp.groups = [g for g in self.fsdp.groups if not set(self._names[g]) <= set(ignored)]
        self.homes = {(id(m), a) for g in self.fsdp.groups for own in g.homes() for m, a in own}
        self.group = self._data_parallel_group(group, homes) if is_default else group
        self._ranks = ranks_of(self.group)
        for name, home in homes.items():
            marked = marks.marked_ranks(*home)
            if (id(home.module), home.attribute) not in self.homes:
                marks.restore(name, home.get(), marked)
            elif any(len(ranks & self._ranks) > 1 for ranks in marked):
                raise ValueError(
                    f"{name!r} is marked as an expert, but fully_shard has taken it for the same "
                    "on all ranks. Pass the experts as its ignored_params. To shard them further, "
                    "make them DTensors in place of marking them."
                )
        self.partial_groups = [g for g in self.fsdp.groups if self._is_partial(g, homes)]
        self.experts: dict[str, Home] = {}
        seen = set()
        for name, home in homes.items():
            key, param = (id(home.module), home.attribute), home.get()
            if key in self.homes or name in ignored:
                continue
            if others := Placement.of(param).other_shards_among(self._ranks):
                if _is_tensor_parallel(param, home, self._ranks):
                    raise ValueError(_as_replicas(name, others))
                self.homes.add(key)
                self.experts |= {} if id(param) in seen else {name: home}
                seen.add(id(param))
        layers = {name.rpartition(".")[0] for name in self.experts}
        buffers = {name: b for name, b in module.named_buffers() if name not in ignored}
        self.expert_buffers = {name for name in buffers if name.rpartition(".")[0] in layers}
        buffers = {name: b for name, b in buffers.items() if name not in self.expert_buffers}
        require_replicated(buffers, self._ranks)

    def __bool__(self) -> bool:
        return bool(self.homes)

    def fsdp_parameters(self) -> dict[str, Tensor]:
        """By name."""
        pairs = (zip(self._names[g], g.parameters(), strict=True) for g in self.fsdp.groups)
        return {name: param for each in pairs for name, param in each}

    def shards_behind(self) -> dict[int, Tensor]:
        """FSDP2's parameters, by the id of what their modules show now, which may be whole."""
        pairs = (zip(g.homes(), g.parameters(), strict=True) for g in self.fsdp.groups)
        return {id(Home(*homes[0]).get()): param for each in pairs for homes, param in each}

    @property
    def kind(self) -> str:
        """For messages."""
        return (
            "is sharded by FSDP2" if self.fsdp.groups else "has experts that differ between ranks"
        )

    def _data_parallel_group(self, default: Any, homes: Mapping[str, Home]) -> Any:
        """FSDP2's mesh says it, if the script has made its own for tensor parallelism too."""
        ranks = ranks_of(default)
        for name, param in self.fsdp_parameters().items():
            mesh = max((group.mesh for group in self.fsdp.groups), key=lambda mesh: mesh.size())
            outside = ranks.difference(_mesh_ranks(mesh))
            if outside and _is_tensor_parallel(param, homes.get(name), outside):
                return _torch.group_over(mesh)
        return default

    def _is_partial(self, group: _torch.FsdpGroup, homes: Mapping[str, Home]) -> bool:
        """Whether it shards experts further, and so reduces over only some of the ranks."""
        if (own := _mesh_ranks(group.mesh)) == self._ranks:
            return False
        outside = self._ranks - own
        for name, param in zip(self._names[group], group.parameters(), strict=True):
            is_expert = own < self._ranks <= _mesh_ranks(param.device_mesh)  # type: ignore[attr-defined]
            if not (is_expert and Placement.of(param).other_shards_among(outside)):
                raise ValueError(
                    f"FSDP2 averages {name!r} over {ranks_phrase(sorted(own))}, but the wrapper "
                    f"has {ranks_phrase(sorted(self._ranks))}. Give fully_shard a mesh of all the "
                    "data-parallel ranks, with two dimensions for hybrid sharding; or pass the "
                    "group of its mesh as process_group."
                )
            if _is_tensor_parallel(param, homes.get(name), outside):
                raise ValueError(
                    _as_replicas(name, Placement.of(param).other_shards_among(outside))
                )
        return True


def _mesh_ranks(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _is_tensor_parallel(param: Any, home: Home | None, ranks: set[int]) -> bool:
    """Whether some of `ranks` share this rank's batch, and so must not be taken for experts'."""
    if _torch.local(param) is param or not Placement.of(param).other_shards_among(ranks):
        return False
    mesh, others = param.device_mesh, ranks - {dist.get_rank()}
    named = (name for name in mesh.mesh_dim_names or () if name in _TP_NAMES)
    if any(ranks_of(mesh.get_group(name)) & others for name in named):
        return True
    is_last = bool(ranks_of(mesh.get_group(mesh.ndim - 1)) & others)  # Where torch puts it.
    return is_last and home is not None and _torch.is_tensor_parallel(home.module)


def _as_replicas(name: str, others: list[int]) -> str:
    return (
        f"{name!r} is sharded over the data-parallel ranks by tensor parallelism: other parts of "
        f"it are on {ranks_phrase(others)}. Average over ctx.dp_pg of lockstep.init(tp=), or pass "
        "the data-parallel group as process_group."
    )
