"""Muon as an `UpdateRule`, with AdamW for the groups that ask for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lockstep import _torch, kernels
from lockstep.errors import LockstepError, listed
from lockstep.kernels.muon import cost
from lockstep.kernels.pieces import MUON_MOMENT
from lockstep.optim import adam, muon_shards, state_dicts
from lockstep.optim.base import Entries, Gradients, Group, check_not_negative
from lockstep.optim.slots import StateSlot
from lockstep.params import ownership, registry

algorithm = "Muon"

_ADAMW = adam.defaults(
    {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "maximize": False},
    adam_w_mode=True,
    bias_correction=True,
)


def is_adamw(group: Group) -> bool:
    if (name := group.get("algorithm", "muon")) not in ("muon", "adamw"):
        raise ValueError(f"a group's algorithm must be 'muon' or 'adamw', not {name!r}")
    return name == "adamw"


def prepare_group(group: Group, defaults: Group) -> None:
    if is_adamw(group):
        group.update(_ADAMW | group)
        adam.prepare_group(group, defaults)
    else:
        _check_group(defaults | group)


def _check_group(group: Group) -> None:
    check_not_negative(group, ("lr", "momentum", "weight_decay", "eps"))
    if not hasattr(group["ns_coefficients"], "__len__") or len(group["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients must be three numbers, got {group['ns_coefficients']!r}")
    if group["ns_steps"] not in range(100):
        raise ValueError(f"ns_steps must be a whole number below 100, got {group['ns_steps']!r}")
    if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            "adjust_lr_fn must be None, 'original' or 'match_rms_adamw', not "
            f"{group['adjust_lr_fn']!r}"
        )


def whole_costs(groups: Sequence[Group]) -> dict[Tensor, int]:
    costs = {}
    for position, group in enumerate(groups):
        for index, param in enumerate(() if is_adamw(group) else group["params"]):
            if fault := _why_no_matrix(param):
                names = group.get("param_names")
                name = registry.lookup(param).name or (names and names[index])
                which = repr(name) if name else f"parameter {index} of group {position}"
                raise ValueError(
                    f"Muon steps whole, real matrices only, but {which} {fault}. Put it in a group "
                    'with algorithm="adamw", as is usual for embeddings, heads, biases and norms.'
                )
            costs[param] = cost(param.shape)
    return costs


def _why_no_matrix(param: Tensor) -> str | None:
    if param.dim() != 2:
        return f"has shape {tuple(param.shape)}"
    if _torch.local(param) is not param:
        if not (registry.lookup(param).is_fsdp and ownership.owner(param)):
            return "is a DTensor (if FSDP2 has sharded it, first wrap the model in lockstep.DDP)"
        if muon_shards.group_of(param) is None:
            return "is sharded by FSDP2 and by tensor parallelism in a pipeline"
    return f"is {param.dtype}" if param.is_complex() else None


def hyperparameters(group: Group) -> kernels.Hyper | kernels.MuonHyper:
    if is_adamw(group):
        hyper = adam.hyperparameters(group)
        # OneCycleLR and CyclicLR go by the optimizer's defaults, so they set no group's `betas`.
        return hyper._replace(beta1=group["momentum"]) if "max_momentum" in group else hyper
    numbers = group["lr"], group["momentum"], group["weight_decay"], group["eps"]
    a, b, c = group["ns_coefficients"]
    options = int(group["ns_steps"]), bool(group["nesterov"]), group["adjust_lr_fn"]
    return kernels.MuonHyper(*numbers, a, b, c, *options)


def make_state(
    weights: Sequence[Tensor], indices: Sequence[int], groups: Sequence[Group], checksummed: bool
) -> list[kernels.Piece]:
    pieces: dict[int, kernels.Piece] = {}
    for adamw, moments in ((True, adam.MOMENTS), (False, (MUON_MOMENT,))):
        rows = [row for row, index in enumerate(indices) if is_adamw(groups[index]) == adamw]
        own = [weights[row] for row in rows], [indices[row] for row in rows]
        pieces.update(zip(rows, kernels.make_pieces(*own, checksummed, moments), strict=True))
    return [pieces[row] for row in range(len(weights))]


class Plan:
    """The matrices of some slots, and the rest."""

    def __init__(self, slots: Sequence[StateSlot]) -> None:
        self._kinds = {(slot.piece.group, slot.piece.is_adam) for slot in slots}
        self._adam_rows = [row for row, slot in enumerate(slots) if slot.piece.is_adam]
        matrices: dict[Any, list[int]] = {None: []}  # By the group that they are sharded over.
        for row, slot in enumerate(slots):
            if not slot.piece.is_adam:
                group = muon_shards.group_of(slot.param) if slot.info.is_fsdp else None
                matrices.setdefault(group, []).append(row)
        self._muon_rows = matrices.pop(None)
        self._sharded = [
            (muon_shards.ShardedMuonPlan([slots[row] for row in rows], group), rows)
            for group, rows in matrices.items()
        ]
        self._adam = kernels.AdamPlan([slots[row].piece for row in self._adam_rows])
        self._muon = kernels.MuonPlan([_matrix(slots[row]) for row in self._muon_rows])

    def run(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        for index, has_adam_state in self._kinds:
            if isinstance(inputs.groups[index], kernels.Hyper) != has_adam_state:
                raise LockstepError(
                    f"group {index} has a parameter whose state is of the other algorithm. To "
                    "change between Muon and AdamW, build a new optimizer."
                )
        # The long work first, so that a GPU is busy while the host goes on.
        self._muon.run([grads[row] for row in self._muon_rows], inputs)
        for plan, rows in self._sharded:
            plan.run([grads[row] for row in rows], inputs)
        self._adam.run([grads[row] for row in self._adam_rows], inputs)


plan = Plan


def _matrix(slot: StateSlot) -> kernels.Matrix:
    rows, columns = slot.shape
    return kernels.Matrix(slot.piece, (rows, columns), transposed=slot.order == [1, 0])


def parse(state_dict: Mapping[str, Any], groups: list[Group]) -> tuple[list[Group], Entries]:
    merged: list[Group] = []
    entries: dict[Tensor, Mapping[str, Any]] = {}
    for group, saved in zip(groups, state_dicts.saved_groups(state_dict, groups), strict=True):
        if is_adamw(saved) != is_adamw(group) or not (is_adamw(saved) or "ns_steps" in saved):
            raise ValueError(
                f"group {len(merged)} of the state dict is not for "
                f"{'AdamW' if is_adamw(group) else 'Muon'}: it holds {listed(saved)}. Build the "
                "optimizer with the groups that were saved."
            )
        if is_adamw(group):
            (new,), found = adam.parse({**state_dict, "param_groups": [saved]}, [group])
            entries |= found
        else:
            _check_group(new := saved | {"params": group["params"]})
            for param, key in zip(group["params"], saved["params"], strict=True):
                if entry := state_dict["state"].get(key):
                    state_dicts.check_tensors(param, entry, [MUON_MOMENT])
                    entries[param] = entry
        merged.append(new)
    return merged, entries
