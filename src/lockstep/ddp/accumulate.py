"""Sharing a step's micro-batches among the ranks."""

import contextlib
import inspect
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from lockstep.ddp import reproducible
from lockstep.engine import claims
from lockstep.engine.bucket import Slot
from lockstep.engine.ordered import Ordered
from lockstep.engine.reducer import Reducer
from lockstep.engine.shard import ShardedSlot
from lockstep.engine.standin import StandIn
from lockstep.errors import LockstepError
from lockstep.params import registry

T = TypeVar("T")


def accumulate(reducer: Reducer, module: nn.Module, microbatches: Iterable[T]) -> Iterator[T]:
    """Yield this rank's share, so that its backwards end with the mean over all of them."""
    indexable = hasattr(microbatches, "__len__") and hasattr(microbatches, "__getitem__")
    sequence = cast(Sequence[T], microbatches if indexable else list(microbatches))
    if not len(sequence):
        raise ValueError("accumulate() got no micro-batches. Pass the step's whole sequence.")
    _make_way(reducer)
    loop = _syncing_once if reducer.streams is None else _syncing_each
    return _Share(reducer, loop(reducer, module, sequence))


class _Share(Iterator[T]):
    """What `accumulate()` returns. Only one of a wrapper's can be under way."""

    def __init__(self, reducer: Reducer, loop: Generator[T, None, None]) -> None:
        self._reducer, self._loop = weakref.proxy(reducer), loop
        self._displaced = False

    def __next__(self) -> T:
        if self._displaced:
            raise LockstepError(
                "another accumulate() of this wrapper has begun since this one did. To go through "
                "two sequences together, use accumulate(list(zip(inputs, targets)))."
            )
        if inspect.getgeneratorstate(self._loop) == inspect.GEN_CREATED:
            _make_way(self._reducer)
            self._reducer.accumulation = weakref.ref(self)
        return next(self._loop)

    def close(self) -> None:
        """Leave the loop early."""
        self._loop.close()

    def displace(self) -> None:
        self._displaced |= inspect.getgeneratorstate(self._loop) == inspect.GEN_SUSPENDED
        self.close()


def _make_way(reducer: Reducer) -> None:
    if (earlier := reducer.accumulation()) is not None:
        earlier.displace()
    if not reducer.gate.enabled:
        raise LockstepError("accumulate() decides which backward syncs: call it outside no_sync().")


def _check_reproducible(reducer: Reducer, module: nn.Module) -> None:
    reproducible.check_module(module)
    if followers := reducer.active_followers():
        raise LockstepError(
            f"reproducible=True covers the wrapped module alone, but {followers[0].label} has "
            "parameters outside it. Make them part of the module."
        )


def _syncing_once(
    reducer: Reducer, module: nn.Module, microbatches: Sequence[T]
) -> Generator[T, None, None]:
    count, size = len(microbatches), reducer.channel.size
    share = range(reducer.channel.rank, count, size)
    reducers = [reducer, *reducer.active_followers()]
    with contextlib.ExitStack() as stack:
        for each in reducers:
            stack.enter_context(_weighted(each, count))
            stack.enter_context(_averaging(each, count))
        if count != size and reducer.members.roster.has_ignored:
            _scale_ignored(module, count / size)
            stack.callback(_scale_ignored, module, size / count)
        for index in share:
            for each in reducers:
                each.schedule.used = False
            with _one_backward(reducer, index, sync=index == share[-1]):
                yield microbatches[index]
        for each in () if share else reducers:
            each.sync()


def _syncing_each(
    reducer: Reducer, module: nn.Module, microbatches: Sequence[T]
) -> Generator[T, None, None]:
    count, size, streams = len(microbatches), reducer.channel.size, reducer.streams
    devices = {param.device for param in reducer.members.params.values()}
    if any(device.type == "cpu" for device in devices):
        reproducible.check_threads()
    _check_reproducible(reducer, module)
    reducer.members.follow(reducer)
    if reducer.members.changed():
        reducer.refresh()
    if reducer.listener.unsynced and any(map(_has_local_part, reducer.plan.slots.values())):
        reducer.sync()  # Left by `no_sync()`. Only a mean can be set aside.
    streams.step += 1
    with (
        _ordered_sum(reducer),
        reproducible.deterministic_kernels(),
        reproducible.constant_buffers(reducer.members.roster),
    ):
        for first in range(0, count, size):
            index = first + reducer.channel.rank
            with _averaging(reducer, count, last=first + size >= count):
                if index >= count:
                    reducer.sync()
                    continue
                with streams.of(index, devices), _one_backward(reducer, index, sync=True):
                    yield microbatches[index]


@contextlib.contextmanager
def _weighted(reducer: Reducer, count: int) -> Iterator[None]:
    """Have what is there already come unchanged through the division by `count`."""
    weight, step = count / reducer.channel.size, reducer.step
    if weight != 1:
        reducer.scale_unreduced(weight)
    reducer.precision.long_loop = reducer.precision.is_long(count)
    try:
        yield
    finally:
        reducer.precision.long_loop = False
        if weight != 1 and reducer.step == step:  # The loop was left before that division.
            reducer.scale_unreduced(weight, undo=True)


def _has_local_part(slot: Slot) -> bool:
    return slot.unreduced() is not None


def _scale_ignored(module: nn.Module, factor: float) -> None:
    """Ignored parameters are not averaged, but their micro-batches weigh as much as the rest."""
    for param in module.parameters():
        if param.grad is not None and claims.owner(registry.info(param)) is None:
            param.grad.detach().mul_(factor)


@contextlib.contextmanager
def _averaging(reducer: Reducer, count: int, last: bool = True) -> Iterator[None]:
    schedule = reducer.schedule
    schedule.microbatches, schedule.last, schedule.used = count, last, False
    schedule.own_loss = 0  # A rank that gets no micro-batch has no say.
    try:
        yield
    finally:
        schedule.microbatches, schedule.last = None, True


@contextlib.contextmanager
def _one_backward(reducer: Reducer, index: int, sync: bool) -> Iterator[None]:
    before = reducer.listener.backwards
    with reducer.gate.setting("forced", sync), reducer.gate.setting("enabled", sync):
        yield
    if reducer.listener.backwards == before:
        raise LockstepError(
            f"micro-batch {index} of accumulate() had no backward. Run one in each pass of the "
            "loop; to leave a micro-batch out, multiply its loss by zero."
        )


@contextlib.contextmanager
def _ordered_sum(reducer: Reducer) -> Iterator[None]:
    """Sum from zero, and add the earlier gradients at the end.

    Autograd would add a micro-batch to them, and each rank's first one is another.
    """
    params = reducer.members.params.values()
    reducer.precision.begin_backward(params)  # Now, as they are about to be set aside.
    holders = [p for p in params if p.grad is not None and not isinstance(p.grad, StandIn)]
    scales = reducer.members.scales() if holders else []
    for scale in scales:
        scale.settle()
    earlier = [(p, grad, registry.loss_scale(p)) for p in holders if (grad := p.grad) is not None]
    for param in holders:
        param.grad = None
    try:
        yield
    finally:
        reducer.schedule.summed_losses = 0
        for bucket in reducer.plan.buckets:  # The loop may have been left early.
            cast(Ordered, bucket).forget_total()
        for scale in scales:
            scale.settle()
        for param, grad, factor in earlier:
            _add_gradient(reducer, param, grad, factor)
        for scale in scales:
            scale.received()


@torch.no_grad()
def _add_gradient(reducer: Reducer, param: Tensor, grad: Tensor, factor: Tensor | None) -> None:
    """Add `grad`, a mean that is multiplied by `factor`, to the gradient of `param`."""
    if (scale := registry.info(param).scale) is not None:
        scale.admit(param, grad, factor)
    slot = reducer.plan.slots.get(id(param))
    if isinstance(slot, ShardedSlot) and slot.attached:
        slot.add_whole(grad)
    else:
        if param.grad is not None and param.grad.dtype.itemsize > grad.dtype.itemsize:
            grad, param.grad = param.grad, grad
        grad = grad if param.grad is None else grad.add_(param.grad)
        param.grad = grad.to(param.grad_dtype or grad.dtype)
