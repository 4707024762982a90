"""Keeping `mark_sharded`'s marks through what replaces a parameter before the model is wrapped.

`to_empty`, `load_state_dict(assign=True)`, `fully_shard` and `deepcopy` all leave new tensors in a
module. Unmarked, each rank's expert would be overwritten by the first rank's. So the modules
remember their marks too.
"""

import weakref
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor, nn

from lockstep import _heap, _torch
from lockstep.params import registry
from lockstep.params.placement import Placement, ranks_of

# On a module: for each attribute, the ranks of its groups. Those can be copied and pickled.
_MARKS = "_lockstep_sharded_over"
_groups: weakref.WeakValueDictionary[frozenset[int], dist.ProcessGroup]
_groups = weakref.WeakValueDictionary()
_homes: dict[int, list[tuple[weakref.ref[nn.Module], str]]] = {}  # By the id of a parameter.


def add(param: Tensor, group: dist.ProcessGroup) -> None:
    """Record that `param` is split over `group`, besides any other."""
    known = Placement.of(param).shard_groups
    if ranks_of(group) not in map(ranks_of, known):
        registry.info(param).split_over = (*known, group)


def remember(params: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Note that mark on the modules that have `params`."""
    _groups[ranks := frozenset(ranks_of(group))] = group
    for frozen_too in (False, True):
        if not all(map(_homes_of, params)):
            _find_homes(frozen_too)
    for param in params:
        for module, attribute in _homes_of(param):
            vars(module).setdefault(_MARKS, {}).setdefault(attribute, set()).add(ranks)


def marked_ranks(module: nn.Module, attribute: str) -> set[frozenset[int]]:
    """The ranks of each group with which that parameter of `module` has been marked."""
    return vars(module).get(_MARKS, {}).get(attribute, set())


def restore(name: str, param: Tensor, marked: set[frozenset[int]]) -> None:
    """Mark `param`, which may have replaced the one that was."""
    for ranks in sorted(marked, key=sorted):
        if set(ranks) in map(ranks_of, Placement.of(param).shard_groups):
            continue
        if (group := _groups.get(ranks)) is None:
            raise ValueError(
                f"{name!r} was marked as sharded over a group that no longer exists. Call "
                "mark_sharded() on it again."
            )
        add(param, group)


def _homes_of(param: Tensor) -> list[tuple[nn.Module, str]]:
    found = ((ref(), attribute) for ref, attribute in _homes.get(id(param), ()))
    return [
        (m, a) for m, a in found if m is not None and _torch.module_tables(m)[1].get(a) is param
    ]


def _find_homes(frozen_too: bool) -> None:
    """A tensor does not know its modules, so all of them are searched."""
    _homes.clear()
    for each in _heap.instances(nn.Module, frozen_too):
        if "_parameters" in vars(each):
            for attribute, param in _torch.module_tables(each)[1].items():
                _homes.setdefault(id(param), []).append((weakref.ref(each), attribute))
