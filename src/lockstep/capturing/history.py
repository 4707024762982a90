"""What a captured function's calls have been like, and so which of them deserve a graph."""

import collections
import dataclasses
import math
from typing import Any

from lockstep import _torch
from lockstep.capturing.state import State
from lockstep.capturing.warm_up import Observation

WARM_UP = 2  # Eager calls with a signature before it is captured.
_LONGEST_WARM_UP = 256
_WORTH_A_CAPTURE = 32  # Replays.
_ATTEMPTS = 3  # Warm-up calls in a row that may fail. The first may compile, or fill a cache.
_FREQUENT = 16  # Calls.
_MAX_SIGNATURES = 256
_WINDOW = 64  # Calls, over which new signatures are counted.
_REST = 256  # Eager calls with no look at the state, when that keeps changing.


@dataclasses.dataclass
class Signature:
    """The calls with like arguments, in one watched state and with the same settings of torch.

    Attributes:
        says_capturing: See `warm_up.answering`.
        popped: What the function takes out of the dicts that it is given.
        failures: How many of the last warm-up calls did something that a replay would not.
    """

    key: tuple[Any, State, str]
    says_capturing: bool
    calls: collections.deque[int]
    popped: set[tuple[str, Any]] = dataclasses.field(default_factory=set)
    warm_ups: int = 0
    needed: int = WARM_UP
    failures: int = 0
    refused: bool = False

    @property
    def is_warm(self) -> bool:
        return self.warm_ups >= self.needed and not self.failures

    def is_frequent(self, since: int) -> bool:
        """Whether it has come many times after the call with that number."""
        return len(self.calls) == _FREQUENT and self.calls[0] > since

    def start_over(self, replays: int) -> None:
        """Its graph is gone, after so many replays. If that was soon, wait longer for the next."""
        worthwhile = replays >= _WORTH_A_CAPTURE
        self.needed = WARM_UP if worthwhile else min(2 * self.needed, _LONGEST_WARM_UP)
        self.warm_ups = 1  # The call that has found this out.


class History:
    def __init__(self) -> None:
        self.calls = 0
        self._signatures: collections.OrderedDict[Any, Signature] = collections.OrderedDict()
        self._resting_until: float = 0
        self._says_capturing = False  # What a new signature begins with.
        self._writes = 0  # Warm-up calls in a row that have changed the watched state.
        self._news: list[tuple[Signature, Signature]] = []  # In this window, each with the last.
        self._window_began = 0, 0  # Calls and replays.

    def begin_call(self) -> bool:
        """Count a call, and say whether it is worth a look."""
        self.calls += 1
        return self.calls > self._resting_until

    def rest(self, for_ever: bool = False) -> None:
        """Leave the next calls alone."""
        self._resting_until, self._writes = math.inf if for_ever else self.calls + _REST, 0

    def signature(self, arguments: Any, state: State) -> Signature:
        """That of the present call."""
        signatures, key = self._signatures, (arguments, state, _torch.kernel_settings())
        if (signature := signatures.get(key)) is None:
            signature = Signature(key, self._says_capturing, collections.deque(maxlen=_FREQUENT))
            self._news += [(signature, next(reversed(signatures.values())))] if signatures else []
            signatures[key] = signature
            if len(signatures) > _MAX_SIGNATURES:
                signatures.popitem(last=False)
        signatures.move_to_end(key)
        signature.calls.append(self.calls)
        return signature

    def complaint(self, replays: int) -> str | None:
        """Now and then: why most calls are eager, if that is because they keep being new."""
        calls_then, replays_then = self._window_began
        if self.calls < calls_then + _WINDOW:
            return None
        news, self._news, self._window_began = self._news, [], (self.calls, replays)
        if len(news) < _WINDOW // 8 or replays - replays_then >= _WINDOW // 2:
            return None
        (arguments, state, _), (old_arguments, old_state, _) = (each.key for each in news[-1])
        if state != old_state:
            if replays == replays_then:
                self.rest()
            return (
                f"`{state.difference(old_state)}` keeps changing. Keep one object, and hold what "
                "changes in tensors on the GPU, written in place"
            )
        path = next((part[0] for part in arguments if part not in old_arguments), "arguments")
        return (
            f"its `{path}` keeps changing. Pad tensors to a few shapes, pass numbers as tensors on "
            "the GPU, and leave out what it does not use"
        )

    def is_worth_watching(self, signature: Signature) -> bool:
        """Whether to observe a warm-up call. Most signatures that come once never return."""
        return bool(signature.warm_ups or self._writes)

    def judge(
        self, signature: Signature, seen: Observation, state: str | None, argument: str | None
    ) -> str | None:
        """Count a warm-up call, which has changed that `state` or `argument`, if any.

        Returns the reason, if it is time to give up. A function that changes its state gets a new
        signature each time, so those calls are counted across signatures.
        """
        reason = str(seen.refusal or "")
        if changed := argument or state:
            cure = "Work on a copy, or on `x.detach()`" if argument else "Do that outside"
            reason = reason or f"it changes `{changed}`, which a replay would not. {cure}"
        signature.warm_ups += 1
        signature.failures = signature.failures + 1 if reason else 0
        self._writes = self._writes + 1 if state else 0
        if seen.might_avoid_host_reads and not signature.says_capturing and not argument:
            signature.says_capturing = self._says_capturing = True
            signature.failures = 1
        elif argument or signature.failures >= _ATTEMPTS:
            signature.refused, self._says_capturing = True, False
            return reason
        elif self._writes >= _ATTEMPTS:
            self.rest()
            return reason
        return None
