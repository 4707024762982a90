"""Having FSDP2 follow a wrapper: it reduces when that syncs, and its collectives are watched."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.clock import is_capturing
from lockstep.comm.foreign import ForeignCollectives
from lockstep.engine import autograd
from lockstep.errors import LockstepError
from lockstep.params import registry
from lockstep.params.masters import HALVES

Call = Callable[[], Any]


class _StandIn(NamedTuple):
    param: Tensor
    grad: weakref.ref[Tensor]
    version: int
    token: _torch.WriteToken | None  # Foreach operations leave a DTensor's version alone.


class FsdpSync:
    """Under `no_sync()` FSDP2 keeps whole gradients to itself, where `zero_grad()` does not reach.

    So each such parameter gets a `.grad` of zeros, and whoever clears that drops the whole one too.
    """

    def __init__(self, fsdp: _torch.Fsdp, channel: Channel, label: str) -> None:
        self._fsdp, self._channel, self._label = fsdp, channel, label
        self._collectives = ForeignCollectives(channel)
        self._process_groups = {group: group.process_groups() for group in fsdp.groups}
        self._users_choice: list[tuple[bool, bool]] | None = None  # While ours is in force.
        self._stand_ins: dict[int, _StandIn] = {}
        self._with_gaps: set[int] = set()  # Ids of the parameters whose `.grad` may not be dense.
        self._may_have_unreduced = self._is_flushing = False
        self._device = torch.device(next((g.mesh.device_type for g in fsdp.groups), "cpu"))
        self._on_host = self._device.type == "cpu"
        self._what = f"a collective of FSDP2 in {label}"
        self._last_reduction: Any = None  # The event after it, on a GPU.
        self._reductions: list[list[int]] = []
        self._evaluated: set[_torch.FsdpGroup] = set()  # Last all-gathered under `no_grad()`.
        self.bytes_sent = 0
        self.sums_in_half = False  # Whether whole gradients are added up in bf16 or fp16.

    def take_charge(self) -> None:
        """From any other wrapper's."""
        for group in self._fsdp.groups:
            names = ["unshard", "wait_for_unshard", "post_backward"]
            if group is self._fsdp.groups[0]:
                names.append("finalize_backward")
            for name in names:
                method = weakref.WeakMethod(getattr(self, f"_{name}"))
                group.intercept(name, functools.partial(_while_alive, method, group))

    def take_reductions(self) -> list[list[int]]:
        """For each since the last call, the ids of the parameters whose gradients it had."""
        reductions, self._reductions = self._reductions, []
        return reductions

    def drop_evaluated(self) -> None:
        """Reshard what an evaluation has left whole: averaged weights may have been swapped out."""
        while self._evaluated:
            self._evaluated.pop().reshard()

    def is_allowed(self) -> bool:
        """False if the user has switched syncing off by FSDP2's own methods."""
        choice = self._users_choice or [group.reduces for group in self._fsdp.groups]
        return (True, True) in choice and self._fsdp.is_last_backward()

    def set_reducing(self, reducing: bool | None) -> None:
        """For the rest of this backward. None leaves it to the user."""
        groups = self._fsdp.groups
        self._users_choice = self._users_choice or [group.reduces for group in groups]
        for group, own in zip(groups, self._users_choice, strict=True):
            group.reduces = own if reducing is None else (reducing, reducing)
        if reducing is None:
            self._users_choice = None

    def drop_cleared(self) -> None:
        """Forget the whole gradients of the parameters whose `.grad` has been cleared."""
        stand_ins, cleared = self._stand_ins, set()
        for key, (param, grad, version, token) in stand_ins.items():
            if param.grad is None or param.grad is not grad():
                cleared.add(key)
            elif _torch.version(param.grad) != version or not (
                token is None or _torch.is_unwritten(_torch.local(param.grad), token)
            ):
                raise LockstepError(
                    f"the gradient of {registry.describe(param)} was used or changed after "
                    "no_sync(), while FSDP2 still holds the rest of it. Edit gradients after a "
                    "backward that syncs, and clear them with zero_grad(set_to_none=True)."
                )
        for group in self._fsdp.groups if cleared else ():
            group.drop_unreduced(cleared)
        self._stand_ins = {}

    def end_local_backward(self, by_no_sync: bool) -> None:
        """A backward has ended without a sync."""
        self.set_reducing(None)
        for group in self._fsdp.groups if by_no_sync else ():
            for param, whole in group.unreduced():
                self.sums_in_half |= whole.dtype in HALVES
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                self._with_gaps.add(id(param))
                grad, token = param.grad, _watch_with_gaps(param.grad)
                self._stand_ins[id(param)] = _StandIn(
                    param, weakref.ref(grad), _torch.version(grad), token
                )

    def holds_halves(self) -> bool:
        """Whether any whole gradient is in bf16 or fp16."""
        return any(grad.dtype in HALVES for g in self._fsdp.groups for _, grad in g.unreduced())

    def require_all_reduced(self) -> None:
        """Only a backward can all-reduce what FSDP2 has reduce-scattered."""
        if any(group.awaits_all_reduce for group in self._fsdp.groups):
            raise LockstepError(
                f"{self._label} has gradients that its replicas have not summed. Call "
                "set_requires_all_reduce(True) before the last backward of a step."
            )

    def reduce_the_rest(self) -> None:
        """A collective, unless it has reduced everything."""
        if self._fsdp.has_callback_queued():
            raise LockstepError(
                f"a backward of {self._label} has failed, and FSDP2 does not recover from that: it "
                "would leave some gradients unreduced. Start again from a checkpoint, or, from "
                "torch 2.13 on, call model.reset_iter_state() on every rank after the failure."
            )
        self.drop_cleared()
        is_unfinished = _torch.backward_id() != -1 and not self._fsdp.is_last_backward()
        groups = self._fsdp.groups if self._may_have_unreduced else []
        left = [param for group in groups for param, _ in group.unreduced()]
        if _torch.backward_id() == -1 and any(registry.lookup(param).scale for param in left):
            raise LockstepError(
                f"FSDP2 still holds gradients of {self._label}, which lockstep.amp has not seen. "
                "Call set_requires_gradient_sync(True) before the last backward of a step."
            )
        if is_unfinished or left:
            self.set_reducing(True)
            self._is_flushing = True
            try:
                self._fsdp.end_backward()
            finally:
                self._is_flushing = False
        self._may_have_unreduced = False
        self.set_reducing(None)

    # In place of the methods of its parameter groups

    def _unshard(self, group: _torch.FsdpGroup, call: Call) -> None:
        if group.all_gather_in_flight():
            return call()
        self._run(group, call, waits=self._on_host)
        if started := group.all_gather_in_flight():
            event, nbytes = started
            self._collectives.expect(None if self._on_host else event)
            self.bytes_sent += nbytes - nbytes // group.shards

    def _wait_for_unshard(self, group: _torch.FsdpGroup, call: Call) -> None:
        if not (started := group.all_gather_in_flight()):
            return call()
        self._run(group, call, waits=not self._has_passed(started[0]))
        if torch.is_grad_enabled() or _torch.backward_id() != -1:
            self._evaluated.discard(group)
        else:
            self._evaluated.add(group)

    def _post_backward(self, group: _torch.FsdpGroup, call: Call) -> None:
        unreduced = group.unreduced()
        # A pipeline stage calls this itself, after its last backward.
        is_in_backward = not self._is_flushing and _torch.backward_id() != -1
        for param, _ in reversed(unreduced) if is_in_backward else ():
            autograd.report_gradient(param)
        scatters, all_reduces = group.reduces
        self._may_have_unreduced |= bool(unreduced) and not scatters
        if not (unreduced and scatters):
            return call()
        self._reductions.append([id(param) for param, _ in unreduced])
        if self._with_gaps:
            self._close_gaps([param for param, _ in unreduced])
        itemsize = (group.reduce_dtype or unreduced[0][1].dtype).itemsize
        nbytes = itemsize * sum(_torch.local(grad).numel() for _, grad in unreduced)
        del unreduced  # FSDP2 frees them as early as it can.
        self._run(group, call, waits=not self._has_passed(self._last_reduction))
        self._last_reduction = None if self._on_host else group.reduction_event()
        self._collectives.expect(self._last_reduction)
        shard = nbytes // group.shards
        self.bytes_sent += nbytes - shard + all_reduces * 2 * (shard - shard // group.replicas)

    def _close_gaps(self, params: list[Tensor]) -> None:
        for param in params:
            if id(param) in self._with_gaps and param.grad is not None:
                _torch.set_local(param.grad, _torch.local(param.grad).contiguous())
        self._with_gaps.difference_update(map(id, params))

    def _finalize_backward(self, group: _torch.FsdpGroup, call: Call) -> None:
        self._run(group, call, waits=True)

    def _has_passed(self, event: Any) -> bool:
        """Then there is no wait to time. That takes two events, which a slow host would feel."""
        return not (self._on_host or event is None or is_capturing(self._device)) and event.query()

    def _run(self, group: _torch.FsdpGroup, call: Call, waits: bool) -> None:
        self._channel.what, groups = self._what, self._process_groups[group]
        if not waits:
            return self._collectives.run(call, groups, self._on_host)
        with self._channel.clocks.waiting():
            self._collectives.run(call, groups, self._on_host)


def _watch_with_gaps(grad: Tensor) -> _torch.WriteToken | None:
    """A gap after each element keeps a GPU's foreach kernels away, whose writes would not show."""
    if (part := _torch.local(grad).detach()).is_contiguous() and part.numel() > 1:
        _torch.set_local(grad, part.new_empty(*part.shape, 2)[..., 0].copy_(part))
    return _torch.watch_writes(_torch.local(grad))


def _while_alive(method: Callable[[], Any], group: _torch.FsdpGroup, call: Call) -> Any:
    """The module may outlive its wrapper."""
    return call() if (bound := method()) is None else bound(group, call)
