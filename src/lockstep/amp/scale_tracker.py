"""The loss-scale tracker: knowing what each gradient is multiplied by.

Note [Units]
A stored gradient is the true one times its unit. Before a backward adds to an optimizer's
gradients, its tracker *opens*: what is there is brought to the unit of that backward. So `.grad`
always holds the running total, which is what a data-parallel wrapper has to average, whatever mix
of losses, scales and plain backwards went into it. Afterwards the tracker *closes*, and the
gradients become true again. Those of half weights are widened to fp32 for that, and such a `.grad`
is the very tensor that the master has, so that editing either is editing both.

A fused step divides by the unit itself. For it, sharded gradients stay scaled, though `p.grad`
shows true values. fp16 gradients stay scaled too if `widens` is off.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _recording, _torch
from lockstep.amp.entry import Entry, convert, known_entry, rescale
from lockstep.amp.state import Scaling, state
from lockstep.comm import streams
from lockstep.engine import autograd
from lockstep.engine.reconcile import CARRIED
from lockstep.engine.sharded_grad import ShardedGrad
from lockstep.errors import notice
from lockstep.kernels.backend import upload
from lockstep.params import masters, ownership, registry

_lock = threading.RLock()  # Each device has an autograd thread of its own.
_trackers: "weakref.WeakSet[ScaleTracker]" = weakref.WeakSet()


def opened_for(scaling: Scaling) -> list["ScaleTracker"]:
    """The trackers that are open for `scaling`."""
    return [tracker for tracker in _trackers if tracker.opened is scaling]


class ScaleTracker:
    """Tracks the loss scale in one optimizer's gradients. See Note [Units].

    Attributes:
        shares_norm: Whether a step adds its norm to those of other ranks, which must be in the same
            unit even if only some of them have called `master_params`.
        opened: The scaling that all the gradients are in, or None if it is closed.
        listed: The losses since the last step for which `scale_loss` was given this optimizer.
        reached: The scaled losses since then that got to its parameters, listed or not.
        first_bad: `find_bad` as of the last backward. A later clamp cannot hide it.
    """

    def __init__(self, fused: bool, refresh: Callable[[], None]) -> None:
        self.entries: list[Entry] = []
        self.masters: list[masters.Master] = []
        self.widens = not fused
        self.shares_norm = False
        self.opened: Scaling | None = None
        self.listed: set[int] = set()
        self.reached: set[int] = set()
        self.first_bad: Tensor | None = None
        self._fused = fused
        self._refresh = weakref.WeakMethod(refresh)
        self._unit: Tensor | None = None  # That of the last backward.
        self._mastered: list[Entry] = []
        self._halves: list[Entry] = []  # Those that `widens` applies to.
        self._sharded = False
        self._spent = False
        self._stepping = False
        self._witness: tuple[weakref.ref[Tensor], int] | None = None
        self._task = -1  # Autograd's id of the last plain backward that reached a parameter.
        self._ready: dict[torch.device, Any] = {}
        self._link = _Link(self)
        self._hooks: dict[int, Any] = {}
        weakref.finalize(self, _remove, self._hooks)
        _trackers.add(self)

    def follow(self, entries: list[Entry]) -> None:
        """Serve `entries` from now on."""
        self.entries = entries
        self._mastered = [entry for entry in entries if entry.master is not None]
        self.masters = [entry.master for entry in entries if entry.master is not None]
        plain = (entry for entry in entries if entry.master is None)
        self._halves = [e for e in plain if self._fused and e.param.dtype == torch.float16]
        self._sharded = False
        _remove(self._hooks)
        for entry in entries:
            record = registry.info(entry.param)
            record.scale = self._link
            if self._fused and (sharder := ownership.sharder(entry.param)):
                self._sharded |= sharder.settings.shard_grads and sharder.channel.size > 1
            if entry.param.requires_grad and (state.scaled or self._mastered):
                hook = functools.partial(_on_gradient, weakref.ref(self), weakref.ref(entry))
                self._hooks[id(entry)] = entry.param.register_hook(hook)

    def refresh(self) -> None:
        """Have the owner follow parameters that were unfrozen or added, as `scale_loss` does."""
        if (refresh := self._refresh()) is not None:
            refresh()

    # A backward

    @torch.no_grad()
    def open(self, scaling: Scaling) -> None:
        """Get ready for gradients that are scaled as `scaling` says."""
        self._forget_cleared()
        for master in self.masters:
            master.follow_placement()
        for entry in self._mastered:
            entry.unlink()
        convert(self.entries, scaling.unit)
        if dist.is_initialized():
            # Wrappers other than ours insist that a gradient has the dtype of its weight.
            for entry in self._mastered + self._halves:
                param = entry.param
                if param.grad_dtype is None and not ownership.owner(param):
                    entry.narrow()
        self.opened, self._unit = scaling, scaling.unit
        self.first_bad = self._witness = None
        self._ready = {}
        if scaling.loss_id is not None:
            self.reached.add(scaling.loss_id)

    @torch.no_grad()
    def close(self) -> None:
        """Make the gradients true, as far as anyone can see them, and share them with masters."""
        was_open, self.opened = self.opened is not None, None
        for entry in self._mastered:
            entry.link()
        for entry in self._halves if self.widens and state.scaled else ():
            entry.widen()
        kept: list[Entry] = []
        shown: list[Entry] = []
        for entry in self.entries:
            grad = entry.param.grad
            if not self._fused or grad is None:
                shown.append(entry)
            elif isinstance(grad, ShardedGrad):
                self._sharded = True  # Also on one rank, if it must compute what several would.
            else:
                (kept if grad.dtype == torch.float16 else shown).append(entry)
        convert(shown, None)
        newly_shown = self._witness is not None and not kept
        if (was_open or newly_shown) and state.dynamic and not self._stepping:
            self.first_bad, self._witness = self.find_bad(excluding=set(kept)), None
            if kept and (grad := kept[0].param.grad) is not None:
                self._witness = weakref.ref(grad), _torch.version(grad)

    def on_gradient(self, param: Tensor) -> None:
        """Autograd has a gradient for `param`, and has not added it yet."""
        if recorder := _recording.recorder():
            if registry.info(param).scale is self._link and _torch.will_accumulate(param):
                recorder.around_replay(self._link, self._link.around_replay)
            return
        active = state.active
        if active is None or self.opened is not active:
            if registry.info(param).scale is not self._link:
                return  # A newer optimizer has the parameter.
            with _lock:
                if active is None:
                    self._enter_plain_backward(param)
                elif self.opened is not active and _torch.will_accumulate(param):
                    self._open_in_backward(active)
        if self._ready and (event := self._ready.get(param.device)) is not None:
            torch.cuda.current_stream(param.device).wait_event(event)

    def _enter_plain_backward(self, param: Tensor) -> None:
        if self._task != (task := _torch.backward_id()) and _torch.will_accumulate(param):
            self._task = task
            # Queued anew, to come after the callback in which torch's own DDP finishes.
            if autograd.after_sync(self, lambda: _torch.at_end_of_backward(self.close)):
                masters.check_forward(self.masters)
                self._open_in_backward(Scaling())

    def _open_in_backward(self, scaling: Scaling) -> None:
        """The other gradients may come on other streams, which have to wait for this one."""
        grads = [entry.param.grad for entry in self.entries if entry.param.is_cuda]
        present = [grad for grad in grads if grad is not None]
        streams.hold(grad for grad in present if type(grad) is Tensor and not grad.is_sparse)
        self.open(scaling)
        devices = {grad.device for grad in present}
        self._ready = {d: torch.cuda.current_stream(d).record_event() for d in devices}

    # A step

    @property
    def step_unit(self) -> Tensor | None:
        """The unit in which the optimizer gets its gradients. The same on every rank."""
        scaled = self._sharded or self.shares_norm or (self._halves and not self.widens)
        return self._unit if scaled else None

    def settle(self) -> None:
        """Close, also where gradients have been assigned since the last step."""
        self._forget_cleared()
        self.close()

    @torch.no_grad()
    def begin_step(self) -> None:
        """Bring all the gradients to `step_unit`."""
        self.settle()
        if self._witness is not None:
            grad, version = self._witness[0](), self._witness[1]
            if grad is not None and _torch.version(grad) != version:
                notice(_EDITED_WHILE_SCALED)
        if self.step_unit is not None:
            convert(self.entries, self.step_unit)
        self._stepping = True

    def end_step(self) -> None:
        """The optimizer is done with the gradients, whether or not it used them."""
        if self.step_unit is not None:
            self.close()
            for entry in self.entries:
                grad = entry.param.grad
                entry.stepped = None if grad is None else weakref.ref(grad)
        self._spent, self._stepping, self._witness = True, False, None

    def _forget_cleared(self) -> None:
        """A gradient that someone has put in the place of one that was stepped is a true one."""
        if self._spent and self._unit is not None:
            for entry in self.entries:
                if entry.stepped is not None:
                    grad = entry.stepped()
                    if grad is None or grad is not entry.param.grad:
                        entry.unit = None
                    entry.stepped = None
            if all(entry.unit is None for entry in self.entries):
                self._unit = None
        self._spent = False

    @torch.no_grad()
    def find_bad(self, excluding: Iterable[Entry] = ()) -> Tensor:
        """The index of the first entry with a non-finite gradient, or else their number."""
        groups: dict[Any, list[tuple[int, Any]]] = collections.defaultdict(list)
        for index, entry in enumerate(self.entries):
            grad = None if entry in excluding else entry.param.grad
            if isinstance(grad, ShardedGrad):
                slot = grad.slot()
                if slot.state == CARRIED and 2 in slot.norms.known:
                    groups[slot.norms].append((index, slot.row))
                grad = slot.local
            if grad is not None:
                values = _torch.local(grad.coalesce().values() if grad.is_sparse else grad)
                groups[values.device, values.dtype].append((index, values))
        none = len(self.entries)
        first = torch.full((), none, device=self.device)
        for key, members in groups.items():
            indices, parts = zip(*members, strict=True)
            if isinstance(key, tuple):
                norms = _torch.norms(parts)
            else:
                norms = key.of_order(2)[key.indices(parts)]
            places = upload(indices, torch.int64, norms.device).masked_fill(norms.isfinite(), none)
            first = first.minimum(places.min().to(self.device))
        return first

    @property
    def device(self) -> torch.device:
        """Where the overflow flags of these gradients are kept."""
        return self.entries[0].param.device if self.entries else torch.device("cpu")

    # Ranks that ran no backward

    def export(self) -> object:
        """What `adopt` needs."""
        unit = self.step_unit if self._stepping else self._unit
        involved = self.opened is not None or self._stepping
        scalers = [scaler.get() for scaler in state.scalers]
        return involved, None if unit is None else unit.item(), self.listed, self.reached, scalers

    def adopt(self, exported: Any) -> None:
        """Take the state that another rank exported when it launched its buckets."""
        if self._stepping:
            return
        involved, unit, listed, reached, scalers = exported
        for scaler, values in zip(state.scalers, scalers, strict=True):
            scaler.set(*values)
        if listed:
            self.refresh()
        if involved:
            # Multiplying sharded gradients by 1 on this rank alone would pass for an edit.
            same = self._unit is not None and self._unit.item() == unit
            if unit is not None:
                unit = self._unit if same else upload(unit, torch.float32, self.device)
            self.open(Scaling(unit))
            self.listed, self.reached = set(listed), set(reached)

    def received(self) -> None:
        """Close after `adopt`, or after gradients have been put in place for a step."""
        if not self._stepping:
            self.close()
        for entry in self._mastered:
            entry.link()


_EDITED_WHILE_SCALED = (
    "fp16 gradients were changed while they held the loss scale, which an optimizer with "
    "max_grad_norm removes only in its step. If the change depends on their size, as clipping "
    "does, make it through amp.master_params(optimizer)."
)


class _Link:
    """A tracker as the registry knows it: weakly, since the tracker holds the parameters."""

    def __init__(self, tracker: ScaleTracker) -> None:
        self._tracker = weakref.ref(tracker)

    @contextlib.contextmanager
    def around_replay(self) -> Iterator[None]:
        """Open and close as the hooks would, in a backward that reaches the parameters."""
        tracker, active = self._tracker(), state.active
        if tracker and (active is None or tracker.opened is not active):
            tracker.open(active or Scaling())
        yield
        if tracker and active is None:
            tracker.close()

    def factor(self, param: Tensor) -> Tensor | None:
        entry = known_entry(param)
        return None if entry is None else entry.unit

    def settle(self) -> None:
        if tracker := self._tracker():
            tracker.refresh()
            tracker.settle()

    def admit(self, param: Tensor, grad: Tensor, factor: Tensor | None) -> None:
        if (entry := known_entry(param)) is None or entry.unit is factor:
            return
        if param.grad is None:
            entry.unit = factor
        else:
            rescale([grad], factor, entry.unit)

    def moved(self, param: Tensor, old: Tensor) -> None:
        entry = known_entry(param)
        if entry is not None and entry.stepped is not None and entry.stepped() is old:
            entry.stepped = None if param.grad is None else weakref.ref(param.grad)

    def export(self) -> object:
        tracker = self._tracker()
        return tracker and tracker.export()

    def adopt(self, exported: Any) -> None:
        if exported and (tracker := self._tracker()):
            tracker.adopt(exported)

    def received(self) -> None:
        if tracker := self._tracker():
            tracker.received()


def _on_gradient(tracker: weakref.ref[ScaleTracker], entry: weakref.ref[Entry], _: Tensor) -> None:
    if (alive := tracker()) and (found := entry()):
        alive.on_gradient(found.param)


def _remove(hooks: dict[int, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
