"""`lockstep.capture`: deciding, call by call, between an eager call, a capture and a replay."""

import contextlib
import functools
import gc
import sys
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

from torch import Tensor

from lockstep import _torch
from lockstep._attributes import replaced
from lockstep.capturing import arguments
from lockstep.capturing.arguments import Arguments, InputCopies
from lockstep.capturing.graph import Graph, NotNow
from lockstep.capturing.history import History, Signature
from lockstep.capturing.pool import Pool
from lockstep.capturing.recorder import OUT_OF_MEMORY, Call
from lockstep.capturing.source import Refusal
from lockstep.capturing.state import Snapshot, Watcher
from lockstep.capturing.warm_up import Observation
from lockstep.engine import replay
from lockstep.engine.sharded_grad import ShardedGrad
from lockstep.errors import LockstepError, notice
from lockstep.params import masters, registry
from lockstep.record import inputs, model_record

P = ParamSpec("P")
R = TypeVar("R")

MAX_GRAPHS = 16
FIRST_CHECK, LONGEST_GAP = 256, 2048  # Replays of a graph until it is compared with its function.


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


class _Thread(threading.local):
    inside = False  # Whether a captured function is running, whose graph any other is part of.


_thread = _Thread()
_pool_lock = threading.Lock()
_NOTHING = contextlib.nullcontext()


class Captured(Generic[P, R]):
    """What `capture` returns."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self.replays = 0
        self._watcher, self._history = Watcher(function), History()
        self._graphs: dict[Hashable, Graph] = {}
        self._has_said = False
        self._lock = threading.Lock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy has no graphs. A decorated function is pickled by its name, like any other."""
        is_global = getattr(sys.modules.get(self.__module__), self._name, None) is self
        return self._name if is_global else (Captured, (self._function,))

    @_torch.uncompiled
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if _thread.inside or not Pool.is_usable():
            return _detached(self._function(*args, **kwargs))
        recorded = inputs.captured_call(args, kwargs) if model_record.is_on() else _NOTHING
        with self._lock, replaced(_thread, "inside", True), recorded:
            if self._history.begin_call():
                return self._choose(Arguments(args, kwargs, Pool.DEVICE_TYPE))
            return self._eager(args, kwargs)

    def _choose(self, given: Arguments) -> Any:
        registry.wait_for_weights()
        masters.before_forward()
        snapshot = self._watcher.look(given.objects, Pool.DEVICE_TYPE)
        reducers = snapshot.reducers()
        if not (given.inputs or snapshot.tensors):  # It has no use for the GPU.
            self._history.rest()
            return self._eager(given.args, given.kwargs)
        for shards in filter(None, (reducer.shards for reducer in reducers)):
            self._history.rest(for_ever=True)
            self._say(f"the model {shards.kind}, and so has collectives of its own")
            return self._eager(given.args, given.kwargs)
        if obstacle := _obstacle(given, snapshot):
            self._say(obstacle)
            return self._eager(given.args, given.kwargs)
        signature = self._history.signature(given.key, snapshot.state)
        self._say(self._history.complaint(self.replays))
        call = Call(self._function, given, snapshot, reducers, signature.says_capturing)
        if signature.refused:
            return self._eager(given.args, given.kwargs)
        if not signature.is_warm:
            return self._warm_up(call, signature)
        try:
            with _pool_lock:
                return self._replay(call, signature)
        except NotNow as reason:
            self._say(str(reason))
        except Refusal as refusal:
            signature.refused = True
            self._say(str(refusal))
        if signature.refused:
            gc.collect()  # Tracebacks have kept the memory of the failed capture.
        return self._eager(given.args, given.kwargs)

    def _say(self, reason: str | None) -> None:
        if reason and not self._has_said:
            self._has_said = True
            notice(f"calls of {self._name}() run eagerly, without a CUDA graph, because {reason}.")

    # Eager calls

    def _eager(self, args: Any, kwargs: Any) -> Any:
        if Pool.make_room():
            notice(
                "the GPU has no room for an eager call beside the graphs of lockstep.capture, so "
                "those are dropped, and will be captured again."
            )
        return _detached(self._function(*args, **kwargs))

    def _warm_up(self, call: Call, signature: Signature) -> Any:
        given, snapshot, observation = call.arguments, call.snapshot, Observation()
        watching = observation.watching(Pool, snapshot.generators, call.says_capturing)
        with watching if self._history.is_worth_watching(signature) else contextlib.nullcontext():
            is_compiled = signature.warm_ups and _torch.compiled_graphs()
            if is_compiled and not given.share_memory(snapshot.addresses):
                result, write_back = self._eager_on_copies(given)
            else:
                result, write_back = self._eager(given.args, given.kwargs), None
        if write_back:
            write_back()
        signature.popped |= given.popped()
        given.pop(signature.popped)
        after = self._watcher.look(given.objects, Pool.DEVICE_TYPE).state
        changed = None if after == snapshot.state else after.difference(snapshot.state)
        self._say(self._history.judge(signature, observation, changed, given.written()))
        return result

    def _eager_on_copies(self, given: Arguments) -> tuple[Any, Callable[[], None]]:
        """Compiled code tells a view from a copy, and cannot be compiled again in a capture."""
        copies = InputCopies(given.inputs)
        copies.load(given.inputs)
        result = self._eager(*given.with_inputs(copies.tensors))
        return result, lambda: copies.write_back(given.inputs, copies.unlike(given.inputs))

    # Graphs

    def _replay(self, call: Call, signature: Signature) -> Any:
        for reducer in call.reducers:
            reducer.before_forward()
        key = signature.key, replay.switches(call.reducers), _gradients(call)
        graph = self._graphs.get(key)
        if graph is not None and not graph.is_valid():
            signature.start_over(self._graphs.pop(key).replays)
            raise NotNow
        try:
            if graph is None:
                graph = self._graphs[key] = self._new_graph(call, signature)
            elif graph.replays >= _next_check(graph.last_checked):
                self._check(graph, call)
            graph.last_used = self._history.calls
            with _torch.profiled("lockstep::replay"):
                result = graph(call)
        except Refusal:
            self._graphs.pop(key, None)
            raise
        call.arguments.pop(signature.popped)
        self.replays += 1
        return result

    def _new_graph(self, call: Call, signature: Signature) -> Graph:
        if len(self._graphs) >= MAX_GRAPHS:
            graphs = self._graphs
            oldest = min(graphs, key=lambda key: graphs[key].is_valid() * graphs[key].last_used)
            if graphs[oldest].is_valid() and not signature.is_frequent(graphs[oldest].last_used):
                raise NotNow
            del graphs[oldest]
        graph = Graph(call, Pool.of((call.arguments.inputs or call.snapshot.tensors)[0].device))
        if graph.dry_run.refusal:
            raise Refusal(graph.dry_run.refusal)
        if not self.replays and (how := graph.dry_run.difference(graph.run_dry(call))):
            raise Refusal(f"it depends on something that cannot be watched: a second call {how}")
        return graph

    def _check(self, graph: Graph, call: Call) -> None:
        """Look for a change that the watched state has missed."""
        unchecked, graph.last_checked = graph.replays - graph.last_checked, graph.replays
        now = graph.run_dry(call)
        if how := graph.dry_run.difference(now):
            self._history.rest(for_ever=True)
            self._graphs.clear()
            raise LockstepError(
                f"{self._name}() no longer does what its CUDA graph does: called again, it {how}. "
                "It depends on something that lockstep.capture cannot watch, such as the time or "
                f"a library's global. Pass that as an argument. Up to {unchecked} replays may have "
                "missed the change. This call has done nothing, and later ones are eager."
            )
        if now.refusal not in (None, OUT_OF_MEMORY):
            raise Refusal(f"after {graph.replays} replays, {now.refusal}")


def _next_check(last: int) -> int:
    return last + min(last, LONGEST_GAP) or FIRST_CHECK


def _obstacle(given: Arguments, snapshot: Snapshot) -> str | None:
    """Why this call must be eager, whatever the function does."""
    if any(reducer.join for reducer in snapshot.reducers()):
        return "it is called under Join"
    if path := given.on_the_host():
        return f"`{path}` is not on the GPU. Move it there before the call"
    if _torch.is_intercepted():
        return "a dispatch mode, or a hook for saved tensors, is set to see what it does"
    return snapshot.obstacle


def _gradients(call: Call) -> Hashable:
    """Which leaves have a gradient to be added to, and in what dtype."""
    leaves = call.snapshot.leaves
    grads = [leaf.grad for leaf in leaves]
    parts = [grad.slot().local if isinstance(grad, ShardedGrad) else grad for grad in grads]
    dtypes = [None if part is None else part.dtype for part in parts]
    return tuple(map(type, grads)), tuple(dtypes), tuple([leaf.grad_dtype for leaf in leaves])


def _detached(result: Any) -> Any:
    return arguments.map_tensors(Tensor.detach, result)
