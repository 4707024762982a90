"""Running a function under a capture that is thrown away, to see each of its operations.

The Python runs as in an eager call, but no kernel does, so a dry run changes no tensor. It is apart
from the real capture because torch picks other kernels while a dispatch mode is watching.
"""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lockstep import _torch
from lockstep.capturing import arguments
from lockstep.capturing.arguments import PLAIN, InputCopies
from lockstep.capturing.pool import Pool
from lockstep.capturing.recorder import UNSEEN, Call, Recorder
from lockstep.capturing.source import Line, Refusal
from lockstep.capturing.tracer import Tracer, storages
from lockstep.errors import LockstepError

_KEEPS = "it keeps a tensor that it computes"


class DryRun:
    """What a call would do. Making one runs it, and leaves the gradients as they were.

    Args:
        thin: As for `Tracer`. For a run that is only compared with an earlier one.

    Attributes:
        refusal: Why it cannot be captured, if there is a reason. Then the rest may be incomplete.
        cleared: The positions among the leaves of those whose gradient it sets to None.
        produced: For the leaves that get a gradient, by position, the dtype of a new one.
        written: The addresses of the storages that it writes to, of those that were there before.
    """

    def __init__(self, call: Call, pool: Pool, inputs: InputCopies, thin: bool = False) -> None:
        self.refusal: str | None = None
        self.cleared: list[int] = []
        self.produced: dict[int, torch.dtype] = {}
        recorder = Recorder(call, pool)
        tracer, before = Tracer(recorder, thin), [leaf.grad for leaf in call.snapshot.leaves]
        trained = self._run(call, inputs, recorder, tracer, before)
        self.contexts, self._conditions = list(recorder.contexts.values()), recorder.conditions
        self._operations, self._lines = tracer.operations, tracer.lines
        self._compiled = _torch.compiled_graphs()  # A newer one may serve the same call.
        kept = _kept(tracer)
        known = storages([*call.snapshot.tensors, *inputs.tensors, *before])
        outside = _in_use(tracer.read - tracer.made.keys())
        self._hidden = outside.keys() - known  # It reads those besides the watched state.
        written = tracer.written & outside.keys() - storages(before)
        self.written = {outside[each].data_ptr() for each in written}
        if trained & self._hidden:
            self.refusal = self.refusal or UNSEEN
        if kept:
            self.refusal = self.refusal or str(Refusal(f"{_KEEPS}. Return that instead", kept[0]))
            if thin or not pool.can_replay():
                raise LockstepError(
                    f"a capture has left a tensor without values, as {Refusal(_KEEPS, kept[0])}. "
                    "Return that tensor instead, or call the function without lockstep.capture."
                )
            _compute_kept(recorder, [*_in_use(known | self._hidden).values()])

    def _run(
        self,
        call: Call,
        inputs: InputCopies,
        recorder: Recorder,
        tracer: Tracer,
        before: Sequence[Tensor | None],
    ) -> set[StorageWeakRef]:
        """Returns the storages of all the leaves that got a gradient."""
        leaves = call.snapshot.leaves
        try:
            with recorder.recording(), tracer:
                args, kwargs = call.arguments.with_inputs(inputs.tensors)
                _check_result(call.function(*args, **kwargs), tracer)
            self._read_gradients(leaves, before, tracer)
        except Refusal as refusal:
            self.refusal = str(refusal)
        finally:
            for leaf, grad in [*tracer.accumulated.values(), *zip(leaves, before, strict=True)]:
                if leaf.grad is not grad:
                    leaf.grad = grad
        trained = storages(leaf for leaf, _ in tracer.accumulated.values())
        tracer.accumulated.clear()
        return trained

    def _read_gradients(
        self, leaves: Sequence[Tensor], before: Sequence[Tensor | None], tracer: Tracer
    ) -> None:
        for position, (leaf, old) in enumerate(zip(leaves, before, strict=True)):
            grad, arrived = leaf.grad, id(leaf) in tracer.accumulated
            found = tracer.accumulated[id(leaf)][1] if arrived else grad
            if old is not None and found is None:
                self.cleared.append(position)
            if (found is not None and found is not old) or (arrived and grad is None):
                raise Refusal("it assigns to `.grad`. Return the gradients, and assign them later")
            if arrived and grad is not None:
                if grad.requires_grad or grad.is_sparse:
                    raise Refusal("it makes gradients that are sparse, or have a graph themselves")
                self.produced[position] = grad.dtype

    def is_valid(self) -> bool:
        """Whether what it relies on, besides the watched state, still holds."""
        if self._compiled != _torch.compiled_graphs():
            return False
        in_use = len(_in_use(self._hidden)) == len(self._hidden)
        return in_use and all(condition() for condition in self._conditions)

    def difference(self, other: "DryRun") -> str | None:
        """How `other`, a later run in the same state, did something else."""
        steps = zip(self._operations, other._operations, other._lines, strict=False)
        for mine, theirs, line in steps:
            if mine != theirs:
                return "had other operations, numbers or results" + f", from {line} on" * bool(line)
        if other.refusal is None and len(self._operations) != len(other._operations):
            return "ran another number of operations"
        if other.refusal is None and self._hidden != other._hidden:
            return "read other tensors"
        return None


def _check_result(result: object, tracer: Tracer) -> None:
    for path, value in arguments.leaves(result, "result"):
        if isinstance(value, Tensor) and arguments.is_ordinary(value):
            value.detach()  # So that the tracer checks it like any operand.
        elif isinstance(value, PLAIN):  # A replay returns it as it is now.
            tracer.operations.append(arguments.plain_key(value))
            tracer.lines.append(None)
        elif not isinstance(value, type):
            raise Refusal(f"its `{path}` is a {type(value).__name__}. Return tensors")


def _in_use(references: set[StorageWeakRef]) -> dict[StorageWeakRef, torch.UntypedStorage]:
    pairs = zip(references, map(_torch.storage_in_use, references), strict=True)
    return {reference: storage for reference, storage in pairs if storage is not None}


def _kept(tracer: Tracer) -> list[Line | None]:
    """Where tensors were made that have outlived the call, as in a cache."""
    if _in_use(set(tracer.made)):
        gc.collect()
    return [line for made, line in tracer.made.items() if _torch.storage_in_use(made) is not None]


def _compute_kept(recorder: Recorder, others: Sequence[torch.UntypedStorage]) -> None:
    """Give values to what the function has kept, by a replay whose other effects are undone."""
    pool = recorder.pool
    saved = [torch.UntypedStorage(storage.nbytes()).copy_(storage) for storage in others]
    with torch.random.fork_rng([pool.device] if pool.device.type == "cuda" else []):
        recorder.graph.replay()
    for storage, values in zip(others, saved, strict=True):
        storage.copy_(values)
    pool.close()  # Its other graphs would write over them.
