"""Listing the operations of a dry run, and refusing those that a graph cannot repeat."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from lockstep import _recording, _torch
from lockstep.capturing import arguments, source, warm_up
from lockstep.capturing.arguments import PLAIN
from lockstep.capturing.recorder import UNSEEN, Recorder
from lockstep.capturing.source import Line
from lockstep.engine.sharded_grad import ShardedGrad

aten = torch.ops.aten

_USES_GRADIENTS = "it uses gradients outside backward. Zero, clip or log them outside the function"
_LARGE = 1 << 20  # Bytes.


class Tracer(_torch.OperationWatcher):
    """For one run of the function that `recorder` records.

    Args:
        thin: Whether to free large results at once. The graph is then of no use, but the run takes
            next to no memory.

    Attributes:
        operations: Each with its numbers and its operands' shapes. `lines` has where they ran.
        accumulated: Each leaf that has got a gradient, with the one that it had then, by its id.
        made: The storages that operations have allocated, each with the line.
    """

    def __init__(self, recorder: Recorder, thin: bool) -> None:
        super().__init__()
        self._recorder, self._device, self._thin = recorder, recorder.pool.device, thin
        snapshot = recorder.call.snapshot
        self._leaves, self._known = snapshot.leaves, set(map(id, snapshot.tensors))
        self._gradients = storages(leaf.grad for leaf in self._leaves)
        # With several ranks, these take the first rank's values when a backward ends.
        syncing = [r.buffers for r in recorder.call.reducers if r.buffers and r.settings.ranks > 1]
        self._buffers = storages(buffer for each in syncing for buffer in each.current().values())
        self._in_backward = self._after_backward = False
        self.operations: list[object] = []
        self.lines: list[Line | None] = []
        self.accumulated: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.made: dict[StorageWeakRef, Line | None] = {}
        self.read: set[StorageWeakRef] = set()
        self.written: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        operands, line = _torch.leaves([args, kwargs]), source.running_line()
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        self.operations.append([func, *map(self._describe, operands)])
        self.lines.append(line)
        node: Any = _torch.running_node()
        if _torch.is_accumulator(node):
            self.accumulated.setdefault(id(node.variable), (node.variable, node.variable.grad))
            self._in_backward = True
            if func is aten.add_.Tensor and isinstance(args[0], ShardedGrad):
                return args[0]
        self._check(func, tensors, kwargs.get("device"))
        self.read |= (read := storages(tensors))
        self.written |= storages(_torch.leaves(_torch.written_operands(func, args, kwargs)))
        if node is None:
            self._check_outside_backward(read)
        result = func(*args, **kwargs)
        if self._thin:
            result = _torch.map_tensors(lambda tensor: self._freed(tensor, read), result)
        self.made.update(dict.fromkeys(storages(_torch.leaves(result)) - read, line))
        return result

    def _freed(self, result: Tensor, read: set[StorageWeakRef]) -> Tensor:
        large = arguments.is_ordinary(result) and result.nbytes >= _LARGE
        new = large and result.device == self._device and read.isdisjoint(storages([result]))
        return _torch.borrowed(result) if new else result

    def _describe(self, operand: object) -> object:
        if not isinstance(operand, Tensor):
            return arguments.plain_key(operand) if isinstance(operand, PLAIN) else type(operand)
        scalar = operand.device.type != self._device.type and not operand.dim()
        # The values of those that an operation has made follow from the rest, or are unset.
        given = scalar and not operand.is_meta and self.made.keys().isdisjoint(storages([operand]))
        return operand.shape, operand.dtype, repr(operand.item()) if given else None

    def _check(self, func: Any, tensors: Sequence[Tensor], target: torch.device | None) -> None:
        refuse = self._recorder.refuse
        if "c10d" in func.namespace:
            refuse(_recording.COMMUNICATES)
        for tensor in tensors:
            if isinstance(tensor, ShardedGrad):
                refuse(_USES_GRADIENTS)
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._known:
                refuse(UNSEEN)
        if func is aten._local_scalar_dense.default and tensors[0].device == self._device:
            refuse(warm_up.HOST_READ)
        if func in (aten.copy_.default, aten._to_copy.default):
            ends = [target or tensors[0].device, tensors[-1].device]
            if ends[0].type != ends[1].type:
                refuse("it copies to or from the host. Pass tensors that are on the GPU")
        devices = {tensor.device for tensor in tensors if tensor.dim() and tensor.numel()}
        others = devices - {self._device}
        if others and (len(devices) > 1 or others.pop().type == self._device.type):
            refuse("it uses tensors on several devices. Pass tensors that are on one GPU")

    def _check_outside_backward(self, read: set[StorageWeakRef]) -> None:
        """A sync comes only after the whole graph, so nothing in it may see what that changes."""
        if self._in_backward:
            self._in_backward, self._after_backward = False, True
            self._gradients |= storages(leaf.grad for leaf in self._leaves)
        if read & self._gradients:
            self._recorder.refuse(_USES_GRADIENTS)
        if self._after_backward and read & self._buffers:
            self._recorder.refuse("it uses a buffer after backward. Do that outside the function")


def storages(values: Iterable[object]) -> set[StorageWeakRef]:
    """Those of the tensors among `values`."""
    tensors = (v for v in values if isinstance(v, Tensor) and not isinstance(v, ShardedGrad))
    parts = (part for part in _torch.plain_list(tensors) if part.layout is torch.strided)
    return {StorageWeakRef(part.untyped_storage()) for part in parts}
