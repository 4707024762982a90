"""The calls that a reducer makes to the rare modes, which `parallel/` implements."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from lockstep.engine.record_feed import ShardSource


class Join(Protocol):
    """What a reducer tells a `Join` that it is under."""

    def before_forward(self) -> None: ...

    def before_average(self, active: int) -> float:
        """Only that many ranks have inputs. Returns what to multiply the mean over all by."""

    def after_sync(self) -> None: ...


class Shards(Protocol):
    """What a wrapper's reducer tells its sharded parameters. See Note [Sharded parameters]."""

    kind: str  # What follows "the model" in a message.

    @property
    def bytes_sent(self) -> int: ...

    def refresh(self) -> None: ...

    def drop_evaluated(self) -> None:
        """Have the next forward all-gather again what one under `no_grad()` has left whole."""

    def pre_backward(self) -> None: ...

    def expect(self, syncs: bool) -> None:
        """Whether the running backward would sync, if it reached no more outputs."""

    def allows_sync(self) -> bool: ...

    def is_ending(self) -> bool:
        """Whether FSDP2 has yet to end the running backward."""

    def end_backward(self) -> None: ...

    def reduce_the_rest(self) -> None:
        """Have FSDP2 reduce what it has kept local. A collective, like those below."""

    def sync_experts(self) -> None: ...

    def verify(self, step: int, what: str, wait: bool = False, insist: bool = False) -> None:
        """Compare each shard with its copies."""

    def before_accumulate(self, microbatches: int) -> None: ...

    def before_step(self, groups: Iterable[Mapping[str, Any]]) -> None: ...

    def sources(self) -> list[ShardSource]: ...
