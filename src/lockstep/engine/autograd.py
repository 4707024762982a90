"""Turns autograd's hooks into calls of the reducers, and orders the reducers of one backward."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from lockstep import _recording, _torch
from lockstep.engine.outputs import tensors_in
from lockstep.engine.reducer import BackwardState, Reducer
from lockstep.errors import LockstepError
from lockstep.params import ownership, registry, wide_grads
from lockstep.params.module_parameters import ModuleParameters
from lockstep.record.inputs import Batch

_REQUIRES_GRAD = operator.attrgetter("requires_grad")

# Gradients


def hook_parameter(param: torch.Tensor) -> None:
    """Have the gradient of `param` reported to whichever reducer owns it then."""
    record = registry.info(param)
    can_train = (param.is_floating_point() or param.is_complex()) and not param.is_inference()
    # Some quantized subclasses cannot have a gradient, even for a moment.
    can_train &= not record.is_fsdp
    if record.hook is None and can_train and (param.requires_grad or not _torch.is_wrapper(param)):
        # A frozen parameter refuses hooks, but keeps one for when it is unfrozen.
        trainable = param.requires_grad
        param.requires_grad_(True)
        hook = _on_gradient if _torch.local(param) is param else _on_dtensor_gradient
        record.hook = param.register_post_accumulate_grad_hook(functools.partial(hook, record))
        param.requires_grad_(trainable)


@_torch.hidden_from_compile
def _on_gradient(record: registry.ParamInfo, param: torch.Tensor) -> None:
    reducer = (record.owner and record.owner()) or ownership.resolve(record)
    if reducer is not None:
        with reducer.lock:
            if reducer.state is None or _torch.backward_id() not in reducer.state.tasks:
                if _torch.inside_compiled_autograd():
                    return _refuse_compiled_autograd(reducer)
                if recorder := _recording.recorder():
                    return recorder.grad_ready(reducer, param)
                _enter(reducer)
            reducer.grad_ready(param)
    else:
        wide_grads.follow_cast(param)


@_torch.hidden_from_compile
def _on_dtensor_gradient(record: registry.ParamInfo, param: Any) -> None:
    """Lay the gradient out like its weight, finishing any sum that tensor parallelism left open."""
    placements = getattr(param.grad, "placements", param.placements)
    if placements != param.placements and ownership.resolve(record):
        param.grad = param.grad.redistribute(placements=param.placements)
    _on_gradient(record, param)


def _refuse_compiled_autograd(reducer: Reducer) -> None:
    if reducer.settings.ranks > 1 and reducer.policy.syncs((), final=True):
        raise LockstepError(
            f"{reducer.label} does not support compiled autograd, which never says when a backward "
            "has ended, so the gradients would stay local. Switch it off; torch.compile by itself "
            "works, inside or outside the wrapper."
        )


# Backwards


class _Backward:
    """One call of `backward()`. A reentrant one hands over to the one that it is nested in.

    Only autograd holds this object, as a callback, and autograd drops the callbacks of a backward
    that raises. So one that is dropped while it still has `visits` has failed.
    """

    def __init__(self) -> None:
        self.visits: dict[BackwardState, Reducer] = {}
        self.outputs: dict[BackwardState, list[Node]] = {}  # The marked nodes that it has reached.
        self.will_accumulate: Callable[[torch.Tensor], bool] = _torch.will_accumulate
        self.afterwards: dict[object, Callable[[], None]] = {}
        self._may_wait = True  # For the callback of FSDP2, which was queued later.
        _live.add(self)

    @_torch.hidden_from_compile
    def __call__(self) -> None:
        if (node := _torch.running_node()) is not None and self._hand_over(node):
            return
        if any(r.shards and r.shards.is_ending() for r in self.visits.values()) and self._may_wait:
            self._may_wait = False
            return _torch.at_end_of_backward(self)
        try:
            verdicts: dict[Reducer, bool] = {}
            # Ranks reach their modules in any order, but must sync them in the same.
            for state, reducer in sorted(self.visits.items(), key=lambda visit: visit[1].order):
                with reducer.lock:
                    if reducer.state is state:
                        self._end(reducer, state, verdicts)
            for callback in self.afterwards.values():
                callback()
        finally:
            self.afterwards.clear()
            self._abort()

    def __del__(self) -> None:
        if self.visits:
            self._abort()

    def _abort(self) -> None:
        visits, self.visits = self.visits, {}
        for state, reducer in visits.items():
            with reducer.lock:
                if reducer.state is state and not _visitors(state):
                    reducer.abort()

    def _end(self, reducer: Reducer, state: BackwardState, verdicts: dict[Reducer, bool]) -> None:
        """`verdicts` are those that earlier reducers have passed on later ones."""
        syncs = bool(state.launched) or verdicts.get(reducer)
        if syncs is None:
            policies = [reducer.policy, *(leader.policy for leader in reducer.leaders)]
            syncs = all(policy.syncs(state.reached, final=True) for policy in policies)
            # Outputs are also reached by `autograd.grad`, which is no business of the other ranks.
            syncs &= reducer.shards.allows_sync() if reducer.shards else bool(reducer.params.owned)
            syncs = syncs and bool(state.arrived or fills_every_leaf(self.outputs.get(state, ())))
        others = [backward for backward in _visitors(state) if backward is not self]
        if state in _crossed or (others and _torch.backwards_running() > 1):
            _crossed.add(state)
            if syncs:
                raise LockstepError(
                    f"two threads ran backwards through {reducer.label} at once, so their "
                    "gradients cannot be told apart. Let one end before the other begins, or put "
                    "both under no_sync()."
                )
            if others:
                return
        elif others:  # That one has failed, but a GPU's autograd thread has not dropped it yet.
            reducer.abort()
            reducer.pre_backward(_has_failed)
        for follower in reducer.followers:
            verdicts[follower] = verdicts.get(follower, False) or syncs
        if not syncs and state.reached and not state.arrived:
            reducer.record_differentiation()
        if reducer.post_backward(syncs):
            verdicts |= dict.fromkeys(reducer.sharers(), True)

    def _hand_over(self, node: Node) -> bool:
        """Join the backward that `node`, which started this one, is part of."""

        def join(*_: object) -> None:
            for handle in handles:
                handle.remove()
            outer = _current()
            outer.visits |= self.visits
            outer.afterwards |= self.afterwards
            for state, nodes in self.outputs.items():
                outer.outputs.setdefault(state, []).extend(nodes)
            self.visits, self.afterwards = {}, {}

        # If one of the node's own hooks started this backward, a new hook there comes too late.
        following = {child for child, _ in node.next_functions if child is not None}
        handles = [node.register_hook(join), *(n.register_prehook(join) for n in following)]
        if following or len(handles[0].hooks_dict_ref() or ()) == 1:
            return True
        handles[0].remove()  # Nothing is certain to run later, so this has to be the end.
        return False


_live: weakref.WeakSet[_Backward] = weakref.WeakSet()
_by_task: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()
_crossed: weakref.WeakSet[BackwardState] = weakref.WeakSet()  # Shared by two threads.
_lock = threading.RLock()  # Each device has an autograd thread of its own.


def _current() -> _Backward:
    """The backward that the calling hook is part of."""
    with _lock:
        if (backward := _by_task.get(task := _torch.backward_id())) is None:
            backward = _by_task[task] = _Backward()
            _torch.at_end_of_backward(backward)
        return backward


def _visitors(state: BackwardState) -> list[_Backward]:
    with _lock:
        return [backward for backward in _live if state in backward.visits]


def _has_failed(state: BackwardState) -> bool:
    outside = _torch.backward_id() == -1
    return not _visitors(state) or (outside and not _torch.backwards_running())


def _enter(reducer: Reducer, from_output: bool = False) -> BackwardState:
    """Make `reducer`, and those that may have to sync with it, part of the running backward."""
    reducer.notice_failure()
    state, opening = reducer.state, reducer.state is None
    if state is None:
        # A hook of the user's may edit the gradient, so ours must come after it. That is too late
        # for a parameter whose hooks are running now.
        reordered = _put_hooks_last(reducer.params.owned.values())
        hold = reordered and not from_output
        state = reducer.pre_backward(_has_failed, hold, _current().will_accumulate)
    state.tasks.add(_torch.backward_id())
    _current().visits[state] = reducer
    for other in [*reducer.active_followers(), *reducer.sharers()] if opening else ():
        with other.lock:
            _enter(other, from_output)
    return state


def _put_hooks_last(params: Iterable[torch.Tensor]) -> bool:
    reordered = False
    for param in _torch.with_several_gradient_hooks(params):
        handle = registry.info(param).hook
        hooks = handle.hooks_dict_ref()
        if next(reversed(hooks)) != handle.id:
            hooks[handle.id], reordered = hooks.pop(handle.id), True
    return reordered


def expect(params: Collection[torch.Tensor]) -> None:
    """The running backward will have gradients for `params`, though its graph does not say so."""
    keys = set(map(id, params))
    _current().will_accumulate = lambda param: id(param) in keys


def report_gradient(param: torch.Tensor) -> None:
    """Do what the hook of `param` does."""
    _on_gradient(registry.info(param), param)


def after_sync(key: object, callback: Callable[[], None]) -> bool:
    """Call `callback` once the reducers of the running backward have synced.

    Returns False, and does nothing, if a backward that this one may be nested in has `key` already.
    """
    with _lock:
        if any(key in backward.afterwards for backward in _live) and _torch.backwards_running() > 1:
            return False
        _current().afterwards[key] = callback
        return True


def fills_every_leaf(roots: Collection[Node]) -> bool:
    """Whether this is a plain `backward()`, as opposed to one for chosen inputs only."""
    leaves = 0
    for node in filter(_torch.is_accumulator, _torch.nodes_below(roots)):
        if not _torch.will_accumulate(node, reached=node in roots):
            return False
        leaves += 1
    return leaves > 0


# Forwards


class ForwardHooks:
    """Marks a module's outputs, so that a backward through them finds the reducer."""

    def __init__(self, reducer: Reducer, params: ModuleParameters) -> None:
        self._reducer, self._params = reducer, params
        self._leaf_hooks = WeakIdKeyDictionary()
        self._batches: dict[int, Batch | None] = {}  # Of each thread's last forward, for a record.

    def before_forward(self, args: Any, kwargs: Any) -> None:
        """A forward is about to run."""
        reducer = self._reducer
        if reducer.feed:
            self._batches[threading.get_ident()] = reducer.feed.before_forward(args, kwargs)
        if _torch.backward_id() != -1:
            return  # Activation checkpointing repeats a forward, which must see the same buffers.
        reducer.before_forward()
        if reducer.join:
            reducer.join.before_forward()
        if reducer.shards and torch.is_grad_enabled():
            reducer.shards.drop_evaluated()
        if reducer.watches_collectives:
            reducer.user_collectives.begin("forward")

    def after_forward(self, output: object) -> None:
        """A forward has returned `output`."""
        reducer = self._reducer
        if reducer.watches_collectives:
            reducer.user_collectives.end("forward")
        if not torch.is_grad_enabled():
            return
        if _torch.inside_torch_func():
            if recorder := _recording.recorder():
                recorder.record_differentiation(reducer)
            else:
                reducer.record_differentiation()
        # A marked output has the parameters looked at when its backward begins.
        if not (self._trains() and self._mark(output)):
            self._params.hook_newcomers()
            if self._trains():
                self._mark(output)

    def _trains(self) -> bool:
        params = self._params
        return any(map(_REQUIRES_GRAD, params.all.values())) or bool(params.sharded)

    def _mark(self, output: object) -> bool:
        mark = _Mark(self._reducer, self._batches.get(threading.get_ident()))
        nodes: set[Node | None] = set()
        for tensor in tensors_in(output):
            loose = tensor.is_leaf and tensor.requires_grad and not isinstance(tensor, nn.Parameter)
            if loose and tensor.numel() <= 1:  # A larger one is an input that was passed through.
                self._mark_leaf(tensor, mark)
            # Writing to a view in place cuts its node out of the graph, but not its base's.
            base = _torch.base_of(tensor)
            nodes.update((tensor.grad_fn, None if base is None else base.grad_fn))
        return bool([node.register_prehook(mark) for node in nodes if node is not None])

    def _mark_leaf(self, leaf: torch.Tensor, mark: "_Mark") -> None:
        """Such as the zero returned for an empty batch. A leaf outlives graphs, so only once."""

        @unserializable_hook
        @_torch.hidden_from_compile
        def once(grad: torch.Tensor) -> None:
            handle.remove()
            mark(grad)

        if (earlier := self._leaf_hooks.get(leaf)) is not None:
            earlier.remove()
        handle = self._leaf_hooks[leaf] = leaf.register_hook(once)


class _Mark:
    """The hook on the outputs of one forward. It lives as long as their graph."""

    def __init__(self, reducer: Reducer, batch: Batch | None) -> None:
        self._reducer, self._batch, policy = weakref.ref(reducer), batch, reducer.policy
        self._syncs = policy.enabled or policy.forced
        policy.pending_forwards.add(self)
        if not self._syncs:
            policy.local_forwards.add(self)

    @_torch.hidden_from_compile
    def __call__(self, grads: object) -> None:
        if (reducer := self._reducer()) is None or _torch.inside_compiled_autograd():
            return
        if not _torch.backward_retains_graph():
            reducer.policy.pending_forwards.discard(self)
        if recorder := _recording.recorder():
            return recorder.output_reached(reducer, self._syncs)
        output_reached(reducer, self._syncs, _torch.running_node(), self._batch)


def output_reached(reducer: Reducer, syncs: bool, node: Node | None, batch: Batch | None) -> None:
    """The running backward is at `node`, an output of a forward that `syncs` or does not."""
    with reducer.lock:
        state = _enter(reducer, from_output=True)
        reducer.output_reached(syncs, batch)
        if node is not None:
            _current().outputs.setdefault(state, []).append(node)
            if reducer.feed:
                reducer.feed.add_graph(node)
