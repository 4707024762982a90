"""Running comm hooks that were written for torch's DDP."""

from collections.abc import Callable
from typing import Any

import torch

from lockstep import _torch
from lockstep.comm import clock
from lockstep.comm.transport import Pending, as_real
from lockstep.engine.buckets import Bucket
from lockstep.errors import LockstepError


class GradBucket:
    """Has the methods of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._buffer = as_real(bucket.flat)

    def buffer(self) -> torch.Tensor:
        """The local gradients, flat and not yet divided by the number of ranks."""
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        """Have `buffer()` and `gradients()` show another tensor of the same length."""
        self._buffer = buffer

    def gradients(self) -> list[torch.Tensor]:
        """Contiguous views of the buffer, one in the shape of each parameter."""
        width = 2 if self._bucket.flat.is_complex() else 1
        return [
            self._buffer[width * slot.offset : width * (slot.offset + slot.numel)].view(
                view.shape + (2,) * (width - 1)
            )
            for slot, view in zip(self._bucket.slots, self._bucket.views, strict=True)
        ]

    def parameters(self) -> list[torch.Tensor]:
        """The parameters that the gradients belong to."""
        return [slot.param for slot in self._bucket.slots]

    def index(self) -> int:
        """The bucket's place in the order of launches."""
        return self._bucket.position[0]

    def is_last(self) -> bool:
        """Whether it is the last bucket of a backward."""
        return self._bucket.position[1]


class CommHook:
    """The engine's `CommHook` for a user's `hook(state, bucket) -> Future[Tensor]`."""

    def __init__(
        self, state: object, hook: Callable[[Any, Any], torch.futures.Future], on_cpu: bool = False
    ) -> None:
        self.state, self.function = state, hook
        self._previous: torch.futures.Future | None = None
        # PowerSGD starts more collectives from callbacks. On Gloo those run on other threads, and
        # two buckets at once would issue them in a different order on each rank.
        self.overlaps = not (on_cpu and type(state).__name__ == "PowerSGDState")

    def __call__(self, bucket: Bucket) -> Pending:
        if self._previous is not None and not self.overlaps:
            with clock.TRAINING.waiting():
                self._previous.wait()
        future = self.function(self.state, GradBucket(bucket))
        if not _torch.is_future(future):
            raise TypeError(
                f"the comm hook returned a {type(future).__name__}. It must return a "
                "torch.futures.Future of the reduced tensor, such as `work.get_future()`."
            )
        self._previous = None if self.overlaps else future
        return _Result(future, as_real(bucket.flat))


class _Result:
    def __init__(self, future: torch.futures.Future, flat: torch.Tensor) -> None:
        self._future, self._flat = future, flat

    def wait(self) -> None:
        with clock.TRAINING.waiting():
            value = self._future.wait()
        if isinstance(value, (list, tuple)) and len(value) == 1:
            value = value[0]
        if not isinstance(value, torch.Tensor) or value.numel() != self._flat.numel():
            raise LockstepError(
                "the comm hook's future must hold one tensor as long as `bucket.buffer()` "
                f"({self._flat.numel()} elements), but it holds {value!r:.80}."
            )
        if value is not self._flat:
            self._flat.copy_(value.reshape(-1))
