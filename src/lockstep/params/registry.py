"""What lockstep knows of each parameter.

Wrappers, optimizers and amp share it, in any order, without importing each other. Nothing here
keeps a parameter, a wrapper or an optimizer alive.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


class GradScale(Protocol):
    """Loss scaling, as the engine sees it. One object serves many parameters."""

    def factor(self, param: torch.Tensor) -> torch.Tensor | None:
        """What the stored gradient of `param` is multiplied by now, or None for 1."""

    def settle(self) -> None:
        """Finish any unscaling that was put off, so that the gradients are alike on all ranks."""

    def admit(self, param: torch.Tensor, grad: torch.Tensor, factor: torch.Tensor | None) -> None:
        """Ready `grad`, which is multiplied by `factor`, to be added to the gradient of `param`."""

    def moved(self, param: torch.Tensor, old: torch.Tensor) -> None:
        """The gradient of `param`, which was in `old`, is in another tensor now."""

    def export(self) -> object:
        """A description, in plain values, of the scale of the backward that is syncing."""

    def adopt(self, exported: Any) -> None:
        """This rank ran no backward, and is about to receive the gradients of one that did."""

    def received(self) -> None:
        """Those gradients are in place."""


@dataclass(eq=False)
class ParamInfo:
    """One parameter's record."""

    # Its name in the module that was wrapped, for messages.
    name: str | None = None
    # These four belong to `params/masters.py`: see Note [Masters].
    # All 32 bits of a half weight: the tensor of its `Master`, or its stash.
    master: torch.Tensor | None = None
    # Of a master that stands in a torch optimizer's groups: the model's parameter.
    master_of: weakref.ref[torch.Tensor] | None = None
    # The lockstep optimizers that step it, each with a master of its own.
    master_keepers: list[weakref.ref[Any]] = field(default_factory=list)
    # For loads since the last step: the digest of the weight before, and the bits of `master`.
    replaced: list[tuple[int, torch.Tensor | None]] = field(default_factory=list)
    # The `grad_dtype` that stands in for torch's default: see `params/wide_grads.py`.
    pinned: torch.dtype | None = None
    # Reducers that have asked to average its gradient, oldest first.
    reducers: list[weakref.ref[Any]] = field(default_factory=list)
    # The first in line among them, kept because each gradient asks for it.
    owner: weakref.ref[Any] | None = None
    # The handle of the engine's gradient hook. There is one, whoever owns the parameter.
    hook: Any = None
    # What it costs to step, if its sharded optimizer needs it whole on one rank. Otherwise 0.
    whole_cost: int = 0
    # Whether a wrapper was told to leave it alone, so that each rank has a value of its own.
    ignored: bool = False
    # Of a buffer: whether it keeps each rank's own value from a backward until the next forward.
    per_rank: bool = False
    # The groups that it is split over, if the user has said so. DTensors say it themselves.
    split_over: tuple[Any, ...] = ()
    # These four are for Note [Sharded parameters]. Whether FSDP2 reduces its gradient.
    is_fsdp: bool = False
    # The reducer of the wrapper over whose ranks it is sharded.
    wrapper: Callable[[], Any] | None = None
    # Whether this rank is the one among the holders of its shard that counts it in a norm.
    is_first_copy: bool = True
    # The handle of the hook that scales an expert's gradient.
    scaling_hook: Any = None
    # The `Tie` that it shares with other pipeline stages.
    tie: Any = None
    # Set by amp.
    scale: GradScale | None = None


# By id, as `WeakIdKeyDictionary` would take most of the time of setting up many small tensors.
_records: dict[int, tuple[Callable[[], torch.Tensor | None], ParamInfo]] = {}


def info(param: torch.Tensor) -> ParamInfo:
    """The record of `param`, made on first use."""
    if (key := id(param)) not in _records:
        _records[key] = weakref.ref(param, functools.partial(_records.pop, key)), ParamInfo()
    return _records[key][1]


class _Pin:
    def __init__(self, param: torch.Tensor) -> None:
        key, record = id(param), lookup(param)
        _records[key] = lambda: param, record
        weakref.finalize(self, _unpin, param, record).atexit = False


def _unpin(param: torch.Tensor, record: ParamInfo) -> None:
    if not any(ref() for ref in record.reducers) and not any(r() for r in record.master_keepers):
        del _records[id(param)]
    else:
        _records[id(param)] = weakref.ref(param, functools.partial(_records.pop, id(param))), record


_pins: weakref.WeakValueDictionary[int, _Pin] = weakref.WeakValueDictionary()


def pin(param: torch.Tensor) -> object:
    """Keep `param` and its record for as long as the result lives, with no weak reference to it.

    FSDP2 cannot cast a parameter that has one, nor move it from the meta device.
    """
    return _pins.get(id(param)) or _pins.setdefault(id(param), _Pin(param))


def lookup(param: torch.Tensor) -> ParamInfo:
    """The record of `param` for reading, or an empty one.

    Unlike `info`, it leaves no weak reference to the tensor, which would stop FSDP2 and
    `torch.utils.swap_tensors` from casting it.
    """
    return _records[id(param)][1] if id(param) in _records else ParamInfo()


# The `loss_id` of the `scale_loss` that is running, unless its scale is 1. Set by amp.
scaled_loss: int | None = None

# All-gathers of weights that `overlap_param_sync` has left running. Each has a `wait()`.
arriving: weakref.WeakSet[Any] = weakref.WeakSet()

# What else brings weights up to date. Each is local, and cheap if there is nothing to do.
before_reading: list[Callable[[], None]] = []


def wait_for_weights() -> None:
    """Call this before reading or writing weights outside a forward."""
    while arriving:
        arriving.pop().wait()
    for update in before_reading:
        update()


def parameters() -> list[torch.Tensor]:
    """The tensors that have a record."""
    return [param for ref, _ in list(_records.values()) if (param := ref()) is not None]


def describe(param: torch.Tensor) -> str:
    """How a message should refer to `param`."""
    name = lookup(param).name
    return repr(name) if name else f"the parameter of shape {tuple(param.shape)}"


def loss_scale(param: torch.Tensor) -> torch.Tensor | None:
    """What the stored gradient of `param` is multiplied by, or None for 1."""
    scale = lookup(param).scale
    return None if scale is None else scale.factor(param)
