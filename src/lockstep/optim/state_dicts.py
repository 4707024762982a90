"""Checks that a state dict fits, for any update rule."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lockstep import _torch
from lockstep.optim.base import Group
from lockstep.params import registry


def saved_groups(state_dict: Mapping[str, Any], groups: Sequence[Group]) -> list[Group]:
    """A copy of the state dict's groups, if they are as large as `groups`."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "not an optimizer's state dict: it needs the keys 'state' and 'param_groups'. "
            "Pass what optimizer.state_dict() returned."
        )
    saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    sizes = [len(group["params"]) for group in groups]
    if saved_sizes != sizes:
        raise ValueError(
            f"the state dict has parameter groups of sizes {saved_sizes}, but the optimizer has "
            f"{sizes}. Build the optimizer with the groups that were saved."
        )
    return copy.deepcopy(state_dict["param_groups"])


def check_tensors(param: Tensor, entry: Mapping[str, Any], moments: Sequence[str]) -> None:
    """Refuse `moments`, or a master, that are not whole tensors shaped like `param`."""
    name = registry.describe(param)
    shape = _torch.local(param).shape
    for key in (*moments, "master"):
        value = entry.get(key)
        if value is None and key == "master":
            continue
        if not isinstance(value, Tensor) or (value.is_meta and not param.is_meta):
            raise ValueError(f"{key} of {name} must be a tensor with data, got {value!r}")
        if _torch.local(value).shape != shape or value.is_complex() != param.is_complex():
            raise ValueError(
                f"{key} of {name} is {value.dtype} of shape {tuple(_torch.local(value).shape)}, "
                f"but the parameter is {param.dtype} of shape {tuple(shape)}. Use the whole "
                "state of the same model, with its parameters in the same order."
            )
