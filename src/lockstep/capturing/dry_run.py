"""Running a function under a capture that is thrown away, to see each of its operations.

The Python runs as in an eager call, but no kernel does, so a dry run changes no tensor. It is apart
from the real capture because torch picks other kernels while a dispatch mode is watching.
"""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from lockstep import _recording, _torch
from lockstep.capturing import arguments, source
from lockstep.capturing.arguments import PLAIN, InputCopies
from lockstep.capturing.pool import Pool
from lockstep.capturing.recorder import UNSEEN, Call, Recorder
from lockstep.capturing.source import Line, Refusal
from lockstep.engine.sharded_grad import ShardedGrad

aten = torch.ops.aten

_COPIES = (aten.copy_.default, aten._to_copy.default)
_USES_GRADIENTS = "it uses gradients outside backward. Clip or log them after the captured function"


class DryRun:
    """What a call would do. Making one runs it, and leaves the gradients as they were.

    Attributes:
        refusal: Why it cannot be captured, if there is a reason. Then the rest may be incomplete.
        cleared: The positions among the leaves of those whose gradient it sets to None.
        produced: For the leaves that get a gradient, by position, the dtype of a new one.
        hidden: The tensors that it reads besides its inputs and the watched state.
    """

    def __init__(self, call: Call, pool: Pool, inputs: InputCopies) -> None:
        recorder = Recorder(call, pool)
        self.refusal: Refusal | None = None
        self.cleared: list[int] = []
        self.produced: dict[int, torch.dtype] = {}
        leaves = call.snapshot.leaves
        tracer, before = _Tracer(recorder), [leaf.grad for leaf in leaves]
        try:
            with recorder.recording(), tracer:
                args, kwargs = call.arguments.with_inputs(inputs.tensors)
                tracer.check_result(call.function(*args, **kwargs))
            self._read_gradients(leaves, before, tracer)
        except Refusal as refusal:
            self.refusal = refusal.with_traceback(None)
        finally:
            for leaf, grad in zip(leaves, before, strict=True):
                if leaf.grad is not grad:
                    leaf.grad = grad
        self.contexts, self.conditions = list(recorder.contexts.values()), recorder.conditions
        self._compiled = _torch.compiled_graphs()  # A newer one may serve the same call.
        self._operations, self._lines = tracer.operations, tracer.lines
        known = [*call.snapshot.tensors, *inputs.tensors, *before]
        self.hidden = tracer.read_besides(known)
        self.refusal = self.refusal or tracer.kept_tensor()

    def is_valid(self) -> bool:
        """Whether what it relies on, besides the watched state, still holds."""
        freed = any(storage.expired() for storage in self.hidden)
        same_code = self._compiled == _torch.compiled_graphs()
        return same_code and not freed and all(condition() for condition in self.conditions)

    def difference(self, other: "DryRun") -> str | None:
        """How `other`, a later run in the same state, did something else."""
        steps = zip(self._operations, other._operations, other._lines, strict=False)
        for mine, theirs, line in steps:
            if mine != theirs:
                return f"ran other operations, or with other numbers, from {line or 'backward'} on"
        if other.refusal is None and len(self._operations) != len(other._operations):
            return "ran another number of operations"
        if other.refusal is None and self.hidden != other.hidden:
            return "read other tensors"
        return None

    def _read_gradients(
        self, leaves: Sequence[Tensor], before: Sequence[Tensor | None], tracer: "_Tracer"
    ) -> None:
        for position, (leaf, old) in enumerate(zip(leaves, before, strict=True)):
            grad, had_none = leaf.grad, tracer.had_none.get(id(leaf))
            if old is not None and (had_none or (had_none is None and grad is None)):
                self.cleared.append(position)
            if had_none is None and (grad is None or grad is old):
                continue
            if had_none is None or grad is None:
                raise Refusal("it assigns to `.grad`. Return the gradients, and assign them later")
            if grad.requires_grad or grad.is_sparse:
                raise Refusal("it makes gradients that are sparse, or have a graph of their own")
            self.produced[position] = grad.dtype


class _Tracer(_torch.OperationWatcher):
    """Lists the operations, and refuses those that a graph cannot repeat."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._device = recorder, recorder.pool.device
        snapshot = recorder.call.snapshot
        self._leaves = snapshot.leaves
        self._known = set(map(id, snapshot.tensors))
        self.gradients = self._storages([leaf.grad for leaf in self._leaves])
        # With several ranks, these take the first rank's values when a backward ends.
        syncing = [r.buffers for r in recorder.call.reducers if r.buffers and r.settings.ranks > 1]
        self._buffers = self._storages([b for each in syncing for b in each.current().values()])
        self.operations: list[object] = []
        self.lines: list[Line | None] = []
        self.had_none: dict[int, bool] = {}  # For each leaf that gets a gradient, by its id.
        self._made: dict[StorageWeakRef, Line | None] = {}
        self._read: set[StorageWeakRef] = set()
        self._after_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        operands, line = _torch.leaves([args, kwargs]), source.running_line()
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        self.operations.append([func, *map(self._describe, operands)])
        self.lines.append(line)
        node: Any = _torch.running_node()
        if _torch.is_accumulator(node) and id(leaf := node.variable) in self._known:
            self.had_none.setdefault(id(leaf), leaf.grad is None)
            self._after_backward = False
            if func is aten.add_.Tensor and isinstance(args[0], ShardedGrad):
                return args[0]
        self._check(func, tensors)
        self._read |= (read := self._storages(tensors))
        if node is None:
            self._check_outside_backward(read)
        result = func(*args, **kwargs)
        results = [each for each in _torch.leaves(result) if isinstance(each, Tensor)]
        if func in _COPIES and len({tensor.device for tensor in tensors + results}) > 1:
            self._recorder.refuse("it copies between devices. Pass tensors that are on the GPU")
        self._made.update(dict.fromkeys(self._storages(results) - read, line))
        return result

    def check_result(self, result: object) -> None:
        for path, value in arguments.leaves(result, "result"):
            if isinstance(value, Tensor) and arguments.is_ordinary(value):
                value.detach()  # So that it is checked like any operand.
            elif not isinstance(value, (type, *PLAIN)):
                raise Refusal(f"its `{path}` is a {type(value).__name__}. Return tensors")

    def read_besides(self, known: Sequence[Tensor | None]) -> set[StorageWeakRef]:
        """The storages that it has read, and that were there before and still are."""
        others = self._read - self._made.keys() - self._storages(known)
        return {storage for storage in others if not storage.expired()}

    def kept_tensor(self) -> Refusal | None:
        """Whether a tensor that it computed has outlived the call, as none would a replay."""
        for _ in range(2):
            if not (lines := [line for made, line in self._made.items() if not made.expired()]):
                return None
            gc.collect()
        return Refusal("it keeps a tensor that it computes. Return that instead", lines[0])

    def _describe(self, operand: object) -> object:
        if not isinstance(operand, Tensor):
            return arguments.plain_key(operand) if isinstance(operand, PLAIN) else type(operand)
        scalar = operand.device != self._device and not operand.dim() and not operand.is_meta
        # The values of those that an operation has made follow from the rest, or are unset.
        given = scalar and self._made.keys().isdisjoint(self._storages([operand]))
        return (operand.shape, operand.dtype, repr(operand.item()) if given else None)

    def _check(self, func: Any, tensors: Sequence[Tensor]) -> None:
        refuse = self._recorder.refuse
        if "c10d" in func.namespace:
            refuse(_recording.COMMUNICATES)
        for tensor in tensors:
            if isinstance(tensor, ShardedGrad):
                refuse(_USES_GRADIENTS)
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._known:
                refuse(UNSEEN)
        devices = {tensor.device for tensor in tensors if tensor.dim() and tensor.numel()}
        others = devices - {self._device}
        if others and (len(devices) > 1 or others.pop().type == self._device.type):
            refuse("it uses tensors on several devices. Pass tensors that are on one GPU")

    def _check_outside_backward(self, read: set[StorageWeakRef]) -> None:
        """A sync comes only after the whole graph, so nothing in it may see what that changes."""
        if self.had_none and not self._after_backward:
            self._after_backward = True
            self.gradients |= self._storages([leaf.grad for leaf in self._leaves])
        if read & self.gradients:
            self._recorder.refuse(_USES_GRADIENTS)
        if self._after_backward and read & self._buffers:
            self._recorder.refuse("it uses a buffer after backward. Do that after the call")

    @staticmethod
    def _storages(tensors: Sequence[Tensor | None]) -> set[StorageWeakRef]:
        present = (t for t in tensors if t is not None and not isinstance(t, ShardedGrad))
        parts = (t for t in _torch.plain_list(present) if t.layout is torch.strided)
        return {StorageWeakRef(part.untyped_storage()) for part in parts}
