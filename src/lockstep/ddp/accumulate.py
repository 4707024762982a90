"""Sharing a step's micro-batches among the ranks."""

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lockstep import _recording
from lockstep._attributes import replaced
from lockstep.data.step import Step
from lockstep.ddp import reproducible
from lockstep.engine.accumulation import Accumulation
from lockstep.engine.precision import SHORT_LOOP
from lockstep.engine.reducer import Reducer
from lockstep.engine.sharded_grad import ShardedGrad
from lockstep.errors import LockstepError, ranks_phrase
from lockstep.params import registry
from lockstep.params.module_parameters import ModuleParameters

T = TypeVar("T")
Count = Callable[[Any], Any]


def accumulate(
    reducer: Reducer, params: ModuleParameters, microbatches: Iterable[T], count: Count | None
) -> Iterator[T]:
    """Yield this rank's share, so that its backwards end with the mean over all of them."""
    _recording.refuse("it calls accumulate(). Put that loop around the captured function")
    indexable = hasattr(microbatches, "__len__") and hasattr(microbatches, "__getitem__")
    sequence = cast(Sequence[T], microbatches if indexable else list(microbatches))
    if not len(sequence):
        raise ValueError("accumulate() got no micro-batches. Pass the step's whole sequence.")
    if count is not None and not callable(count):
        raise TypeError(f"count must be a function of a micro-batch, not {count!r}.")
    if count is not None and reducer.join:
        raise LockstepError(
            "accumulate(count=...) cannot be used inside a Join. Give every rank the step's whole "
            "sequence, however short, and no Join is needed."
        )
    _make_way(reducer)
    if reducer.shards:
        reducer.shards.before_accumulate(len(sequence))
    loop = _syncing_once if not reducer.settings.reproducible else _syncing_each
    return _Share(reducer, loop(reducer, params, sequence, count))


class _Share(Iterator[T]):
    """What `accumulate()` returns. Only one of a wrapper's can be under way."""

    def __init__(self, reducer: Reducer, loop: Generator[T, None, None]) -> None:
        self._reducer, self._loop = reducer, loop
        self._displaced = False

    def __next__(self) -> T:
        if self._displaced:
            raise LockstepError(
                "another accumulate() of this wrapper has begun since this one did. To go through "
                "two sequences together, use accumulate(list(zip(inputs, targets)))."
            )
        if inspect.getgeneratorstate(self._loop) == inspect.GEN_CREATED:
            _make_way(self._reducer)
            _latest[self._reducer] = weakref.ref(self)
        return next(self._loop)

    def close(self) -> None:
        """Leave the loop early."""
        self._loop.close()

    def displace(self) -> None:
        self._displaced |= inspect.getgeneratorstate(self._loop) == inspect.GEN_SUSPENDED
        self.close()


# The iterator of each reducer that began last.
_latest: weakref.WeakKeyDictionary[Reducer, weakref.ref[_Share]] = weakref.WeakKeyDictionary()


def _make_way(reducer: Reducer) -> None:
    if reducer in _latest and (earlier := _latest[reducer]()) is not None:
        earlier.displace()
    if not reducer.policy.enabled:
        raise LockstepError("accumulate() decides which backward syncs: call it outside no_sync().")


def _describe(
    reducer: Reducer, microbatches: Sequence[T], count: Count | None, load: Callable[[int], T]
) -> tuple[Accumulation, Callable[[int], T]]:
    """What the loop adds up, and what gives its micro-batches. With `count`, a collective."""
    channel = reducer.channel
    origin = f" of {microbatches.origin}" if isinstance(microbatches, Step) else ""
    accumulation = Accumulation(channel.size, len(microbatches), origin=origin)
    if count is None:
        return accumulation, microbatches.__getitem__
    share = {index: load(index) for index in range(channel.rank, len(microbatches), channel.size)}
    own = [float(count(microbatch)) for microbatch in share.values()]
    channel.control_all_reduce(f"the counts of accumulate() for {reducer.label}{origin}")
    counts = channel.all_gather(own)
    if bad := [
        rank for rank, each in enumerate(counts) if not all(0 <= n < math.inf for n in each)
    ]:
        raise ValueError(
            f"count must give a finite number, 0 or more, but gave {counts[bad[0]]} on "
            f"{ranks_phrase(channel.named(bad[:1]))}."
        )
    # An exact sum, so that it does not depend on how the ranks share the micro-batches.
    return accumulation._replace(total=math.fsum(n for each in counts for n in each)), share.pop


def _syncing_once(
    reducer: Reducer, params: ModuleParameters, microbatches: Sequence[T], count: Count | None
) -> Generator[T, None, None]:
    accumulation, take = _describe(reducer, microbatches, count, microbatches.__getitem__)
    share = range(reducer.channel.rank, len(microbatches), reducer.channel.size)
    reducers = [reducer, *reducer.active_followers()]
    with contextlib.ExitStack() as stack:
        for each in reducers:
            if accumulation.factor != 1:
                stack.enter_context(_weighted(each, accumulation.divisor / accumulation.ranks))
            stack.enter_context(each.accumulation.over(accumulation))
        for index in share:
            for each in reducers:
                each.accumulation.index, each.accumulation.microbatch_done = index, False
            with _one_backward(reducer, index, sync=index == share[-1]):
                yield take(index)
        for each in () if share else reducers:
            each.sync()


def _syncing_each(
    reducer: Reducer, params: ModuleParameters, microbatches: Sequence[T], count: Count | None
) -> Generator[T, None, None]:
    length, size = len(microbatches), reducer.channel.size
    params.refresh()
    devices = {param.device for param in params.owned.values()}
    if any(device.type == "cpu" for device in devices):
        reproducible.check_threads()
    reproducible.check_module(params.module)
    if followers := reducer.active_followers():
        raise LockstepError(
            f"reproducible=True covers the wrapped module alone, but {followers[0].label} has "
            "parameters outside it. Make them part of the module."
        )
    if reducer.is_outdated:
        reducer.update_plan()
    if reducer.is_unsynced and reducer.local_gradients():
        reducer.sync()  # Left by `no_sync()`. Only a mean can be set aside.
    reducer.rng.step += 1

    def load(index: int) -> T:
        with reducer.rng.of(("loading", index), devices):  # A lazy sequence may draw numbers.
            return microbatches[index]

    accumulation, take = _describe(reducer, microbatches, count, load)
    with (
        _ordered_sum(reducer),
        reproducible.deterministic_kernels(),
        reproducible.constant_buffers(params),
    ):
        for first in range(0, length, size):
            index = first + reducer.channel.rank
            part = accumulation._replace(last=first + size >= length)
            with reducer.accumulation.over(part, index):
                if index >= length:
                    reducer.sync()
                    continue
                with reducer.rng.of(index, devices), _one_backward(reducer, index, sync=True):
                    yield take(index)


@contextlib.contextmanager
def _weighted(reducer: Reducer, weight: float) -> Iterator[None]:
    """Have the gradients that are there now come unchanged through a division by `weight`."""
    step = reducer.step
    for param, grad in reducer.local_gradients() + reducer.params.unaveraged_gradients():
        if weight > SHORT_LOOP:
            reducer.precision.widen(param, grad)
        grad.detach().mul_(weight)
    try:
        yield
    finally:
        if reducer.step == step:  # The loop was left before that division.
            for _, grad in reducer.local_gradients() + reducer.params.unaveraged_gradients():
                grad.detach().div_(weight)


@contextlib.contextmanager
def _one_backward(reducer: Reducer, index: int, sync: bool) -> Iterator[None]:
    before = reducer.backwards
    with replaced(reducer.policy, "forced", sync), replaced(reducer.policy, "enabled", sync):
        yield
    if reducer.backwards == before:
        raise LockstepError(
            f"micro-batch {index} of accumulate() had no backward. Run one in each pass of the "
            "loop; to leave a micro-batch out, multiply its loss by zero."
        )


@contextlib.contextmanager
def _ordered_sum(reducer: Reducer) -> Iterator[None]:
    """Sum from zero, and add the earlier gradients at the end.

    Autograd would add a micro-batch to them, and each rank's first one is another.
    """
    params = reducer.params.owned.values()
    reducer.precision.begin_backward()  # Now, as they are about to be set aside.
    holders = [p for p in params if p.grad is not None and not isinstance(p.grad, ShardedGrad)]
    scales = reducer.params.scales() if holders else []
    for scale in scales:
        scale.settle()
    earlier = [(p, grad, registry.loss_scale(p)) for p in holders if (grad := p.grad) is not None]
    for param in holders:
        param.grad = None
    try:
        yield
    finally:
        reducer.forget_sums()
        for scale in scales:
            scale.settle()
        for param, grad, factor in earlier:
            _add_gradient(param, grad, factor)
        for scale in scales:
            scale.received()


@torch.no_grad()
def _add_gradient(param: Tensor, grad: Tensor, factor: Tensor | None) -> None:
    """Add `grad`, a mean that is multiplied by `factor`, to the gradient of `param`."""
    if (scale := registry.info(param).scale) is not None:
        scale.admit(param, grad, factor)
    if isinstance(param.grad, ShardedGrad):
        param.grad.add_mean(grad)
    else:
        if param.grad is not None and param.grad.dtype.itemsize > grad.dtype.itemsize:
            grad, param.grad = param.grad, grad
        grad = grad if param.grad is None else grad.add_(param.grad)
        param.grad = grad.to(param.grad_dtype or grad.dtype)
