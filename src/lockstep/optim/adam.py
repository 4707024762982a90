"""Adam as an `UpdateRule`. Its checks are made before anything is changed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lockstep import kernels
from lockstep.errors import listed
from lockstep.kernels import Hyper
from lockstep.optim import state_dicts
from lockstep.optim.base import Group, check_not_negative, number
from lockstep.optim.slots import StateSlot
from lockstep.params import registry

MOMENTS = ("exp_avg", "exp_avg_sq")

Entry = Mapping[str, Any]

# These choose among torch's implementations. Groups carry them so that their keys are AdamW's.
TORCH_SWITCHES = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}


algorithm = "Adam"


def whole_costs(groups: Sequence[Group]) -> dict[Tensor, int]:
    return {}


def make_state(
    weights: Sequence[Tensor], indices: Sequence[int], groups: Sequence[Group], checksummed: bool
) -> list[kernels.Piece]:
    return kernels.make_pieces(weights, indices, checksummed)


def plan(slots: Sequence[StateSlot]) -> kernels.AdamPlan:
    return kernels.AdamPlan([slot.piece for slot in slots])


def defaults(group: Group, adam_w_mode: bool, bias_correction: bool) -> Group:
    """`group` with the keys of torch's AdamW."""
    group = group | TORCH_SWITCHES | {"decoupled_weight_decay": bool(adam_w_mode)}
    return group if bias_correction else group | {"bias_correction": False}


def prepare_group(group: Group, defaults: Group) -> None:
    """Check a new group, and spell its options as torch does."""
    check_group(defaults | group)
    if "adam_w_mode" in group:
        group["decoupled_weight_decay"] = bool(group.pop("adam_w_mode"))


def check_group(group: Group) -> None:
    if group.get("amsgrad"):
        raise ValueError(
            "amsgrad is not supported: the fused kernel keeps no running maximum. "
            "Set amsgrad=False, or use torch.optim.AdamW."
        )
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported. Use torch.optim.AdamW for that.")
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
    check_not_negative(group, ("lr", "eps", "weight_decay"))
    if not all(0 <= number("betas", beta) < 1 for beta in betas):
        raise ValueError(f"betas must each be at least 0 and less than 1, got {betas}")


def hyperparameters(group: Group) -> Hyper:
    if group.get("amsgrad"):
        check_group(group)
    beta1, beta2 = group["betas"]
    numbers = group["lr"], beta1, beta2, group["eps"], group["weight_decay"]
    decoupled, corrected = group["decoupled_weight_decay"], group.get("bias_correction", True)
    return Hyper(*numbers, bool(decoupled), bool(corrected), bool(group.get("maximize")))


def check_entry(param: Tensor, entry: Entry) -> None:
    """Refuse anything but a whole Adam state for `param`."""
    name = registry.describe(param)
    if missing := [key for key in ("step", *MOMENTS) if key not in entry]:
        raise ValueError(
            f"the state of {name} has no {listed(missing)}: it holds {listed(entry)}. "
            "Use the state of an Adam or AdamW optimizer."
        )
    if not 0 <= number(f"the step count of {name}", entry["step"]) < math.inf:
        raise ValueError(f"the step count of {name} must be 0 or more, got {entry['step']}")
    state_dicts.check_tensors(param, entry, MOMENTS)


def parse(
    state_dict: Mapping[str, Any], groups: list[Group]
) -> tuple[list[Group], dict[Tensor, Entry]]:
    """The groups that replace `groups`, and each parameter's entry, from torch's or apex's form."""
    merged: list[Group] = []
    entries: dict[Tensor, Entry] = {}
    for group, saved in zip(groups, state_dicts.saved_groups(state_dict, groups), strict=True):
        if "betas" not in saved:
            raise ValueError(
                f"the state dict is not Adam's: its groups hold {listed(saved)} but no betas."
            )
        # apex counts steps for each group, not for each parameter.
        shared = {"step": saved.pop("step")} if "step" in saved else {}
        for param, key in zip(group["params"], saved["params"], strict=True):
            if entry := state_dict["state"].get(key):
                entries[param] = {**shared, **entry}
                check_entry(param, entries[param])
        # A schedule's keys, such as initial_lr, belong to the run that is being replaced.
        kept = ("eps", "weight_decay", "decoupled_weight_decay", "bias_correction", "param_names")
        new = {"amsgrad": False, "maximize": False} | {k: group[k] for k in kept if k in group}
        new |= saved | TORCH_SWITCHES | {"params": group["params"]}
        check_group(new)
        merged.append(new)
    return merged, entries
