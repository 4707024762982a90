"""The user's `state` as a flat table, and what is saved along with it unasked."""

import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lockstep import _torch
from lockstep.checkpoint.optimizers import parameters
from lockstep.checkpoint.wrappers import Wrapper, modules_in
from lockstep.engine.reducer import Reducer
from lockstep.errors import CheckpointError
from lockstep.params import masters, ownership, registry
from lockstep.params.protocols import Sharded

Entries = dict[str, Any]
WRAPPERS = ".wrappers/"  # The prefix of the hidden entries for what wrappers add to optimizers.


class Accessors(NamedTuple):
    """Lets something with other method names pass for an object with a state dict."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def kind_of(value: Any) -> str:
    if isinstance(value, nn.Module):
        return "module"
    if isinstance(value, Optimizer):
        return "optimizer"
    return "object" if callable(getattr(value, "state_dict", None)) else "value"


def _adapted(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return _python_generator(value)
    if isinstance(value, np.random.RandomState):
        return Accessors(lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return value


def _python_generator(generator: Any) -> Accessors:
    def get() -> Any:
        version, words, gauss = generator.getstate()
        return version, np.array(words, dtype=np.uint32), gauss

    return Accessors(get, lambda s: generator.setstate((s[0], tuple(s[1].tolist()), s[2])))


def _children(value: Any) -> dict[Any, Any] | None:
    """The items of a container that has objects to fill somewhere inside it."""
    if type(value) not in (list, tuple) and not isinstance(value, dict):
        return None
    items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    holds_objects = any(kind_of(_adapted(v)) != "value" or _children(v) for v in items.values())
    return items if holds_objects and kind_of(value) == "value" else None


def flatten(state: Mapping[str, Any], saved: Collection[str] | None = None) -> Entries:
    """The entries of `state`. One that holds objects, as a list of optimizers does, is split up.

    So is one that wraps a sharded optimizer, or that was split in the entries that were `saved`.
    """
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"state is a {type(state).__name__}. Pass a mapping, such as {{'model': model}}."
        )
    entries: Entries = {}

    def add(name: str, value: Any) -> None:
        if children := _children(value):
            for key, child in children.items():
                add(f"{name}/{key}", child)
        elif name in entries:
            raise CheckpointError(f"two entries are named {name!r}. Rename one.")
        elif inner := _inner_optimizers(name, value, saved):
            entries[WRAPPERS + name] = Wrapper(value)
            for index, optimizer in enumerate(inner):
                add(name if len(inner) == 1 else f"{name}/{index}", optimizer)
        else:
            entries[name] = _adapted(value)

    for name, value in state.items():
        if not isinstance(name, str) or name.startswith("."):
            raise CheckpointError(
                f"{name!r} cannot name an entry. Use a string with no leading dot."
            )
        add(name, value)
    return entries


def _inner_optimizers(name: str, value: Any, saved: Collection[str] | None) -> list[Optimizer]:
    if kind_of(value) not in ("optimizer", "object"):
        return []
    if saved is not None:
        return Wrapper(value).inner() if WRAPPERS + name in saved else []
    wrapper = Wrapper(value)
    inner = wrapper.inner() if wrapper.has_sharded else []
    return inner if any(isinstance(optimizer, Sharded) for optimizer in inner) else []


def replaced(name: str, value: Any, loaded: Entries) -> Any:
    """What stands under `name` once the plain values in `loaded` have taken their places."""
    if not (children := _children(value)):
        return loaded.get(name, value)
    children = {key: replaced(f"{name}/{key}", child, loaded) for key, child in children.items()}
    if isinstance(value, dict):
        value.update(children)
        return value
    return type(value)(children.values())


def modules_of_object(value: Any) -> list[nn.Module]:
    return modules_in(value) if kind_of(value) == "object" else []


def _parameters(entries: Entries) -> Iterator[Tensor]:
    for value in entries.values():
        if isinstance(value, nn.Module):
            yield from value.parameters()
            yield from (p for group in _torch.Fsdp(value).groups for p in group.parameters())
        elif isinstance(value, Optimizer):
            yield from map(masters.model_parameter, parameters(value))
    # The tensors of a `state_dict()` are not the parameters, but they lie in the same memory.
    states = [value.state_dict() for value in entries.values() if modules_of_object(value)]
    plain = {
        _address(leaf)
        for leaf in _torch.leaves([dict(entries), states])
        if isinstance(leaf, Tensor)
    }
    if plain := plain - {0}:
        yield from (param for param in registry.parameters() if _address(param) in plain)


def _address(tensor: Tensor) -> int:
    tensor = _torch.local(tensor)
    has_memory = type(tensor) is Tensor or isinstance(tensor, nn.Parameter)
    usable = has_memory and tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return tensor.data_ptr() if usable and not _torch.is_wrapper(tensor) else 0


def reducers(entries: Entries) -> list[Reducer]:
    """The reducers that guard any of the parameters, in an order that all ranks share."""
    found = {of(p) for p in _parameters(entries) for of in (ownership.owner, ownership.wrapper)}
    return sorted((r for r in found if r is not None), key=lambda reducer: reducer.order)


def tied_weights(entries: Entries) -> dict[str, Tensor]:
    """The weights that must equal those of other pipeline stages, by the name of their tie."""
    ties = ((registry.lookup(param).tie, param) for param in _parameters(entries))
    return {tie.name: param for tie, param in ties if tie is not None}


def rng_states(entries: Entries) -> Entries:
    """The RNG states of the modules' reducers, as hidden entries."""
    return {
        rng_key(name.removeprefix(WRAPPERS), index): found
        for name, value in entries.items()
        if isinstance(value, nn.Module) or modules_of_object(value)
        for index, reducer in enumerate(reducers({name: value}))
        if (found := reducer.rng) is not None
    }


def rng_key(module: str, index: int) -> str:
    """The name of the hidden entry for one of a module's reducers."""
    return f".streams/{module}/{index}"  # The prefix is part of the checkpoint format.


def surroundings(entries: Entries) -> Entries:
    """The global state on which the next step depends, as hidden entries."""
    found: Entries = {
        ".random/torch": Accessors(torch.get_rng_state, torch.set_rng_state),
        ".random/numpy": Accessors(lambda: np.random.get_state(legacy=False), np.random.set_state),
        ".random/python": _python_generator(random),
    }
    if torch.cuda.is_initialized():
        found[".random/cuda"] = Accessors(torch.cuda.get_rng_state, torch.cuda.set_rng_state)
    amp = sys.modules.get("lockstep.amp")
    if amp and any(registry.lookup(param).scale is not None for param in _parameters(entries)):
        found[".amp"] = amp
    return found
