"""`lockstep.capture`: deciding, call by call, between an eager call, a capture and a replay."""

import collections
import contextlib
import dataclasses
import functools
import gc
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

from torch import Tensor

from lockstep import _torch
from lockstep._attributes import replaced
from lockstep.capturing import arguments
from lockstep.capturing.arguments import Arguments, InputCopies
from lockstep.capturing.dry_run import DryRun
from lockstep.capturing.graph import Graph, NotNow
from lockstep.capturing.pool import Pool
from lockstep.capturing.recorder import Call
from lockstep.capturing.source import Refusal
from lockstep.capturing.state import State, Watcher
from lockstep.capturing.warm_up import Observation
from lockstep.engine import replay
from lockstep.engine.sharded_grad import ShardedGrad
from lockstep.errors import LockstepError, notice
from lockstep.params import registry

P = ParamSpec("P")
R = TypeVar("R")

WARM_UP = 2  # Eager calls with a signature before it is captured.
MAX_GRAPHS = 16
FIRST_CHECK, LONGEST_GAP = 256, 2048  # Replays until a graph is compared with its function.
_MAX_SIGNATURES = 256
_ATTEMPTS = 3  # Warm-up calls in a row that may fail. The first may compile, or fill a cache.
_TO_DISPLACE = 16  # Calls that a signature needs, with no use of the oldest graph, to replace it.
_PATIENCE = 32  # Calls in a row that may each have a new signature.
_REST = 256  # Eager calls after that, before the next look.


def capture(fn: Callable[P, R]) -> "Captured[P, R]":
    """Wrap a function that runs forward and backward, so that it is replayed from CUDA graphs.

    A call does what an eager one would, and is eager where a graph could not promise that. Without
    a GPU every call is. Step the optimizer outside.

    Args:
        fn: Its arguments and results are nests of tensors and plain values. The results are
            detached, and stay valid.

    Returns:
        A callable whose attribute `replays` counts the calls that were replayed.
    """
    if not callable(fn):
        raise TypeError(f"lockstep.capture takes a function, not a {type(fn).__name__}.")
    return Captured(fn)


@dataclasses.dataclass
class _Signature:
    """The calls with like arguments, in one watched state and with the same settings of torch."""

    state: State
    calls: collections.deque[int] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_TO_DISPLACE)
    )
    warm_ups: int = 0
    failures: int = 0  # Of the last warm-up calls.
    says_capturing: bool = False
    refused: bool = False


class _Thread(threading.local):
    inside = False  # Whether a captured function is running, whose graph any other is part of.


_thread = _Thread()


class Captured(Generic[P, R]):
    """What `capture` returns."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self.replays = 0
        self._watcher = Watcher(function)
        self._signatures: collections.OrderedDict[Hashable, _Signature] = collections.OrderedDict()
        self._graphs: dict[Hashable, Graph] = {}
        self._calls = self._resting_until = 0
        self._strangers = 0  # Calls in a row with a new signature.
        self._writes = 0  # Warm-up calls in a row that have changed the watched state.
        self._warm_up = WARM_UP
        self._next_check = FIRST_CHECK
        self._says_capturing = self._unseen_changes = False
        self._lock = threading.Lock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @_torch.uncompiled
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if _thread.inside or not Pool.is_usable():
            return _detached(self._function(*args, **kwargs))
        with self._lock, replaced(_thread, "inside", True):
            self._calls += 1
            if self._calls <= self._resting_until or self._unseen_changes:
                return self._eager(args, kwargs)
            return self._choose(Arguments(args, kwargs, Pool.DEVICE_TYPE))

    def _choose(self, given: Arguments) -> Any:
        registry.wait_for_weights()
        snapshot = self._watcher.look(given.objects, Pool.DEVICE_TYPE)
        reducers = snapshot.reducers()
        if not (given.inputs or snapshot.tensors):  # It has no use for the GPU.
            self._resting_until = self._calls + _REST
            return self._eager(given.args, given.kwargs)
        obstacle = snapshot.obstacle
        if any(reducer.join for reducer in reducers):
            obstacle = "it is called under Join"
        elif path := given.on_the_host():
            obstacle = f"`{path}` is not on the GPU. Move it there before the call"
        elif _torch.is_intercepted():
            obstacle = "a dispatch mode, or a hook for saved tensors, is set to see what it does"
        if obstacle:
            self._say(obstacle)
            return self._eager(given.args, given.kwargs)

        key = given.key, snapshot.state, _torch.kernel_settings()
        signature = self._signature(key, snapshot.state)
        call = Call(self._function, given, snapshot, reducers, signature.says_capturing)
        if signature.refused:
            return self._eager(given.args, given.kwargs)
        if signature.warm_ups < self._warm_up or signature.failures:
            return self._warm(call, signature)
        try:
            return self._replay(call, signature, (key, replay.switches(reducers), _gradients(call)))
        except NotNow as reason:
            if reason.args:
                self._say(reason)
        except Refusal as refusal:
            signature.refused = True
            self._say(refusal)
        if signature.refused:
            gc.collect()  # The traceback has kept the memory of the failed capture.
        return self._eager(given.args, given.kwargs)

    def _signature(self, key: Hashable, state: State) -> _Signature:
        last = next(reversed(self._signatures.values()), None)
        self._strangers = 0 if key in self._signatures else self._strangers + 1
        if self._strangers >= _PATIENCE and last is not None and last.state != state:
            self._rest(
                f"`{state.difference(last.state)}` differs at each call. If it is a number, "
                "keep it in a tensor on the GPU and change that in place"
            )
        elif self._strangers >= _PATIENCE:
            self._rest(
                "no two calls have had the same shapes and plain arguments. Pad batches to "
                "a few lengths, and pass numbers that change as tensors on the GPU"
            )
        if key not in self._signatures:
            self._signatures[key] = _Signature(state, says_capturing=self._says_capturing)
            if len(self._signatures) > _MAX_SIGNATURES:
                self._signatures.popitem(last=False)
        self._signatures.move_to_end(key)
        self._signatures[key].calls.append(self._calls)
        return self._signatures[key]

    def _rest(self, reason: object) -> None:
        """Looking at each call would be in vain for now."""
        self._say(reason)
        self._resting_until, self._strangers, self._writes = self._calls + _REST, 0, 0

    def _say(self, reason: object) -> None:
        notice(f"{self._name}() runs eagerly, without a CUDA graph, because {reason}.")

    # Eager calls

    def _eager(self, args: Any, kwargs: Any) -> Any:
        if Pool.make_room():
            self._warm_up *= 4  # Or rare shapes and captures could take turns for ever.
            notice(
                "the GPU has no room for an eager call beside the graphs of lockstep.capture, so "
                "those are dropped, and will be captured again."
            )
            self._graphs.clear()
            for signature in self._signatures.values():
                signature.warm_ups = 0
        return _detached(self._function(*args, **kwargs))

    def _warm(self, call: Call, signature: _Signature) -> Any:
        given, snapshot, observation = call.arguments, call.snapshot, Observation()
        with contextlib.ExitStack() as stack:
            if signature.warm_ups or self._writes:  # Most signatures that come once never return.
                stack.enter_context(
                    observation.watching(Pool, snapshot.generators, call.says_capturing)
                )
            if signature.warm_ups and not given.share_memory():
                result = self._eager_on_copies(given)
            else:
                result = self._eager(given.args, given.kwargs)
        signature.warm_ups += 1
        after = self._watcher.look(given.objects, Pool.DEVICE_TYPE).state
        written = given.written() or (after != snapshot.state and after.difference(snapshot.state))
        self._writes = self._writes + 1 if written else 0
        refusal = observation.refusal
        if written and not refusal:
            refusal = Refusal(f"it changes `{written}`, which a replay would not. Do that outside")
        signature.failures = signature.failures + 1 if refusal else 0
        if observation.might_avoid_host_reads and not signature.says_capturing:
            signature.says_capturing = self._says_capturing = True
            signature.failures = 1
        elif given.written() or signature.failures >= _ATTEMPTS:
            signature.refused, self._says_capturing = True, False
            self._say(refusal)
        elif self._writes >= _ATTEMPTS:
            self._rest(refusal)
        return result

    def _eager_on_copies(self, given: Arguments) -> Any:
        """Compiled code tells a view from a copy, and cannot be compiled again in a capture."""
        copies = InputCopies(given.inputs)
        copies.load(given.inputs)
        versions = _torch.versions(copies.tensors)
        result = self._eager(*given.with_inputs(copies.tensors))
        copies.write_back(given.inputs, copies.written_since(versions))
        return result

    # Graphs

    def _replay(self, call: Call, signature: _Signature, key: Hashable) -> Any:
        for reducer in call.reducers:
            reducer.before_forward()
        graph = self._graphs.get(key)
        if graph is not None and not graph.is_valid():
            del self._graphs[key]
            signature.warm_ups = 0
            raise NotNow
        if graph is None:
            graph = self._new_graph(call, signature)
        elif self.replays >= self._next_check:
            self._next_check = self.replays + min(self.replays, LONGEST_GAP)
            self._check(graph, call)
        self._graphs[key], graph.last_used = graph, self._calls
        try:
            result = graph(call)
        except Refusal:
            del self._graphs[key]
            raise
        self.replays += 1
        return result

    def _new_graph(self, call: Call, signature: _Signature) -> Graph:
        self._graphs = {key: graph for key, graph in self._graphs.items() if graph.is_valid()}
        if len(self._graphs) >= MAX_GRAPHS:
            oldest = min(self._graphs, key=lambda key: self._graphs[key].last_used)
            calls = signature.calls
            if len(calls) < _TO_DISPLACE or calls[0] < self._graphs[oldest].last_used:
                raise NotNow
            del self._graphs[oldest]
        pool = Pool.of((call.arguments.inputs or call.snapshot.tensors)[0].device)
        inputs = InputCopies(call.arguments.inputs)
        inputs.load(call.arguments.inputs)
        pool.tidy()
        if not all(map(_torch.renew_accumulator, call.snapshot.leaves)):
            raise Refusal("a parameter's AccumulateGrad node has a hook, which a replay would skip")
        graph = Graph(pool, inputs, DryRun(call, pool, inputs))
        if graph.dry_run.refusal:
            raise graph.dry_run.refusal
        if not self.replays and (how := graph.dry_run.difference(graph.run_dry(call))):
            raise Refusal(f"it depends on something that cannot be watched: a second call {how}")
        return graph

    def _check(self, graph: Graph, call: Call) -> None:
        """Look for a change that the watched state has missed."""
        all(map(_torch.renew_accumulator, call.snapshot.leaves))
        if how := graph.dry_run.difference(graph.run_dry(call)):
            self._unseen_changes, self._graphs = True, {}
            raise LockstepError(
                f"{self._name}() no longer does what its CUDA graph does: called again, it {how}. "
                "It depends on something that lockstep.capture cannot watch, such as the time or "
                "a library's global. Pass that as an argument. Up to the last "
                f"{min(self.replays, LONGEST_GAP)} replays may have missed the change. This call "
                "has done nothing, and later ones are eager."
            )


def _gradients(call: Call) -> Hashable:
    """Which leaves have a gradient to be added to, and in what dtype."""
    leaves = call.snapshot.leaves
    grads = [leaf.grad for leaf in leaves]
    parts = [grad.slot().local if isinstance(grad, ShardedGrad) else grad for grad in grads]
    dtypes = [None if part is None else part.dtype for part in parts]
    return tuple(map(type, grads)), tuple(dtypes), tuple([leaf.grad_dtype for leaf in leaves])


def _detached(result: Any) -> Any:
    return arguments.map_tensors(Tensor.detach, result)
