"""Putting an optimizer under amp.

lockstep's own optimizers are *fused*: they keep their masters, and unscale, check and skip inside
their kernels. For any other, masters take the place of half weights in its groups.
"""

import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lockstep import _recording, _torch
from lockstep.amp import casts, stepping
from lockstep.amp.entry import Entry, detach_from_master, entry_of
from lockstep.amp.overflow import OverflowCheck
from lockstep.amp.scale_tracker import ScaleTracker
from lockstep.amp.state import state
from lockstep.comm import grid
from lockstep.errors import LockstepError, notice
from lockstep.params import masters
from lockstep.params.changes import ChangeDetector
from lockstep.params.masters import HALVES
from lockstep.params.protocols import Fused, Sharded

Method = Callable[..., Any]


class _Skip(Exception):
    """Leaves a step whose closure has overflowed. Its argument is the loss."""


def handler_of(optimizer: Any) -> "Handler | None":
    """What `initialize` has attached to `optimizer`, or to the one that it wraps."""
    handlers = (getattr(layer, "_amp_handler", None) for layer in _layers(optimizer))
    return next(filter(None, handlers), None)


def _layers(optimizer: Any) -> Iterator[Any]:
    """`optimizer`, the one that it wraps, and so on."""
    seen = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        held = getattr(optimizer, "__dict__", {}).values()
        inner = [value for value in held if isinstance(value, torch.optim.Optimizer)]
        named = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
        optimizer = named or (inner[0] if len(inner) == 1 else None)


class Handler:
    """Wraps the methods of one optimizer, which owns it."""

    restored = False  # Whether it came with a copy, which `initialize` has not been given yet.

    def __init__(self, optimizer: Any, master_weights: bool, replaces: bool = False) -> None:
        # Nothing here keeps the optimizer alive: a sharded one holds its parameters until it goes.
        self._optimizer = weakref.ref(optimizer)
        self._fused = isinstance(optimizer, Fused)
        self._sharded = isinstance(optimizer, Sharded)
        self._master_weights = master_weights
        self._replaces = replaces or (master_weights and not self._fused)
        self._seen: object = None
        self._detector = ChangeDetector()
        self.tracker = ScaleTracker(self._fused, self.refresh)
        self.overflow_check = OverflowCheck(self.tracker, self._sharded)
        self.refresh()
        if not self._fused:
            self._cast_state()
        optimizer._amp_handler = self
        for name in ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict"):
            if hasattr(type(optimizer), name):
                self._wrap(name)
        self._wrap("__reduce_ex__")
        for name in ("train", "eval") if self._replaces else ():
            if callable(getattr(type(optimizer), name, None)):
                self._wrap(name)

    @property
    def optimizer(self) -> Any:
        """The optimizer."""
        return self._optimizer()

    def refresh(self) -> None:
        """Follow parameters that were added, unfrozen or cast, and a later `initialize`."""
        optimizer = self.optimizer
        if self._fused:
            optimizer._scaler = self.overflow_check if state.scaled else None
            self.tracker.widens |= optimizer.max_grad_norm is None
            self.tracker.shares_norm = optimizer._needs_norm and self._adds_norms()
        for master in self.tracker.masters:
            master.follow_placement()
        if self._changed():
            entries, self._seen = [], None  # So that a refusal is repeated.
            for group in optimizer.param_groups:
                for index, param in enumerate(group["params"]):
                    entry = entry_of(param)
                    if param is entry.param and self._needs_master(entry):
                        group["params"][index] = tensor = stepping.make(entry)
                        for layer in _layers(optimizer):
                            if param in getattr(layer, "state", ()):
                                layer.state[tensor] = layer.state.pop(param)
                    elif param is not entry.stepped_as and param is entry.param:
                        entry = detach_from_master(entry)
                    entries.append(entry)
            self.tracker.follow(entries)
            self._changed()
            masters.take_edits([master for master in self.tracker.masters if master.is_new])

    def expose(self) -> list[Tensor]:
        """The tensors that are stepped, from now on with true gradients after every backward."""
        self.refresh()
        if self._fused and self._master_weights and not (self._sharded or self._replaces):
            self._take_masters_out()
        self.tracker.widens = True
        self.tracker.settle()
        masters.publish(self.tracker.masters)
        return [entry.stepped_as for entry in self.tracker.entries]

    def _adds_norms(self) -> bool:
        """Whether the gradient norm is summed with ranks that hold the rest of the model."""
        context = grid.current()
        if context is not None and context.dp_pg.size() < context.world_size:
            return True
        params = (entry.param for entry in self.tracker.entries)
        return any(p.dtype == torch.float16 and _torch.shard_groups(p) for p in params)

    def _changed(self) -> bool:
        """Whether the groups, their parameters or amp's scaling have, since the last call."""
        groups = self.optimizer.param_groups
        before, self._seen = (
            self._seen,
            ([id(p) for g in groups for p in g["params"]], state.scaled),
        )
        return (
            self._detector.changed([e.param for e in self.tracker.entries]) or before != self._seen
        )

    def _needs_master(self, entry: Entry) -> bool:
        param = entry.param
        trains = param.requires_grad or bool(self.optimizer.state.get(param))
        return self._replaces and param.dtype in HALVES and (trains or entry.master is not None)

    def _cast_state(self) -> None:
        """State from before the cast, as Adagrad has, takes the dtype of what is stepped."""
        for param, found in self.optimizer.state.items():
            for key, value in found.items() if param.dtype in HALVES else ():
                if key != "step" and torch.is_tensor(value) and value.is_floating_point():
                    found[key] = value.to(param.dtype)

    def _make_masters_for(self, state_dict: dict[str, Any]) -> None:
        """Also for frozen weights that have state there, which torch would round to their dtype."""
        if not stepping.is_standard(state_dict):
            return
        for key, entry in zip(stepping.keys(state_dict), self.tracker.entries, strict=False):
            if entry.param.dtype in HALVES and state_dict["state"].get(key):
                stepping.make(entry)
        self._seen = None
        self.refresh()

    def _take_masters_out(self) -> None:
        """Turn the masters inside a FusedAdam into tensors that the user can hold."""
        optimizer = self.optimizer
        saved = type(optimizer).state_dict(optimizer)
        halves = [entry for entry in self.tracker.entries if entry.param.dtype in HALVES]
        if not halves:
            return
        notice(
            "amp.master_params() makes FusedAdam keep separate fp32 weights, which is slower. "
            "If it only serves to clip, pass max_grad_norm to FusedAdam instead."
        )
        self.tracker.widens = True
        self.tracker.settle()
        for entry in halves:
            optimizer.state.pop(entry.param, None)
        self._replaces, self._seen = True, None
        stepped = zip(stepping.keys(saved), self.tracker.entries, strict=True)
        for key, entry in stepped:
            if stepping.KEY in saved["state"].get(key, ()):
                masters.set_stash(entry.param, saved["state"][key].pop(stepping.KEY))
                stepping.make(entry)
        self.refresh()
        groups = optimizer.param_groups
        type(optimizer).load_state_dict(optimizer, saved)
        optimizer.param_groups = groups  # The user may be walking through them.

    def _wrap(self, name: str) -> None:
        """Route the optimizer's method `name` through the handler's `_name`."""
        optimizer = self.optimizer
        ref: Any = self._optimizer
        earlier = vars(optimizer).get(name)  # A scheduler's wrapper, say.

        def inner(*args: Any, **kwargs: Any) -> Any:
            if earlier is not None:
                return earlier(*args, **kwargs)
            return getattr(type(ref()), name)(ref(), *args, **kwargs)

        def method(_: object, *args: Any, **kwargs: Any) -> Any:
            if ref() is None:
                raise LockstepError(
                    f"this optimizer has been deleted: under amp, holding its `{name}` does not "
                    "keep it alive. Keep a reference to the optimizer itself."
                )
            return getattr(ref()._amp_handler, f"_{name.strip('_')}")(inner, *args, **kwargs)

        # A scheduler looks for its own mark on `step`, and else wants a method with `__func__`.
        wrapped = _torch.uncompiled(method)
        functools.update_wrapper(wrapped, getattr(type(optimizer), name))
        vars(wrapped).update(getattr(earlier, "__dict__", {}))
        setattr(optimizer, name, types.MethodType(wrapped, weakref.proxy(optimizer)))

    # The optimizer's methods

    def _step(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        _recording.refuse(_recording.STEPS)
        casting = casts.current()
        closure: Any = args[0] if args else kwargs.get("closure")

        def evaluate() -> Any:
            with casts.setting(casting), torch.enable_grad():
                return closure()

        def step(closure: Method | None = None) -> Any:
            if closure is None and not self._fused:
                return inner(*args, **kwargs)
            if args:
                return inner(closure, *args[1:], **kwargs)
            return inner(**(kwargs | {"closure": closure} if "closure" in kwargs else kwargs))

        with casts.disable_casts():
            if self._fused:
                loss = evaluate() if callable(closure) else None
                self._step_fused(step)
                return loss
            self.refresh()
            try:
                with stepping.around_step(self.optimizer, self.tracker.masters):
                    if callable(closure):
                        self.tracker.settle()
                        return step(self._guarded(evaluate))
                    if self._overflows():
                        raise _Skip(None)
                    return step()
            except _Skip as skip:
                _torch.note_step(self.optimizer)
                return skip.args[0]

    def _step_fused(self, step: Method) -> None:
        self.refresh()
        if not (state.scaled or self._replaces or self.tracker.step_unit is not None):
            step()
            return
        self.optimizer._scaler = self.overflow_check
        with stepping.around_step(self.optimizer, self.tracker.masters):
            try:
                self.tracker.begin_step()
                step()
            finally:
                self.tracker.end_step()
        self.overflow_check.read(late=self.tracker.device.type != "cpu")

    def _overflows(self) -> bool:
        """Make the gradients ready for a torch optimizer, and update the scales."""
        self.tracker.settle()
        if not state.dynamic:
            return False
        first_bad = self.tracker.find_bad()
        skip = self.overflow_check.agree(first_bad < len(self.tracker.entries))
        self.overflow_check.conclude(skip, first_bad)
        self.overflow_check.read(late=False)
        return bool(skip)

    def _guarded(self, evaluate: Method) -> Method:
        """A closure that runs on the optimizer's latest weights, and gives finite gradients."""
        entries = self.tracker.entries
        start = [_torch.version(entry.stepped_as) for entry in entries]

        def closure() -> Any:
            moved = start != [_torch.version(entry.stepped_as) for entry in entries]
            masters.write_weights(self.tracker.masters)
            while True:
                loss = evaluate()
                masters.take_edits(self.tracker.masters)
                with casts.disable_casts():
                    if not self._overflows():
                        return loss
                if not moved:
                    raise _Skip(loss)
                # It is too late to skip, as in a line search. Try again at the lower scale.
                self.optimizer.zero_grad()

        return closure

    def _train(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """A schedule-free optimizer rewrites what it steps when it changes mode."""
        self.refresh()
        masters.publish(self.tracker.masters)
        masters.take_edits(self.tracker.masters)
        with casts.disable_casts():
            result = inner(*args, **kwargs)
        masters.publish(self.tracker.masters)
        return result

    _eval = _train

    def _zero_grad(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        if not self._replaces:
            return inner(*args, **kwargs)
        self.refresh()
        masters.publish(self.tracker.masters)  # Compiled code cannot, and often comes next.
        for entry in self.tracker.entries:
            entry.link()
        result = inner(*args, **kwargs)
        for entry in self.tracker.entries:
            entry.link()
            if self.tracker.opened is not None:
                entry.unlink()
        return result

    def _add_param_group(self, inner: Method, param_group: dict[str, Any]) -> None:
        self.refresh()
        replaced = {entry.param for entry in self.tracker.entries if entry.master is not None}
        inner(param_group)
        if not replaced.isdisjoint(self.optimizer.param_groups[-1]["params"]):
            self.optimizer.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        self.refresh()

    def _state_dict(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        self.refresh()
        packed = inner(*args, **kwargs)
        if self._replaces:
            stepping.add_to(packed, self.tracker.entries)
        return packed

    def _load_state_dict(self, inner: Method, state_dict: dict[str, Any]) -> Any:
        self.refresh()
        if self._fused and not self._replaces:
            return inner(state_dict)
        if self._replaces:
            self._make_masters_for(state_dict)
        rest, values = stepping.split(state_dict, self.tracker.entries)
        result = inner(rest)
        for master, value in values.items():
            master.load(value)
        return result

    def _reduce_ex(self, inner: Method, protocol: int) -> Any:
        """A copy or a pickle is under amp too, and its masters stand for the copied weights."""
        self.refresh()
        masters.publish(self.tracker.masters)
        make, args, contents, *_ = inner(protocol)
        pairs = [(master.weight, master.tensor) for master in self.tracker.masters]
        return _restore, (make, args, contents, pairs, self._master_weights, self._replaces)


def _restore(
    make: Method, args: Any, contents: Any, pairs: list[tuple[Tensor, Tensor]], *options: bool
) -> Any:
    optimizer = make(*args)
    if hasattr(optimizer, "__setstate__"):
        optimizer.__setstate__(contents)
    else:
        optimizer.__dict__.update(contents)
    entries = [entry_of(param) for param, _ in pairs]
    for entry, pair in zip(entries, pairs, strict=True):
        entry.master = masters.Master(*pair)
    Handler(optimizer, *options).restored = True
    return optimizer


def check_new(optimizer: Any) -> None:
    """Raise unless `optimizer` can be put under amp."""
    if not all(hasattr(optimizer, name) for name in ("param_groups", "state", "step")):
        raise TypeError(
            f"optimizers must be an optimizer or a list of them, not {type(optimizer).__name__}."
        )
    if (handler := handler_of(optimizer)) is not None and not handler.restored:
        raise LockstepError("this optimizer has been through amp.initialize. Pass each one once.")
