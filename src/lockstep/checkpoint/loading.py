"""`lockstep.load`."""

import collections
import contextlib
import copy
import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _torch
from lockstep.checkpoint import directory, entries, optimizers
from lockstep.checkpoint.contents import CURE, Inbox, PerRankError
from lockstep.checkpoint.coordinator import PARTLY_LOADED, Coordinator
from lockstep.checkpoint.modules import ModuleLoad
from lockstep.checkpoint.optimizers import OptimizerLoad
from lockstep.checkpoint.storage import Reader
from lockstep.checkpoint.wrappers import Wrapper
from lockstep.errors import CheckpointError, listed, notice
from lockstep.params import registry

_UNCHANGED = "Nothing was changed."
_ATTEMPTS = 10


@torch.inference_mode(False)  # What is loaded must be fit for training.
def load(
    path: str | os.PathLike[str], state: Mapping[str, Any], strict: bool = True
) -> dict[str, Any]:
    """Fill the objects in `state` from the checkpoint at `path`, at any world size.

    Every rank calls it. The whole checkpoint is verified before any object is changed. Loading an
    optimizer, or everything that was saved, also restores the random generators and the loss scale.

    Args:
        path: A directory that `lockstep.save` wrote.
        state: Some or all of the saved names, each with an object to fill or with a placeholder.
        strict: If false, tensors and entries that are missing, extra or of another shape are left
            alone, and named in one notice.

    Returns:
        `state`, in which the saved plain values have replaced the placeholders.

    Raises:
        CheckpointError: On every rank, if the checkpoint is damaged or does not fit. If there is
            none at `path`, the error is also a `FileNotFoundError`.
    """
    path = directory.locate(path)
    registry.wait_for_weights()
    coordinator = Coordinator("load", path, "" if strict else "strict=False")
    reader = _open(path, coordinator)
    with contextlib.closing(reader.files), _torch.profiled("lockstep::load"):
        return _load(reader, state, strict, coordinator)


def _open(path: Path, coordinator: Coordinator) -> Reader:
    """Another job may commit a save between one rank's look and another's. Then they look again."""
    for _ in range(_ATTEMPTS):
        with coordinator.disk_stage(_UNCHANGED):
            reader = Reader(path, coordinator.tick)
        if coordinator.agree(reader.checksum):
            return reader
    raise CheckpointError(
        f"the ranks see different checkpoints at {path}. Keep it on a file system that all share."
    )


def _load(
    reader: Reader, state: Mapping[str, Any], strict: bool, coordinator: Coordinator
) -> dict[str, Any]:
    with coordinator.disk_stage(_UNCHANGED), torch.no_grad():
        table = entries.flatten(state, reader.manifest["entries"])
        job = _Load(table, reader, coordinator, strict)
    job.check_leftovers()
    with coordinator.disk_stage(_UNCHANGED):
        reader.verify(coordinator.rank, coordinator.size)
    # Only an object's own `load_state_dict` can tell whether its state fits, so these go first.
    with contextlib.ExitStack() as undo:
        with coordinator.disk_stage(_UNCHANGED):
            job.fill_objects(undo)
        undo.pop_all()
    with coordinator.disk_stage(PARTLY_LOADED):
        job.fill_the_rest()
    if job.passed_over:
        notice(f"loading {reader.path} left these alone: {', '.join(job.passed_over)}.")
    if not reader.manifest.get("finite", True):
        notice(f"{reader.path} has weights that are not finite. An older checkpoint may not.")
    for reducer in entries.reducers(table):
        reducer.guard.forget()
    result: Any = state if isinstance(state, MutableMapping) else dict(state)
    for name, value in state.items():
        result[name] = entries.replaced(name, value, job.values)
    return result


class _Load:
    """Making one matches this rank's entries with the saved ones, and changes nothing."""

    def __init__(
        self, table: entries.Entries, reader: Reader, coordinator: Coordinator, strict: bool
    ) -> None:
        self.passed_over: list[str] | None = None if strict else []
        self._coordinator, self._reader = coordinator, reader
        self._inboxes = {
            name: Inbox(name, reader, coordinator, self.passed_over)
            for name in reader.manifest["entries"]
        }
        self._objects: list[tuple[str, Any, Any]] = []
        self._parameters: list[tuple[Tensor, Tensor]] = []
        self.values: entries.Entries = {}

        saved = [name for name in self._inboxes if not name.startswith(".")]
        missing = [repr(name) for name in table if name not in self._inboxes]
        if missing and self.passed_over is None:
            raise CheckpointError(f"it has no {listed(missing)}, only {listed(map(repr, saved))}.")
        if self.passed_over is not None:
            self.passed_over += [f"{name} (not saved)" for name in missing]
            table = {name: value for name, value in table.items() if name in self._inboxes}
        kinds: dict[str, entries.Entries] = {
            "module": {},
            "optimizer": {},
            "object": {},
            "value": {},
        }
        for name, value in table.items():
            kind, found = entries.kind_of(value), self._inboxes[name].kind
            # An object's state dict is a plain value, and may be read or given as one.
            if kind != found and {kind, found} != {"object", "value"}:
                raise CheckpointError(
                    f"{name!r} is {_with_article(kind)} here, but was {_with_article(found)}."
                )
            kinds[kind][name] = value

        self._loaded = set(table)
        self._modules = [ModuleLoad(m, self._inboxes[name]) for name, m in kinds["module"].items()]
        weights = {p: number for job in self._modules for p, number in job.sources.items()}
        names = optimizers.name_parameters(table)
        self._optimizers = [
            OptimizerLoad(optimizer, names, self._inboxes[name], weights)
            for name, optimizer in kinds["optimizer"].items()
        ]
        for name, value in kinds["value"].items():
            self._add_value(name, value)
        for name, value in kinds["object"].items():
            self._add_object(name, value)
        hidden = entries.rng_states(table)
        if self._optimizers or table.keys() >= set(saved):
            hidden |= entries.surroundings(table)
            unused = self._inboxes.keys() - hidden.keys()
            if any(entries.rng_key(name, 0) in unused for name in kinds["module"]):
                notice(
                    "the checkpoint is of a run with reproducible=True, but the model here has no "
                    "such wrapper. To go on with the same random numbers, wrap it before loading."
                )
        for name in hidden.keys() & self._inboxes.keys():
            try:
                self._add_object(name, hidden[name])
            except PerRankError:
                if not name.startswith(".random/"):
                    raise
                notice(
                    "the checkpoint was saved on other ranks, each with random generators of its "
                    "own. Those that differed keep the state that they have here."
                )

    def _add_value(self, name: str, placeholder: Any) -> None:
        saved = self._inboxes[name]
        if isinstance(placeholder, nn.Parameter):  # Others hold on to it, so fill it in place.
            if "value" not in saved.tensors:
                raise CheckpointError(f"{name!r} is a parameter here, but no tensor was saved.")
            if saved.fits("value", saved.number("value"), placeholder):
                self._parameters.append((placeholder, saved.get("value", placeholder)))
        else:
            if _is_live_state_dict(placeholder):
                notice(
                    f"{name!r} is a state dict, which load() only replaces in `state`. Its model "
                    "or optimizer stays as it is until you call load_state_dict() with the result. "
                    "Pass the object itself, to have it filled."
                )
            self.values[name] = self._keep_trained(
                name, placeholder, saved.get("value", placeholder)
            )

    def _keep_trained(self, name: str, here: Any, saved: Any) -> Any:
        """`saved`, except that parameters in `here` keep their places, and will get its values."""
        if _is_trained(here):
            if not isinstance(saved, Tensor) or saved.shape != here.shape:
                if self.passed_over is not None:
                    self.passed_over.append(f"{name!r} (not saved, or of another shape)")
                    return here
                raise CheckpointError(
                    f"{name!r} is a parameter of shape {tuple(here.shape)} here, but no such "
                    "tensor was saved."
                )
            self._parameters.append((here, saved))
            return here
        if not any(map(_is_trained, _torch.leaves(here))):
            return saved
        own, items = _items(here), _items(saved)
        kept = {key: self._keep_trained(f"{name}/{key}", own[key], items.get(key)) for key in own}
        if isinstance(saved, tuple):
            return tuple(kept.get(key, item) for key, item in items.items())
        for key in kept.keys() & items.keys():
            saved[key] = kept[key]
        return saved

    def _add_object(self, name: str, target: Any) -> None:
        if not hasattr(target, "load_state_dict"):
            raise CheckpointError(f"{name!r} has state_dict(), but no load_state_dict().")
        self._objects.append((name, target, self._inboxes[name].get("value", target.state_dict())))

    def check_leftovers(self) -> None:
        """Look for saved parts of a module or an optimizer that no rank has. A collective."""
        items = [
            (inbox, name)
            for inbox in self._inboxes.values()
            for name in (*inbox.values, *inbox.tensors)
            if inbox.kind == "module" or (inbox.kind == "optimizer" and name.startswith("params/"))
        ]
        # Two bits for each: whether this rank loads the entry, and whether it wants the item.
        flags = bytes((box.entry in self._loaded) | (name in box.used) << 1 for box, name in items)
        union = self._coordinator.channel.all_reduce_or(
            int.from_bytes(flags, "little"), 8 * len(flags)
        )
        pairs = zip(items, union.to_bytes(len(flags), "little"), strict=True)
        extra = (item for item, bits in pairs if bits == 1)
        if left := [
            repr(f"{b.entry}/{name}") for b, name in extra if not b.excuses(name, "not here")
        ]:
            raise CheckpointError(
                f"cannot load {self._reader.path}: it has {listed(left)}, which no rank has here. "
                f"{CURE} {_UNCHANGED}"
            )

    def fill_objects(self, undo: contextlib.ExitStack) -> None:
        for name, target, state in self._objects:
            self._coordinator.tick()
            undo.callback(target.load_state_dict, _snapshot(target.state_dict()))
            try:
                target.load_state_dict(state)
            except Exception as error:
                raise CheckpointError(f"{name!r} refused its saved state: {error!r}.") from error

    @torch.no_grad()
    def fill_the_rest(self) -> None:
        masters = {p: number for job in self._optimizers for p, number in job.masters.items()}
        kept = {param for job in self._optimizers for param in job.kept}
        for module in self._modules:
            module.apply(masters, kept)
        for param, value in self._parameters:
            param.copy_(value)
        for optimizer in self._optimizers:
            optimizer.apply()
        for _, target, state in self._objects:
            if isinstance(target, Wrapper):  # Again, as it may keep the inner optimizer's groups.
                target.load_state_dict(state)


def _is_live_state_dict(value: Any) -> bool:
    """Whether `value` is an optimizer's state dict, or has tensors that are a model's own."""
    if not isinstance(value, Mapping):
        return False
    tensors = [t for t in value.values() if type(t) is Tensor and t.layout is torch.strided]
    users = collections.Counter(map(_torch.storage_address, tensors))
    shared = (
        t
        for t in tensors
        if _torch.storage_users(t.untyped_storage()) > users[_torch.storage_address(t)]
    )
    is_modules = len(tensors) == len(value) or _torch.is_module_state_dict(value)
    return value.keys() >= {"state", "param_groups"} or (
        is_modules and any(t.numel() for t in shared)
    )


def _is_trained(value: Any) -> bool:
    """Whether an optimizer may hold `value`, so that a new tensor cannot take its place."""
    return isinstance(value, nn.Parameter) or (
        isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    )


def _items(nest: Any) -> dict[Any, Any]:
    if isinstance(nest, Mapping):
        return dict(nest)
    return dict(enumerate(nest)) if isinstance(nest, (list, tuple, collections.deque)) else {}


def _with_article(kind: str) -> str:
    return f"an {kind}" if kind[0] == "o" else f"a {kind}"


def _snapshot(state: Any) -> Any:
    """A deep copy, also of tensors that have a history, which `deepcopy` alone refuses."""
    tensors = (leaf for leaf in _torch.leaves(state) if isinstance(leaf, Tensor))
    copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
    return copy.deepcopy(state, copies)
