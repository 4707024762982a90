"""What the engine and amp hand over while a function is recorded. See Note [Replayed backwards]."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep import _recording, _torch
from lockstep._attributes import replaced
from lockstep.capturing import source, warm_up
from lockstep.capturing.arguments import Arguments
from lockstep.capturing.pool import Pool
from lockstep.capturing.source import Refusal
from lockstep.capturing.state import Snapshot
from lockstep.engine import autograd, replay
from lockstep.engine.reducer import Reducer
from lockstep.engine.replay import BackwardLog
from lockstep.errors import LockstepError

OUT_OF_MEMORY = "its graph does not fit into the GPU's memory"
UNSEEN = (
    "it uses a model that its arguments, closure and globals do not lead to, so a change to that "
    "model would go unseen. Pass it as an argument"
)


class Call(NamedTuple):
    """One call of a captured function, with all that it depends on."""

    function: Callable[..., Any]
    arguments: Arguments
    snapshot: Snapshot
    reducers: Sequence[Reducer]
    says_capturing: bool  # See `warm_up.answering`.


class Recorder:
    """A `_recording.Recorder` for one run of a function under capture.

    Attributes:
        backwards: The logs of those that reached a reducer.
        accumulating: The one of them that has brought gradients.
        differentiated: The positions of the reducers whose module ran under `torch.func`.
    """

    def __init__(self, call: Call, pool: Pool) -> None:
        self.call, self.pool = call, pool
        self.graph: Any = None
        self.backwards: list[BackwardLog] = []
        self.accumulating: BackwardLog | None = None
        self.differentiated: set[int] = set()
        self.contexts: dict[object, Callable[[], AbstractContextManager]] = {}
        self.conditions: list[Callable[[], bool]] = []
        self.on_gradient: Callable[[Tensor, bool], None] = lambda param, fills_a_bucket: None
        self._running: BackwardLog | None = None
        self._tasks: set[int] = set()
        self._refusal: Refusal | None = None
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Capture what runs inside as `graph`. Any failure becomes a `Refusal`."""
        reducers = self.call.reducers
        switches, settings = replay.switches(reducers), _torch.kernel_settings()
        torch.clear_autocast_cache()  # A graph must hold the casts of weights, and not keep them.
        try:
            with (
                torch.set_grad_enabled(torch.is_grad_enabled()),
                _refusing_steps_and_seeds(),
                warm_up.answering(self.call.says_capturing),
                self.pool.capturing() as self.graph,
                _recording.recording(self),
            ):
                yield
            if replay.switches(reducers) != switches:
                raise Refusal("it switches syncing on or off for later backwards. Use no_sync()")
        except Exception as error:
            self._refusal = self._refusal or _explain(error)
        finally:
            torch.clear_autocast_cache()
            replay.set_switches(reducers, switches)
        # A function that is stopped half way has not put back what it changed for a while.
        changed = self.call.snapshot.restore()
        if changed or _torch.kernel_settings() != settings:
            raise LockstepError(
                f"a capture has changed {f'`{changed}`' if changed else 'the settings of torch'} "
                f"for good ({self._refusal or 'though eager calls do not'}). Make temporary "
                "changes in a `with` block, or call the function without lockstep.capture."
            )
        if self._refusal is not None:  # Also if the function has caught it.
            raise Refusal(str(self._refusal))

    def is_recording_here(self) -> bool:
        return threading.get_ident() == self._thread or self.pool.is_capturing()

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or Refusal(reason, source.running_line())
        raise RuntimeError(reason)

    def output_reached(self, reducer: Reducer, syncs: bool) -> None:
        self._backward().output_reached(self._position(reducer), syncs)

    def grad_ready(self, reducer: Reducer, param: Tensor) -> None:
        self._position(reducer)
        self.on_gradient(param, self._accumulate().fills_a_bucket(reducer, param))

    def record_differentiation(self, reducer: Reducer) -> None:
        self.differentiated.add(self._position(reducer))

    def around_replay(self, key: object, context: Callable[[], AbstractContextManager]) -> bool:
        if _torch.backward_id() != -1:
            self._accumulate()
        return self.contexts.setdefault(key, context) is context

    def valid_while(self, condition: Callable[[], bool]) -> None:
        self.conditions.append(condition)

    def _position(self, reducer: Reducer) -> int:
        if reducer not in self.call.reducers:
            self.refuse(UNSEEN)
        return self.call.reducers.index(reducer)

    def _accumulate(self) -> BackwardLog:
        """What follows a backward on the host cannot come in the middle of a graph."""
        if self.accumulating not in (None, log := self._backward()):
            self.refuse(_recording.SEVERAL_BACKWARDS)
        self.accumulating = log
        return log

    def _backward(self) -> BackwardLog:
        if self._running is None:
            self._running = BackwardLog(self.call.reducers)
            self.backwards.append(self._running)
        if (task := _torch.backward_id()) not in self._tasks:
            self._tasks.add(task)
            autograd.after_sync(self, self._end_backward)
        return self._running

    def _end_backward(self) -> None:
        if self._running is not None:
            self._running.end()
        self._running = None


def _explain(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return Refusal(str(error))  # Without the traceback, which holds tensors.
    if isinstance(error, torch.OutOfMemoryError):
        return Refusal(OUT_OF_MEMORY)
    summary = f"{type(error).__name__}: {error}".splitlines()[0].replace(". ", "; ")
    return Refusal(f"it raises an error under capture ({summary})", source.failing_line(error))


@contextlib.contextmanager
def _refusing_steps_and_seeds() -> Iterator[None]:
    def refusing(seed: Callable[[int], None], value: int) -> None:
        _recording.refuse("it seeds the GPU's random numbers. Do that outside")
        seed(value)

    step = _torch.uncompiled(lambda *_: _recording.refuse(_recording.STEPS))
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(step))
        for name in ("manual_seed", "manual_seed_all"):
            seed = functools.partial(refusing, getattr(torch.cuda, name))
            stack.enter_context(replaced(torch.cuda, name, seed))
        yield
