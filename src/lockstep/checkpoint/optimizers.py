"""Optimizers in checkpoints: one form for all of them, keyed by parameter name.

lockstep's optimizers are known by the `Fused` protocol, and read and written in
place. Any other goes through its `state_dict()`.
"""

import collections
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lockstep import _torch
from lockstep.checkpoint.contents import Inbox, Outbox
from lockstep.checkpoint.modules import plain_name
from lockstep.checkpoint.parts import Box, Part, Region, peers_of
from lockstep.errors import CheckpointError, listed
from lockstep.params import registry
from lockstep.params.masters import model_parameter
from lockstep.params.protocols import Fused, algorithm_of

# These belong to the optimizer that was built here, not to the run that is resumed.
_LOCAL_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")

Names = Mapping[Tensor, tuple[str, str]]  # Each parameter's entry, and its name there.


def name_parameters(state: Mapping[str, Any]) -> Names:
    names: dict[Tensor, tuple[str, str]] = {}
    for entry, value in state.items():
        if isinstance(value, nn.Module):
            for key, param in value.named_parameters():
                names.setdefault(param, (entry, plain_name(value, key)))
        elif isinstance(value, nn.Parameter):
            names.setdefault(value, (entry, entry))
    return names


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _keys(optimizer: Optimizer, names: Names) -> list[str]:
    """Each parameter's name, or `#position` if it has none to itself."""
    pairs = []
    for param in map(model_parameter, parameters(optimizer)):
        known = (registry.lookup(param).name or "").replace("_orig_mod.", "")
        pairs.append(names.get(param, ("", known)))
    counts = collections.Counter(name for _, name in pairs)
    keys = [f"{entry}:{name}" if counts[name] > 1 and entry else name for entry, name in pairs]
    counts = collections.Counter(keys)
    return [key if key and counts[key] == 1 else f"#{i}" for i, key in enumerate(keys)]


def export(optimizer: Optimizer, names: Names, out: Outbox) -> None:
    params = parameters(optimizer)
    keys = dict(zip(params, _keys(optimizer, names), strict=True))
    tensors: dict[Tensor, dict[str, str]] = collections.defaultdict(dict)
    elsewhere = set()  # Those whose state, and so whose record, another rank has.
    if isinstance(optimizer, Fused):
        groups, rest = optimizer.param_groups, {}
        states = {}
        for slot in optimizer._export_slots():
            own = slot.piece.extra or optimizer.state.get(slot.param, {})
            states[slot.param] = {k: v for k, v in own.items() if k not in slot.state()}
            if slot.piece.extra is not None and not slot.whole:
                elsewhere.add(slot.param)
                if own:  # A wrapper has added these on every rank, the owner too.
                    out.put(f"everywhere/{keys[slot.param]}", sorted(own, key=str))
            tensors[slot.param] = _export_slot(slot, f"state/{keys[slot.param]}", out)
    else:
        rest = dict(optimizer.state_dict())
        groups, packed = rest.pop("param_groups"), rest.pop("state")
        indices = [index for group in groups for index in group["params"]]
        states = {p: packed[i] for p, i in zip(params, indices, strict=True) if i in packed}
        rest["state"] = {key: packed[key] for key in packed.keys() - set(indices)}
    for number, group in enumerate(optimizer.param_groups):
        for param in (param for param in group["params"] if param not in elsewhere):
            key, state = keys[param], dict(states.get(param, {}))
            for name, value in list(state.items()):
                if type(name) is str and isinstance(value, Tensor) and not value.is_sparse:
                    tensors[param][name] = out.put_tensor(f"state/{key}/{name}", state.pop(name))
            # The record lists its tensors, as another rank may have state that this one lacks.
            record = {"group": number, "shape": list(param.shape), "state": state}
            out.put(f"params/{key}", record | {"tensors": dict(sorted(tensors[param].items()))})
    out.put("algorithm", algorithm_of(optimizer))
    out.put("order", list(keys.values()))
    # Sorted, because loading reorders them, and not all ranks need have loaded.
    out.put(
        "groups", [{k: g[k] for k in sorted(g, key=str) if k not in _LOCAL_KEYS} for g in groups]
    )
    out.put("rest", {"state": {}} | rest)


def _region(slot: Any) -> Region:
    return Region.of(slot.param)._replace(order=tuple(slot.order), span=slot.span)


def _export_slot(slot: Any, prefix: str, out: Outbox) -> dict[str, str]:
    """Add one parameter's state, and return the names of its tensors."""
    region, peers = _region(slot), slot.peers + peers_of(slot.param)
    for name, count in slot.piece.counts.items():
        out.put_tensor(f"{prefix}/{name}", count)
    for name, flat in slot.moments.items():

        def read(box: Box, flat: Tensor = flat) -> Tensor:
            return region.shaped(box, flat[region.within(box)])

        out.parts[f"{prefix}/{name}"] = Part(region, flat.dtype, read, [flat], peers)
    if sources := slot.master_sources():

        def read_master(box: Box) -> Tensor:
            return region.shaped(box, slot.master(region.within(box)))

        out.parts[f"{prefix}/master"] = Part(region, torch.float32, read_master, sources, peers)
    return {name: f"{prefix}/{name}" for name in (*slot.state(), *["master"] * bool(sources))}


class OptimizerLoad:
    """Making one checks that the saved optimizer fits, and changes nothing.

    Args:
        weights: The stored tensor that each of the model's parameters will be filled from.

    Attributes:
        masters: The stored fp32 master of each of the model's parameters that has one.
        kept: The model's parameters for which this optimizer keeps a master.
    """

    def __init__(
        self, optimizer: Optimizer, names: Names, saved: Inbox, weights: Mapping[Tensor, int]
    ) -> None:
        self._optimizer = cast(Any, optimizer)
        self._saved = saved
        if (algorithm := saved.get("algorithm")) != algorithm_of(optimizer):
            self._refuse(f"it has the state of {algorithm}, not of {algorithm_of(optimizer)}")
        self._keys = dict(zip(parameters(optimizer), self._match(names), strict=True))
        self.masters: dict[Tensor, int] = {}
        self.kept = {model_parameter(param) for param in self._keys if self._keeps_master(param)}
        self._numbers: dict[Tensor, dict[str, int]] = {}
        self._states: dict[Tensor, dict[Any, Any]] = {}
        self._left_alone: set[Tensor] = set()
        self._added: dict[Tensor, dict[Any, Any]] = {}  # By a wrapper, where another rank owns it.
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                if (record := self._checked_record(self._keys[param], param, number)) is None:
                    self._left_alone.add(param)
                    record = {"state": {}, "tensors": {}}
                self._states[param] = record["state"]
                numbers = {name: saved.number(path) for name, path in record["tensors"].items()}
                weight = model_parameter(param)
                if "master" in numbers:
                    self.masters[weight] = numbers["master"]
                elif (
                    weight in weights and weight in self.kept and (numbers or weight.requires_grad)
                ):
                    numbers["master"] = weights[weight]  # With all the bits that it was saved with.
                self._numbers[param] = numbers
        self._groups = self._merged_groups()
        if isinstance(optimizer, Fused):
            self._groups = self._optimizer._checked_groups(self._groups)
            self._check_moments()
        else:
            self._state_dict = self._read_state_dict()

    def _keeps_master(self, param: Tensor) -> bool:
        if isinstance(self._optimizer, Fused):
            return param.dtype in (torch.float16, torch.bfloat16)
        return model_parameter(param) is not param

    def _refuse(self, reason: str) -> None:
        raise CheckpointError(
            f"the checkpoint's {self._saved.entry!r} does not fit: {reason}. Build the optimizer "
            "as it was saved, or leave it out."
        )

    def _match(self, names: Names) -> list[str]:
        """The saved name of each parameter."""
        saved, keys = self._saved, _keys(self._optimizer, names)
        missing = [repr(key) for key in keys if f"params/{key}" not in saved.values]
        if not missing:
            return keys
        order = saved.get("order")
        # Where either side lacks a name, or the entry that tells equal names apart, go by position.
        if len(order) == len(keys) and all(map(_may_match, order, keys)):
            return order
        # A position says nothing once parameters may have come or gone.
        if saved.passed_over is None or any(key.startswith("#") for key in (*order, *keys)):
            self._refuse(f"it has no {listed(missing)}")
        return keys

    def _checked_record(self, key: str, param: Tensor, group: int) -> dict[Any, Any] | None:
        if f"params/{key}" not in self._saved.values:
            self._saved.excuses(f"params/{key}", "not saved")
            return None
        record = self._saved.get(f"params/{key}")
        if tuple(record["shape"]) != tuple(param.shape):
            if self._saved.excuses(f"params/{key}", "of another shape"):
                return None
            self._refuse(f"{key!r} had shape {tuple(record['shape'])}, not {tuple(param.shape)}")
        if record["group"] != group:
            self._refuse(f"{key!r} was in parameter group {record['group']}, not {group}")
        return record

    def _merged_groups(self) -> list[dict[str, Any]]:
        own = self._optimizer.param_groups
        groups = self._saved.get("groups", own)
        if len(groups) != len(own):
            self._refuse(f"it has {len(groups)} parameter groups, not {len(own)}")
        uncorrected = any(not group.get("bias_correction", True) for group in groups)
        if uncorrected and isinstance(self._optimizer, torch.optim.Adam):
            self._refuse("torch's Adam cannot go on with bias_correction=False")
        merged, count = [], 0
        for saved, group in zip(groups, own, strict=True):
            size = len(group["params"])
            local = {key: group[key] for key in _LOCAL_KEYS if key in group}
            merged.append(saved | local | {"params": list(range(count, count + size))})
            count += size
        return merged

    def _check_moments(self) -> None:
        slots = {slot.param: slot for slot in self._optimizer._export_slots()}
        for param, numbers in self._numbers.items():
            key, state = self._keys[param], self._states[param]
            needed = slots[param].state().keys() if param in slots else set()
            found = {*numbers, *state} & needed
            if found and found != needed:
                self._refuse(f"the state of {key!r} has only {listed(sorted(found))}")
            for name in numbers.keys() & {*needed, "master"} - {"step"}:
                if not self._saved.fits(f"state/{key}/{name}", numbers[name], param):
                    self._refuse(f"the {name!r} of {key!r} is not shaped like it")

    def _read(self, param: Tensor, name: str) -> Tensor:
        number = self._numbers[param][name]
        shape, dtype = self._saved.reader.form(number)
        if shape == tuple(param.shape) and name != "step":
            dtype = torch.promote_types(dtype, torch.float32) if name == "master" else dtype
            tensor = torch.empty_like(param.detach(), dtype=dtype)
        else:  # `load_state_dict` moves it to where it belongs.
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._saved.fill(number, tensor)
        return tensor

    def _read_state_dict(self) -> dict[str, Any]:
        state_dict = self._saved.get("rest")
        for index, (param, numbers) in enumerate(self._numbers.items()):
            # amp makes a master for a frozen weight when its state arrives.
            takes_master = self._keeps_master(param) or registry.lookup(param).scale is not None
            names = [name for name in numbers if name != "master" or takes_master]
            if state := self._states[param] | {name: self._read(param, name) for name in names}:
                state_dict["state"][index] = state
        if self._left_alone:
            own = self._optimizer.state_dict()["state"]
            places = (
                index for index, param in enumerate(self._numbers) if param in self._left_alone
            )
            state_dict["state"] |= {index: own[index] for index in places if index in own}
        return state_dict | {"param_groups": self._groups}

    def apply(self) -> None:
        optimizer = self._optimizer
        if not isinstance(optimizer, Fused):
            optimizer.load_state_dict(self._state_dict)
            return
        optimizer.param_groups = self._groups
        stateful = {param for param, found in self._numbers.items() if found or self._states[param]}
        slots = optimizer._export_slots() if self._left_alone else []
        kept = {slot.param: slot for slot in slots if slot.param in self._left_alone and slot.used}
        del slots  # So that the rest of the old state can be freed.

        def fill(slot: Any) -> None:
            slot.inherit(kept[slot.param]) if slot.param in kept else self._fill(slot)

        optimizer._import_slots(stateful | kept.keys(), fill)
        for param, added in self._added.items():
            self._optimizer.state[param].update(added)
        for hook in _torch.optimizer_load_hooks(self._optimizer)[1]:
            hook(optimizer)

    def _fill(self, slot: Any) -> None:
        param, region = slot.param, _region(slot)
        numbers, state = self._numbers[param], dict(self._states[param])

        def fill(name: str, flat: Tensor) -> Tensor:
            boxes = region.boxes(region.span)
            views = [(region.place(b), region.shaped(b, flat[region.within(b)])) for b in boxes]
            self._saved.reader.fill(numbers[name], views)
            return flat

        if slot.piece.extra is not None and not slot.whole:
            if (name := f"everywhere/{self._keys[param]}") in self._saved.values:
                self._added[param] = {
                    key: self._read(param, key).to(param.device) if key in numbers else state[key]
                    for key in self._saved.get(name)
                }
            return
        state |= {n: self._read(param, n) for n in numbers.keys() - {*slot.moments, "master"}}
        for name, count in slot.piece.counts.items():
            count.fill_(float(state.pop(name, 0)))
        for name in numbers.keys() & slot.moments.keys():
            fill(name, slot.moments[name])
        if slot.master_sources() and "master" in numbers:
            slot.write_master(fill("master", slot.piece.step.new_empty(len(region.span))))
        own = self._optimizer.state[param] if slot.piece.extra is None else slot.piece.extra
        own.update(state)


def _may_match(a: str, b: str) -> bool:
    return a.startswith("#") or b.startswith("#") or a.rpartition(":")[2] == b.rpartition(":")[2]
