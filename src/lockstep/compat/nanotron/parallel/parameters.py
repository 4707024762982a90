"""`nanotron.parallel.parameters`: parameters that say how they are tied or sharded."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lockstep.comm import grid
from lockstep.compat.nanotron.distributed import get_global_ranks
from lockstep.parallel.tied import mark_sharded
from lockstep.params import registry


@dataclass
class SlicesPair:
    """A part of this rank's shard, and where it lies in the whole tensor."""

    local_slices: tuple[slice, ...]
    global_slices: tuple[slice, ...]

    def __str__(self) -> str:
        return "#".join(
            "|".join(f"{each.start},{each.stop},{each.step}" for each in slices)
            for slices in (self.local_slices, self.global_slices)
        )

    @classmethod
    def from_str(cls, string: str) -> "SlicesPair":
        """The inverse of `str`."""

        def read(text: str) -> slice:
            return slice(*(None if word == "None" else int(word) for word in text.split(",")))

        local, whole = (tuple(map(read, half.split("|"))) for half in string.split("#"))
        return cls(local, whole)

    @classmethod
    def tuple_to_str(cls, pairs: tuple["SlicesPair", ...]) -> str:
        """Several pairs as one string."""
        return ";".join(map(str, pairs))

    @classmethod
    def tuple_from_str(cls, string: str) -> tuple["SlicesPair", ...]:
        """The inverse of `tuple_to_str`."""
        return tuple(map(cls.from_str, string.split(";")))


@dataclass
class TiedInfo:
    """A weight that several ranks hold. With no `reduce_op`, their gradients are left alone."""

    name: str
    root_module: nn.Module
    global_ranks: tuple[int, ...]
    reduce_op: Any

    def get_full_name_from_model(self, model: nn.Module) -> str:
        """The weight's dotted name in `model`, which contains `root_module`."""
        prefixes = {
            id(module): f"{name}." if name else "" for name, module in model.named_modules()
        }
        return self.get_full_name_from_module_id_to_prefix(prefixes)

    def get_full_name_from_module_id_to_prefix(self, module_id_to_prefix: dict[int, str]) -> str:
        """The same, given the prefix of each module by its `id`."""
        return module_id_to_prefix[id(self.root_module)] + self.name


@dataclass
class ShardedInfo:
    """A weight of which each of `global_ranks` holds a part."""

    global_ranks: tuple[int, ...]
    local_global_slices_pairs: tuple[SlicesPair, ...]
    unsharded_shape: tuple[int, ...]

    def is_tp_sharded(self, parallel_context: Any) -> bool:
        """Whether the parts span the tensor-parallel group."""
        return self._spans(parallel_context.tp_pg)

    def is_dp_sharded(self, parallel_context: Any) -> bool:
        """Whether the parts span the data-parallel group."""
        return self._spans(parallel_context.dp_pg)

    def is_expert_sharded(self, parallel_context: Any) -> bool:
        """Whether the parts span the expert-parallel group."""
        return self._spans(parallel_context.ep_pg)

    def _spans(self, group: Any) -> bool:
        return set(get_global_ranks(group)) <= set(self.global_ranks)


class NanotronParameter(nn.Parameter):
    """A parameter on the memory of `tensor`. It can be marked as tied, and as sharded."""

    NANOTRON_PARAMETER_METADATA_ATTRIBUTE_NAME = "__nanotron_metadata__"
    NANOTRON_PARAMETER_METADATA_TIED_KEY = "tied"
    NANOTRON_PARAMETER_METADATA_SHARDED_KEY = "sharded"
    __nanotron_metadata__: dict[str, Any]

    def __new__(cls, tensor: torch.Tensor, requires_grad: bool = True) -> "NanotronParameter":
        param: Any = super().__new__(cls, tensor.data.detach(), requires_grad)
        param.__nanotron_metadata__ = dict(getattr(tensor, "__nanotron_metadata__", {}))
        registry.info(param).split_over = registry.info(tensor).split_over
        return param

    def __deepcopy__(self, memo: dict[int, Any]) -> "NanotronParameter":
        if id(self) not in memo:
            twin = memo[id(self)] = NanotronParameter(self, self.requires_grad)
            twin.data = self.data.clone()
            twin.__nanotron_metadata__ = copy.deepcopy(self.__nanotron_metadata__, memo)
        return memo[id(self)]

    def mark_as_tied(
        self, name: str, global_ranks: tuple[int, ...], reduce_op: Any, root_module: nn.Module
    ) -> None:
        """Record that `global_ranks` each hold this weight, called `name` in `root_module`."""
        self._mark("tied", TiedInfo(name, root_module, global_ranks, reduce_op))

    def mark_as_sharded(
        self,
        global_ranks: tuple[int, ...],
        local_global_slices_pairs: tuple[SlicesPair, ...],
        unsharded_shape: tuple[int, ...],
    ) -> None:
        """Record that this is one part of a weight. Over tp, lockstep's engine is told too."""
        self._mark("sharded", ShardedInfo(global_ranks, local_global_slices_pairs, unsharded_shape))
        context = grid.current()
        if context is not None and self.get_sharded_info().is_tp_sharded(context):
            mark_sharded(self)

    @property
    def is_tied(self) -> bool:
        """Whether it was marked as tied."""
        return "tied" in self.__nanotron_metadata__

    @property
    def is_sharded(self) -> bool:
        """Whether it was marked as sharded."""
        return "sharded" in self.__nanotron_metadata__

    def get_tied_info(self) -> TiedInfo:
        """What `mark_as_tied` was given."""
        return self.__nanotron_metadata__["tied"]

    def get_sharded_info(self) -> ShardedInfo:
        """What `mark_as_sharded` was given."""
        return self.__nanotron_metadata__["sharded"]

    def _mark(self, key: str, info: object) -> None:
        if key in self.__nanotron_metadata__:
            raise ValueError(f"this parameter is marked as {key} already. Mark it only once.")
        self.__nanotron_metadata__[key] = info


def sanity_check(root_module: nn.Module) -> None:
    """Raise unless every parameter of the module is a `NanotronParameter`."""
    for name, param in root_module.named_parameters():
        if not isinstance(param, NanotronParameter):
            raise ValueError(f"{name} is a plain parameter. Wrap it in NanotronParameter.")
