"""One captured call: recording it, and replaying it with all that has to happen on the host."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep import _torch
from lockstep.capturing import arguments
from lockstep.capturing.arguments import InputCopies
from lockstep.capturing.dry_run import DryRun
from lockstep.capturing.gradients import GradientBuffer
from lockstep.capturing.pool import Pool
from lockstep.capturing.recorder import Call, Recorder
from lockstep.capturing.source import Refusal
from lockstep.engine import autograd
from lockstep.engine.sharded_grad import local_gradient, set_local_gradient


class NotNow(Exception):
    """This call has to be eager, though others may be replayed. Nothing has run."""


class Stage(NamedTuple):
    """The gradients that are final once a replay has passed `mark`, or for None has ended."""

    mark: Any
    written: list[int]  # Positions among the leaves.
    arrivals: list[int]  # What the reducers' hooks were called for, in order.


class Graph:
    """Serves the calls that have one signature, and find the gradients in one state."""

    def __init__(self, call: Call, pool: Pool) -> None:
        self._pool: Any = pool
        self._inputs = InputCopies(call.arguments.inputs)
        self._inputs.load(call.arguments.inputs)
        pool.tidy()
        self.dry_run = self.run_dry(call, thin=False)
        self._recording: _Recording | None = None
        self.replays = self.last_used = self.last_checked = 0

    def drop(self) -> None:
        """Let go of the memory."""
        self._pool = self._recording = None

    def is_valid(self) -> bool:
        return self._pool is not None and self.dry_run.is_valid()

    def run_dry(self, call: Call, thin: bool = True) -> DryRun:
        """What the function would do now."""
        trainable = [leaf for leaf in call.snapshot.leaves if leaf.requires_grad]
        if not all(map(_torch.renew_accumulator, trainable)):
            raise Refusal("a parameter's AccumulateGrad node has a hook, which a replay would skip")
        return DryRun(call, self._pool, self._inputs, thin)

    def __call__(self, call: Call) -> Any:
        """Replay, after recording if need be. After a `Refusal` or `NotNow` nothing has run."""
        leaves, inputs = call.snapshot.leaves, call.arguments.inputs
        self._pool.take_turn()
        for position in self.dry_run.cleared:
            leaves[position].grad = None
        with contextlib.ExitStack() as stack:
            for context in self.dry_run.contexts:
                stack.enter_context(context())
            if self._recording is None:
                self._recording = _Recording(call, self._pool, self._inputs, self.dry_run)
                self._pool.graphs.add(self)
            recording = self._recording
            if recording.writes_through_an_alias(call):
                raise NotNow("it writes to memory that an argument shares with another tensor")
            recording.make_ready(leaves)
            self._inputs.load(inputs)
            recording.graph.replay()
            result = arguments.map_tensors(Tensor.clone, recording.result)
            self._inputs.write_back(inputs, recording.written_inputs)
            tensors = call.snapshot.tensors
            torch.autograd.graph.increment_version([tensors[i] for i in recording.written_state])
            self.replays += 1
            recording.tell_reducers(call)
        return result


class _Recording:
    """Making one captures the call, and leaves the gradients as they were.

    The first graph of a pool has its own gradients made the buffers, which lets them share memory
    with its activations and saves a copy. Later graphs copy theirs.

    Whenever a bucket is full, the gradients so far are *settled* in their buffers, and a mark ends
    the stage. One that is written again moves to a later stage, with all the calls of its hook.
    """

    def __init__(self, call: Call, pool: Pool, inputs: InputCopies, dry_run: DryRun) -> None:
        self._pool, self._leaves = pool, call.snapshot.leaves
        earlier = {i: local_gradient(self._leaves[i]) for i in dry_run.produced}
        self._added_to = {i for i, grad in earlier.items() if grad is not None}
        self._buffers: dict[int, GradientBuffer] = {}
        for position, grad in earlier.items():
            if grad is not None or pool.graphs:
                dtype = dry_run.produced[position] if grad is None else grad.dtype
                self._buffers[position] = GradientBuffer.of(self._leaves[position], dtype, pool)
        self._stages: list[Stage] = []
        self._order: list[int] = []  # Of the calls of the reducers' hooks.
        self._settled: dict[int, tuple[int, int]] = {}  # Each gradient's stage, and version then.
        self._unsettled: set[int] = set()
        self._taken: set[int] = set()  # The addresses of gradients that have become buffers.
        self._marks: list[Any] = []
        self._can_mark, self._produced = True, dry_run.produced
        self._positions = {id(leaf): position for position, leaf in enumerate(self._leaves)}
        before = {position: self._leaves[position].grad for position in earlier}
        try:
            for position, grad in earlier.items():
                alias = None if grad is None else self._buffers[position].tensor.detach()
                self._leaves[position].grad = alias
            self._record(call, inputs, dry_run.written)
        finally:
            for position, grad in before.items():
                self._leaves[position].grad = grad
            self._leaves = []

    def _record(self, call: Call, inputs: InputCopies, written: set[int]) -> None:
        recorder = Recorder(call, self._pool)
        recorder.on_gradient = self._on_gradient
        watched, versions = call.snapshot.tensors, _torch.versions(inputs.tensors)
        state_versions = _torch.versions(watched)
        with recorder.recording():
            args, kwargs = call.arguments.with_inputs(inputs.tensors)
            result = call.function(*args, **kwargs)
            self._settle(list(self._produced))
            # Results are copied right after a replay, so other graphs may use their memory.
            self.result = arguments.map_tensors(self._borrow, result)
        self.graph = recorder.graph
        # Versions show what compiled code writes, and the dry run what goes through `.data`.
        addresses = enumerate(map(_torch.storage_address, inputs.tensors))
        self.written_inputs = {position for position, address in addresses if address in written}
        self.written_inputs.update(inputs.written_since(versions))
        pairs = enumerate(zip(state_versions, _torch.versions(watched), strict=True))
        self.written_state = [position for position, (old, new) in pairs if old != new]
        dense = [watched[i] for i in self.written_state if arguments.is_ordinary(watched[i])]
        self._written = written.union(map(_torch.storage_address, dense))
        self._backwards, self._accumulating = recorder.backwards, recorder.accumulating
        self._differentiated = recorder.differentiated
        self._stages = [Stage(mark, [], []) for mark in (*self._marks, None)]
        for position, (stage, _) in self._settled.items():
            self._stages[stage].written.append(position)
        for position in self._order:
            self._stages[self._settled[position][0]].arrivals.append(position)

    def _borrow(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return _torch.borrowed(tensor) if tensor.device == self._pool.device else tensor

    def _on_gradient(self, param: Tensor, fills_a_bucket: bool) -> None:
        self._order.append(position := self._positions[id(param)])
        self._unsettled.add(position)
        self._can_mark = self._can_mark and self._pool.on_capture_stream()
        if fills_a_bucket and self._can_mark:
            self._settle(sorted(self._unsettled))
            self._marks.append(self._pool.mark())

    @torch.no_grad()
    def _settle(self, positions: Sequence[int]) -> None:
        """Get these gradients into their buffers. Any that has changed belongs to this stage."""
        copies = collections.defaultdict(list)
        for position in positions:
            leaf = self._leaves[position]
            if (grad := leaf.grad) is None:
                raise Refusal("it does not compute the same gradients in each call")
            if position not in self._buffers:
                # Autograd may hand out views of one tensor, as for `a[None] + b[None]`.
                if grad.untyped_storage().nbytes() > grad.nbytes or grad.data_ptr() in self._taken:
                    leaf.grad = grad = grad.clone()
                self._taken.add(grad.data_ptr())
                self._buffers[position] = GradientBuffer.of(leaf, grad.dtype, self._pool, grad)
            buffer = self._buffers[position]
            if grad.dtype != buffer.tensor.dtype:
                raise Refusal("it changes the dtype of a gradient")
            if not buffer.holds(grad):
                copies[grad.dtype].append((buffer.tensor, grad))
                leaf.grad = buffer.tensor.detach()
        for pairs in copies.values():
            _torch.copy_all(*zip(*pairs, strict=True))
        copied = {id(target) for pairs in copies.values() for target, _ in pairs}
        for position in positions:
            tensor = self._buffers[position].tensor
            version, known = _torch.version(tensor), self._settled.get(position)
            touched = position in self._unsettled or id(tensor) in copied
            if known is None or known[1] != version or touched:
                self._settled[position] = len(self._marks), version
        self._unsettled.clear()

    def writes_through_an_alias(self, call: Call) -> bool:
        """Whether the copy of an input would miss a write that the input itself would not."""
        if self.written_inputs and call.arguments.share_memory(call.snapshot.addresses):
            return True
        return not self._written.isdisjoint(call.arguments.addresses())

    def make_ready(self, leaves: Sequence[Tensor]) -> None:
        """Move the gradients that a replay adds to into their buffers, and free the others."""
        for position, buffer in self._buffers.items():
            grad = local_gradient(leaves[position])
            if position not in self._added_to:
                ready = grad is None and buffer.reclaim()
            else:
                ready = grad is not None and buffer.move_in(grad)
            if not ready:
                raise NotNow("other tensors share memory with its gradients. Clone those you keep")

    def tell_reducers(self, call: Call) -> None:
        """Set the gradients, as the reducers see them come. See Note [Replayed backwards]."""
        leaves = call.snapshot.leaves
        for position in self._differentiated:
            call.reducers[position].record_differentiation()
        for log in self._backwards:
            if log is self._accumulating:
                arriving = [leaves[position] for position in self._order]
                log.replay(call.reducers, arriving, functools.partial(self._deliver, leaves))
            else:
                log.replay(call.reducers, (), lambda: None)
        if self._accumulating is None:
            self._set_gradients(leaves, self._stages[-1].written)

    def _deliver(self, leaves: Sequence[Tensor]) -> None:
        with self._pool.beside() as wait_for:
            for mark, written, arrivals in self._stages:
                wait_for(mark)
                self._set_gradients(leaves, written)
                for position in arrivals:
                    autograd.report_gradient(leaves[position])

    def _set_gradients(self, leaves: Sequence[Tensor], positions: Sequence[int]) -> None:
        added_to: list[Any] = []
        for position in positions:
            if position in self._added_to:
                added_to.append(local_gradient(leaves[position]))
            else:
                set_local_gradient(leaves[position], self._buffers[position].lend())
        torch.autograd.graph.increment_version(added_to)
